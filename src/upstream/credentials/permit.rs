//! The JWT with which a worker commits and makes nested calls. It names no person or resource.

use std::{sync::Arc, time::Duration};

use serde::Deserialize;
use serde_json::json;
use uuid::Uuid;

use super::signer::Signer;
use crate::{clock, lease::Execution};

/// Both keep a permit from being taken for an assertion, which has the same key.
const KIND: &str = "leasegate-permit+jwt";
const AUDIENCE: &str = "leasegate:permit";

/// The claims that the gateway reads back. The store has the rest.
#[derive(Deserialize)]
pub(crate) struct Permit {
    pub(crate) execution: Uuid,
    pub(crate) upstream: Arc<str>,
}

impl Permit {
    /// Whether `token` says that it is one.
    pub(crate) fn is_meant(token: &str) -> bool {
        jsonwebtoken::decode_header(token).is_ok_and(|header| header.typ.as_deref() == Some(KIND))
    }

    pub(super) fn issue(
        signer: &Signer,
        execution: &Execution,
        lifetime: Duration,
    ) -> Option<String> {
        let access = &execution.request.question.access;
        let claims = json!({
            "iss": signer.issuer,
            "aud": AUDIENCE,
            "iat": clock::now() / 1000,
            "exp": clock::after(lifetime) / 1000,
            "execution": execution.id,
            // No call is forwarded once its epoch has moved.
            "epoch": 0,
            "request": execution.request.hash,
            "upstream": access.upstream,
            "tool": access.tool(),
            "actions": access.effect.up_to().collect::<Vec<_>>(),
            "classes": access.classes(),
        });
        signer.sign(KIND, &claims).ok()
    }

    pub(super) fn read(signer: &Signer, token: &str) -> Option<Self> {
        if Self::is_meant(token) { signer.verify(token, AUDIENCE) } else { None }
    }
}

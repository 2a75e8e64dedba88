//! `/v1/access`: who may do what, and what another policy would change.

mod changes;
mod grants;
mod running;
mod setting;

use axum::{Router, http::StatusCode};
use schemars::JsonSchema;
use serde::Serialize;

use super::{Id, Route, Shared, Time, Words};
use crate::review::{Credential, Person};

const TOO_LONG: &str = "The review took too long. Ask about one upstream or one tenant.";

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/v1/access",
            grants::list,
            Words {
                id: "listAccess",
                summary: "Review access",
                description: "Lists what each key and each known token holder may do, with the \
                    rules behind it. Give `principal` to ask what a person can do, or `resource` \
                    and `action` to ask who can do that. What is denied has no row. Each question \
                    leaves a receipt.",
            },
        )
        .fails(StatusCode::FORBIDDEN, super::OTHER_TENANT)
        .fails(StatusCode::SERVICE_UNAVAILABLE, TOO_LONG),
        Route::post(
            "/v1/access/changes",
            changes::compare,
            Words {
                id: "compareAccess",
                summary: "Compare a policy with the one in force",
                description: "Says who would gain and lose what under the policy in the body, and \
                    which running work it would stop. It changes nothing, and leaves a receipt.",
            },
        )
        .fails(StatusCode::BAD_REQUEST, "The policy does not load.")
        .fails(StatusCode::SERVICE_UNAVAILABLE, TOO_LONG),
    ]
}

pub(super) fn peer_routes() -> Router<Shared> {
    running::peer_route()
}

/// Whose access it is.
#[derive(Serialize, JsonSchema)]
struct Holder {
    /// The user or service.
    principal: String,
    /// The principal's tenant.
    tenant: Option<String>,
    /// The URL of the issuer of its tokens, or `leasegate` for a key.
    issuer: String,
    /// The agent that acts for the principal.
    agent: Option<String>,
    /// The purpose that the credential names.
    purpose: Option<String>,
    credential: CredentialKind,
    /// The key's id.
    key: Option<Id>,
    /// The credential's groups. The entities file may add more.
    groups: Vec<String>,
    /// When the token that had these groups was last seen, to within an hour.
    seen_at: Option<Time>,
}

/// `unseen` is a user of an issuer whom policy names, and who has shown no token.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum CredentialKind {
    Key,
    Token,
    Unseen,
}

impl From<&Person> for Holder {
    fn from(Person { identity, credential }: &Person) -> Self {
        let (credential, key, seen_at) = match *credential {
            Credential::Key(id) => (CredentialKind::Key, Some(Id(id)), None),
            Credential::Token(time) => (CredentialKind::Token, None, Some(Time(time))),
            Credential::Unseen => (CredentialKind::Unseen, None, None),
        };
        let crate::lease::Identity { principal, tenant, issuer, agent, purpose, groups, .. } =
            identity.clone();
        Self { principal, tenant, issuer, agent, purpose, credential, key, groups, seen_at }
    }
}

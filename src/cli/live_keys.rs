//! The callers of a gateway's keys, for test cases that name one.

use std::cell::RefCell;

use serde::Deserialize;
use serde_json::Value;

use super::{
    operator::{self, Whose},
    terminal::items,
};
use crate::{client::BoxError, identity::KEY_PREFIX, lease::Identity};

/// The gateway is asked only when a case names a key.
pub(super) struct LiveKeys<'a> {
    whose: Whose<'a>,
    keys: Option<Vec<Key>>,
}

#[derive(Deserialize)]
struct Key {
    id: String,
    status: String,
    principal: String,
    tenant: Option<String>,
    agent: Option<String>,
    purpose: Option<String>,
    groups: Vec<String>,
    scopes: Vec<String>,
}

/// A caller with the reason why it is refused, if it is, or else what is wrong with the case.
type Found = Result<(Identity, Option<&'static str>), &'static str>;

impl<'a> LiveKeys<'a> {
    pub(super) fn new(whose: Whose<'a>) -> Self {
        Self { whose, keys: None }
    }

    /// `name` is a key's id, or the principal of just one key.
    pub(super) async fn caller(
        &mut self,
        name: &str,
        tenant: Option<&str>,
    ) -> Result<Found, BoxError> {
        if self.keys.is_none() {
            let listed = RefCell::new(Value::Null);
            let fetch = async |api: &operator::Api| {
                listed.replace(api.list("keys", &Value::Null).await?);
                Ok(())
            };
            operator::with(self.whose, fetch).await?;
            self.keys = Some(
                items(&listed.take(), "/keys")
                    .iter()
                    .map(Key::deserialize)
                    .collect::<Result<_, _>>()?,
            );
        }
        let is_meant = |key: &&Key| {
            (key.id.eq_ignore_ascii_case(name) || key.principal == name)
                && (tenant.is_none() || key.tenant.as_deref() == tenant)
        };
        let mut found = Vec::from_iter(self.keys.iter().flatten().filter(is_meant));
        if found.iter().any(|key| key.status == "active") {
            found.retain(|key| key.status == "active");
        } else {
            found.truncate(1);
        }
        Ok(match *found {
            [key] => Ok(key.caller()),
            [] if name.starts_with(KEY_PREFIX) => Err(
                "write the key's id from `leasegate keys list`, not the key itself, and rotate that key",
            ),
            [] => Err("no key has this id or principal; see `leasegate keys list`"),
            _ => Err("this principal has several keys; add the `tenant`, or write one key's id"),
        })
    }
}

impl Key {
    fn caller(&self) -> (Identity, Option<&'static str>) {
        let identity = Identity {
            issuer: Identity::KEY_ISSUER.into(),
            principal: self.principal.clone(),
            tenant: self.tenant.clone(),
            agent: self.agent.clone(),
            purpose: self.purpose.clone(),
            session: Some(self.id.clone()),
            groups: self.groups.clone(),
            scopes: self.scopes.clone(),
            ..Identity::default()
        };
        (identity, (self.status != "active").then_some("the key is revoked or has expired"))
    }
}

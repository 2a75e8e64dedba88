//! The key that a command is about, by its id or by its principal.

use std::collections::BTreeSet;

use clap::Args;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::{
    cli::{
        operator::Api,
        terminal::{cell, items},
    },
    client::BoxError,
    identity::KEY_PREFIX,
};

#[derive(Args)]
pub(in crate::cli) struct Which {
    /// The key's id from `leasegate keys list`, or its principal's name; not the key itself
    #[arg(value_name = "ID|PRINCIPAL")]
    name: String,
    /// With a principal's name: that principal's tenant
    #[arg(long)]
    tenant: Option<String>,
}

impl Which {
    /// Returns the id of the one key that is meant. `remedy` is for a principal who has several.
    pub(super) async fn one(&self, api: &Api, remedy: &str) -> Result<String, BoxError> {
        if let Some(id) = self.id()? {
            return Ok(id);
        }
        match &*self.keys(api).await? {
            [only] => Ok(cell(only, "/id")),
            keys => Err(several(keys, &format!("this principal has several keys; {remedy}"))),
        }
    }

    /// Returns the id of the one key that is meant or, with `all`, those of the principal's keys.
    pub(super) async fn some(&self, api: &Api, all: bool) -> Result<Vec<String>, BoxError> {
        if !all {
            return Ok(vec![self.one(api, "give the id of one, or add --all").await?]);
        }
        if self.id()?.is_some() {
            return Err("--all goes with a principal's name, and not with a key's id".into());
        }
        let keys = self.keys(api).await?;
        Ok(keys.iter().map(|key| cell(key, "/id")).collect())
    }

    fn id(&self) -> Result<Option<String>, BoxError> {
        match self.name.trim().parse::<Uuid>() {
            Ok(_) if self.tenant.is_some() => {
                Err("--tenant goes with a principal's name, and not with a key's id".into())
            }
            id => Ok(id.ok().map(|id| id.to_string())),
        }
    }

    /// The principal's keys that have not ended. No error repeats the name, which may be a secret.
    async fn keys(&self, api: &Api) -> Result<Vec<Value>, BoxError> {
        if self.name.contains(KEY_PREFIX) && self.name.len() > 40 {
            return Err("give the key's id from `leasegate keys list`, not the key itself".into());
        }
        let filter = json!({ "principal": self.name, "tenant": self.tenant });
        let mut keys = items(&api.list("keys", &filter).await?, "/keys").to_vec();
        keys.retain(|key| key.get("ended").and_then(Value::as_bool) == Some(false));
        let tenants = keys.iter().map(|key| key.get("tenant").and_then(Value::as_str));
        match BTreeSet::from_iter(tenants).len() {
            0 => Err("that is neither a key's id nor the principal of a key that has not ended; \
                      see `leasegate keys list`"
                .into()),
            1 => Ok(keys),
            _ => Err(several(&keys, "several tenants have this name; add --tenant, or give an id")),
        }
    }
}

fn several(keys: &[Value], problem: &str) -> BoxError {
    let line = |key: &Value| {
        let names = ["tenant", "agent", "purpose", "groups"];
        let names = names.map(|name| format!("{name} {}", cell(key, &format!("/{name}"))));
        format!("\n  {}  {}", cell(key, "/id"), names.join("  "))
    };
    format!("{problem}:{}", String::from_iter(keys.iter().map(line))).into()
}

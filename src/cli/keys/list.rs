//! `leasegate keys list` and `show`.

use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};

use super::which::Which;
use crate::cli::{
    Outcome,
    manage::list_as,
    operator::Api,
    terminal::{self, cell, items, printable, say, tell},
};

#[derive(Args, Serialize)]
pub(in crate::cli) struct KeyFilter {
    /// Only the keys of this user or service
    #[arg(long)]
    principal: Option<String>,
    /// Only the keys of this tenant
    #[arg(long)]
    tenant: Option<String>,
    /// Only the keys of this agent
    #[arg(long)]
    agent: Option<String>,
    /// Only the keys that have this group
    #[arg(long)]
    group: Option<String>,
    /// Only the keys with this status
    #[arg(long, value_parser = ["active", "expired", "revoked"])]
    status: Option<String>,
    /// Only the keys with this text in their id, a name, the purpose or a group
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// Only the keys that have not been used for this long, such as 30d
    #[arg(long, value_name = "TIME")]
    unused_for: Option<String>,
    /// Only the keys that expire within this time, such as 14d
    #[arg(long, value_name = "TIME")]
    expires_within: Option<String>,
    /// Take the names as typed, even with white space at an end or an invisible character
    #[arg(long)]
    exact: bool,
}

pub(super) async fn list(api: &Api, filter: KeyFilter) -> Outcome {
    let query = json!(filter);
    let is_filtered = query.as_object().into_iter().flatten().any(|(_, own)| own.is_string());
    let none = if is_filtered {
        "No keys match."
    } else {
        "No keys. `leasegate keys create --principal NAME` makes one."
    };
    let columns = "id status principal tenant agent purpose groups expires_at last_used_at old_key";
    let all = list_as(api, "keys", query, columns, none, with_old_key).await?;
    let since = cell(&all, "/uses_since");
    let is_unknown =
        |key: &Value| cell(key, "/last_used_at") == "-" && cell(key, "/created_at") < since;
    if filter.unused_for.is_some() || items(&all, "/keys").iter().any(is_unknown) {
        tell(format_args!("Uses before {since} are not on record."));
    }
    Ok(())
}

pub(super) async fn show(api: &Api, which: Which) -> Outcome {
    let id = which.one(api, "give the id of one").await?;
    let key = api.get(&format!("/v1/keys/{id}")).await?;
    terminal::show(&key, || {
        for (name, value) in key.as_object().into_iter().flatten() {
            say(format_args!("{:>21}  {}", printable(name), cell(value, "")));
        }
    });
    Ok(())
}

/// Says, during the overlap of a rotation, whether a client still has the old text.
fn with_old_key(key: &Value) -> Value {
    let time = |name| key.get(name).and_then(Value::as_str);
    let old = time("previous_expires_at").map(|end| match time("previous_last_used_at") {
        Some(used) => format!("used {used}, ends {end}"),
        None => format!("unused, ends {end}"),
    });
    let mut row = key.clone();
    row.as_object_mut().map(|members| members.insert("old_key".into(), json!(old)));
    row
}

//! `leasegate keys rotate`, `update` and `revoke`.

use clap::{ArgGroup, Args};
use http::Method;
use serde::Serialize;
use serde_json::{Value, json};

use super::which::Which;
use crate::{
    cli::{
        Outcome,
        manage::{effect, report, warn, with_reason},
        operator::Api,
        terminal::{cell, say, show, tell},
    },
    client::BoxError,
    identity::End,
};

const ALL: &str = "With a principal's name: every key of that principal, if there are several";

#[derive(Args, Serialize)]
pub(in crate::cli) struct Rotate {
    #[command(flatten)]
    #[serde(skip)]
    which: Which,
    /// How long the old key still works, from 0s to 90d [default: 1h]
    #[arg(long, value_name = "TIME")]
    overlap: Option<String>,
    /// Your reason, which is recorded in the receipt
    #[arg(long)]
    reason: Option<String>,
}

#[derive(Args, Serialize)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub(in crate::cli) struct Update {
    #[command(flatten)]
    #[serde(skip)]
    which: Which,
    #[arg(long, help = ALL)]
    #[serde(skip)]
    all: bool,
    /// Replace the key's groups with this one; repeat it for more
    #[arg(long = "group", value_name = "GROUP", group = "change")]
    groups: Option<Vec<String>>,
    /// Add a group; repeat it for more
    #[arg(long = "add-group", value_name = "GROUP", group = "change")]
    add_groups: Vec<String>,
    /// Remove a group; repeat it for more
    #[arg(long = "remove-group", value_name = "GROUP", group = "change")]
    remove_groups: Vec<String>,
    /// Remove every group
    #[arg(long, group = "change", conflicts_with = "groups")]
    #[serde(skip)]
    no_groups: bool,
    /// Replace the key's scopes with this one; repeat it for more
    #[arg(long = "scope", value_name = "SCOPE", group = "change")]
    scopes: Option<Vec<String>>,
    /// Add a scope; repeat it for more
    #[arg(long = "add-scope", value_name = "SCOPE", group = "change")]
    add_scopes: Vec<String>,
    /// Remove a scope; repeat it for more
    #[arg(long = "remove-scope", value_name = "SCOPE", group = "change")]
    remove_scopes: Vec<String>,
    /// Remove every scope
    #[arg(long, group = "change", conflicts_with = "scopes")]
    #[serde(skip)]
    no_scopes: bool,
    /// The key's new end: 90d from now, the end of 2027-06-30 in UTC, an RFC 3339 time, or never
    #[arg(long, value_name = "TIME", value_parser = End::parse, group = "change")]
    #[serde(flatten)]
    expires: Option<End>,
    /// Your reason, which is recorded in the receipt
    #[arg(long)]
    reason: Option<String>,
}

#[derive(Args)]
pub(in crate::cli) struct Revoke {
    #[command(flatten)]
    which: Which,
    #[arg(long, help = ALL)]
    all: bool,
    /// Your reason, which is recorded in the receipt
    #[arg(long)]
    reason: Option<String>,
}

pub(super) async fn rotate(api: &Api, rotation: Rotate) -> Outcome {
    let id = rotation.which.one(api, "give the id of one").await?;
    let made = api.call(Method::POST, &format!("/v1/keys/{id}/rotate"), &rotation).await?;
    let old = match made.get("previous_expires_at").and_then(Value::as_str) {
        Some(end) => format!("works until {end}"),
        None => "no longer works".into(),
    };
    // The key alone goes to standard output, so that a script can take it.
    tell(format_args!(
        "The rotation of key {id} {}. The old key {old}. Keep the new key, because it is not \
         shown again.",
        effect(api)
    ));
    show(&made, || say(cell(&made, "/key")));
    warn_of(&made);
    Ok(())
}

pub(super) async fn update(api: &Api, mut update: Update) -> Outcome {
    update.groups = update.groups.take().or(update.no_groups.then(Vec::new));
    update.scopes = update.scopes.take().or(update.no_scopes.then(Vec::new));
    let (ids, mut answers) = (update.which.some(api, update.all).await?, Vec::new());
    for (at, id) in ids.iter().enumerate() {
        answers.push(api.call(Method::PATCH, &format!("/v1/keys/{id}"), &update).await);
        // The keys that come next are about to lose the group too.
        if let Some(Ok(key)) = answers.last_mut()
            && let Some(Value::Array(warnings)) = key.get_mut("warnings")
        {
            warnings.retain(|own| !ids.iter().skip(at + 1).any(|id| cell(own, "").contains(id)));
        }
    }
    let state = effect(api);
    conclude(&ids, answers, update.all, "keys", |id, key| {
        let principal = cell(key, "/principal");
        show(key, || {
            match key.get("changed").and_then(Value::as_bool) {
                Some(false) => say(format_args!("Key {id} of {principal} is unchanged.")),
                _ => say(format_args!("The update of key {id} of {principal} {state}.")),
            }
            for field in ["groups", "scopes", "expires_at"] {
                say(format_args!("  {field}: {}", cell(key, &format!("/{field}"))));
            }
        });
        warn_of(key);
    })
}

pub(super) async fn revoke(api: &Api, Revoke { which, all, reason }: Revoke) -> Outcome {
    let (ids, mut answers) = (which.some(api, all).await?, Vec::new());
    for id in &ids {
        let path = with_reason(format!("/v1/keys/{id}"), reason.clone());
        answers.push(api.call(Method::DELETE, &path, &()).await);
    }
    conclude(&ids, answers, all, "revocations", |id, revoked| {
        report(revoked, "/stopped", &format!("Key {id} is revoked."));
    })
}

/// Prints what succeeded, and then fails for the rest. With `all`, a script gets one list.
fn conclude(
    ids: &[String],
    answers: Vec<Result<Value, BoxError>>,
    all: bool,
    list: &str,
    print: impl Fn(&str, &Value),
) -> Outcome {
    let (mut done, mut failed) = (Vec::new(), Vec::new());
    for (id, answer) in ids.iter().zip(answers) {
        match answer {
            Ok(answer) => done.push((id, answer)),
            Err(error) if all => failed.push(format!("key {id}: {error}")),
            Err(error) => return Err(error),
        }
    }
    let print_each = || done.iter().for_each(|(id, answer)| print(id, answer));
    if all {
        show(&json!({ list: Vec::from_iter(done.iter().map(|(_, answer)| answer)) }), print_each);
    } else {
        print_each();
    }
    if failed.is_empty() { Ok(()) } else { Err(failed.join("\n").into()) }
}

fn warn_of(key: &Value) {
    warn(key);
    if cell(key, "/status") == "revoked" {
        tell(
            "warning: this key is refused, because a revocation matches it; see `leasegate revocations list`",
        );
    }
}

//! `leasegate keys create`.

use std::io::{IsTerminal, stdout};

use clap::Args;
use http::Method;
use serde_json::json;

use super::consent;
use crate::{
    cli::{
        Outcome,
        manage::{warn, with_columns},
        operator::Api,
        terminal::{cell, items, say, show, tell},
    },
    identity::End,
};

#[derive(Args, serde::Serialize)]
pub(in crate::cli) struct NewKey {
    /// The user or service that the key identifies
    #[arg(long)]
    principal: String,
    /// The principal's tenant
    #[arg(long)]
    tenant: Option<String>,
    /// The agent that acts for the principal
    #[arg(long)]
    agent: Option<String>,
    /// What the key is for, as a label that policy sees
    #[arg(long)]
    purpose: Option<String>,
    /// A group that policy sees; repeat it for more
    #[arg(long = "group", value_name = "GROUP")]
    groups: Vec<String>,
    /// A scope that policy sees; repeat it for more
    #[arg(long = "scope", value_name = "SCOPE")]
    scopes: Vec<String>,
    /// When the key ends: after a time such as 90d, or after a date such as 2027-06-30 [default: never]
    #[arg(long, value_name = "END", value_parser = End::parse)]
    #[serde(flatten)]
    expires: Option<End>,
    /// Check the key and its names, without making it
    #[arg(long)]
    #[serde(skip)]
    dry_run: bool,
    /// Do not ask about a tenant or a group that nothing knows
    #[arg(long, short)]
    #[serde(skip)]
    yes: bool,
}

pub(super) async fn run(api: &Api, key: NewKey) -> Outcome {
    // A script that takes the key from standard output must not stop at a question.
    let asks = !key.yes && consent::can_ask() && stdout().is_terminal();
    if asks || key.dry_run {
        let trial = with_columns(&json!(key), [("dry_run", true.into())]);
        let checked = api.call(Method::POST, "/v1/keys", &trial).await?;
        warn(&checked);
        if key.dry_run {
            show(&checked, || say("No key was made. Without --dry-run, it would be."));
            return Ok(());
        }
        if !items(&checked, "/questions").is_empty() && !consent::ask("Make the key anyway?")? {
            return Err("no key was made".into());
        }
    }
    let made = api.call(Method::POST, "/v1/keys", &key).await?;
    // The key alone goes to standard output, so that a script can take it.
    tell(format_args!(
        "Created the key with id {}. Keep the key, because it is not shown again.",
        cell(&made, "/id")
    ));
    show(&made, || say(cell(&made, "/key")));
    if !asks {
        warn(&made);
    }
    if cell(&made, "/status") == "revoked" {
        tell(
            "warning: this key will be refused, because a revocation matches it; see \
             `leasegate revocations list`",
        );
    }
    Ok(())
}

//! `leasegate replicas`, and the warning of any command that did not reach one.

use clap::Subcommand;
use http::Method;
use serde_json::{Value, json};

use super::{
    Outcome,
    operator::Api,
    terminal::{cell, items, say, show, table, tell},
};

#[derive(Subcommand)]
pub(super) enum Replicas {
    /// List the replicas, and say why any cannot be reached. This is the default
    List,
    /// Stop naming a replica as missing, because it will not return
    Forget {
        /// The replica's name
        name: String,
        /// Why, and what became of its receipts. This is recorded in a receipt
        #[arg(long)]
        reason: String,
    },
}

pub(super) async fn run(api: &Api, command: Option<Replicas>) -> Outcome {
    match command.unwrap_or(Replicas::List) {
        Replicas::List => {
            let list = api.get("/v1/replicas").await?;
            let columns = ["name", "is_this", "url", "seen_at", "problem"];
            show(&list, || table(items(&list, "/replicas"), &columns, ""));
        }
        Replicas::Forget { name, reason } => {
            let body = json!({ "name": name, "reason": reason });
            let answer = api.call(Method::POST, "/v1/replicas/forget", &body).await?;
            show(&answer, || say("Forgotten. It is listed again if it starts."));
        }
    }
    Ok(())
}

/// Says which replicas `answer` lacks, if any, and which time.
pub(super) fn warn_of_missing(answer: &Value) {
    if let Some(since) = answer.get("complete_since").and_then(Value::as_str) {
        tell(format_args!("note: some receipts from before {since} have been removed"));
    }
    let missing = items(answer, "/replicas/missing").len();
    if missing > 0 {
        tell(format_args!(
            "warning: this answer is not whole: it lacks {missing} of {} replicas ({}); `leasegate \
             replicas` tells an operator of all tenants why",
            missing + items(answer, "/replicas/searched").len(),
            cell(answer, "/replicas/missing"),
        ));
    }
}

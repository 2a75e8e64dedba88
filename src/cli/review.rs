//! The commands for what waits for a person: approvals and quarantine.

use clap::Subcommand;
use http::Method;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{
    Outcome,
    manage::{Filter, list, list_as, with_columns, with_reason},
    operator::Api,
    terminal::{cell, fields, items, say, show, tell},
};

#[derive(Subcommand)]
pub(super) enum Approvals {
    /// List the requests that are waiting for approval
    List {
        /// Also list requests that were decided or have expired in the last day
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        filter: Filter,
    },
    /// Print a request, with its arguments
    Show {
        /// The request's id, from `leasegate approvals list`
        id: Uuid,
    },
    /// Approve a request, so that its caller can repeat exactly that call
    Approve {
        /// The request's id, from `leasegate approvals list`
        id: Uuid,
        /// Your reason, which is recorded in the receipt
        #[arg(long)]
        reason: String,
        /// How many times the call may be made, up to 3
        #[arg(long, default_value_t = 1)]
        uses: u8,
        /// How long the approval is valid, up to 60m [default: 15m]
        #[arg(long = "expires", value_name = "TIME")]
        expires_in: Option<String>,
    },
    /// Deny a request. The same call is refused until the request expires
    Deny {
        /// The request's id, from `leasegate approvals list`
        id: Uuid,
        /// Your reason, which is recorded in the receipt
        #[arg(long)]
        reason: String,
    },
}

#[derive(Subcommand)]
pub(super) enum Quarantine {
    /// List the withheld results, without their content
    List(Filter),
    /// Print a withheld result with its content. This is recorded in a receipt
    Show {
        /// The result's id, from `leasegate quarantine list`
        id: Uuid,
    },
    /// Delete the gateway's copy of a withheld result
    Discard {
        /// The result's id, from `leasegate quarantine list`
        id: Uuid,
        /// Your reason, which is recorded in the receipt
        #[arg(long)]
        reason: Option<String>,
    },
    /// Release a withheld result to its owner, even if policy denies it
    Declassify {
        /// The result's id, from `leasegate quarantine list`
        id: Uuid,
        /// Your reason, which is recorded in the receipt
        #[arg(long)]
        reason: String,
    },
}

pub(super) async fn approvals(api: &Api, command: Approvals) -> Outcome {
    match command {
        Approvals::List { all, filter } => {
            let filter =
                with_columns(&json!(filter), [("status", json!((!all).then_some("pending")))]);
            let decision = if all { "decided_by decided_at reason " } else { "" };
            let columns = format!(
                "id status upstream name effect principal tenant agent purpose created_at \
                 expires_at {decision}arguments"
            );
            let none = "No request waits for approval.";
            let all = list_as(api, "approvals", filter, &columns, none, with_arguments).await?;
            tell_bars(items(&all, "/approvals").iter().filter(|own| own["status"] == "pending"));
        }
        Approvals::Show { id } => {
            let request = api.get(&format!("/v1/approvals/{id}")).await?;
            show(&request, || {
                fields(&request, &["view", "summary", "summary_omits", "own", "barred"]);
                if let Some(view) = request.get("view") {
                    fields(view, &["cut"]);
                }
            });
        }
        Approvals::Approve { id, reason, uses, expires_in } => {
            let body = json!({ "reason": reason, "uses": uses, "expires_in": expires_in });
            let grant =
                api.call(Method::POST, &format!("/v1/approvals/{id}/approve"), &body).await?;
            let until = cell(&grant, "/expires_at");
            show(&grant, || {
                say(format_args!("Request {id} is approved until {until}. Uses: {uses}."))
            });
        }
        Approvals::Deny { id, reason } => {
            let (path, body) = (format!("/v1/approvals/{id}/deny"), json!({ "reason": reason }));
            show(&api.call(Method::POST, &path, &body).await?, || {
                say(format_args!("Request {id} is denied."))
            });
        }
    }
    Ok(())
}

/// Says which items the operator cannot decide on.
fn tell_bars<'a>(listed: impl Iterator<Item = &'a Value>) {
    for item in listed.filter(|own| own.get("barred").is_some_and(Value::is_string)) {
        tell(format_args!("note: {}: {}", cell(item, "/id"), cell(item, "/obstacle")));
    }
}

fn with_arguments(request: &Value) -> Value {
    let pair = |own| format!("{}={}", cell(own, "/name"), cell(own, "/value"));
    let mut pairs = Vec::from_iter(items(request, "/summary").iter().map(pair));
    let omitted = request["summary_omits"].as_u64().filter(|count| *count > 0);
    pairs.extend(omitted.map(|count| format!("and {count} more")));
    with_columns(request, [("arguments", json!((!pairs.is_empty()).then(|| pairs.join(" "))))])
}

pub(super) async fn quarantine(api: &Api, command: Quarantine) -> Outcome {
    match command {
        Quarantine::List(filter) => {
            let columns = "id status upstream tool principal tenant bytes created_at expires_at";
            let all = list(api, "quarantine", json!(filter), columns, "Nothing is in quarantine.")
                .await?;
            tell_bars(items(&all, "/quarantine").iter());
        }
        Quarantine::Show { id } => {
            let held = api.get(&format!("/v1/quarantine/{id}")).await?;
            show(&held, || {
                fields(&held, &["declassified", "declassification", "own", "barred"]);
                if let Some(release) = held.get("declassification").filter(|own| !own.is_null()) {
                    say("Its latest declassification:");
                    fields(release, &[]);
                }
            });
        }
        Quarantine::Discard { id, reason } => {
            let held = api
                .call(Method::DELETE, &with_reason(format!("/v1/quarantine/{id}"), reason), &())
                .await?;
            show(&held, || say(format_args!("Result {id} is discarded.")));
        }
        Quarantine::Declassify { id, reason } => {
            let (path, body) =
                (format!("/v1/quarantine/{id}/declassify"), json!({ "reason": reason }));
            let held = api.call(Method::POST, &path, &body).await?;
            show(&held, || {
                let until = cell(&held, "/expires_at");
                say(format_args!(
                    "Result {id} is declassified. Its owner can fetch it until {until}."
                ))
            });
        }
    }
    Ok(())
}

//! The commands for tasks, revocations and signals.

use clap::Args;
use http::Method;
use serde_json::{Value, json};

use super::{
    Outcome,
    arguments::{Invalidate, Revocations, Revoke, Tasks},
    operator::{self, Api, Whose},
    replicas::warn_of_missing,
    terminal::{cell, fields, items, printable, say, show, table, tell},
};
use crate::{app::open, state::registry};

#[derive(Args, Default, serde::Serialize)]
pub(super) struct Filter {
    /// Only this principal's
    #[arg(long)]
    principal: Option<String>,
    /// Only this tenant's
    #[arg(long)]
    tenant: Option<String>,
    /// Only this agent's
    #[arg(long)]
    agent: Option<String>,
    /// Only those of this upstream
    #[arg(long)]
    upstream: Option<String>,
    /// Only those of this tool
    #[arg(long)]
    tool: Option<String>,
    /// Only those with this text in their id or in one of those names, in any case
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// Take each name as typed, even with white space at an end or an invisible character
    #[arg(long)]
    exact: bool,
    /// Which come first [default: oldest]
    #[arg(long, value_parser = ["oldest", "newest"])]
    order: Option<String>,
}

pub(super) async fn tasks(api: &Api, command: Tasks) -> Outcome {
    match command {
        Tasks::List(filter) => {
            let columns = "task status upstream tool principal tenant agent created_at status_at \
                           mode on_revoke";
            let filter = with_columns(&json!(filter), [("refresh", true.into())]);
            list_as(api, "tasks", filter, columns, "No tasks.", with_on_revoke).await?;
        }
        Tasks::Show { id } => {
            let task = api.get(&format!("/v1/tasks/{id}")).await?;
            say(format_args!("{task:#}"));
            warn(&task);
        }
        Tasks::Cancel { id } => {
            let task = api.call(Method::POST, &format!("/v1/tasks/{id}/cancel"), &()).await?;
            show(&task, || {
                say(format_args!(
                    "Task {id} is cancelled. The server's side: {}.",
                    cell(&task, "/cancel/server")
                ))
            });
        }
    }
    Ok(())
}

/// The API's `work`, "live" or "sealed", reads like a status. The table says what it means instead.
fn with_on_revoke(task: &Value) -> Value {
    let is_over = task["status"] != "working" && task["status"] != "input_required";
    let on_revoke =
        (!is_over).then(|| if task["work"] == "sealed" { "let finish" } else { "stop" });
    with_columns(task, [("on_revoke", json!(on_revoke))])
}

pub(super) fn with_columns<const N: usize>(row: &Value, more: [(&str, Value); N]) -> Value {
    let mut row = row.as_object().cloned().unwrap_or_default();
    row.extend(more.map(|(name, value)| (name.to_owned(), value)));
    row.into()
}

pub(super) fn with_reason(path: String, reason: Option<String>) -> String {
    format!("{path}?{}", operator::query(&json!({ "reason": reason })))
}

pub(super) async fn revoke(api: &Api, revocation: Revoke) -> Outcome {
    if revocation.preview {
        let answer = api.call(Method::POST, "/v1/revocations/preview", &revocation).await?;
        report(
            &answer,
            "/would_stop",
            "Nothing is revoked. Without --preview, the result would be:",
        );
        return Ok(());
    }
    let revoked = api.call(Method::POST, "/v1/revocations", &revocation).await?;
    let id = cell(&revoked, "/id");
    let state = effect(api);
    report(
        &revoked,
        "/stopped",
        &format!("Revocation {id} {state}. To undo it: leasegate revocations lift {id}"),
    );
    Ok(())
}

/// In the wrong folder, a command succeeds at a stopped gateway and cuts nobody off. So this also
/// names the gateways that do run.
pub(super) fn effect(api: &Api) -> &'static str {
    if !api.is_stopped() {
        return "is in force";
    }
    for config in registry::running_configs() {
        let way = config.map_or_else(
            || "has no config; to reach it, run this command in its folder".into(),
            |file| format!("is reached with --config {}", file.display()),
        );
        tell(format_args!("warning: this does not affect the running gateway that {way}"));
    }
    "is stored, but this gateway is not running; it applies when the gateway starts"
}

pub(super) async fn revocations(api: &Api, command: Revocations) -> Outcome {
    match command {
        Revocations::List => {
            let columns = "id kind subject/issuer subject/principal subject/tenant subject/agent \
                           subject/session resource min_revision created_at created_by reason";
            let none =
                "No revocations are in force. Logins that a signal has ended are not listed.";
            list(api, "revocations", Value::Null, columns, none).await?;
        }
        Revocations::Lift { id, reason } => {
            let lifted = api
                .call(Method::DELETE, &with_reason(format!("/v1/revocations/{id}"), reason), &())
                .await?;
            show(&lifted, || {
                say(format_args!("Revocation {id} is lifted. What it cancelled stays cancelled."))
            });
        }
    }
    Ok(())
}

pub(super) async fn invalidate(api: &Api, what: Invalidate) -> Outcome {
    let done = api.call(Method::POST, "/v1/invalidations", &what).await?;
    let (id, state) = (cell(&done, "/id"), effect(api));
    show(&done, || say(format_args!("Invalidation {id} {state}. The matching leases have ended.")));
    warn(&done);
    Ok(())
}

/// A config that is too broken to name its state folder still goes to its gateway, so that the
/// gateway's log records the failed reload.
pub(super) async fn reload(whose: Whose<'_>) -> Outcome {
    if let Whose::Config(Some(file)) = whose
        && let Err(error) = open::own_settings(Some(file))
    {
        return match operator::started_from(file).await {
            Some(api) => ask_to_reload(&api).await,
            None => Err(format!("{error}. No gateway was asked to reload").into()),
        };
    }
    operator::with(whose, ask_to_reload).await
}

async fn ask_to_reload(api: &Api) -> Outcome {
    let done = api.call(Method::POST, "/v1/reload", &Value::Null).await?;
    show(&done, || say("Reloaded. Every lease has ended; open calls and streams continue."));
    Ok(())
}

pub(super) async fn whoami(api: &Api) -> Outcome {
    let me = api.get("/v1/me").await?;
    show(&me, || fields(&me, &[]));
    Ok(())
}

pub(super) async fn signals(api: &Api) -> Outcome {
    let columns = "issuer transmitter delivery stream verified_at last_event_at accepted unread";
    let answer = list(api, "signals", Value::Null, columns, "No issuer has `signals`.").await?;
    for row in items(&answer, "/signals").iter().filter(|row| cell(row, "/last_problem") != "-") {
        let [from, at, problem] =
            ["/transmitter", "/last_problem_at", "/last_problem"].map(|key| cell(row, key));
        tell(format_args!("warning: {from}, at {at}: {problem}"));
    }
    Ok(())
}

/// Prints `/v1/NAME`, and returns it.
pub(super) async fn list(
    api: &Api,
    name: &str,
    filter: Value,
    columns: &str,
    none: &str,
) -> Result<Value, crate::client::BoxError> {
    list_as(api, name, filter, columns, none, Value::clone).await
}

/// The same, where `row` adds the columns that the API's items lack.
pub(super) async fn list_as(
    api: &Api,
    name: &str,
    filter: Value,
    columns: &str,
    none: &str,
    row: impl Fn(&Value) -> Value,
) -> Result<Value, crate::client::BoxError> {
    let all = api.list(name, &filter).await?;
    // A table has one line for each item, so a reason's line breaks become spaces.
    let in_one_line = |item: &Value| {
        let reason = item["reason"].as_str().map(|own| Vec::from_iter(own.lines()).join(" "));
        with_columns(&row(item), [("reason", json!(reason))])
    };
    show(&all, || {
        let rows = Vec::from_iter(items(&all, &format!("/{name}")).iter().map(in_one_line));
        table(&rows, &Vec::from_iter(columns.split(' ')), none)
    });
    warn(&all);
    Ok(all)
}

pub(super) fn report(answer: &Value, counts: &str, headline: &str) {
    show(answer, || {
        say(headline);
        for (label, key) in [
            ("streams closed", "streams_closed"),
            ("calls cancelled", "calls_cancelled"),
            ("tasks cancelled", "tasks_cancelled"),
            ("cancels not yet delivered to the server", "cancels_owed"),
            ("sealed tasks that may finish, with their results withheld", "sealed_tasks"),
        ] {
            if let Some(own) = answer.pointer(&format!("{counts}/{key}")) {
                let count = own.as_u64().unwrap_or(items(own, "").len() as u64);
                say(format_args!("  {label}: {count}"));
            }
        }
    });
    warn(answer);
}

pub(super) fn warn(answer: &Value) {
    let warnings = items(answer, "/warnings").iter().chain(items(answer, "/gaps"));
    for warning in warnings.filter_map(Value::as_str) {
        tell(format_args!("warning: {}", printable(warning)));
    }
    warn_of_missing(answer);
}

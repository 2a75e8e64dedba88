//! The commands for keys, tasks, revocations, signals and upstreams.

use http::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Outcome,
    arguments::{Invalidate, Keys, Revocations, Revoke, Tasks},
    operator::{self, Api, Whose},
    terminal::{cell, fields, items, say, show, table, tell},
};
use crate::{app::open, lease::Status, state::registry};

pub(super) async fn keys(api: &Api, command: Keys) -> Outcome {
    match command {
        Keys::Create(key) => {
            let made = api.call(Method::POST, "/v1/keys", &key).await?;
            // The key alone goes to standard output, so that a script can take it.
            tell(format_args!(
                "Created the key with id {}. Keep the key, because it is not shown again.",
                cell(&made, "/id")
            ));
            show(&made, || say(cell(&made, "/key")));
            if cell(&made, "/status") == "revoked" {
                tell(
                    "warning: this key will be refused, because a revocation matches it; see \
                     `leasegate revocations list`",
                );
            }
        }
        Keys::List => {
            let columns = "id status principal tenant agent purpose groups expires_at";
            let none = "No keys. `leasegate keys create --principal NAME` makes one.";
            list(api, "keys", Value::Null, columns, none).await?;
        }
        Keys::Revoke { id } => {
            // It may be the key itself, which must not be repeated.
            let id: uuid::Uuid =
                id.parse().map_err(|_| "give the key's id, from `leasegate keys list`")?;
            let revoked = api.call(Method::DELETE, &format!("/v1/keys/{id}"), &()).await?;
            report(&revoked, "/stopped", &format!("Key {id} is revoked."));
        }
    }
    Ok(())
}

pub(super) async fn tasks(api: &Api, command: Tasks) -> Outcome {
    match command {
        Tasks::List(filter) => {
            let all = api.list("tasks", &json!(filter)).await?;
            let columns =
                "task status upstream tool principal tenant agent created_at mode on_revoke";
            show(&all, || {
                let rows = Vec::from_iter(items(&all, "/tasks").iter().map(with_on_revoke));
                table(&rows, &Vec::from_iter(columns.split(' ')), "No tasks.");
            });
        }
        Tasks::Show { id } => say(format_args!("{:#}", api.get(&format!("/v1/tasks/{id}")).await?)),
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
    let is_over = Status::deserialize(&task["status"]).is_ok_and(Status::is_final);
    let on_revoke =
        (!is_over).then(|| if task["work"] == "sealed" { "let finish" } else { "stop" });
    let mut row = task.as_object().cloned().unwrap_or_default();
    row.insert("on_revoke".into(), json!(on_revoke));
    row.into()
}

pub(super) async fn revoke(api: &Api, Revoke { subject, preview }: Revoke) -> Outcome {
    if preview {
        let answer = api.call(Method::POST, "/v1/revocations/preview", &subject).await?;
        report(
            &answer,
            "/would_stop",
            "Nothing is revoked. Without --preview, the result would be:",
        );
        return Ok(());
    }
    let revoked = api.call(Method::POST, "/v1/revocations", &subject).await?;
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
fn effect(api: &Api) -> &'static str {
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
                           subject/session resource min_revision created_at";
            let none =
                "No revocations are in force. Logins that a signal has ended are not listed.";
            list(api, "revocations", Value::Null, columns, none).await?;
        }
        Revocations::Lift { id } => {
            let lifted = api.call(Method::DELETE, &format!("/v1/revocations/{id}"), &()).await?;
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

pub(super) async fn upstreams(api: &Api) -> Outcome {
    let columns =
        "name transport mode status calls streams last_answer_at last_failure_at last_failure";
    list(api, "upstreams", Value::Null, columns, "No upstream serves your tenant.").await.map(drop)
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
    let all = api.list(name, &filter).await?;
    show(&all, || {
        table(items(&all, &format!("/{name}")), &Vec::from_iter(columns.split(' ')), none)
    });
    Ok(all)
}

fn report(answer: &Value, counts: &str, headline: &str) {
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

fn warn(answer: &Value) {
    for warning in items(answer, "/warnings").iter().filter_map(Value::as_str) {
        tell(format_args!("warning: {warning}"));
    }
}

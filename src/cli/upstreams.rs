//! `leasegate upstreams`: their status, and draining one for an upgrade.

use std::time::Duration;

use clap::Subcommand;
use http::Method;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    Outcome,
    manage::{list_as, with_columns},
    operator::Api,
    replicas::warn_of_missing,
    terminal::{cell, items, printable, say, show, spinner, tell},
};
use crate::client::BoxError;

const LOOK_EVERY: Duration = Duration::from_millis(500);

#[derive(Subcommand)]
pub(super) enum Upstreams {
    /// Show each upstream's mode and status at every replica, and since when it fails. This is the default
    List,
    /// Refuse new calls and sessions for one upstream, while its running work finishes
    Drain {
        /// The upstream's name
        name: String,
        /// Wait until nothing is left, and exit with status 1 if that takes longer than --timeout
        #[arg(long)]
        wait: bool,
        /// How long to wait. The upstream goes on draining after that
        #[arg(long, requires = "wait", default_value = "15m", value_parser = humantime::parse_duration)]
        timeout: Duration,
        /// Your reason, which is recorded in the receipt
        #[arg(long)]
        reason: Option<String>,
    },
    /// End an upstream's drain
    Resume {
        /// The upstream's name
        name: String,
        /// Your reason, which is recorded in the receipt
        #[arg(long)]
        reason: Option<String>,
    },
}

pub(super) async fn run(api: &Api, command: Option<Upstreams>) -> Outcome {
    match command.unwrap_or(Upstreams::List) {
        Upstreams::List => list(api).await,
        Upstreams::Drain { name, wait, timeout, reason } => {
            let body = json!({ "name": name, "reason": reason });
            let mut answer = api.call(Method::POST, "/v1/upstreams/drain", &body).await?;
            // Without a gateway nothing finishes, and waiting would keep one from starting.
            if wait && !api.is_stopped() {
                answer = await_drained(api, &name, answer, timeout).await?;
            }
            show(&answer, || say(progress(&name, &answer)));
            warn(&name, &answer);
            warn_of_missing(&answer);
            match &*cell(&answer, "/drain/state") {
                "draining" if wait => Err(format!(
                    "{name} is not drained yet, and goes on draining; `leasegate running list` and \
                     `leasegate tasks list` show its work"
                )
                .into()),
                "-" => Err(format!("someone has resumed {name}, or removed it").into()),
                _ => Ok(()),
            }
        }
        Upstreams::Resume { name, reason } => {
            let body = json!({ "name": name, "reason": reason });
            let answer = api.call(Method::POST, "/v1/upstreams/resume", &body).await?;
            show(&answer, || say(progress(&name, &answer)));
            warn_of_missing(&answer);
            Ok(())
        }
    }
}

async fn list(api: &Api) -> Outcome {
    let columns = "name transport mode status running_calls open_streams last_answer_at \
                   failing_since failing_at last_failure_at last_failure drain";
    let headed = |upstream: &Value| {
        let more =
            [("running_calls", "/calls"), ("open_streams", "/streams"), ("drain", "/drain/state")];
        with_columns(upstream, more.map(|(heading, key)| (heading, cell(upstream, key).into())))
    };
    let none = "No upstream serves your tenant.";
    let all = list_as(api, "upstreams", Value::Null, columns, none, headed).await?;
    for upstream in items(&all, "/upstreams").iter().filter(|own| cell(own, "/drain") != "-") {
        let name = cell(upstream, "/name");
        tell(progress(&name, upstream));
        warn(&name, upstream);
    }
    Ok(())
}

/// Returns the latest answer, in the form of the first.
async fn await_drained(
    api: &Api,
    name: &str,
    mut answer: Value,
    time: Duration,
) -> Result<Value, BoxError> {
    let (began, waiting) = (Instant::now(), spinner("draining"));
    while cell(&answer, "/drain/state") == "draining" && began.elapsed() < time {
        waiting.set_message(format!("left: {}", left(&answer)));
        sleep(LOOK_EVERY.min(time.saturating_sub(began.elapsed()))).await;
        let all = api.get("/v1/upstreams").await?;
        let own = items(&all, "/upstreams").iter().find(|own| cell(own, "/name") == name);
        let drain = own.and_then(|own| own.get("drain"));
        answer = json!({ "name": name, "drain": drain, "replicas": all.get("replicas") });
    }
    Ok(answer)
}

fn progress(name: &str, answer: &Value) -> String {
    match &*cell(answer, "/drain/state") {
        "draining" => format!("{name} is draining. Left: {}.", left(answer)),
        "drained" => {
            format!("{name} is drained. `leasegate upstreams resume {name}` opens it again.")
        }
        _ => format!("{name} takes calls."),
    }
}

fn left(answer: &Value) -> String {
    let count = |kind| format!("{kind} {}", cell(answer, &format!("/drain/left/{kind}")));
    ["calls", "rounds", "tasks", "processes"].map(count).join(", ")
}

fn warn(name: &str, answer: &Value) {
    for gap in items(answer, "/drain/gaps").iter().filter_map(Value::as_str) {
        tell(format_args!("warning: {}", printable(gap)));
    }
    if let Some(count @ 1..) = answer.pointer("/drain/unkept_results").and_then(Value::as_u64) {
        tell(format_args!(
            "warning: the gateway could not keep the results of {count} of {name}'s finished \
             tasks, so they last only if the server keeps them"
        ));
    }
}

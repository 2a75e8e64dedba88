//! `leasegate running`.

use clap::{Args, Subcommand};
use http::Method;
use serde_json::json;
use uuid::Uuid;

use super::{
    Outcome,
    manage::{Filter, list},
    operator::Api,
    terminal::{cell, say, show},
};

#[derive(Subcommand)]
pub(super) enum Running {
    /// List the calls, streams, MCP sessions and stdio processes of every replica. This is the default
    List(RunningFilter),
    /// End a call, a stream, a session or a process. Its caller is not revoked
    End {
        /// The id, from `leasegate running list`
        id: Uuid,
        /// Your reason, which is recorded in the receipt
        #[arg(long)]
        reason: Option<String>,
    },
}

#[derive(Args, Default, serde::Serialize)]
pub(super) struct RunningFilter {
    /// Only the items of this kind
    #[arg(long, value_parser = ["call", "stream", "session", "process"])]
    kind: Option<String>,
    #[command(flatten)]
    #[serde(flatten)]
    filter: Filter,
}

pub(super) async fn run(api: &Api, command: Option<Running>) -> Outcome {
    match command.unwrap_or(Running::List(RunningFilter::default())) {
        Running::List(filter) => {
            let columns =
                "id kind replica upstream method tool principal tenant agent started_at pid";
            list(api, "running", json!(filter), columns, "Nothing is running.").await?;
        }
        Running::End { id, reason } => {
            let (path, body) = (format!("/v1/running/{id}/end"), json!({ "reason": reason }));
            let ended = api.call(Method::POST, &path, &body).await?;
            show(&ended, || say(format_args!("The {} {id} has ended.", cell(&ended, "/kind"))));
        }
    }
    Ok(())
}

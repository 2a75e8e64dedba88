//! `leasegate receipts search` and `explain`.

use std::{
    io::{self, Write, stdout},
    time::Duration,
};

use clap::{Args, ValueEnum};
use serde::Serialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{
    Outcome,
    operator::Api,
    period::Period,
    replicas::warn_of_missing,
    terminal::{
        AS_JSON, advance_to, cell, fields, items, printable, progress_bar, say, show, table, tell,
    },
};
use crate::spreadsheet;

const PAGE_LENGTH: usize = 1000;
const COLUMNS: &str = "time id type verdict would_be event cause upstream method tool facts/checkpoint \
    execution task about grant policy replica seq";
const HASHES: &str = "subjects/principal subjects/tenant subjects/agent resources operator";
const NAMES: &str = "revealed/issuer revealed/principal revealed/tenant revealed/agent revealed/purpose \
    revealed/session revealed/resources revealed/operator revealed/approved_by revealed/reason";
const ENDINGS: &str = "outcome duration_ms repeats step folded/polls folded/rechecks folded/refusals \
    list/items list/denied";
const MORE_NAMES: &str = "revealed/facts revealed/rules revealed/approved_at revealed/denied_by \
    revealed/denied_at revealed/details";

#[derive(Args, Serialize)]
pub(super) struct Search {
    /// The name of a user or a service
    #[arg(long)]
    principal: Option<String>,
    /// The name of a tenant
    #[arg(long)]
    tenant: Option<String>,
    /// The name of an agent that acts for a user
    #[arg(long)]
    agent: Option<String>,
    /// The id of a login session or of a key
    #[arg(long)]
    session: Option<String>,
    /// Only this operator's actions
    #[arg(long)]
    operator: Option<String>,
    /// A resource as CLASS:ID, written as policy saw it, such as document:payroll
    #[arg(long, value_parser = resource)]
    resource: Option<String>,
    /// An upstream's name
    #[arg(long)]
    upstream: Option<String>,
    /// An MCP method, such as tools/call
    #[arg(long)]
    method: Option<String>,
    /// A tool's name
    #[arg(long)]
    tool: Option<String>,
    /// The id of a task, a call, an approval or a revocation
    #[arg(long, value_name = "ID")]
    task: Option<Uuid>,
    /// Only decisions with this verdict
    #[arg(long, value_parser = ["allow", "deny", "retry", "cancel", "quarantine", "pending"])]
    verdict: Option<String>,
    /// Only calls that ended this way
    #[arg(long, value_parser = ["succeeded", "failed", "input_required", "withheld", "cancelled", "refused", "pending", "running", "unknown"])]
    outcome: Option<String>,
    /// Only events of this kind, such as approved or revoked
    #[arg(long)]
    event: Option<String>,
    /// Only calls that observe mode allowed and policy would have refused
    #[arg(long)]
    would_refuse: bool,
    #[command(flatten)]
    #[serde(flatten)]
    period: Period,
    /// Show the callers, resources, facts, approvers and rules. This is recorded in a receipt
    #[arg(long)]
    reveal: bool,
    /// Take each name as typed, even with white space at an end or an invisible character
    #[arg(long)]
    exact: bool,
    /// What a row stands for [default: calls in a table without --task, or else receipts]
    #[arg(long, value_parser = ["calls", "receipts"])]
    #[serde(skip)]
    rows: Option<String>,
    /// Search every replica, or only the one that answers
    #[arg(long, value_parser = ["fleet", "replica"], default_value = "fleet")]
    scope: String,
    /// List the newest receipts first
    #[arg(long)]
    #[serde(skip)]
    newest: bool,
    /// List at most this many rows
    #[arg(long, value_name = "COUNT")]
    #[serde(skip)]
    limit: Option<std::num::NonZeroUsize>,
    /// The output format [default: table, or jsonl with --json]
    #[arg(long, ignore_case = true)]
    #[serde(skip)]
    format: Option<Format>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Table,
    Jsonl,
    Csv,
}

pub(super) async fn search(api: &Api, search: &Search) -> Outcome {
    let (mut filter, mut left) = (json!(search), search.limit.map_or(usize::MAX, Into::into));
    let format = search.format.unwrap_or(if AS_JSON.get().is_some() {
        Format::Jsonl
    } else {
        Format::Table
    });
    let usual = if format == Format::Table && search.task.is_none() { "calls" } else { "receipts" };
    let rows_are = search.rows.as_deref().unwrap_or(usual);
    let more = [
        ("limit", json!(left.min(PAGE_LENGTH))),
        ("order", json!(search.newest.then_some("newest"))),
        ("rows", json!(rows_are)),
    ];
    if let Some(filter) = filter.as_object_mut() {
        filter.extend(more.map(|(name, value)| (name.into(), value)));
    }
    let columns: &[_] = if search.reveal {
        &[COLUMNS, NAMES, ENDINGS, MORE_NAMES]
    } else {
        &[COLUMNS, HASHES, ENDINGS]
    };
    let columns: Vec<_> = columns.iter().flat_map(|own| own.split(' ')).collect();
    let (bar, mut csv, mut found) = (progress_bar(), csv::Writer::from_writer(stdout()), 0);
    if format == Format::Csv {
        csv.write_record(columns.iter().map(|column| column.rsplit('/').next().unwrap_or(column)))?;
    }
    let mut coverage = Value::Null;
    let print = |page: &Value| {
        coverage = json!({ "replicas": page.get("replicas"), "complete_since": page.get("complete_since") });
        let rows = items(page, "/receipts");
        let rows = rows.get(..left).unwrap_or(rows);
        (left, found) = (left - rows.len(), found + rows.len());
        let written = bar.suspend(|| match format {
            Format::Table if rows.is_empty() => Ok(()),
            Format::Table => {
                print_table(rows, search.reveal, rows_are == "calls");
                stdout().flush()
            }
            Format::Jsonl => rows.iter().try_for_each(|row| writeln!(stdout(), "{row}")),
            Format::Csv => {
                let record = |row| spreadsheet::record(row, &columns);
                rows.iter().try_for_each(|row| csv.write_record(record(row))).map_err(|error| {
                    match error.into_kind() {
                        csv::ErrorKind::Io(error) => error,
                        other => io::Error::other(format!("{other:?}")),
                    }
                })?;
                csv.flush()
            }
        });
        advance_to(&bar, page);
        // An export that is cut short by a full disk must not pass for a whole one.
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
            written => Ok(written.map(|()| left > 0)?),
        }
    };
    api.pages("/v1/receipts", &filter, print).await?;
    drop(bar);
    if found == 0 {
        tell(
            "No receipt matches. Write names as policy saw them: paths fully resolved, and ids in \
             lower case if the config says so.",
        );
    }
    warn_of_missing(&coverage);
    Ok(())
}

pub(super) async fn explain(api: &Api, id: Uuid, reveal: bool) -> Outcome {
    let receipt = api.get(&format!("/v1/receipts/{id}?reveal={reveal}")).await?;
    show(&receipt, || {
        items(&receipt, "/explanation").iter().for_each(|sentence| say(cell(sentence, "")));
        for rule in items(&receipt, "/rules") {
            let [file, line, effect] = ["/file", "/line", "/effect"].map(|key| cell(rule, key));
            say(format_args!("\n{file}:{line} ({effect}), as it was then:"));
            let text = rule.get("text").and_then(Value::as_str).unwrap_or_default();
            if text.is_empty() {
                say("    (An operator of one tenant is not shown a rule's text.)");
            }
            text.lines().for_each(|line| {
                say(format_args!("    {}", printable(&line.replace('\t', "    "))))
            });
        }
        say("");
        fields(
            &receipt,
            &["explanation", "rules", "revealed", "subjects", "resources", "operator", "replicas"],
        );
        match receipt.get("revealed") {
            Some(Value::Null) => say("Its names have been erased."),
            Some(names) => fields(names, &[]),
            None => {}
        }
    });
    warn_of_missing(&receipt);
    Ok(())
}

fn print_table(rows: &[Value], reveal: bool, folds: bool) {
    let rows = Vec::from_iter(rows.iter().map(|row| short(row, folds)));
    let names = ["names/principal", "names/tenant", "names/agent", "names/resources"];
    // Most searches have no use for these.
    let has = |column: &&str| {
        rows.iter().any(|row| row.pointer(&format!("/{column}")).is_some_and(|own| !own.is_null()))
    };
    let story = ["checkpoint", "outcome", "took", "also"].into_iter().filter(has);
    let grounds =
        "names/facts names/rules names/operator names/approved_by names/denied_by names/reason";
    let columns = (["time", "id", "verdict", "upstream", "what"].into_iter().chain(story))
        .chain(names.into_iter().filter(|_| reveal))
        .chain(grounds.split(' ').filter(has));
    table(&rows, &Vec::from_iter(columns), "");
}

/// A row in a table's words.
fn short(row: &Value, folds: bool) -> Value {
    let verdict = match row.get("would_be") {
        Some(_) => format!("allow, would be {}", cell(row, "/would_be")),
        None => cell(row.get("verdict").or(row.get("event")).unwrap_or(row), ""),
    };
    // In version 1, each item of a list has a receipt that names its tool.
    let is_list = cell(row, "/method").ends_with("/list");
    let what = row.get("tool").filter(|_| !is_list).or(row.get("method")).or(row.get("cause"));
    let counts = [
        ("/repeats", "repeats"),
        ("/list/items", "items"),
        ("/list/denied", "hidden"),
        ("/folded/polls", "polls"),
        ("/folded/rechecks", "rechecks"),
        ("/folded/refusals", "refusals"),
    ];
    let counts = counts.into_iter().filter(|(at, _)| folds || !at.starts_with("/folded"));
    let also = counts.filter_map(|(at, noun)| {
        let count = row.pointer(at)?.as_u64().filter(|count| *count > 0)?;
        Some(format!("{count} {}", if count == 1 { noun.trim_end_matches('s') } else { noun }))
    });
    let also =
        also.chain(row.pointer("/folded/is_partial").filter(|_| folds).map(|_| "more".into()));
    let took = row.get("duration_ms").and_then(Value::as_u64).map(|ms| match ms {
        ..10_000 => format!("{ms} ms"),
        _ => humantime::format_duration(Duration::from_secs(ms / 1000)).to_string(),
    });
    json!({
        "time": row.get("time"),
        "id": row.get("id"),
        "verdict": verdict,
        "upstream": row.get("upstream"),
        "what": what,
        "checkpoint": row.pointer("/facts/checkpoint").filter(|_| !folds),
        "outcome": row.get("outcome"),
        "took": took,
        "also": Some(Vec::from_iter(also).join(", ")).filter(|words| !words.is_empty()),
        "names": row.get("revealed"),
    })
}

pub(super) fn resource(text: &str) -> Result<String, &'static str> {
    match text.split_once(':') {
        Some((_, "")) => Ok(text.trim_end_matches(':').into()),
        Some(_) => Ok(text.into()),
        None => {
            Err("write CLASS:ID, such as document:payroll, or CLASS: for calls about a whole class")
        }
    }
}

//! `leasegate receipts search` and `explain`.

use std::io::{self, Write, stdout};

use clap::{Args, ValueEnum};
use serde::Serialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{
    Outcome,
    operator::Api,
    period::Period,
    replicas::warn_of_missing,
    spreadsheet,
    terminal::{
        AS_JSON, advance, cell, fields, items, printable, progress_bar, say, show, table, tell,
    },
};

const PAGE_LENGTH: usize = 1000;
const COLUMNS: &str = "time id type verdict would_be event cause upstream method tool facts/checkpoint \
    execution task about grant policy replica seq";
const HASHES: &str = "subjects/principal subjects/tenant subjects/agent resources operator";
const NAMES: &str = "revealed/issuer revealed/principal revealed/tenant revealed/agent revealed/purpose \
    revealed/session revealed/resources revealed/operator revealed/approved_by revealed/reason";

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
    /// A tool's name
    #[arg(long)]
    tool: Option<String>,
    /// The id of a task, a call, an approval or a revocation
    #[arg(long, value_name = "ID")]
    task: Option<Uuid>,
    /// Only decisions with this verdict
    #[arg(long, value_parser = ["allow", "deny", "retry", "cancel", "quarantine", "pending"])]
    verdict: Option<String>,
    /// Only events of this kind, such as approved or revoked
    #[arg(long)]
    event: Option<String>,
    /// Only calls that observe mode allowed and policy would have refused
    #[arg(long)]
    would_refuse: bool,
    #[command(flatten)]
    #[serde(flatten)]
    period: Period,
    /// Show the names of callers, resources and approvers. This is recorded in a receipt
    #[arg(long)]
    reveal: bool,
    /// List the newest receipts first
    #[arg(long)]
    #[serde(skip)]
    newest: bool,
    /// List at most this many receipts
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
    let more = [
        ("limit", json!(left.min(PAGE_LENGTH))),
        ("order", json!(search.newest.then_some("newest"))),
    ];
    if let Some(filter) = filter.as_object_mut() {
        filter.extend(more.map(|(name, value)| (name.into(), value)));
    }
    let format = search.format.unwrap_or(if AS_JSON.get().is_some() {
        Format::Jsonl
    } else {
        Format::Table
    });
    let columns = [COLUMNS, if search.reveal { NAMES } else { HASHES }];
    let columns: Vec<_> = columns.iter().flat_map(|own| own.split(' ')).collect();
    let (bar, mut csv, mut found) = (progress_bar(), csv::Writer::from_writer(stdout()), 0);
    if format == Format::Csv {
        csv.write_record(columns.iter().map(|column| column.rsplit('/').next().unwrap_or(column)))?;
    }
    let print = |page: &Value| {
        warn_of_missing(page);
        let rows = items(page, "/receipts");
        let rows = rows.get(..left).unwrap_or(rows);
        (left, found) = (left - rows.len(), found + rows.len());
        let written = bar.suspend(|| match format {
            Format::Table if rows.is_empty() => Ok(()),
            Format::Table => {
                print_table(rows, search.reveal);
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
        let [done, total] = ["/progress/done", "/progress/total"]
            .map(|at| page.pointer(at).and_then(Value::as_u64));
        advance(&bar, done.unwrap_or_default(), total.unwrap_or_default());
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
             lower case if the config says so. Each replica has only its own receipts.",
        );
    }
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
            text.lines().for_each(|line| {
                say(format_args!("    {}", printable(&line.replace('\t', "    "))))
            });
        }
        say("");
        fields(
            &receipt,
            &["explanation", "rules", "revealed", "subjects", "resources", "operator"],
        );
        match receipt.get("revealed") {
            Some(Value::Null) => say("Its names have been erased."),
            Some(names) => fields(names, &[]),
            None => {}
        }
    });
    Ok(())
}

fn print_table(rows: &[Value], reveal: bool) {
    let short = |row: &Value| {
        let outcome = match row.get("would_be") {
            Some(_) => format!("allow, would be {}", cell(row, "/would_be")),
            None => cell(row.get("verdict").or(row.get("event")).unwrap_or(row), ""),
        };
        let call = row.get("tool").or(row.get("method")).or(row.get("cause"));
        let names = row.get("revealed");
        let checkpoint = row.pointer("/facts/checkpoint");
        let [time, id, upstream] = ["time", "id", "upstream"].map(|key| row.get(key));
        json!({ "time": time, "id": id, "outcome": outcome, "upstream": upstream, "what": call, "names": names, "checkpoint": checkpoint })
    };
    let names = ["names/principal", "names/tenant", "names/agent", "names/resources"];
    // Most searches have no use for these.
    let has =
        |column: &&str| rows.iter().any(|row| short(row).pointer(&format!("/{column}")).is_some());
    let people = ["names/operator", "names/approved_by", "names/reason"].into_iter().filter(has);
    let columns = ["time", "id", "outcome", "upstream", "what", "checkpoint"]
        .into_iter()
        .chain(if reveal { names.to_vec() } else { Vec::new() })
        .chain(people);
    table(&Vec::from_iter(rows.iter().map(short)), &Vec::from_iter(columns), "");
}

fn resource(text: &str) -> Result<String, &'static str> {
    match text.split_once(':') {
        Some((_, "")) => Ok(text.trim_end_matches(':').into()),
        Some(_) => Ok(text.into()),
        None => {
            Err("write CLASS:ID, such as document:payroll, or CLASS: for calls about a whole class")
        }
    }
}

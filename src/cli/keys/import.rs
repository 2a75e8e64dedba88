//! `leasegate keys import`.

use std::{
    fs::{self, File},
    io::{self, Read, Write, stdin, stdout},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use base64::prelude::*;
use clap::Args;
use futures_util::{StreamExt, stream};
use http::Method;
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};

use super::consent;
use crate::{
    cli::{
        Outcome,
        manage::{warn, with_columns, with_reason},
        operator::Api,
        terminal::{AS_JSON, cell, items, show, table, tell},
    },
    client::BoxError,
    config::FileError,
};

const ROUTE: &str = "/v1/keys/import";
/// It is a byte more than the gateway takes, so that the gateway refuses a longer file.
const MAX_BYTES: u64 = (1 << 20) + 1;
const REVOKED_AT_ONCE: usize = 16;
const EXISTS: &str = "this file exists, and may hold keys; give --out a new file";

#[derive(Args, serde::Serialize)]
#[command(after_help = "\
The file's first row has the headings: principal, and any of tenant, agent, purpose, groups, scopes
and expires.

Examples:
  leasegate keys import people.csv --dry-run
  leasegate keys import people.csv --out keys.csv")]
pub(in crate::cli) struct Import {
    /// A CSV file with a row for each key, or - for standard input
    #[serde(skip)]
    file: PathBuf,
    /// Write the keys to this new file, which only you can read [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    #[serde(skip)]
    out: Option<PathBuf>,
    /// Check the file and list the keys, without making any
    #[arg(long)]
    dry_run: bool,
    /// Make the keys even if nothing knows some of their tenants or groups
    #[arg(long, short)]
    #[serde(rename = "confirm")]
    yes: bool,
    /// What to do with a row that already has a key [default: refuse]
    #[arg(long, value_parser = ["refuse", "skip", "add"])]
    existing: Option<String>,
    /// A column that is not to be read; repeat it for more
    #[arg(long = "ignore-column", value_name = "HEADING")]
    ignore_columns: Vec<String>,
    /// Whether the day or the month comes first in a date such as 03/04/2027
    #[arg(long, value_name = "ORDER", value_parser = ["dmy", "mdy"])]
    date_order: Option<String>,
}

pub(super) async fn run(api: &Api, import: Import) -> Outcome {
    let bytes = read(&import.file).map_err(|error| FileError::new(&import.file, error))?;
    if let Some(out) = import.out.as_ref().filter(|own| own.symlink_metadata().is_ok()) {
        return Err(FileError::new(out, EXISTS).into());
    }
    let request =
        with_columns(&json!(import), [("csv_base64", BASE64_STANDARD.encode(bytes).into())]);
    let trial =
        api.call(Method::POST, ROUTE, &with_columns(&request, [("dry_run", true.into())])).await?;
    report(&trial, &import)?;
    if import.dry_run {
        return Ok(());
    }
    let has_questions = !items(&trial, "/questions").is_empty();
    if has_questions
        && !import.yes
        && !(consent::can_ask() && consent::ask("Make the keys anyway?")?)
    {
        return Err(
            "no key was made, because these names may be mistyped; correct them, or add --yes"
                .into(),
        );
    }
    let request = with_columns(&request, [("confirm", (import.yes || has_questions).into())]);
    // From here on, Ctrl-C would leave keys that nobody has.
    let _interrupts = signal(SignalKind::interrupt())?;
    let out = import.out.as_deref();
    let file = out
        .map(|path| new_private(path).map_err(|error| FileError::new(path, error)))
        .transpose()?;
    let made = make(api, &request, file).await;
    if let Some(path) =
        out.filter(|_| !made.as_ref().is_ok_and(|own| !items(own, "/keys").is_empty()))
    {
        _ = fs::remove_file(path);
    }
    let mut made = made?;
    let count = items(&made, "/keys").len();
    let place = out.map(|path| format!(", in {}", path.display())).unwrap_or_default();
    tell(match count {
        0 => format!("Made no key.{}", skipped(&made)),
        _ => format!(
            "Made {}{place}.{} The keys are not shown again.",
            counted(count, "key"),
            skipped(&made)
        ),
    });
    if out.is_some() {
        forget_texts(&mut made);
        show(&made, || {});
    }
    Ok(())
}

/// Prints what a dry run has found, and fails if that is an error.
fn report(trial: &Value, import: &Import) -> Outcome {
    let errors = items(trial, "/errors");
    if import.dry_run || !errors.is_empty() {
        let columns =
            ["row", "principal", "tenant", "agent", "purpose", "groups", "scopes", "expires_at"];
        show(trial, || {
            if errors.is_empty() {
                table(items(trial, "/keys"), &columns, "No keys to make.");
            }
        });
    }
    warn(trial);
    for (list, word) in [("/questions", "warning"), ("/errors", "error")] {
        items(trial, list)
            .iter()
            .for_each(|own| tell(format_args!("{word}: {}", cell(own, "/message"))));
    }
    if !errors.is_empty() {
        return Err(FileError::new(
            &import.file,
            "no key was made; correct the file, and run this again",
        )
        .into());
    }
    if import.dry_run {
        let count = counted(items(trial, "/keys").len(), "key");
        tell(format_args!(
            "No key was made. Without --dry-run, this makes {count}.{}",
            skipped(trial)
        ));
    }
    Ok(())
}

/// Makes the keys and writes them. If they cannot be written, it revokes them.
async fn make(api: &Api, request: &Value, file: Option<File>) -> Result<Value, BoxError> {
    let made =
        api.call(Method::POST, ROUTE, request).await.map_err(|error| match error.to_string() {
            words if words.contains("did not answer: ") => format!(
                "{words}. It has made all of the keys or none, and nobody has their text. Run this \
             again; if the keys exist, add `--existing add`"
            ),
            words => words,
        })?;
    let Err(error) = write(&made, file) else { return Ok(made) };
    let revocations = items(&made, "/keys").iter().map(async |key| {
        let path = format!("/v1/keys/{}", cell(key, "/id"));
        let path = with_reason(path, Some("the import could not write its keys".into()));
        api.call(Method::DELETE, &path, &()).await.err().map(|_| cell(key, "/id"))
    });
    let left: Vec<_> = stream::iter(revocations).buffered(REVOKED_AT_ONCE).collect().await;
    let left = Vec::from_iter(left.into_iter().flatten());
    let outcome = match &*left {
        [] => "so they were revoked; run this again once that is mended".into(),
        ids => format!(
            "and these could not be revoked, so use `leasegate keys revoke`: {}",
            ids.join(" ")
        ),
    };
    Err(format!("the keys could not be written ({error}), {outcome}").into())
}

fn write(made: &Value, file: Option<File>) -> io::Result<()> {
    let csv = made
        .get("csv")
        .and_then(Value::as_str)
        .ok_or(io::Error::other("the answer has no keys"))?;
    let Some(mut file) = file else {
        let text = if AS_JSON.get().is_some() { format!("{made}\n") } else { csv.into() };
        return stdout().write_all(text.as_bytes()).and_then(|()| stdout().flush());
    };
    // Without the mark, Excel misreads what is not ASCII.
    let mark = if csv.is_ascii() { "" } else { "\u{feff}" };
    file.write_all([mark, csv].concat().as_bytes())?;
    file.sync_all()
}

fn read(file: &Path) -> io::Result<Vec<u8>> {
    let source: Box<dyn Read> =
        if file == Path::new("-") { Box::new(stdin()) } else { Box::new(File::open(file)?) };
    let mut bytes = Vec::new();
    source.take(MAX_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn new_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

/// With `--out`, the keys are in that file alone.
fn forget_texts(made: &mut Value) {
    made.get_mut("csv").map(Value::take);
    for key in made.get_mut("keys").and_then(Value::as_array_mut).into_iter().flatten() {
        key.get_mut("key").map(Value::take);
    }
}

fn skipped(answer: &Value) -> String {
    match items(answer, "/skipped").len() {
        0 => String::new(),
        count => format!(" {} already had a key.", counted(count, "row")),
    }
}

fn counted(count: usize, word: &str) -> String {
    format!("{count} {word}{}", if count == 1 { "" } else { "s" })
}

//! `leasegate receipts report`: a page and spreadsheets for an auditor, from the admin API alone.

mod findings;
mod gaps;
mod gather;
mod html;
mod page;
mod plots;
mod sheets;

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use clap::Args;
use serde_json::json;
use tempfile::TempDir;

use self::gather::{Report, Scope};
use super::{
    Outcome,
    operator::Api,
    period::Period,
    terminal::{printable, say, show, tell},
};
use crate::config::FileError;

const PAGE: &str = "report.html";

#[derive(Args)]
pub(super) struct Arguments {
    /// The folder to create, for report.html, calls.csv, usage.csv and events.csv
    #[arg(value_name = "FOLDER")]
    folder: PathBuf,
    #[command(flatten)]
    period: Period,
    /// Report on this tenant alone [default: all that you may see]
    #[arg(long)]
    tenant: Option<String>,
}

/// The files are written in a draft folder, which gets its name only when all of them are whole.
pub(super) async fn run(api: &Api, Arguments { folder, period, tenant }: Arguments) -> Outcome {
    let in_folder = |error: io::Error| FileError::new(&folder, error);
    if fs::symlink_metadata(&folder).is_ok() {
        return Err(FileError::new(&folder, "this exists already; name a new folder").into());
    }
    let scope = Scope::new(api, period, tenant).await?;
    let draft = draft_of(&folder).map_err(in_folder)?;
    let report = tokio::select! {
        report = Report::gather(api, scope, draft.path()) => report,
        _ = tokio::signal::ctrl_c() => Err("it was interrupted".into()),
    };
    let report = report.map_err(|error| format!("no report was written: {error}"))?;
    let missing = gaps::sentences(&report);
    crate::state::write_private(&draft.path().join(PAGE), &page::render(&report, &missing))
        .and_then(|()| fs::rename(draft.path(), &folder))
        .map_err(in_folder)?;
    _ = draft.keep();

    let (page, calls, events) = (folder.join(PAGE), report.call_rows, report.event_rows);
    let page = page.display().to_string();
    show(&json!({ "page": page, "calls": calls, "events": events, "missing": missing }), || {
        say(format_args!("Wrote {page}, and CSV files with {calls} requests and {events} events."));
        missing.iter().for_each(|gap| tell(format_args!("missing: {}", printable(gap))));
    });
    Ok(())
}

/// Only its owner can read it, since a report names people.
fn draft_of(folder: &Path) -> io::Result<TempDir> {
    use std::os::unix::fs::PermissionsExt;
    let folder = std::path::absolute(folder)?;
    tempfile::Builder::new()
        .prefix(".unfinished-report-")
        .permissions(fs::Permissions::from_mode(0o700))
        .tempdir_in(folder.parent().unwrap_or(&folder))
}

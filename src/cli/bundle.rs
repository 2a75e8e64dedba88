//! `leasegate receipts bundle`.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use clap::Args;
use http::Method;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Outcome,
    operator::Api,
    period::Period,
    replicas::warn_of_missing,
    terminal::{advance, cell, items, progress_bar, say, show, tell},
};
use crate::{client::BoxError, config::FileError, state};

#[derive(Args, Serialize)]
pub(super) struct Bundle {
    /// The folder to make, which must not exist
    #[arg(value_name = "DIR")]
    #[serde(skip)]
    folder: PathBuf,
    #[command(flatten)]
    #[serde(flatten)]
    period: Period,
    /// Only this tenant's receipts
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
}

pub(super) async fn bundle(api: &Api, arguments: &Bundle) -> Outcome {
    let (folder, fault) = (&arguments.folder, |error| FileError::new(&arguments.folder, error));
    if folder.symlink_metadata().is_ok() {
        return Err(FileError::new(folder, "this exists already; name a new folder").into());
    }
    // It gets its name once it is whole.
    let parent = std::path::absolute(folder).map_err(fault)?.with_file_name("");
    let draft = tempfile::Builder::new().prefix(".bundle-").tempdir_in(&parent).map_err(fault)?;
    let last = tokio::select! {
        last = download(api, json!(arguments), draft.path()) => last?,
        _ = tokio::signal::ctrl_c() => return Err("interrupted; no bundle was written".into()),
    };
    keep(draft.path(), folder, &parent).map_err(fault)?;

    let problems = items(&last, "/bundle/problems");
    let answer = json!({ "bundle": last.get("bundle"), "replicas": last.get("replicas") });
    show(&answer, || {
        let limits = items(&last, "/bundle/limits");
        limits.iter().for_each(|limit| say(format_args!("note: {}", cell(limit, ""))));
        say(format_args!(
            "Wrote {} receipts to {}. To verify it anywhere: leasegate receipts verify --bundle DIR \
             --public-key HEX",
            cell(&last, "/bundle/receipts"),
            folder.display(),
        ));
    });
    warn_of_missing(&last);
    problems.iter().for_each(|problem| tell(cell(problem, "")));
    if problems.is_empty() {
        Ok(())
    } else {
        Err("the receipts are not as the gateway wrote them, and the bundle says so".into())
    }
}

/// Returns the last page.
async fn download(api: &Api, mut request: Value, folder: &Path) -> Result<Value, BoxError> {
    let bar = progress_bar();
    loop {
        let page = api.call(Method::POST, "/v1/bundles", &request).await?;
        for piece in items(&page, "/files") {
            let text = piece.get("text").and_then(Value::as_str).unwrap_or_default();
            let path = file_in(folder, piece.get("name"))?;
            let file = state::private().append(true).create(true).open(&path);
            let written = file.and_then(|mut file| file.write_all(text.as_bytes()));
            written.map_err(|error| FileError::new(&path, error))?;
        }
        for name in items(&page, "/discard") {
            _ = fs::remove_file(file_in(folder, Some(name))?);
        }
        let bytes = |pointer| page.pointer(pointer).and_then(Value::as_u64).unwrap_or(0);
        advance(&bar, bytes("/progress/done"), bytes("/progress/total"));
        match page.get("next").filter(|next| !next.is_null()) {
            Some(next) => request = json!({ "after": next }),
            None if folder.join("manifest.json").exists() => return Ok(page),
            None => return Err("the admin port's answer is not a bundle".into()),
        }
    }
}

/// The name comes over the network, and must not lead out of `folder`.
fn file_in(folder: &Path, name: Option<&Value>) -> Result<PathBuf, BoxError> {
    let is_plain = |name: &&str| Path::new(name).file_name().is_some_and(|own| own == *name);
    let name = name.and_then(Value::as_str).filter(is_plain);
    Ok(folder.join(name.ok_or("the admin port named a file outside the bundle")?))
}

fn keep(draft: &Path, folder: &Path, parent: &Path) -> io::Result<()> {
    for entry in fs::read_dir(draft)? {
        File::open(entry?.path())?.sync_all()?;
    }
    File::open(draft)?.sync_all()?;
    fs::rename(draft, folder)?;
    File::open(parent)?.sync_all()
}

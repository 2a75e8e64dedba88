//! `leasegate receipts`. Verifying and replaying only read the files, so they need no gateway.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use clap::Subcommand;
use serde_json::json;
use uuid::Uuid;

use super::{
    Outcome,
    bundle::{self, Bundle},
    operator::{self, Reached, Whose},
    report,
    search::{self, Search},
    terminal::{advance, printable, progress_bar, say, show, tell},
    usage,
};
use crate::{
    app::open,
    client::BoxError,
    config::{FileError, PolicyFiles, Settings},
    policy::Compiled,
    receipts::{
        self, Changed, Journal, Report, Rival,
        bundle::{is_bundle, verify_bundle},
    },
    secret::Secret,
    state::StateDir,
};

#[derive(Subcommand)]
pub(super) enum Receipts {
    /// List the receipts that match every filter, or export them
    #[command(visible_alias = "export")]
    Search(Box<Search>),
    /// List the people who touched a resource, who approved that, and by which rules
    Who(usage::Who),
    /// Count the calls by person, tenant, agent, upstream, tool or day
    Usage(Box<usage::Usage>),
    /// Explain a receipt in plain words, with the policy rules behind it
    Explain {
        /// The receipt's id, from `leasegate receipts search` or an error's `data.receipt`
        id: Uuid,
        /// Show the names of the caller and the resources. This is recorded in a receipt
        #[arg(long)]
        reveal: bool,
    },
    /// Export the receipts of a period from every replica, to be verified with the public key alone
    Bundle(Bundle),
    /// Write a report on a period for an auditor: one HTML page with plots, and CSV files
    #[command(after_help = super::examples::REPORT)]
    Report(report::Arguments),
    /// Check that no receipt was edited, removed, reordered or cut off
    Verify {
        /// Verify this bundle, with no config or secret; repeat it for more
        #[arg(long = "bundle", value_name = "DIR", group = "copies", requires = "public_keys")]
        bundles: Vec<PathBuf>,
        /// Verify this copy of a `receipts` folder, with no config or secret; repeat it for more
        #[arg(long = "dir", value_name = "DIR", group = "copies", requires = "public_keys")]
        dirs: Vec<PathBuf>,
        /// A key from `leasegate receipts public-key`; repeat it for the keys of earlier secrets
        #[arg(long = "public-key", value_name = "HEX", requires = "copies", value_parser = public_key)]
        public_keys: Vec<[u8; 32]>,
    },
    /// Check that each recorded verdict follows from its facts and the archived policy
    Replay {
        /// Also list the verdicts that the policies in this folder would have changed
        #[arg(long, value_name = "DIR")]
        policy: Option<PathBuf>,
    },
    /// Print the keys with which an auditor verifies the receipts, the current one first
    PublicKey,
}

pub(super) async fn run(command: Receipts, file: Option<&Path>, whose: Whose<'_>) -> Outcome {
    match command {
        Receipts::Search(own) => {
            operator::with(whose, async |api| search::search(api, &own).await).await
        }
        Receipts::Who(own) => operator::with(whose, async |api| usage::who(api, &own).await).await,
        Receipts::Usage(own) => {
            operator::with(whose, async |api| usage::usage(api, *own).await).await
        }
        Receipts::Explain { id, reveal } => {
            operator::with(whose, async |api| search::explain(api, id, reveal).await).await
        }
        Receipts::Bundle(own) => {
            operator::with(whose, async |api| bundle::bundle(api, &own).await).await
        }
        Receipts::Report(own) => {
            operator::with(whose, async |api| report::run(api, own).await).await
        }
        Receipts::Verify { bundles, dirs, public_keys } if !public_keys.is_empty() => {
            // What a forger leaves in a bundle's folder must not decide how it is checked.
            let copies = dirs.into_iter().map(|folder| (is_bundle(&folder), folder));
            let folders = bundles.into_iter().map(|folder| (true, folder)).chain(copies);
            verify_copies(folders, &Vec::from_iter(public_keys.iter().map(Vec::from)))
        }
        _ if matches!(whose, Whose::Port(_)) => {
            Err("this command reads the state folder; run it on the gateway's machine, without \
                 --admin"
                .into())
        }
        Receipts::Verify { .. } => verify(&open::own_settings(file)?).await,
        Receipts::Replay { policy: None } => replay(&open::own_settings(file)?, None),
        Receipts::Replay { policy: Some(dir) } if !dir.is_dir() => {
            Err(format!("{}: give --policy a folder of .cedar files", dir.display()).into())
        }
        Receipts::Replay { policy: Some(dir) } => {
            // The config says which facts a policy may use.
            let settings = file.map_or_else(|| open::own_settings(None), Settings::load)?;
            let entities = settings.policy.files.as_ref().and_then(|own| own.entities.clone());
            let files = PolicyFiles {
                entities: if dir.join("entities.json").exists() { None } else { entities },
                dir,
            };
            replay(&settings, Some(&Compiled::load(&settings, Some(&files))?))
        }
        Receipts::PublicKey => {
            let secret = existing_secret(&open::own_settings(file)?)?;
            let keys: Vec<_> = secret.public_keys.iter().map(hex::encode).collect();
            show(&json!({ "public_keys": keys }), || keys.iter().for_each(say));
            Ok(())
        }
    }
}

async fn verify(settings: &Settings) -> Outcome {
    let (secret, folder) = (existing_secret(settings)?, StateDir(settings).receipts());
    let mut lost = None;
    let heads = match operator::reach(settings, &secret).await? {
        Reached::Store(store) => {
            let heads = Journal::stored_heads(&store).await?;
            lost = open::lost_revocations(settings, &secret, store).await?;
            heads
        }
        Reached::Gateway(api) => serde_json::from_value(
            api.get("/v1/receipts/heads").await?.get("heads").cloned().unwrap_or_default(),
        )?,
    };
    let bar = progress_bar();
    let report = receipts::verify(&folder, &secret.public_keys, &heads, &|done, total| {
        advance(&bar, done, total)
    });
    drop(bar);
    let mut report = report.map_err(|error| FileError::new(&folder, error))?;
    report.problems.extend(lost);
    conclude(&report, "receipts verified")
}

/// Each folder comes with whether it is a bundle. Otherwise it is a copy of segments.
fn verify_copies(folders: impl Iterator<Item = (bool, PathBuf)>, keys: &[Vec<u8>]) -> Outcome {
    let mut all = Report::default();
    for (is_bundle, folder) in folders {
        let (bar, folder) = (progress_bar(), &folder);
        let verify = if is_bundle { verify_bundle } else { receipts::verify_copy };
        let report = verify(folder, keys, &|done, total| advance(&bar, done, total));
        let report = report.map_err(|error| FileError::new(folder, error))?;
        if report.signed.is_empty() && !is_bundle {
            let remedy = "this folder has no receipt files; name a bundle, or a `receipts` folder";
            return Err(FileError::new(folder, remedy).into());
        }
        all.receipts += report.receipts;
        all.signed.extend(report.signed);
        all.missing.extend(report.missing);
        all.problems.extend(report.problems);
        all.notes.extend(report.notes);
    }
    match &*printable(&all.missing.join(", ")) {
        "" => conclude(&all, "receipts verified"),
        names => {
            conclude(&all, &format!("receipts verified. The bundle is not whole: it lacks {names}"))
        }
    }
}

fn replay(settings: &Settings, rival: Option<&Compiled>) -> Outcome {
    let (secret, folder) = (existing_secret(settings)?, StateDir(settings).receipts());
    let (bar, mut changes, mut unknown) = (progress_bar(), 0u64, 0u64);
    let mut list = |changed: Changed<'_>| {
        let Changed { id, time, upstream, method, tool, was, would_be, unrecorded } = changed;
        *if would_be.is_some() { &mut changes } else { &mut unknown } += 1;
        let (was, tool) = (was.as_str(), printable(tool.unwrap_or_default()));
        let (would_be, why) = match would_be {
            Some(verdict) => (verdict.as_str(), String::new()),
            None => ("unknown", format!("  (not recorded: {})", unrecorded.join(", "))),
        };
        let line = || {
            say(format_args!("{time}  {id}  {was} -> {would_be}  {upstream} {method} {tool}{why}"))
        };
        bar.suspend(|| show(&json!(changed), line));
    };
    let progress = |done, total| advance(&bar, done, total);
    let other = rival.map(|policy| Rival { policy, settings, tell: &mut list });
    let report = receipts::replay(&folder, &secret, other, &progress);
    drop(bar);
    let mut done = "verdicts reproduced".to_owned();
    if rival.is_some() {
        done += &format!(". The other policy would change {changes}");
    }
    if unknown > 0 {
        done += &format!(
            ". For {unknown} more, replay cannot tell: that policy reads facts or resources which \
             the config did not record then"
        );
    }
    conclude(&report.map_err(|error| FileError::new(&folder, error))?, &done)
}

/// A folder that is not there must not pass for one without faults.
fn existing_secret(settings: &Settings) -> Result<Arc<Secret>, BoxError> {
    let (store, folder) = (StateDir(settings).store(), &settings.state_dir);
    // Receipts outlast a store that is lost, and are what shows the loss.
    let has_secret = settings.secret.is_some() || folder.join("secret").exists();
    if store.exists() || (has_secret && folder.join("replica").exists()) {
        open::secret(settings)
    } else {
        Err(FileError::new(&store, "no such file; no gateway has run with this `state_dir`").into())
    }
}

fn conclude(report: &Report, done: &str) -> Outcome {
    show(&json!(report), || {
        report.notes.iter().for_each(|note| say(format_args!("note: {}", printable(note))));
        report.problems.iter().for_each(|problem| tell(printable(problem)));
        if report.problems.is_empty() {
            say(format_args!("{} {done}.", report.receipts));
        }
    });
    if report.problems.is_empty() {
        Ok(())
    } else {
        Err("the receipts are not as the gateway wrote them".into())
    }
}

fn public_key(text: &str) -> Result<[u8; 32], &'static str> {
    hex::FromHex::from_hex(text.trim())
        .or(Err("write the 64 digits that `leasegate receipts public-key` prints"))
}

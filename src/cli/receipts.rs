//! `leasegate receipts verify` and `replay`. Both only read, with the gateway running or stopped.

use std::sync::Arc;

use super::{
    Outcome, open,
    operator::{self, Reached},
    terminal::{say, tell},
};
use crate::{
    client::BoxError,
    config::{FileError, Settings},
    receipts::{self, Journal, Report},
    secret::Secret,
    state::StateDir,
};

pub(super) async fn verify(settings: &Settings) -> Outcome {
    let (secret, folder) = (existing_secret(settings)?, StateDir(settings).receipts());
    let heads = match operator::reach(settings, &secret).await? {
        Reached::Store(store) => Journal::stored_heads(&store).await?,
        Reached::Gateway(api) => serde_json::from_value(
            api.get("/v1/receipts/heads").await?.get("heads").cloned().unwrap_or_default(),
        )?,
    };
    let report = receipts::verify(&folder, &secret.public_keys, &heads);
    conclude(report.map_err(|error| FileError::new(&folder, error))?, "receipts verified")
}

pub(super) fn replay(settings: &Settings) -> Outcome {
    let (secret, folder) = (existing_secret(settings)?, StateDir(settings).receipts());
    conclude(
        receipts::replay(&folder, &secret).map_err(|error| FileError::new(&folder, error))?,
        "verdicts reproduced",
    )
}

/// A folder that is not there must not pass for one without faults.
fn existing_secret(settings: &Settings) -> Result<Arc<Secret>, BoxError> {
    let store = StateDir(settings).store();
    match store.exists() {
        true => open::secret(settings),
        false => {
            Err(FileError::new(&store, "no such file; no gateway has run with this `state_dir`")
                .into())
        }
    }
}

fn conclude(report: Report, done: &str) -> Outcome {
    report.notes.iter().for_each(|note| say(format_args!("note: {note}")));
    report.problems.iter().for_each(tell);
    if !report.problems.is_empty() {
        return Err("the receipts are not as the gateway wrote them".into());
    }
    say(format_args!("{} {done}.", report.receipts));
    Ok(())
}

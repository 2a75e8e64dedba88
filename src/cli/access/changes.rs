//! What another policy would change.

use std::{collections::BTreeSet, path::Path};

use clap::ValueEnum;
use http::Method;
use serde_json::{Value, json};

use super::{Access, first_of, operation, tell_notes};
use crate::{
    cli::{
        Outcome,
        operator::Api,
        terminal::{cell, items, say, show, spinner, table},
    },
    config::{PolicyFiles, Settings},
    policy::Sources,
};

/// `--json` has them all.
const MAX_NAMES_SHOWN: usize = 20;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum FailOn {
    /// Any of the next three
    Any,
    /// Someone gains access, or may
    Gain,
    /// Someone loses access, or may
    Loss,
    /// Running work would be stopped
    Stop,
    /// Nothing but an error
    Never,
}

/// The policy changes what `--fail-on` names. The answer is whole, so this is no error.
#[derive(Debug, thiserror::Error)]
#[error("the policy changes who may do what")]
pub(in crate::cli) struct Found;

impl Found {
    /// An error is 1, and a wrong option 2.
    pub(in crate::cli) const STATUS: u8 = 3;
}

pub(super) async fn compare(api: &Api, folder: &Path, asked: &Access) -> Outcome {
    if !folder.is_dir() {
        return Err(format!(
            "{} is not a folder; give the one with the .cedar files",
            folder.display()
        )
        .into());
    }
    let place = PolicyFiles { dir: folder.into(), entities: asked.entities.clone() };
    let sources = Sources::of(&Settings::with(Default::default()), Some(&place))?;
    let (files, entities) = sources.texts();
    let body = json!({
        "files": files,
        "entities": entities,
        "folder": folder.display().to_string(),
        "upstream": asked.upstream,
        "tenant": asked.tenant,
    });
    let waiting = spinner("Comparing");
    let answer = api.call(Method::POST, "/v1/access/changes", &body).await?;
    drop(waiting);
    show(&answer, || print(&answer));
    if files.is_empty() {
        super::tell("warning: the folder has no .cedar file, so this policy allows nothing");
    }
    tell_notes(&answer);

    let counts = |what| {
        asked.fail_on.is_empty()
            || asked.fail_on.iter().any(|own| [what, FailOn::Any].contains(own))
    };
    let found =
        [(FailOn::Gain, "gaining"), (FailOn::Loss, "losing"), (FailOn::Stop, "stopped_count")];
    if found.into_iter().any(|(what, name)| counts(what) && answer.get(name) != Some(&json!(0))) {
        Err(Found.into())
    } else if counts(FailOn::Stop) && !items(&answer, "/replicas/missing").is_empty() {
        Err("a replica did not answer, so its running calls were not checked".into())
    } else {
        Ok(())
    }
}

fn print(answer: &Value) {
    for change in items(answer, "/changes") {
        let names = |pointer| {
            let all = items(change, pointer);
            first_of(all.iter().map(|name| cell(name, "")), MAX_NAMES_SHOWN, all.len())
        };
        let [direction, upstream, action, before, after] =
            ["change", "upstream", "action", "before", "after"]
                .map(|name| cell(change, &format!("/{name}")));
        let observed =
            if cell(change, "/mode") == "observe" { ", once it is enforced" } else { "" };
        say(format_args!(
            "{}: {action} at {upstream}, from {before} to {after}{observed}",
            direction.to_uppercase()
        ));
        let lines = [
            ("people", people(answer, change)),
            ("tools", operation(change, names("/tools"))),
            ("resources", names("/resources")),
            ("except", names("/except")),
            ("new rules", names("/rules")),
            ("old rules", names("/former_rules")),
        ];
        for (label, text) in lines.iter().filter(|(_, text)| !text.is_empty()) {
            say(format_args!("  {label:<10} {text}"));
        }
        say("");
    }
    let stopped = items(answer, "/stopped");
    if !stopped.is_empty() {
        table(stopped, &["would_be", "kind", "id", "principal", "tenant", "upstream", "tool"], "");
        say("");
    }
    match ["/gaining", "/losing", "/stopped_count"].map(|at| cell(answer, at)) {
        counts if counts == ["0"; 3] => {
            say("Nobody gains or loses access, and no running work would be stopped.")
        }
        [gaining, losing, stopped] => say(format_args!(
            "Credentials that gain: {gaining}. Credentials that lose: {losing}. Running work that would be stopped: {stopped}."
        )),
    }
}

/// Names each person once, however many credentials they have.
fn people(answer: &Value, change: &Value) -> String {
    let name = |index: &Value| {
        let [principal, tenant] =
            ["principal", "tenant"].map(|name| cell(answer, &format!("/people/{index}/{name}")));
        if tenant == "-" { principal } else { format!("{principal} ({tenant})") }
    };
    let names = BTreeSet::from_iter(items(change, "/people").iter().map(name));
    first_of(names.iter().cloned(), MAX_NAMES_SHOWN, names.len())
}

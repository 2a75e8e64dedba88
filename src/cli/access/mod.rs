//! `leasegate access`.

mod changes;
mod grants;

use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use serde_json::Value;

pub(super) use self::changes::Found;
use super::{
    Outcome,
    operator::Api,
    terminal::{items, printable, tell},
};

pub(super) const EXAMPLES: &str = "\
Examples:
  # What can this person do?
  leasegate access --principal alice

  # Who can write to this repository?
  leasegate access --resource repo:/srv/git/web --action write

  # Who would gain or lose what under the policy in this folder? Exits with 3 if anyone would
  leasegate access --policy proposed/";

#[derive(Args, Serialize)]
pub(super) struct Access {
    /// What this user or service can do
    #[arg(long)]
    principal: Option<String>,
    /// Who can touch this resource, as CLASS:ID, such as document:payroll or file:/srv/plan.txt
    #[arg(long)]
    resource: Option<String>,
    /// Only this action
    #[arg(long, ignore_case = true, value_parser = ["read", "write", "publish", "disclose"])]
    action: Option<String>,
    /// Only at this upstream
    #[arg(long)]
    upstream: Option<String>,
    /// Only this tool or prompt
    #[arg(long)]
    tool: Option<String>,
    /// Only this tenant's people
    #[arg(long)]
    tenant: Option<String>,
    /// Only this group's members
    #[arg(long)]
    group: Option<String>,
    /// Only this issuer's people: its URL, or "leasegate" for keys
    #[arg(long)]
    issuer: Option<String>,
    /// Only the key with this id, from `leasegate keys list`
    #[arg(long, value_name = "ID")]
    key: Option<String>,
    /// Take each name as typed, even with white space at an end or an invisible character
    #[arg(long)]
    exact: bool,
    /// Give each tool its own row, as a question about one person does
    #[arg(long)]
    #[serde(skip)]
    each_tool: bool,
    /// Print CSV for a spreadsheet, with a row for each tool
    #[arg(long)]
    #[serde(skip)]
    csv: bool,
    /// Show what would change if the policy in this folder replaced the one in force
    #[arg(long, value_name = "DIR", conflicts_with_all = [
        "principal", "resource", "action", "tool", "group", "issuer", "key", "exact", "each_tool", "csv",
    ])]
    #[serde(skip)]
    policy: Option<PathBuf>,
    /// With --policy: its entities file [default: entities.json in DIR]
    #[arg(long, value_name = "FILE", requires = "policy")]
    #[serde(skip)]
    entities: Option<PathBuf>,
    /// With --policy: what makes the command exit with status 3; separate several with commas
    /// [default: any]
    #[arg(
        long,
        value_name = "WHAT",
        requires = "policy",
        value_delimiter = ',',
        ignore_case = true
    )]
    #[serde(skip)]
    fail_on: Vec<changes::FailOn>,
}

pub(super) async fn run(api: &Api, mut asked: Access) -> Outcome {
    asked.action.iter_mut().for_each(|action| action.make_ascii_lowercase());
    // It may be the key itself, which must not be sent on or repeated.
    if asked.key.as_ref().is_some_and(|id| id.parse::<uuid::Uuid>().is_err()) {
        return Err("give the key's id, from `leasegate keys list`".into());
    }
    match &asked.policy {
        Some(folder) => changes::compare(api, folder, &asked).await,
        None => grants::list(api, &asked).await,
    }
}

/// What a row or a change is about. `names` are those of its tools.
fn operation(row: &Value, names: String) -> String {
    match row.get("kind").and_then(Value::as_str).unwrap_or_default() {
        "upstream" => "(connect and list)".into(),
        "resource" => "(MCP resources)".into(),
        "tool" => names,
        "link" => format!("(MCP resources in the results of {names})"),
        kind => format!("{kind} {names}"),
    }
}

/// The first `most` of `names`, which begin a list of `count`.
fn first_of(names: impl Iterator<Item = String>, most: usize, count: usize) -> String {
    let shown = Vec::from_iter(names.take(most));
    match count.saturating_sub(shown.len()) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

fn tell_notes(answer: &Value) {
    let notes = items(answer, "/notes").iter().filter_map(Value::as_str);
    notes.for_each(|note| tell(format_args!("note: {}", printable(note))));
    super::manage::warn(answer);
}

//! `leasegate policy suggest` and `policy refusals`.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Outcome,
    operator::{self, Api, Whose, query},
    period::Period,
    replicas::warn_of_missing,
    terminal::{cell, items, printable, say, show, spinner, table, tell},
};
use crate::{
    config::{FileError, Settings},
    policy::Present,
    suggest::counted,
};

const CASES_FILE: &str = "cases.toml";
/// The members of the answer that are files. The permits come last, so that a folder which was cut
/// short never has them without the forbids.
const FILES: [(&str, &str); 4] = [
    ("kept", Present::KEPT_FILE),
    ("entities", "entities.json"),
    ("cases", CASES_FILE),
    ("policy", Present::DRAFT_FILE),
];
const MAX_SHOWN: usize = 30;

pub(super) const EXAMPLES: &str = "\
Examples:
  leasegate policy suggest next-policies --since 7d
  leasegate policy suggest next-policies --upstream git --min-share 100";

#[derive(Args, Serialize)]
pub(super) struct Suggest {
    /// The folder to create, for the draft, the present rules that stay, and test cases
    #[arg(value_name = "FOLDER")]
    #[serde(skip)]
    folder: PathBuf,
    /// Draft rules for this upstream; repeat it for more [default: those in observe mode]
    #[arg(long, value_name = "NAME")]
    #[serde(serialize_with = "with_commas")]
    upstream: Vec<String>,
    /// Draft rules for this tenant alone [default: all that you may see]
    #[arg(long)]
    tenant: Option<String>,
    #[command(flatten)]
    #[serde(flatten)]
    period: Period,
    /// Give a group a rule only if this percentage of its members made such calls [default: 50
    /// for reads, else 75]
    #[arg(long, value_name = "PERCENT", value_parser = clap::value_parser!(u8).range(1..=100))]
    min_share: Option<u8>,
    /// Take each name as typed, even with white space at an end or an invisible character
    #[arg(long)]
    exact: bool,
}

#[derive(Args, Serialize)]
pub(super) struct Refusals {
    /// Only this user's or service's calls
    #[arg(long)]
    principal: Option<String>,
    /// Only this tenant's calls
    #[arg(long)]
    tenant: Option<String>,
    /// Only calls to this upstream
    #[arg(long)]
    upstream: Option<String>,
    /// Only calls of this tool
    #[arg(long)]
    tool: Option<String>,
    #[command(flatten)]
    #[serde(flatten)]
    period: Period,
    /// Take each name as typed, even with white space at an end or an invisible character
    #[arg(long)]
    exact: bool,
}

fn with_commas<S: serde::Serializer>(names: &[String], to: S) -> Result<S::Ok, S::Error> {
    (!names.is_empty()).then(|| names.join(",")).serialize(to)
}

pub(super) async fn refusals(api: &Api, asked: &Refusals) -> Outcome {
    let waiting = spinner("Counting");
    let answer = api.get(&format!("/v1/policy/refusals?{}", query(&json!(asked)))).await?;
    drop(waiting);
    show(&answer, || {
        let rows = Vec::from_iter(items(&answer, "/refusals").iter().map(for_table));
        let columns = [
            "principal",
            "tenant",
            "upstream",
            "tool",
            "denied",
            "held",
            "withheld",
            "first",
            "last",
            "why",
        ];
        table(&rows, &columns, "Policy would have refused no call.");
    });
    warn_of_gaps(&answer);
    warn_of_missing(&answer);
    Ok(())
}

pub(super) async fn suggest(whose: Whose<'_>, asked: &Suggest) -> Outcome {
    let folder = &asked.folder;
    if fs::symlink_metadata(folder).is_ok() {
        return Err(FileError::new(folder, "this exists already; name a new folder").into());
    } else if is_in_force(whose, folder) {
        let remedy = "the gateway would load the draft at once from its policy folder; name a \
                      folder outside that";
        return Err(FileError::new(folder, remedy).into());
    }
    operator::with(whose, async |api| {
        let waiting = spinner("Drafting");
        let answer = api.get(&format!("/v1/policy/suggestion?{}", query(&json!(asked)))).await?;
        drop(waiting);
        if items(&answer, "/rules").is_empty() {
            show(&answer, || print_findings(&answer));
            warn_of_gaps(&answer);
            return Err("there is no observed call to allow, so nothing was written".into());
        }
        write(folder, &answer).map_err(|error| FileError::new(folder, error))?;
        show(&answer, || print_draft(folder, &answer));
        warn_of_gaps(&answer);
        Ok(())
    })
    .await
}

/// Whether `folder` would be inside the policy folder.
fn is_in_force(whose: Whose<'_>, folder: &Path) -> bool {
    let Whose::Config(Some(file)) = whose else { return false };
    let policies =
        Settings::load(file).ok().and_then(|own| own.policy.files?.dir.canonicalize().ok());
    let parent = std::path::absolute(folder).ok().and_then(|own| own.parent()?.canonicalize().ok());
    parent.zip(policies).is_some_and(|(parent, policies)| parent.starts_with(policies))
}

fn write(folder: &Path, answer: &Value) -> io::Result<()> {
    fs::create_dir(folder)?;
    for (member, name) in FILES {
        if let Some(text) = answer.get(member).and_then(Value::as_str) {
            fs::File::create_new(folder.join(name))?.write_all(text.as_bytes())?;
        }
    }
    Ok(())
}

fn print_draft(folder: &Path, answer: &Value) {
    let number = |at: &str| answer.pointer(at).and_then(Value::as_u64).unwrap_or_default();
    let (rules, draft) = (items(answer, "/rules"), folder.join(Present::DRAFT_FILE));
    say(format_args!(
        "Wrote {} to {}, from {} by {}.",
        counted(rules.len() as u64, "rule", "rules"),
        draft.display(),
        counted(number("/calls"), "call", "calls"),
        counted(number("/people"), "person", "people"),
    ));
    items(answer, "/present").iter().for_each(|sentence| say(cell(sentence, "")));
    let mut others = String::new();
    for (member, words) in [
        ("held", "held for approval"),
        ("forbidden", "forbidden as before"),
        ("failed", "DENIED BY THE DRAFT"),
        ("unchecked", "not checked"),
    ] {
        if let count @ 1.. = number(&format!("/check/{member}")) {
            others += &format!(", {count} {words}");
        }
    }
    let questions = counted(number("/check/questions"), "distinct question", "distinct questions");
    say(format_args!("\nOf {questions}: {} allowed{others}.", number("/check/allowed")));
    print_findings(answer);
    let widening =
        Vec::from_iter(rules.iter().filter(|rule| !items(rule, "/gains").is_empty()).cloned());
    if !widening.is_empty() {
        say("\nThese people gain a rule through their group, and were not seen to do any of it:");
        print_some(&widening, &["id", "people", "gains"]);
    }
    let folder = folder.display().to_string();
    let folder = shlex::try_quote(&folder).unwrap_or_default();
    say(format_args!(
        "\nReview the draft, then see who gains and loses: leasegate access --policy {folder}"
    ));
}

/// Prints the calls that would not go ahead, and what policy could not see.
fn print_findings(answer: &Value) {
    let rows = Vec::from_iter(items(answer, "/not_allowed").iter().map(for_table));
    if !rows.is_empty() {
        print_some(&rows, &["outcome", "principal", "tenant", "upstream", "tool", "calls", "why"]);
    }
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for row in items(answer, "/unseen") {
        alike
            .entry((cell(row, "/table"), cell(row, "/advice")))
            .or_default()
            .push(cell(row, "/tool"));
    }
    for ((table, advice), tools) in alike {
        say(format_args!("\nUnder [{table}]: {}\n  {advice}", tools.join(", ")));
    }
}

fn print_some(rows: &[Value], columns: &[&str]) {
    table(rows.get(..MAX_SHOWN).unwrap_or(rows), columns, "");
    if rows.len() > MAX_SHOWN {
        say(format_args!("--json lists {} more.", rows.len() - MAX_SHOWN));
    }
}

/// Names what is no tool in the column for tools, and makes one text of the reasons.
fn for_table(row: &Value) -> Value {
    let text = |name: &str| row.get(name).and_then(Value::as_str);
    let tool = match (text("kind").unwrap_or_default(), text("tool")) {
        ("tool", tool) => tool.unwrap_or_default().into(),
        (kind, Some(name)) => format!("({kind} {name})"),
        (kind, None) => format!("({kind})"),
    };
    let reasons = Vec::from_iter(items(row, "/why").iter().filter_map(Value::as_str)).join(" ");
    let mut shown = row.as_object().cloned().unwrap_or_default();
    shown.insert("tool".into(), tool.into());
    shown.insert("why".into(), text("why").unwrap_or(&reasons).into());
    shown.insert("principal".into(), text("principal").unwrap_or("[erased]").into());
    shown.into()
}

fn warn_of_gaps(answer: &Value) {
    for gap in items(answer, "/gaps").iter().filter_map(Value::as_str) {
        tell(format_args!("warning: {}", printable(gap)));
    }
}

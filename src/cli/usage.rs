//! `leasegate receipts usage` and `who`.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::stdout,
};

use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Outcome,
    operator::{Api, query},
    period::Period,
    replicas::warn_of_missing,
    search::resource,
    terminal::{advance_to, cell, items, progress_bar, show, spinner, table, tell},
};
use crate::spreadsheet;

const COUNTS: [&str; 7] = ["calls", "reads", "allowed", "refused", "pending", "first", "last"];

#[derive(Args, Serialize)]
pub(super) struct Usage {
    /// What to group the calls by
    #[arg(long, default_value = "principal", ignore_case = true,
          value_parser = ["principal", "tenant", "agent", "upstream", "tool", "day"])]
    by: String,
    /// Only this user's or service's calls
    #[arg(long)]
    principal: Option<String>,
    /// Only this tenant's calls
    #[arg(long)]
    tenant: Option<String>,
    /// Only this agent's calls
    #[arg(long)]
    agent: Option<String>,
    /// Only calls to this upstream
    #[arg(long)]
    upstream: Option<String>,
    /// Only calls of this tool
    #[arg(long)]
    tool: Option<String>,
    /// Only calls on this resource, as CLASS:ID
    #[arg(long, value_parser = resource)]
    resource: Option<String>,
    #[command(flatten)]
    #[serde(flatten)]
    period: Period,
    /// Take each name as typed, even with white space at an end or an invisible character
    #[arg(long)]
    exact: bool,
    /// Print CSV for a spreadsheet
    #[arg(long)]
    #[serde(skip)]
    csv: bool,
}

#[derive(Args, Serialize)]
pub(super) struct Who {
    /// A resource as CLASS:ID, written as policy saw it, such as document:payroll
    #[arg(value_parser = resource)]
    #[serde(skip)]
    resource: String,
    /// Take each name as typed, even with white space at an end or an invisible character
    #[arg(long)]
    exact: bool,
    /// Only this tenant's people
    #[arg(long)]
    tenant: Option<String>,
    #[command(flatten)]
    #[serde(flatten)]
    period: Period,
}

/// What one person did with a resource.
#[derive(Default, Serialize)]
struct Person {
    principal: Option<String>,
    tenant: Option<String>,
    /// The calls that named the resource and went ahead. The sets below are of these.
    allowed: u64,
    /// How many calls ended in each way.
    outcomes: BTreeMap<String, u64>,
    /// The calls that went ahead on its whole class, and so may have touched it.
    on_class: u64,
    first: Option<String>,
    last: Option<String>,
    /// The receipt of the last, for `receipts explain`.
    receipt: Option<String>,
    agents: BTreeSet<String>,
    tools: BTreeSet<String>,
    approved_by: BTreeSet<String>,
    rules: BTreeSet<String>,
}

pub(super) async fn usage(api: &Api, mut asked: Usage) -> Outcome {
    asked.by.make_ascii_lowercase();
    let waiting = spinner("Counting");
    let answer = api.get(&format!("/v1/usage?{}", query(&json!(asked)))).await?;
    drop(waiting);
    let names: &[_] = match &*asked.by {
        by @ ("principal" | "agent") => &[by, "tenant"],
        "tool" => &["upstream", "tool"],
        by => &[by],
    };
    let (rows, columns) = (items(&answer, "/usage"), [names, &COUNTS].concat());
    if asked.csv {
        let mut csv = csv::Writer::from_writer(stdout());
        csv.write_record(&columns)?;
        rows.iter().try_for_each(|row| csv.write_record(spreadsheet::record(row, &columns)))?;
        csv.flush()?;
    } else {
        show(&answer, || table(rows, &columns, "No call matches."));
    }
    let has = |flag| rows.iter().any(|row| row.get(flag).is_some());
    if has("erased") {
        tell("note: a row without a name may be of callers whose names have been erased");
    }
    if has("is_rest") || answer.get("total") != Some(&json!(rows.len())) {
        tell("warning: there are too many groups to list apart; name a shorter period or a tenant");
    }

    warn_of_missing(&answer);
    Ok(())
}

pub(super) async fn who(api: &Api, asked: &Who) -> Outcome {
    let (mut people, mut replicas) = (BTreeMap::<_, Person>::new(), Value::Null);
    let mut complete_since = None;
    let class = asked.resource.split_once(':').map(|(class, _)| class);
    for resource in [&*asked.resource].into_iter().chain(class) {
        let mut filter = json!(asked);
        let more = json!({ "resource": resource, "rows": "calls", "reveal": true, "limit": 1000 });
        filter
            .as_object_mut()
            .into_iter()
            .zip(more.as_object())
            .for_each(|(own, more)| own.extend(more.clone()));
        let bar = progress_bar();
        let take = |page: &Value| {
            let is_on_class = resource != asked.resource;
            let is_call = |row: &&Value| !cell(row, "/method").ends_with("/list");
            for row in items(page, "/receipts").iter().filter(is_call) {
                if !is_on_class || is_allowed(row) {
                    let hashes =
                        ["/subjects/tenant", "/subjects/principal"].map(|at| text(row, at));
                    people.entry(hashes).or_default().add(row, is_on_class);
                }
            }
            if items(page, "/replicas/missing").len() >= items(&replicas, "/missing").len() {
                replicas = page.get("replicas").cloned().unwrap_or_default();
            }
            complete_since = text(page, "/complete_since");
            advance_to(&bar, page);
            Ok(true)
        };
        api.pages("/v1/receipts", &filter, take).await?;
    }
    let mut people = Vec::from_iter(people.into_values());
    people.sort_by_cached_key(|own| (own.allowed == 0, own.tenant.clone(), own.principal.clone()));
    let answer =
        json!({ "people": people, "complete_since": complete_since, "replicas": replicas });
    show(&answer, || print_people(&people));
    warn_of_missing(&answer);
    Ok(())
}

impl Person {
    fn add(&mut self, row: &Value, is_on_class: bool) {
        self.principal = self.principal.take().or(text(row, "/revealed/principal"));
        self.tenant = self.tenant.take().or(text(row, "/revealed/tenant"));
        self.first = self.first.take().into_iter().chain(text(row, "/time")).min();
        self.last = self.last.take().max(text(row, "/time"));
        if is_on_class {
            self.on_class += 1;
            return;
        }
        let repeats = row.get("repeats").and_then(Value::as_u64).unwrap_or_default();
        let outcome =
            if row.get("matched").is_some() { "withheld".into() } else { cell(row, "/outcome") };
        *self.outcomes.entry(outcome).or_default() += 1 + repeats;
        if is_allowed(row) {
            self.allowed += 1;
            self.receipt = text(row, "/id");
            self.agents.extend(text(row, "/revealed/agent"));
            self.tools.extend(text(row, "/tool").or(text(row, "/method")));
            self.approved_by.extend(text(row, "/revealed/approved_by"));
            self.rules.extend(rules_of(row));
        }
    }
}

fn print_people(people: &[Person]) {
    let row = |person: &Person| {
        let mut row = json!(person);
        let outcomes = person.outcomes.iter().map(|(outcome, count)| format!("{count} {outcome}"));
        let principal = person.principal.as_deref().unwrap_or("[erased]");
        let words = [("outcomes", outcomes.collect()), ("principal", principal.into())];
        row.as_object_mut()
            .into_iter()
            .for_each(|own| own.extend(words.clone().map(|(name, value)| (name.into(), value))));
        row
    };
    let has_class = people.iter().any(|person| person.on_class > 0);
    let mut columns =
        vec!["principal", "tenant", "allowed", "outcomes", "last", "tools", "approved_by", "rules"];
    columns.extend(has_class.then_some("on_class"));
    let none = "Nobody. Write the resource as policy saw it: a path fully resolved, and an id in lower \
                case if the config says so.";
    table(&Vec::from_iter(people.iter().map(row)), &columns, none);
    if has_class {
        tell(
            "note: ON_CLASS counts calls on the whole class, which may have touched this resource",
        );
    }
}

/// Each rule comes with the start of its policy's hash, since an edit moves the lines.
pub(super) fn rules_of(row: &Value) -> Vec<String> {
    let policy = String::from_iter(cell(row, "/policy").chars().take(8));
    let rules = items(row, "/revealed/rules").iter().filter_map(Value::as_str);
    rules.map(|rule| format!("{rule}@{policy}")).collect()
}

/// A call can be allowed, and the resource that its result links be refused.
fn is_allowed(row: &Value) -> bool {
    row.get("verdict").is_some_and(|verdict| verdict == "allow") && row.get("matched").is_none()
}

fn text(row: &Value, pointer: &str) -> Option<String> {
    row.pointer(pointer)?.as_str().map(Into::into)
}

//! Who may do what.

use std::io::stdout;

use serde_json::{Map, Value, json};

use super::{Access, first_of, operation, tell_notes};
use crate::{
    cli::{
        Outcome,
        operator::Api,
        terminal::{AS_JSON, aligned, cell, items, printable, say, show, spinner, tell},
    },
    spreadsheet,
};

const CSV_COLUMNS: [&str; 23] = [
    "principal",
    "tenant",
    "issuer",
    "agent",
    "purpose",
    "credential",
    "key",
    "groups",
    "seen_at",
    "upstream",
    "kind",
    "tool",
    "is_pattern",
    "except",
    "action",
    "verdict",
    "depends_on",
    "resources",
    "except_resources",
    "cannot_connect",
    "rules",
    "mode",
    "would_be",
];
const TITLES: [&str; 10] = [
    "PRINCIPAL",
    "TENANT",
    "AGENT",
    "UPSTREAM",
    "TOOL",
    "ACTION",
    "VERDICT",
    "RULES",
    "RESOURCES",
    "CREDENTIAL",
];
const MAX_TOOLS_SHOWN: usize = 3;
const MAX_RESOURCES_SHOWN: usize = 8;

/// A row as it is shown, with a cell for each title.
type Line = [String; TITLES.len()];

pub(super) async fn list(api: &Api, asked: &Access) -> Outcome {
    let is_about_one = asked.principal.is_some() || asked.key.is_some();
    let is_table = !is_about_one && AS_JSON.get().is_none();
    let each_tool = !is_table || asked.each_tool || asked.csv;
    let mut filter = json!(asked);
    let more = [("kind", "all"), ("by", if each_tool { "tool" } else { "principal" })];
    filter
        .as_object_mut()
        .into_iter()
        .for_each(|own| own.extend(more.map(|(name, value)| (name.into(), value.into()))));

    let (mut rows, mut lines, mut rules) = (Vec::new(), Vec::new(), Map::new());
    let mut lists = ["resources", "notes", "gaps"].map(|name| (name, Vec::new()));
    let mut csv = asked.csv.then(|| csv::Writer::from_writer(stdout()));
    csv.iter_mut().try_for_each(|csv| csv.write_record(CSV_COLUMNS))?;
    let waiting = csv.is_none().then(|| spinner("Reviewing"));
    let take = |page: &Value| {
        match &mut csv {
            Some(csv) => {
                items(page, "/access").iter().try_for_each(|row| csv.write_record(record(row)))?
            }
            // A long table is kept only as it is shown.
            None if is_table => lines.extend(items(page, "/access").iter().map(for_people)),
            None => rows.extend_from_slice(items(page, "/access")),
        }
        rules.extend(page.get("rules").and_then(Value::as_object).cloned().unwrap_or_default());
        for (name, all) in &mut lists {
            let new = items(page, &format!("/{name}")).iter().filter(|own| !all.contains(*own));
            all.extend(Vec::from_iter(new.cloned()));
        }
        Ok(true)
    };
    api.pages("/v1/access", &filter, take).await?;
    drop(waiting);

    let lists = lists.map(|(name, all)| (name.to_owned(), Value::Array(all)));
    let others = [("access".into(), rows.into()), ("rules".into(), rules.into())];
    let answer = Value::Object(lists.into_iter().chain(others).collect());
    match csv {
        Some(mut csv) => csv.flush()?,
        None if is_about_one => show(&answer, || print_by_credential(items(&answer, "/access"))),
        None => show(&answer, || print_everyone(&lines)),
    }
    let resolved = items(&answer, "/resources");
    if resolved.iter().any(|own| own.as_str() != asked.resource.as_deref()) {
        tell(format_args!("note: policy sees this resource as {}", cell(&answer, "/resources")));
    }
    tell_notes(&answer);
    Ok(())
}

fn record(row: &Value) -> [String; 23] {
    CSV_COLUMNS.map(|column| match row.get(column) {
        Some(Value::Array(texts)) => spreadsheet::cell(
            &Vec::from_iter(texts.iter().filter_map(Value::as_str)).join(", ").into(),
        ),
        other => other.map(spreadsheet::cell).unwrap_or_default(),
    })
}

fn print_by_credential(rows: &[Value]) {
    if rows.is_empty() {
        return say("No access.");
    }
    let holder = |row: &Value| {
        ["principal", "tenant", "issuer", "agent", "purpose", "key"]
            .map(|name| row.get(name).cloned())
    };
    for (at, rows) in rows.chunk_by(|a, b| holder(a) == holder(b)).enumerate() {
        let Some(first) = rows.first() else { continue };
        let named = ["tenant", "agent", "purpose", "groups"]
            .map(|name| (name, cell(first, &format!("/{name}"))));
        let named = named
            .iter()
            .filter(|(_, text)| text != "-")
            .map(|(name, text)| format!("; {name} {text}"));
        let (gap, principal) = (if at > 0 { "\n" } else { "" }, cell(first, "/principal"));
        say(format_args!("{gap}{principal}: {}{}", credential(first), String::from_iter(named)));
        let is_in_heading =
            |title: &str| ["PRINCIPAL", "TENANT", "AGENT", "CREDENTIAL"].contains(&title);
        print(&Vec::from_iter(rows.iter().map(for_people)), |title| !is_in_heading(title));
    }
}

fn print_everyone(lines: &[Line]) {
    if lines.is_empty() {
        return say("Nobody.");
    }
    print(lines, |title| title != "RESOURCES");
}

/// Leaves out the columns that no line has anything in.
fn print(lines: &[Line], is_wanted: impl Fn(&str) -> bool) {
    let has_text =
        |at: usize| lines.iter().any(|line| line.get(at).is_some_and(|own| !own.is_empty()));
    let shown = Vec::from_iter(
        TITLES.iter().enumerate().map(|(at, title)| is_wanted(title) && has_text(at)),
    );
    let cells = lines
        .iter()
        .map(|line| line.each_ref().map(|own| if own.is_empty() { "-" } else { own.as_str() }));
    let all = [TITLES].into_iter().chain(cells);
    aligned(
        all.map(|line| {
            line.into_iter().zip(&shown).filter(|own| *own.1).map(|own| own.0).collect()
        }),
    );
}

fn credential(row: &Value) -> String {
    let text = |name: &str| row.get(name).and_then(Value::as_str).unwrap_or_default();
    let (issuer, seen_at) = (printable(text("issuer")), text("seen_at"));
    match text("credential") {
        "key" => format!("key {}", text("key")),
        "token" => format!("token from {issuer}, seen {seen_at}"),
        _ => format!("user of {issuer}, not seen yet"),
    }
}

fn for_people(row: &Value) -> Line {
    let text = |name: &str| row.get(name).and_then(Value::as_str).unwrap_or_default();
    let texts = |name: &str| {
        let all = row.get(name).and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
        all.iter().map(|own| own.as_str().unwrap_or_default().to_owned())
    };
    let list = |name, most| first_of(texts(name), most, texts(name).len());
    let mut tool = match row.get("tool_count").and_then(Value::as_u64) {
        Some(count) => first_of(texts("tools"), MAX_TOOLS_SHOWN, count as usize),
        None => text("tool").into(),
    };
    if row.get("except").is_some() {
        tool += &format!(" (not {})", list("except", MAX_TOOLS_SHOWN));
    }
    let with_cause = |verdict: &str| match verdict {
        "depends" => format!("depends on {}", list("depends_on", usize::MAX).replace('_', " ")),
        _ => verdict.into(),
    };
    let mut verdict = match text("would_be") {
        "" => with_cause(text("verdict")),
        would_be => format!("allow (if enforced: {})", with_cause(would_be)),
    };
    if row.get("cannot_connect").is_some() {
        verdict += ", but cannot connect";
    }
    let mut resources = list("resources", MAX_RESOURCES_SHOWN);
    if row.get("except_resources").is_some() {
        resources += &format!(", except {}", list("except_resources", MAX_RESOURCES_SHOWN));
    }
    let [principal, tenant, agent, upstream, action] =
        ["principal", "tenant", "agent", "upstream", "action"].map(text);
    let (tool, rules) = (operation(row, tool), Vec::from_iter(texts("rules")).join(","));
    [
        principal,
        tenant,
        agent,
        upstream,
        &tool,
        action,
        &verdict,
        &rules,
        &resources,
        &credential(row),
    ]
    .map(printable)
}

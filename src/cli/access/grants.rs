//! Who may do what.

use std::io::stdout;

use serde_json::{Map, Value, json};

use super::{Access, first_of, operation, tell_notes};
use crate::{
    cli::{
        Outcome,
        operator::Api,
        terminal::{AS_JSON, cell, items, printable, say, show, spinner, table, tell},
    },
    spreadsheet,
};

const CSV_COLUMNS: [&str; 20] = [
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
    "rules",
    "mode",
    "would_be",
];
const MAX_TOOLS_SHOWN: usize = 3;

pub(super) async fn list(api: &Api, asked: &Access) -> Outcome {
    let is_about_one = asked.principal.is_some() || asked.key.is_some();
    let each_tool = is_about_one || asked.each_tool || asked.csv || AS_JSON.get().is_some();
    let mut filter = json!(asked);
    let more = [("kind", "all"), ("by", if each_tool { "tool" } else { "principal" })];
    filter
        .as_object_mut()
        .into_iter()
        .for_each(|own| own.extend(more.map(|(name, value)| (name.into(), value.into()))));

    let (mut rows, mut rules) = (Vec::new(), Map::new());
    let mut lists = ["resources", "notes", "gaps"].map(|name| (name, Vec::new()));
    let mut csv = asked.csv.then(|| csv::Writer::from_writer(stdout()));
    csv.iter_mut().try_for_each(|csv| csv.write_record(CSV_COLUMNS))?;
    let waiting = csv.is_none().then(|| spinner("Reviewing"));
    let take = |page: &Value| {
        match &mut csv {
            Some(csv) => {
                items(page, "/access").iter().try_for_each(|row| csv.write_record(record(row)))?
            }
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
        None => show(&answer, || print_everyone(items(&answer, "/access"))),
    }
    let resolved = items(&answer, "/resources");
    if resolved.iter().any(|own| own.as_str() != asked.resource.as_deref()) {
        tell(format_args!("note: policy sees this resource as {}", cell(&answer, "/resources")));
    }
    tell_notes(&answer);
    Ok(())
}

fn record(row: &Value) -> [String; 20] {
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
        table(
            &Vec::from_iter(rows.iter().map(for_people)),
            &["upstream", "tool", "action", "verdict", "rules"],
            "",
        );
    }
}

fn print_everyone(rows: &[Value]) {
    let is_used = |name: &&str| {
        !["tenant", "agent"].contains(name)
            || rows.iter().any(|row| cell(row, &format!("/{name}")) != "-")
    };
    let columns = [
        "principal",
        "tenant",
        "agent",
        "upstream",
        "tool",
        "action",
        "verdict",
        "rules",
        "credential",
    ];
    table(
        &Vec::from_iter(rows.iter().map(for_people)),
        &Vec::from_iter(columns.into_iter().filter(is_used)),
        "Nobody.",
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

fn for_people(row: &Value) -> Value {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let count = row.get("tool_count").and_then(Value::as_u64).unwrap_or(1) as usize;
    let names =
        row.get("tool").filter(|own| !own.is_null()).into_iter().chain(items(row, "/tools"));
    let mut tool = operation(row, first_of(names.map(text), MAX_TOOLS_SHOWN, count));
    if let except @ [_, ..] = items(row, "/except") {
        tool +=
            &format!(" (not {})", first_of(except.iter().map(text), MAX_TOOLS_SHOWN, except.len()));
    }
    let with_cause = |verdict: String| match &*verdict {
        "depends" => format!("depends on {}", cell(row, "/depends_on").replace('_', " ")),
        _ => verdict,
    };
    let verdict = match row.get("would_be") {
        Some(would_be) => format!("allow (if enforced: {})", with_cause(text(would_be))),
        None => with_cause(cell(row, "/verdict")),
    };
    let mut shown = row.clone();
    let words = [("tool", tool), ("verdict", verdict), ("credential", credential(row))];
    shown
        .as_object_mut()
        .into_iter()
        .for_each(|own| own.extend(words.clone().map(|(name, text)| (name.into(), text.into()))));
    shown
}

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
const MAX_TOOLS_SHOWN: usize = 3;
const MAX_RESOURCES_SHOWN: usize = 8;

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
            // A long table is kept only as it is shown.
            None if is_table => rows.extend(items(page, "/access").iter().map(for_people)),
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
        table(
            &Vec::from_iter(rows.iter().map(for_people)),
            &["upstream", "tool", "action", "verdict", "rules", "resources"],
            "",
        );
    }
}

fn print_everyone(rows: &[Value]) {
    let is_used = |name: &&str| {
        !["tenant", "agent"].contains(name)
            || rows.iter().any(|row| row.get(name).is_some_and(Value::is_string))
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
    table(rows, &Vec::from_iter(columns.into_iter().filter(is_used)), "Nobody.");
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
    let verdict = if row.get("cannot_connect").is_some() {
        verdict + ", but cannot connect"
    } else {
        verdict
    };
    let list = |name: &str| {
        let all = items(row, &format!("/{name}"));
        first_of(all.iter().map(text), MAX_RESOURCES_SHOWN, all.len())
    };
    let resources = match (list("resources"), list("except_resources")) {
        (only, _) if only.is_empty() => "-".into(),
        (only, except) if except.is_empty() => only,
        (only, except) => format!("{only}, except {except}"),
    };
    let kept = ["principal", "tenant", "agent", "upstream", "action", "rules"];
    let kept = kept.into_iter().filter_map(|name| Some((name, row.get(name)?.clone())));
    let words = [
        ("tool", tool),
        ("verdict", verdict),
        ("resources", resources),
        ("credential", credential(row)),
    ];
    kept.chain(words.map(|(name, text)| (name, text.into()))).collect()
}

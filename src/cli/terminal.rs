//! Writing for people. A closed pipe is no error, and a user's text cannot steer the terminal.

use std::{
    borrow::Borrow,
    fmt::Display,
    io::{BufWriter, Write, stderr, stdout},
    sync::{OnceLock, mpsc},
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;
use tabwriter::TabWriter;
use uuid::Uuid;

use crate::{
    clock,
    lease::{Answer, Checkpoint, Receipt, Verdict},
};

/// Decision lines that wait for the terminal. Past this many they are dropped, not waited for.
const QUEUE_LENGTH: usize = 4096;

/// It is set by `--json`.
pub(super) static AS_JSON: OnceLock<()> = OnceLock::new();

/// A command's result: `answer` for a script, or what `for_people` prints.
pub(super) fn show(answer: &Value, for_people: impl FnOnce()) {
    if AS_JSON.get().is_some() { say(answer) } else { for_people() }
}

/// Drawn only on a terminal, and cleared when it is dropped.
pub(super) fn progress_bar() -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:40} {percent}%, {eta} left");
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear)
}

pub(super) fn advance(bar: &ProgressBar, done: u64, total: u64) {
    bar.set_length(total);
    bar.set_position(done);
}

/// Takes the `progress` of a page of the admin API.
pub(super) fn advance_to(bar: &ProgressBar, page: &Value) {
    let number = |at| page.pointer(at).and_then(Value::as_u64).unwrap_or_default();
    advance(bar, number("/progress/done"), number("/progress/total"));
}

/// For a wait whose length is not known. It too is drawn only on a terminal.
pub(super) fn spinner(words: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {msg}, {elapsed}");
    let bar = progress_bar().with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
    bar.enable_steady_tick(std::time::Duration::from_millis(200));
    bar.with_message(words)
}

pub(super) fn items<'a>(value: &'a Value, pointer: &str) -> &'a [Value] {
    value.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

/// An agent wrote some of this, so nothing in it may steer the terminal or pose as another line.
pub(super) fn fields(object: &Value, except: &[&str]) {
    let members = object.as_object().into_iter().flatten();
    for (name, value) in
        members.filter(|(name, own)| !except.contains(&name.as_str()) && !own.is_null())
    {
        let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
        // A later line of a reason is indented, so that it cannot pass for another field.
        let lines = if name == "reason" { Vec::from_iter(text.lines()) } else { vec![&*text] };
        let lines = Vec::from_iter(lines.into_iter().map(printable));
        say(format_args!("{name:>13}  {}", lines.join(&format!("\n{:15}", ""))));
    }
}

pub(super) fn say(text: impl Display) {
    _ = writeln!(stdout(), "{text}");
}

/// Prints text that is not the command's result.
pub(super) fn tell(text: impl Display) {
    _ = writeln!(stderr(), "{text}");
}

pub(super) fn table(rows: &[Value], columns: &[&str], none: &str) {
    if rows.is_empty() {
        return say(none);
    }
    let titles =
        columns.iter().map(|column| column.rsplit('/').next().unwrap_or(column).to_uppercase());
    let cells =
        |row| columns.iter().map(|column| cell(row, &format!("/{column}"))).collect::<Vec<_>>();
    aligned([titles.collect()].into_iter().chain(rows.iter().map(cells)));
}

/// Prints lines of cells that are [`printable`] already.
pub(super) fn aligned<T: Borrow<str>>(lines: impl Iterator<Item = Vec<T>>) {
    let mut table = TabWriter::new(BufWriter::new(stdout()));
    lines.for_each(|line| _ = writeln!(table, "{}", line.join("\t")));
    _ = table.flush();
}

pub(super) fn cell(row: &Value, pointer: &str) -> String {
    match row.pointer(pointer) {
        Some(Value::String(text)) => printable(text),
        Some(Value::Array(items)) if !items.is_empty() => {
            items.iter().map(|item| cell(item, "")).collect::<Vec<_>>().join(",")
        }
        None | Some(Value::Null | Value::Array(_)) => "-".into(),
        Some(other) => other.to_string(),
    }
}

pub(super) fn printable(text: &str) -> String {
    let escape = |c: char| {
        if matches!(c, '"' | '\'' | '\\') { c.into() } else { c.escape_debug().to_string() }
    };
    if text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return text.into();
    }
    text.chars().map(escape).collect()
}

/// Prints a line for each decision. Like a receipt, it names no person, resource or content.
pub(super) fn decision_lines() -> impl Fn(&Receipt, Uuid) + Send + Sync {
    let (lines, queue) = mpsc::sync_channel::<String>(QUEUE_LENGTH);
    std::thread::spawn(move || queue.into_iter().for_each(say));
    move |receipt, id| {
        let Receipt::Decision(decision) = receipt else { return };
        let (facts, access) = (decision.facts, &decision.question.access);
        if (decision.repeatable || decision.items.is_some()) && facts.verdict() == Verdict::Allow {
            return;
        }
        let checkpoint = match facts.checkpoint {
            _ if facts.public => "public",
            _ if facts.would_be().is_some() => "ONLY OBSERVED",
            _ if facts.engine == Some(Answer::Deny) => "by the engine",
            Checkpoint::ProtectedRead if facts.leased => "read, leased",
            Checkpoint::ProtectedRead => "read",
            Checkpoint::SideEffect => "side effect",
            Checkpoint::Disclosure => "disclosure",
            Checkpoint::Keeping => "keeping",
        };
        let time = clock::rfc3339(decision.time);
        let (time, verdict) = (time.get(11..19).unwrap_or_default(), facts.verdict().as_str());
        let what = format!(
            "{} {} {}",
            access.upstream,
            decision.method,
            printable(access.tool().unwrap_or_default())
        );
        _ = lines.try_send(format!(
            "{time}Z  {verdict:<10}  {checkpoint:<13}  {what:<44}  receipt {id}"
        ));
    }
}

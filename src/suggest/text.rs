//! Writing callers' names so that they stay text, and so that a reviewer sees every character.

use std::fmt::Write;

use serde_json::Value;

use crate::clock::{self, UnixMs};

pub(super) const WIDTH: usize = 100;
/// These are letters or symbols to Unicode, and show as nothing.
const BLANKS: [char; 5] = ['\u{115f}', '\u{1160}', '\u{2800}', '\u{3164}', '\u{ffa0}'];

fn is_visible(c: char) -> bool {
    !BLANKS.contains(&c) && (c.escape_debug().len() == 1 || matches!(c, '"' | '\'' | '\\'))
}

fn escaped(text: &str, invisible: fn(u32) -> String) -> String {
    let mut escaped = String::new();
    for c in text.chars() {
        match c {
            '"' | '\\' => escaped.extend(['\\', c]),
            _ if is_visible(c) => escaped.push(c),
            _ => escaped += &invisible(c.into()),
        }
    }
    escaped
}

/// A Cedar string.
pub(super) fn quoted(text: &str) -> String {
    format!("\"{}\"", escaped(text, |code| format!("\\u{{{code:x}}}")))
}

/// A Cedar pattern for `text` alone, or with `is_prefix` for all that begins with it.
pub(super) fn pattern(text: &str, is_prefix: bool) -> String {
    let mut pattern = quoted(text).replace('*', "\\*");
    if is_prefix {
        pattern.insert(pattern.len() - 1, '*');
    }
    pattern
}

/// A name in a sentence. One that could pass for other words is in quotes.
pub(super) fn name(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.@/:".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) { text.into() } else { quoted(text) }
}

/// The first `limit` of `items`, and how many more there are.
pub(super) fn some_of(items: impl ExactSizeIterator<Item = String>, limit: usize) -> String {
    let more = items.len().saturating_sub(limit);
    let listed = Vec::from_iter(items.take(limit)).join(", ");
    if more == 0 { listed } else { format!("{listed} and {more} more") }
}

pub(crate) fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

pub(super) fn day(time: UnixMs) -> String {
    clock::rfc3339(time).split('T').next().unwrap_or_default().into()
}

/// Puts `words` on lines that each begin with `margin`.
pub(super) fn wrapped<'a>(margin: &str, words: impl Iterator<Item = &'a str>) -> String {
    let (mut text, mut length) = (String::new(), 0);
    for word in words {
        let width = word.chars().count();
        if length > 0 && length + 1 + width <= WIDTH {
            text.push(' ');
            length += 1;
        } else {
            _ = write!(text, "{}{margin}", if length > 0 { "\n" } else { "" });
            length = margin.len();
        }
        text += word;
        length += width;
    }
    text + "\n"
}

/// No character of `sentence` can end the comment.
pub(super) fn comment(sentence: &str) -> String {
    let visible = String::from_iter(sentence.chars().map(|c| if is_visible(c) { c } else { '?' }));
    wrapped("// ", visible.split(' '))
}

/// A TOML value on one line.
pub(super) fn toml(value: &Value) -> String {
    match value {
        Value::String(text) => format!("\"{}\"", escaped(text, |code| format!("\\U{code:08X}"))),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(toml)).join(", ")),
        Value::Object(members) if !members.is_empty() => {
            let member = |(key, own): (&String, _)| format!("{} = {}", toml_key(key), toml(own));
            format!("{{ {} }}", Vec::from_iter(members.iter().map(member)).join(", "))
        }
        other => other.to_string(),
    }
}

pub(super) fn toml_key(key: &str) -> String {
    let is_bare = key.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    if is_bare && !key.is_empty() { key.into() } else { toml(&key.into()) }
}

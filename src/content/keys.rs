//! How far a private key reaches from its first or last line, whatever stands around its lines.

use std::{collections::HashMap, ops::Range, sync::LazyLock};

use regex::Regex;

use super::{
    escapes::Reading,
    rules::{KEY_FOOTER, KEY_HEADER, built_in},
};
use crate::mcp::Value;

/// A key's lines, after any headers, line numbers and quotes.
const BODY: &str = r#"^(?:[\s\d\\rnt"',+|>#:\-]|(?:Proc-Type|DEK-Info|Version|Comment):[^\n\\]*)*[A-Za-z0-9+/]{20}[A-Za-z0-9+/=\s\\]*"#;
const MAX_KEY_BYTES: usize = 16 << 10;
/// What may lie between two lines of a key: a log's prefix, say, or an encrypted key's headers.
const MAX_GAP_BYTES: usize = 2048;
const MAX_GAP_LINES: usize = 6;
/// Longer base64 is something else, unless it begins as a key does.
const MAX_LINE_BYTES: usize = 128;

/// The parts of keys in each string, by the address of the string's JSON.
pub(super) type Pieces = HashMap<usize, Vec<Range<usize>>>;

/// How much of what follows a header is its key. Code that only names the header has none.
pub(super) fn after_header(after: &str) -> Option<usize> {
    static PLAIN: LazyLock<Regex> = LazyLock::new(|| built_in(BODY));
    // Up to the next header at most, so that many headers take linear time.
    let after = until(after, "-----BEGIN");
    let near = after.get(..after.floor_char_boundary(MAX_KEY_BYTES))?;
    // A commit's hash may begin the next line, and has no capitals.
    let plain = PLAIN.find(near).filter(|body| body.as_str().contains(char::is_uppercase));
    let plain = plain.map(|body| body.as_str().trim_end_matches('\\').len());
    plain.map(|body| footer_end(near).unwrap_or(body)).max(lines_after(after))
}

/// How much of what precedes a footer is a key whose beginning was cut off.
pub(super) fn before_footer(before: &str) -> Option<usize> {
    // It stops at a dash, so many footers take linear time.
    let in_body = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+/=\r\n\\".contains(byte);
    let plain = before.as_bytes().iter().rev().take(MAX_KEY_BYTES).take_while(in_body).count();
    Some(plain).filter(|length| *length >= 40).max(lines_before(before))
}

/// The keys that are spread over several strings of `value`, such as a list of lines.
pub(super) fn spread(value: Value<'_>, spares: fn(&str, usize) -> bool) -> Pieces {
    static EDGE: LazyLock<Regex> =
        LazyLock::new(|| built_in(&format!("{KEY_HEADER}|{KEY_FOOTER}")));
    let (mut joined, mut pieces) = (Joined::default(), Pieces::new());
    if Reading::as_plain(value.raw()).text.contains("PRIVATE KEY") {
        joined.add(value, "", 0, spares);
    }
    let mut covered = 0;
    for edge in EDGE.find_iter(&joined.text) {
        let span = if edge.start() < covered {
            None
        } else if edge.as_str().starts_with("-----END") {
            let length = joined.text.get(..edge.start()).and_then(lines_before);
            length.map(|length| edge.start() - length..edge.end())
        } else {
            let after = joined.text.get(edge.end()..).unwrap_or_default();
            lines_after(until(after, "-----BEGIN")).map(|length| edge.start()..edge.end() + length)
        };
        if let Some(span) = span {
            covered = span.end;
            joined.share_out(span, &mut pieces);
        }
    }
    pieces
}

pub(super) fn address(value: Value<'_>) -> usize {
    value.raw().as_ptr().addr()
}

/// The strings of a value as one text.
#[derive(Default)]
struct Joined {
    text: String,
    parts: Vec<Part>,
}

struct Part {
    span: Range<usize>,
    address: usize,
    /// The start of its member's name, without the digits that may number a line.
    name: String,
}

impl Joined {
    fn add(&mut self, value: Value<'_>, name: &str, depth: usize, spares: fn(&str, usize) -> bool) {
        if let Some(text) = value.as_str() {
            let name = name.chars().take(32).filter(|c| !c.is_ascii_digit()).collect();
            let span = self.text.len()..self.text.len() + text.len();
            self.parts.push(Part { span, address: address(value), name });
            self.text.extend([&*text, " "]);
        }
        for (name, member) in value.members().filter(|(name, _)| !spares(name, depth)) {
            self.add(member, &name, depth + 1, spares);
        }
        value.items().for_each(|item| self.add(item, name, depth + 1, spares));
    }

    /// What stands beside the lines under other names, such as a block's `type`, stays.
    fn share_out(&self, key: Range<usize>, pieces: &mut Pieces) {
        let first = self.parts.partition_point(|part| part.span.end <= key.start);
        let end = self.parts.partition_point(|part| part.span.start < key.end);
        let parts = self.parts.get(first..end).filter(|parts| parts.len() > 1);
        let mut name = None;
        for part in parts.into_iter().flatten() {
            let span = key.start.max(part.span.start)..key.end.min(part.span.end);
            let text = self.text.get(span.clone()).unwrap_or_default();
            if text.contains("PRIVATE KEY") || lines(text).next().is_some() {
                name = Some(&part.name);
            }
            if name == Some(&part.name) && !text.is_empty() {
                let own = span.start - part.span.start..span.end - part.span.start;
                pieces.entry(part.address).or_default().push(own);
            }
        }
    }
}

/// `after` follows a header, and has no other.
fn lines_after(after: &str) -> Option<usize> {
    static LAST: LazyLock<Regex> = LazyLock::new(|| built_in(r"(?m)[A-Za-z0-9+/]{2}==?\r?$"));
    let body = until(after, "-----END ");
    let mut end = None;
    for line in lines(body) {
        if !is_gap(body.get(end.unwrap_or(0)..line.start)?) {
            break;
        }
        end = Some(line.end);
    }
    let (end, rest) = (end?, body.get(end?..)?);
    let short_line = || {
        let next = rest.split_inclusive('\n').take(2).map(str::len).sum();
        LAST.find(rest.get(..next)?).map(|last| end + last.end())
    };
    let footer = match footer_end(after) {
        Some(footer) if is_gap(rest) => Some(footer),
        _ => None,
    };
    footer.or_else(short_line).or(Some(end))
}

fn lines_before(before: &str) -> Option<usize> {
    static EDGE: LazyLock<Regex> = LazyLock::new(|| built_in("-----(?:BEGIN|END) "));
    // Back to the last header or footer at most, so that many footers take linear time.
    let mut dashes = before.rmatch_indices("-----").map(|(at, _)| at);
    let is_edge = |at: &usize| {
        before.get(*at..before.floor_char_boundary(at + 11)).is_some_and(|own| EDGE.is_match(own))
    };
    let body = before.get(dashes.find(is_edge).unwrap_or(0)..)?;
    let mut start = None;
    for line in Vec::from_iter(lines(body)).into_iter().rev() {
        if !is_gap(body.get(line.end..start.unwrap_or(body.len()))?) {
            break;
        }
        start = Some(line.start);
    }
    start.map(|start| body.len() - start)
}

/// The runs of base64 that could be a key's. Hashes have one case, and names and paths few capitals.
fn lines(text: &str) -> impl Iterator<Item = Range<usize>> {
    static RUN: LazyLock<Regex> = LazyLock::new(|| built_in("[A-Za-z0-9+/]{40,}=*"));
    let is_line = |run: &str| {
        let capitals = run.bytes().filter(u8::is_ascii_uppercase).count();
        // As DER and OpenSSH's format begin, perhaps after the end of an escape.
        let begins_key = || {
            ["MI", "MH", "b3Bl"]
                .iter()
                .any(|own| run.get(..8).is_some_and(|start| start.contains(own)))
        };
        capitals >= run.len() / if run.len() < 60 { 4 } else { 8 }
            && run.bytes().any(|byte| byte.is_ascii_lowercase())
            && (run.len() <= MAX_LINE_BYTES || begins_key())
    };
    RUN.find_iter(text).filter(move |run| is_line(run.as_str())).map(|run| run.range())
}

fn is_gap(text: &str) -> bool {
    text.len() <= MAX_GAP_BYTES && text.matches('\n').count() <= MAX_GAP_LINES
}

fn footer_end(text: &str) -> Option<usize> {
    let name = text.find("-----END ")? + "-----END ".len();
    Some(name + text.get(name..)?.find("-----")? + "-----".len())
}

fn until<'a>(text: &'a str, end: &str) -> &'a str {
    text.split_once(end).map_or(text, |(before, _)| before)
}

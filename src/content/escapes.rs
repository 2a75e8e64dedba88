//! A text as it reads once the JSON escapes in it are decoded, at any depth of JSON within JSON.

use std::{borrow::Cow, ops::Range, sync::LazyLock};

use regex::Regex;

use super::rules::built_in;

const ESCAPE: &str = r#"\\+(?:u[0-9a-fA-F]{4}|[/"nrtbf])"#;

pub(super) struct Reading<'a> {
    pub(super) text: Cow<'a, str>,
    shifts: Vec<Shift>,
}

/// From the place `at`, offsets in the original are higher `by` this much.
struct Shift {
    at: usize,
    by: usize,
    /// What stood there reads as nothing.
    is_colour: bool,
}

impl<'a> Reading<'a> {
    /// Reads `text` with every escape decoded.
    pub(super) fn as_json(text: &'a str) -> Self {
        static ALL: LazyLock<Regex> = LazyLock::new(|| built_in(ESCAPE));
        Self::new(text, &ALL)
    }

    /// Also without a terminal's colours, which `grep` puts within a word. `None` if it has none.
    pub(super) fn without_colours(text: &'a str) -> Option<Self> {
        const COLOUR: &str = r"(?:\x1b|\\+u001[bB])\[[0-9;]*[mK]";
        static ANY: LazyLock<Regex> = LazyLock::new(|| built_in(COLOUR));
        static ALL: LazyLock<Regex> = LazyLock::new(|| built_in(&format!("{COLOUR}|{ESCAPE}")));
        ANY.is_match(text).then(|| Self::new(text, &ALL))
    }

    /// With only those decoded that can be nothing else, so that `C:\Users\nina` stays.
    pub(super) fn as_plain(text: &'a str) -> Self {
        static SURE: LazyLock<Regex> = LazyLock::new(|| built_in(r"\\+(?:u00[2-7][0-9a-fA-F]|/)"));
        Self::new(text, &SURE)
    }

    /// Returns where `span` of this reading lies in the original.
    pub(super) fn locate(&self, span: Range<usize>) -> Range<usize> {
        // The colours on either side of a span stay outside it.
        let original = |at: usize, is_end: bool| {
            let passed = self.shifts.partition_point(|shift| {
                shift.at < at || (shift.at == at && !(is_end && shift.is_colour))
            });
            at + passed
                .checked_sub(1)
                .and_then(|last| self.shifts.get(last))
                .map_or(0, |own| own.by)
        };
        original(span.start, false)..original(span.end, !span.is_empty())
    }

    fn new(text: &'a str, escapes: &Regex) -> Self {
        let (mut plain, mut shifts, mut at) = (String::new(), Vec::new(), 0);
        for escape in escapes.find_iter(text) {
            plain += text.get(at..escape.start()).unwrap_or_default();
            let is_colour = escape.as_str().contains('[');
            plain.extend((!is_colour).then(|| decode(escape.as_str().trim_start_matches('\\'))));
            at = escape.end();
            shifts.push(Shift { at: plain.len(), by: at - plain.len(), is_colour });
        }
        if shifts.is_empty() {
            return Self { text: text.into(), shifts };
        }
        Self { text: (plain + text.get(at..).unwrap_or_default()).into(), shifts }
    }
}

fn decode(escape: &str) -> char {
    match escape {
        "/" => '/',
        "\"" => '"',
        "n" => '\n',
        "r" => '\r',
        "t" => '\t',
        "b" => '\x08',
        "f" => '\x0c',
        _ => {
            let code = u32::from_str_radix(escape.trim_start_matches('u'), 16).ok();
            code.and_then(char::from_u32).unwrap_or(char::REPLACEMENT_CHARACTER)
        }
    }
}

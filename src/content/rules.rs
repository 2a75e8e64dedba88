//! What secrets, personal data and local paths look like. Formats are from the vendors' docs.

use std::{ops::Range, sync::LazyLock};

use regex::Regex;

use super::{
    keys,
    samples::{is_made_up, is_sample},
    scan::Search,
    urls,
};

/// Each begins with a literal, which is what makes the search fast. None needs a character that
/// JSON must escape, apart from those that it lets a backslash stand before.
const SECRETS: &[(&str, &str)] = &[
    (PRIVATE_KEY, KEY_HEADER),
    (PRIVATE_KEY, KEY_FOOTER),
    ("aws-key", r"A[KS]IA[A-Z0-9]{16}"),
    (
        AWS_SECRET,
        r#"(?:ecret_access_key|ECRET_ACCESS_KEY|ecretAccessKey)[\\"' :=]{1,12}[A-Za-z0-9+/]{40}"#,
    ),
    ("azure-key", r"(?:AccountKey|SharedAccessKey)=[A-Za-z0-9+/]{40,}=*"),
    ("google-key", r"AIza[A-Za-z0-9_-]{35}|ya29\.[A-Za-z0-9._-]{30,}|GOCSPX-[A-Za-z0-9_-]{28}"),
    ("github-token", r"gh[pousr]_[A-Za-z0-9]{36,}|github_pat_[A-Za-z0-9_]{60,}"),
    ("gitlab-token", r"glpat-[A-Za-z0-9._-]{20,}"),
    ("slack-token", r"xox[abprs]-[0-9][A-Za-z0-9-]{20,}"),
    ("stripe-key", r"[sr]k_live_[A-Za-z0-9]{20,}"),
    (
        "api-key",
        r"sk-[A-Za-z0-9_-]{32,}|hf_[A-Za-z]{34}|npm_[A-Za-z0-9]{36}|pypi-Ag[A-Za-z0-9_-]{50,}",
    ),
    (GATEWAY_KEY, r"lg_[0-9a-f]{64}|leasegate:[0-9a-f]{64}"),
    ("jwt", r"eyJ[A-Za-z0-9_-]{10,}\.eyJ[A-Za-z0-9_-]{10,}\.[A-Za-z0-9_-]{20,}"),
    (BEARER, r"[Bb]earer +[A-Za-z0-9._~+/-]{20,}=*"),
    (URL_PASSWORD, urls::BEFORE_HOST),
    (URL_PASSWORD, urls::IN_QUERY),
];
pub(super) const KEY_HEADER: &str = r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----";
pub(super) const KEY_FOOTER: &str = r"-----END [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----";
pub(super) const PRIVATE_KEY: &str = "private-key";
pub(super) const GATEWAY_KEY: &str = "gateway-key";
const URL_PASSWORD: &str = "url-password";
pub(super) const AWS_SECRET: &str = "aws-secret";
const BEARER: &str = "bearer-token";

/// An escape that could stand for part of a secret, or a terminal's colour that could split one.
const ESCAPE: &str = r"\\u00[2-7]|\\/|\\u001[bB]\[";
/// What announces base64, which may hold text.
const BLOB: &str = r#""(?:blob|data)\\*"[ \t\r\n]*:[ \t\r\n]*\\*"|;base64,|"base64\\*"|"content":[ ]?"[A-Za-z0-9+/]{16}"#;
/// A match within a run of base64 this long is chance.
const BINARY_RUN: usize = 128;

const PERSONAL: &[(&str, &str)] = &[
    ("email", r"[A-Za-z0-9._%+-]{1,64}@(?:[A-Za-z0-9-]{1,63}\.){1,8}[A-Za-z]{2,24}"),
    (
        "card",
        r"(?-u:\b)(?:[2-6][0-9]{3}(?:[ -]?[0-9]{4}){3}|3[0-9]{3}[ -]?[0-9]{6}[ -]?[0-9]{4,5})(?-u:\b)",
    ),
    ("ssn", r"(?-u:\b)[0-9]{3}-[0-9]{2}-[0-9]{4}(?-u:\b)"),
    ("iban", r"(?-u:\b)[A-Z]{2}[0-9]{2}(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?(?-u:\b)"),
    ("phone", r"\+[1-9](?:[ .()-]{0,2}[0-9]){8,14}(?-u:\b)"),
];
const PATHS: &[(&str, &str)] = &[(
    "path",
    r#"(?:/(?:home|Users|root|var|etc|tmp|opt|srv|mnt|private)/|[A-Za-z]:\\+(?:Users|Windows)\\)[^\s"'<>|]*[^\s"'<>|\\.,;:)]"#,
)];

pub(super) static SECRET_RULES: LazyLock<Rules> = LazyLock::new(|| Rules::new(SECRETS));
pub(super) static PERSONAL_RULES: LazyLock<Rules> = LazyLock::new(|| Rules::new(PERSONAL));
pub(super) static PATH_RULES: LazyLock<Rules> = LazyLock::new(|| Rules::new(PATHS));

/// Finds something in every JSON text that has a secret in a string, however that is escaped.
pub(super) static QUICK: LazyLock<Regex> =
    LazyLock::new(|| built_in(&format!("{}|{ESCAPE}|{BLOB}|{MARK}|{CUT_MARK}", any_of(SECRETS))));
/// What stands in a text for what was taken out.
pub(super) const MARK: &str = r"\[redacted:[A-Za-z0-9_\-[^\x00-\x7f…]]+\]";
/// What stands for the end of a string that a projection has cut.
pub(super) const CUT_MARK: &str = r"\[cut: [0-9]+ more characters\]";

/// Whether `name` is that of a built-in rule which `search` applies.
pub(super) fn is_applied(name: &str, search: Search<'_>) -> bool {
    let tables = [
        (search.secrets, SECRETS),
        (search.redact.personal, PERSONAL),
        (search.redact.paths, PATHS),
    ];
    tables.iter().any(|(applies, table)| *applies && table.iter().any(|rule| rule.0 == name))
}

pub(super) struct Rules {
    any: Regex,
    each: Vec<(&'static str, Regex)>,
}

impl Rules {
    fn new(table: &[(&'static str, &str)]) -> Self {
        let each = table.iter().map(|(name, pattern)| (*name, built_in(pattern))).collect();
        Self { any: built_in(&any_of(table)), each }
    }

    /// Each rule searches by itself, so that one's false alarm hides nothing from another.
    pub(super) fn find<'a>(&'a self, text: &str) -> impl Iterator<Item = (Range<usize>, &'a str)> {
        let rules = self.any.is_match(text).then_some(&self.each).into_iter().flatten();
        rules.flat_map(move |(name, rule)| {
            rule.find_iter(text)
                .filter_map(move |found| Some((confirm(name, text, found.range())?, *name)))
        })
    }
}

/// The span to take out, unless the match is a false alarm.
fn confirm(name: &str, text: &str, Range { start, end }: Range<usize>) -> Option<Range<usize>> {
    let (before, found, after) = (text.get(..start)?, text.get(start..end)?, text.get(end..)?);
    let run = before.bytes().rev().take(BINARY_RUN).take_while(|byte| is_base64(*byte)).count();
    let has = |test: fn(&u8) -> bool| found.as_bytes().iter().any(test);
    let holds = match name {
        URL_PASSWORD => {
            return urls::password(before, found).map(|own| start + own.start..start + own.end);
        }
        PRIVATE_KEY => {
            let span = if found.starts_with("-----END") {
                start - keys::before_footer(before)?..end
            } else {
                start..end + keys::after_header(after)?
            };
            return (!is_made_up(text.get(span.clone())?)).then_some(span);
        }
        _ if is_sample(found) && !matches!(name, "email" | "path") => false,
        AWS_SECRET => {
            let goes_on = after.starts_with(|c: char| c.is_ascii_alphanumeric());
            return (!goes_on && !is_made_up(text.get(end - 40..end)?)).then_some(end - 40..end);
        }
        "email" | "ssn" | "phone" => true,
        "card" => {
            let is_fraction = matches!(before.as_bytes(), [.., b'0'..=b'9', b'.']);
            !is_fraction && passes_luhn(found)
        }
        "iban" => passes_mod_97(found),
        // The path of a web address does not count.
        "path" if !starts_word(before) && !before.ends_with("file://") => false,
        // In JSON, the next line follows a backslash.
        "path" if found.starts_with('/') => {
            return Some(start..start + found.find("\\n").unwrap_or(found.len()));
        }
        "path" => true,
        _ if run == BINARY_RUN || !starts_token(before, found) || is_made_up(found) => false,
        // Placeholders and names in prose have no digit, or no capital.
        BEARER => has(u8::is_ascii_digit),
        "api-key" if found.starts_with("sk-") => {
            has(u8::is_ascii_digit)
                && (has(u8::is_ascii_uppercase) || found.matches('-').count() < 4)
        }
        // A signed URL names its key, and does not work without that.
        "aws-key"
            if ["X-Amz-Credential=", "AWSAccessKeyId="].iter().any(|own| before.ends_with(own)) =>
        {
            false
        }
        "aws-key" => !after.starts_with(|c: char| c.is_ascii_alphanumeric()),
        _ => true,
    };
    let scheme = if name == BEARER { found.rfind(' ')? + 1 } else { 0 };
    holds.then_some(start + scheme..end)
}

/// Also after a diff's minus or a terminal's colour, unless its prefix ends common words.
fn starts_token(before: &str, found: &str) -> bool {
    let colour = before.strip_suffix(['m', 'K']).map(|own| own.as_bytes().iter().rev().take(32));
    let is_coloured = colour
        .is_some_and(|mut own| own.find(|byte| !b"0123456789;".contains(byte)) == Some(&b'['));
    let is_in_word = found.starts_with("sk-")
        && before.bytes().rev().nth(1).is_some_and(|own| own.is_ascii_alphanumeric());
    // Read byte by byte, a character of GBK or Shift JIS may end in a letter.
    let is_after_wide = matches!(before.chars().rev().nth(1), Some('\u{81}'..='\u{fe}'));
    starts_word(before)
        || is_coloured
        || (is_after_wide && !found.starts_with("sk-"))
        || (before.ends_with('-') && !is_in_word)
}

/// In JSON within JSON, or in a URL, an escape may end just before it.
fn starts_word(before: &str) -> bool {
    match before.as_bytes() {
        [.., b'\\', b'n' | b'r' | b't'] | [.., b'%', _, _] | [.., b'\\', b'u', _, _, _, _] => true,
        [.., last] => !last.is_ascii_alphanumeric() && !b"-_".contains(last),
        [] => true,
    }
}

pub(super) fn is_base64(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"+/-_".contains(&byte)
}

fn passes_luhn(number: &str) -> bool {
    let digits = number.chars().rev().filter_map(|c| c.to_digit(10)).enumerate();
    digits
        .map(|(at, digit)| if at % 2 == 1 { digit * 2 % 10 + digit / 5 } else { digit })
        .sum::<u32>()
        % 10
        == 0
}

fn passes_mod_97(iban: &str) -> bool {
    let values = iban.chars().skip(4).chain(iban.chars().take(4)).filter_map(|c| c.to_digit(36));
    values.fold(0, |rest, value| (rest * if value < 10 { 10 } else { 100 } + value) % 97) == 1
}

fn any_of(table: &[(&str, &str)]) -> String {
    table.iter().map(|rule| rule.1).collect::<Vec<_>>().join("|")
}

#[expect(clippy::expect_used, reason = "the tests compile every built-in rule")]
pub(super) fn built_in(pattern: &str) -> Regex {
    Regex::new(pattern).expect("a valid pattern")
}

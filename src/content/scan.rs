//! Finding secrets in a JSON value, and the edits that take them out.

use std::{
    borrow::Cow,
    collections::{BTreeSet, HashSet},
    ops::Range,
    sync::LazyLock,
};

use memchr::memmem;
use regex::Regex;

use super::{
    blob::{self, Blob},
    escapes::Reading,
    keys,
    known::{self, Credential},
    marks,
    rules::{
        AWS_SECRET, GATEWAY_KEY, PATH_RULES, PERSONAL_RULES, PRIVATE_KEY, QUICK, SECRET_RULES,
        built_in, is_applied, is_base64,
    },
    samples::{is_made_up, is_sample, is_token},
};
use crate::{
    config::{Content, Redact, Settings},
    mcp::{Edits, Value, quote},
};

const OWN: &str = "credential";
/// Past this many of one kind in one string, all of the string goes.
const MAX_HITS: usize = 100_000;
/// A user's pattern has a lower limit, since each of its searches may read the whole string.
const MAX_PATTERN_HITS: usize = 1000;
/// A string of nothing but base64 is binary from this length on.
const BINARY_BYTES: usize = 1024;
/// No header has a longer string.
const MAX_MIRRORED_BYTES: usize = 256 << 10;

type Spans<'i, 'a> = &'i mut dyn Iterator<Item = (Range<usize>, &'a str)>;
/// A search, and the members that it spares.
type How<'a> = (Search<'a>, fn(&str, usize) -> bool);

pub(crate) struct Scanner {
    credentials: Vec<Credential>,
    /// A part of each, which no JSON writer escapes.
    parts: Vec<memmem::Finder<'static>>,
    patterns: Vec<(String, Regex)>,
    allowed: Vec<String>,
}

/// What one search looks for.
#[derive(Clone, Copy, Default)]
pub(crate) struct Search<'a> {
    pub(crate) secrets: bool,
    pub(crate) redact: Redact,
    /// A token that the gateway has just shown to the server.
    pub(crate) token: Option<&'a str>,
    /// The upstream that wrote the text. Its credentials count even if they are ordinary words.
    pub(crate) author: Option<&'a str>,
    /// Only the gateway's own secrets count, as in a file in `allow_paths`.
    pub(crate) only_own: bool,
    /// Only the random words of a secret are removed, so that nothing can hide behind a mark.
    pub(crate) narrow: bool,
}

impl Search<'_> {
    /// A search for secrets alone, whoever wrote the text.
    pub(crate) const SECRETS: Self = Self {
        secrets: true,
        redact: Redact { personal: false, paths: false },
        token: None,
        author: None,
        only_own: false,
        narrow: false,
    };
}

pub(crate) struct Hit<'a> {
    pub(crate) span: Range<usize>,
    pub(crate) rule: &'a str,
    is_secret: bool,
}

#[derive(Default)]
pub(crate) struct Findings {
    pub(crate) edits: Edits,
    /// Each string that a header could mirror, as it was and as it will be.
    pub(crate) changes: Vec<(String, String)>,
    pub(crate) has_secret: bool,
    /// A member's name has a secret.
    pub(crate) in_name: bool,
    /// The names of the rules.
    pub(crate) kinds: BTreeSet<String>,
    spread_keys: keys::Pieces,
}

impl Scanner {
    /// Builds one that looks for every credential that the gateway knows.
    pub(crate) fn of(settings: &Settings) -> Self {
        Self::with(&settings.content, known::credentials(settings))
    }

    pub(crate) fn new(content: &Content, credentials: Vec<String>) -> Self {
        Self::with(content, credentials.into_iter().map(Credential::new).collect())
    }

    fn with(content: &Content, mut credentials: Vec<Credential>) -> Self {
        credentials.sort();
        credentials.dedup();
        let parts = credentials
            .iter()
            .map(|own| memmem::Finder::new(plain_part(&own.text)).into_owned())
            .collect();
        let patterns =
            content.patterns.iter().map(|(name, own)| (name.0.clone(), own.0.clone())).collect();
        Self { credentials, parts, patterns, allowed: content.allow_values.clone() }
    }

    /// Whether `text` is one of `allow_values`, or the secret part of one.
    pub(crate) fn allows(&self, text: &str) -> bool {
        self.allowed.iter().any(|value| value.contains(text))
    }

    /// Whether `search` could leave a mark with the name `rule`.
    pub(crate) fn marks_with(&self, rule: &str, search: Search<'_>) -> bool {
        is_applied(rule, search)
            || (search.secrets && (rule == OWN || self.patterns.iter().any(|own| own.0 == rule)))
    }

    /// `false` if the JSON text `raw` has nothing to find. Most messages take only this.
    pub(crate) fn may_hold(&self, raw: &str, search: Search<'_>) -> bool {
        let secret = || {
            !self.patterns.is_empty()
                || QUICK.is_match(raw)
                || self
                    .credentials
                    .iter()
                    .zip(&self.parts)
                    .any(|(own, part)| search.wants(own) && part.find(raw.as_bytes()).is_some())
                || search.token.is_some_and(|token| {
                    memmem::find(raw.as_bytes(), plain_part(token).as_bytes()).is_some()
                })
        };
        search.redact != Redact::default() || (search.secrets && secret())
    }

    /// `spares` names the members that are no content, by their name and depth.
    pub(crate) fn scan(
        &self,
        value: Value<'_>,
        search: Search<'_>,
        spares: fn(&str, usize) -> bool,
    ) -> Findings {
        let mut findings = Findings::default();
        if search.secrets && !search.only_own {
            findings.spread_keys = keys::spread(value, spares);
        }
        self.walk(value, "", 0, (search, spares), &mut findings);
        findings
    }

    /// Sorted by their start. They may overlap. Base64 within `text` that hides one goes whole.
    pub(crate) fn find<'a>(&'a self, text: &str, search: Search<'_>) -> Vec<Hit<'a>> {
        let json = Reading::as_json(text);
        let mut hits = self.find_written(text, &json, search);
        // An approver must not be shown one mark for a whole file.
        for (span, decoded) in blob::embedded(&json.text).take_while(|_| !search.narrow) {
            let hidden = self.find_written(&decoded, &Reading::as_json(&decoded), search);
            let worst = hidden.into_iter().max_by_key(|hit| hit.is_secret);
            hits.extend(worst.map(|hit| Hit { span: json.locate(span), ..hit }));
        }
        if search.narrow {
            hits = hits.into_iter().flat_map(|hit| hit.narrowed(text)).collect();
        }
        hits.sort_by_key(|hit| (hit.span.start, !hit.span.end));
        hits.dedup_by_key(|hit| hit.span.clone());
        hits
    }

    fn find_written<'a>(
        &'a self,
        text: &str,
        json: &Reading<'_>,
        search: Search<'_>,
    ) -> Vec<Hit<'a>> {
        let plain = Reading::as_plain(text);
        let mut hits = Vec::new();
        let mut add = |reading: &Reading<'_>, found: Spans<'_, 'a>, limit, is_secret| {
            for (count, (mut span, rule)) in found.take(limit + 1).enumerate() {
                if count == limit {
                    span = 0..reading.text.len();
                }
                if !reading.text.get(span.clone()).is_some_and(|own| self.allows(own)) {
                    hits.push(Hit { span: reading.locate(span), rule, is_secret });
                }
            }
        };
        if search.secrets {
            let bare = Reading::without_colours(text);
            for reading in [json].into_iter().chain(&bare) {
                let mut formats = SECRET_RULES
                    .find(&reading.text)
                    .filter(|(_, rule)| !search.only_own || *rule == GATEWAY_KEY);
                add(reading, &mut formats, MAX_HITS, true);
            }
            let token = search.token.map(|token| Credential::new(token.into()));
            // A credential or a pattern may have a backslash of its own.
            let plain = Some(&plain).filter(|plain| plain.text != json.text);
            for reading in [json].into_iter().chain(plain).chain(&bare) {
                for own in self.credentials.iter().filter(|own| search.wants(own)).chain(&token) {
                    add(
                        reading,
                        &mut own.find(&reading.text).map(|span| (span, OWN)),
                        MAX_HITS,
                        true,
                    );
                }
                if search.only_own {
                    continue;
                }
                for (name, pattern) in &self.patterns {
                    let mut found =
                        pattern.find_iter(&reading.text).map(|own| (own.range(), &**name));
                    add(reading, &mut found, MAX_PATTERN_HITS, true);
                }
            }
        }
        if search.redact.personal {
            add(json, &mut PERSONAL_RULES.find(&json.text), MAX_HITS, false);
        }
        if search.redact.paths {
            add(&plain, &mut PATH_RULES.find(&plain.text), MAX_HITS, false);
        }
        hits
    }

    fn walk(
        &self,
        value: Value<'_>,
        name: &str,
        depth: usize,
        how: How<'_>,
        findings: &mut Findings,
    ) {
        let search = how.0;
        if let Some(pieces) = findings.spread_keys.remove(&keys::address(value)) {
            self.redact_pieces(value, pieces, search, findings);
        } else if value.is_string() {
            self.redact(value, name, search, findings);
        } else if value.is_object() {
            self.walk_members(value, depth, how, findings);
        } else if value.is_number() && search.redact.personal {
            let personal = Search { redact: search.redact, ..Search::default() };
            if let Some(clean) = self.clean(value.raw(), personal, findings) {
                findings.change(value, value.raw().into(), clean);
            }
        }
        value.items().for_each(|item| self.walk(item, name, depth + 1, how, findings));
    }

    fn walk_members(&self, object: Value<'_>, depth: usize, how: How<'_>, findings: &mut Findings) {
        let (search, spares) = how;
        // A schema may well have a property that is named like a weak password.
        let in_names = Search { author: None, ..search };
        let mut taken = None::<HashSet<String>>;
        for (key, member) in object.pairs() {
            let name = key.as_str().unwrap_or(key.raw().into());
            if spares(&name, depth) {
                continue;
            }
            let hits = if self.may_hold(&name, in_names) {
                self.find(&name, in_names)
            } else {
                Vec::new()
            };
            if !hits.is_empty() {
                findings.note(&hits);
                findings.in_name |= hits.iter().any(|hit| hit.is_secret);
                let taken =
                    taken.get_or_insert_with(|| object.members().map(|own| own.0.into()).collect());
                findings.change(key, name.clone(), unique(marks::replace(&name, &hits), taken));
            }
            let is_blob = member.is_string()
                && match &*name {
                    "data" | "blob" => true,
                    "content" => object.text("encoding").as_deref() == Some("base64"),
                    _ => false,
                };
            // Some servers do not say that their `content` is base64.
            if (is_blob || name == "content") && self.redact_blob(member, search, findings) {
                continue;
            }
            let is_media = is_blob && object.get("mimeType").or(object.get("uri")).is_some();
            if !is_media
                || !is_binary(member.raw())
                || findings.spread_keys.contains_key(&keys::address(member))
                || self.starts_secret(member.raw(), search)
            {
                self.walk(member, &name, depth + 1, how, findings);
            }
        }
    }

    fn redact(&self, value: Value<'_>, name: &str, search: Search<'_>, findings: &mut Findings) {
        let raw = value.raw();
        if search.secrets
            && !search.only_own
            && let Some(key) = aws_secret(name, value).filter(|key| !self.allows(key))
            && (!search.narrow || is_token(&key))
        {
            findings.note(&[Hit { span: 0..key.len(), rule: AWS_SECRET, is_secret: true }]);
            return findings.change(value, key, format!("[redacted:{AWS_SECRET}]"));
        }
        if !self.may_hold(raw, search)
            || (raw.starts_with("\"data:") && self.redact_blob(value, search, findings))
            || (raw.len() >= BINARY_BYTES && is_binary(raw) && !self.starts_secret(raw, search))
        {
            return;
        }
        // Half a surrogate pair must not hide the rest.
        let text = value.as_str().unwrap_or(raw.into());
        if let Some(clean) = self.clean(&text, search, findings) {
            findings.change(value, text, clean);
        }
    }

    /// For a string that holds `pieces` of a key which begins or ends in another.
    fn redact_pieces(
        &self,
        value: Value<'_>,
        pieces: Vec<Range<usize>>,
        search: Search<'_>,
        findings: &mut Findings,
    ) {
        let text = value.as_str().unwrap_or_default();
        let mut hits = self.find(&text, search);
        let pieces = pieces
            .into_iter()
            .filter(|span| !text.get(span.clone()).is_some_and(|own| self.allows(own)));
        for hit in pieces.map(|span| Hit { span, rule: PRIVATE_KEY, is_secret: true }) {
            hits.extend(if search.narrow { hit.narrowed(&text) } else { vec![hit] });
        }
        hits.sort_by_key(|hit| hit.span.start);
        findings.note(&hits);
        if !hits.is_empty() {
            let clean = marks::replace(&text, &hits);
            findings.change(value, text, clean);
        }
    }

    /// Returns whether `value` is the base64 of a text in which something was found.
    fn redact_blob(&self, value: Value<'_>, search: Search<'_>, findings: &mut Findings) -> bool {
        let Some(encoded) = value.as_str() else { return false };
        let clean = Blob::decode(&encoded)
            .and_then(|blob| Some(blob.encode(&self.clean(&blob.text, search, findings)?)));
        clean.map(|clean| findings.change(value, encoded, clean)).is_some()
    }

    /// `None` if `text` has nothing to take out.
    fn clean(&self, text: &str, search: Search<'_>, findings: &mut Findings) -> Option<String> {
        let hits = self.find(text, search);
        findings.note(&hits);
        (!hits.is_empty()).then(|| marks::replace(text, &hits))
    }

    /// A long token may look like binary, but only a token is a match from its first byte.
    fn starts_secret(&self, raw: &str, search: Search<'_>) -> bool {
        let (text, mut own) = (
            raw.trim_matches('"'),
            self.credentials.iter().map(|own| &*own.text).chain(search.token),
        );
        search.secrets
            && (own.any(|own| text.starts_with(own))
                || SECRET_RULES.find(text.get(..256).unwrap_or(text)).any(|hit| hit.0.start == 0))
    }
}

impl Hit<'_> {
    /// Narrows the hit to its words that look random. A known credential stays whole, since nobody
    /// else words it.
    fn narrowed(self, text: &str) -> Vec<Self> {
        static WORD: LazyLock<Regex> = LazyLock::new(|| built_in("[A-Za-z0-9+/_-]{12,}=*"));
        if [OWN, GATEWAY_KEY].contains(&self.rule) {
            return vec![self];
        }
        let is_random = |word: &str| {
            is_token(word)
                || (word.len() >= 20 && word.bytes().all(|own| own.is_ascii_alphanumeric()))
        };
        let (start, words) =
            (self.span.start, WORD.find_iter(text.get(self.span.clone()).unwrap_or_default()));
        let words = words.filter(|word| is_random(word.as_str()));
        words.map(|word| Self { span: start + word.start()..start + word.end(), ..self }).collect()
    }
}

impl Search<'_> {
    fn wants(&self, credential: &Credential) -> bool {
        credential.upstream.is_none() || credential.upstream.as_deref() == self.author
    }
}

impl Findings {
    fn note(&mut self, hits: &[Hit<'_>]) {
        for hit in hits {
            self.has_secret |= hit.is_secret;
            if !self.kinds.contains(hit.rule) {
                self.kinds.insert(hit.rule.into());
            }
        }
    }

    /// A long text is let go of before its next copy is made.
    fn change(&mut self, value: Value<'_>, old: Cow<'_, str>, new: String) {
        let old = Some(old).filter(|old| old.len() <= MAX_MIRRORED_BYTES).map(Cow::into_owned);
        self.edits.replace(value, quote(&new));
        self.changes.extend(old.map(|old| (old, new)));
    }
}

/// This one secret is known only by the name that it stands under.
fn aws_secret<'a>(name: &str, value: Value<'a>) -> Option<Cow<'a, str>> {
    const ENDS: [&str; 3] = ["ecret_access_key", "ECRET_ACCESS_KEY", "ecretAccessKey"];
    if !ENDS.iter().any(|end| name.ends_with(end)) {
        return None;
    }
    value.as_str().filter(|text| {
        text.len() == 40 && text.bytes().all(is_base64) && !is_sample(text) && !is_made_up(text)
    })
}

/// Two names may get the same mark, and one member would be lost.
fn unique(mut name: String, taken: &mut HashSet<String>) -> String {
    while !taken.insert(name.clone()) {
        name = format!("{name} {}", taken.len());
    }
    name
}

/// `raw` is a JSON string.
fn is_binary(raw: &str) -> bool {
    let inner = raw.trim_matches('"');
    let inner = inner
        .strip_prefix("data:")
        .and_then(|url| url.split_once(";base64,"))
        .filter(|own| own.0.len() < 100)
        .map_or(inner, |own| own.1);
    // Some writers escape `/`, `+` and `=`. Lines and words would be text.
    let mut parts = inner.split('\\');
    let is_plain = |part: &str| part.bytes().all(|byte| is_base64(byte) || byte == b'=');
    parts.next().is_some_and(is_plain)
        && parts.all(|part| {
            is_plain(part)
                && ["/", "u002b", "u002B", "u003d", "u003D"].iter().any(|own| part.starts_with(own))
        })
}

fn plain_part(credential: &str) -> &str {
    let parts = credential.split(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c));
    parts.max_by_key(|part| part.len()).unwrap_or_default()
}

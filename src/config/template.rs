//! Text with `{tenant}` and `{principal}` in it. A name fills its slot and changes nothing around
//! it, and two different callers never get the same text.

use std::fmt;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use schemars::JsonSchema;
use serde::Deserialize;

use super::value;
use crate::lease::Identity;

const ESCAPED_IN_URL: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'.').remove(b'-');
const ESCAPED_IN_TEXT: &AsciiSet = &ESCAPED_IN_URL.remove(b'@').remove(b'+');
/// Top-level domains under which nobody outside can register a name.
const PRIVATE_DOMAINS: [&str; 4] = ["internal", "local", "localhost", "svc"];

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub(crate) struct Template {
    head: String,
    /// Each slot comes with the text that follows it.
    slots: Vec<(Slot, Within, String)>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Slot {
    Tenant,
    Principal,
}

#[derive(Clone, Copy, PartialEq)]
enum Within {
    Text,
    Host,
    Path,
}

impl Template {
    pub(super) fn url(text: &str) -> Result<Self, &'static str> {
        const HOST: &str = "in a host, put `{tenant}` or `{principal}` before a fixed domain or \
                            after a fixed prefix, so that a name cannot choose the server";
        let template = Self::try_from(text.trim().to_owned())?;
        if template.slots.iter().any(|slot| slot.1 == Within::Text) {
            return Err(HOST);
        }
        let before =
            template.slots.iter().fold(template.head.clone(), |text, slot| text + "x" + &slot.2);
        let sample = value::web_url(&before)?;
        sample
            .as_str()
            .parse::<http::Uri>()
            .map_err(|_| "percent-encode the odd characters in `url`")?;
        if let Some((_, _, after)) = template.slots.iter().rfind(|slot| slot.1 == Within::Host) {
            let rest = after.split(['/', '?', ':']).next().unwrap_or_default();
            let prefix = template.head.split_once("://").map_or("", |(_, prefix)| prefix);
            let one_label = !sample.host_str().unwrap_or_default().contains('.');
            let has_prefix = one_label && prefix.starts_with(|c: char| c.is_ascii_alphabetic());
            let domain =
                rest.trim_end_matches('.').split_once('.').map_or("", |(_, domain)| domain);
            if !domain.contains('.') && !PRIVATE_DOMAINS.contains(&domain) && !has_prefix {
                return Err(HOST);
            }
        }
        Ok(template)
    }

    /// For a text that is a host, without a scheme.
    pub(super) fn in_host(mut self) -> Self {
        self.slots.iter_mut().for_each(|slot| slot.1 = Within::Host);
        self
    }

    pub(crate) fn is_https(&self) -> bool {
        self.head.to_ascii_lowercase().starts_with("https:")
    }

    /// Whether `text` stands before its first slot.
    pub(super) fn mentions(&self, text: &str) -> bool {
        self.head.contains(text)
    }

    pub(crate) fn has(&self, slot: Slot) -> bool {
        self.slots.iter().any(|(own, ..)| *own == slot)
    }

    /// `None` if a name is absent, or could be taken for more than a name.
    pub(crate) fn fill(&self, caller: &Identity) -> Option<String> {
        let mut text = self.head.clone();
        for (at, (slot, within, after)) in self.slots.iter().enumerate() {
            let name = match slot {
                Slot::Tenant => caller.tenant.as_deref()?,
                Slot::Principal => &caller.principal,
            };
            let part = within.spell(name)? + after;
            // Otherwise `a-b` and `c` would get the place of `a` and `b-c`.
            if at + 1 < self.slots.len() && part.find(after) != Some(part.len() - after.len()) {
                return None;
            }
            text += &part;
        }
        Some(text)
    }
}

/// Shows the template as it was written.
impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.head)?;
        self.slots.iter().try_for_each(|(slot, _, after)| match slot {
            Slot::Tenant => write!(f, "{{tenant}}{after}"),
            Slot::Principal => write!(f, "{{principal}}{after}"),
        })
    }
}

impl Within {
    /// A URL may stand anywhere: in an argument, a variable or a header.
    fn between(before: &str, after: &str) -> Self {
        let word = before.rsplit(char::is_whitespace).next().unwrap_or_default();
        let is_user = after.split(['/', '?']).next().is_some_and(|rest| rest.contains('@'));
        match word.split_once("://") {
            None => Self::Text,
            Some((_, host)) if is_user || host.contains(['/', '?']) => Self::Path,
            Some(_) => Self::Host,
        }
    }

    fn spell(self, name: &str) -> Option<String> {
        // Escaping is not enough for these: a server may undo it before it reads a path.
        let steers = |c: char| c == '/' || c == '\\' || c.is_control();
        if name.is_empty() || name.starts_with(['.', '-']) || name.contains(steers) {
            return None;
        }
        let in_label = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
        match self {
            Self::Text => Some(utf8_percent_encode(name, ESCAPED_IN_TEXT).to_string()),
            Self::Path => Some(utf8_percent_encode(name, ESCAPED_IN_URL).to_string()),
            Self::Host => (name.len() <= 63 && name.bytes().all(in_label)).then(|| name.into()),
        }
    }
}

impl TryFrom<String> for Template {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        const SLOTS: [(Slot, &str); 2] =
            [(Slot::Tenant, "{tenant}"), (Slot::Principal, "{principal}")];
        let (mut rest, mut slots) = (text.as_str(), Vec::new());
        while let Some((slot, (before, after))) = SLOTS
            .iter()
            .filter_map(|(slot, name)| Some((*slot, rest.rsplit_once(name)?)))
            .min_by_key(|(_, (_, after))| after.len())
        {
            if after.is_empty() && !slots.is_empty() {
                return Err("put a separator such as `/` between `{tenant}` and `{principal}`");
            }
            slots.insert(0, (slot, Within::between(before, after), after.to_owned()));
            rest = before;
        }
        // Passed on as it stands, it would put every tenant in one place.
        if slots.iter().map(|slot| slot.2.as_str()).chain([rest]).any(has_misspelt_slot) {
            return Err(
                "only `{tenant}` and `{principal}` are filled in; write them exactly so, in lower case",
            );
        }
        Ok(Self { head: rest.to_owned(), slots })
    }
}

/// Other words in braces may be a script's or a server's own.
fn has_misspelt_slot(text: &str) -> bool {
    let text = text.to_lowercase().replace("${", "");
    let words = text.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0.trim()));
    words.filter(|word| word.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c))).any(
        |word| {
            let is_near = |name| word.contains(name) || strsim::osa_distance(word, name) <= 2;
            word == "user" || is_near("tenant") || is_near("principal")
        },
    )
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::*;

    fn caller(tenant: &str, principal: &str) -> Identity {
        Identity { tenant: Some(tenant.into()), principal: principal.into(), ..Identity::default() }
    }

    fn text(template: &str) -> Template {
        template.to_owned().try_into().unwrap()
    }

    #[test]
    fn a_name_is_escaped_or_refused() {
        let template = text("data/{tenant}/{principal}.json");
        let filled = template.fill(&caller("acme", "auth0|a b@x.io"));
        assert_eq!(filled.unwrap(), "data/acme/auth0%7Ca%20b@x.io.json");
        for name in ["", "..", ".ssh", "-rf", "a/b", "a\\b", "a\nb", "a\0"] {
            assert_eq!(template.fill(&caller(name, "alice")), None, "{name:?}");
        }
        assert_eq!(template.fill(&Identity { tenant: None, ..caller("", "alice") }), None);
        let nested = text("{tenant}").fill(&caller("{principal}", "alice"));
        assert_eq!(nested.unwrap(), "%7Bprincipal%7D");
    }

    #[test]
    fn a_misspelt_slot_is_an_error_and_other_braces_are_text() {
        for slot in ["{tennant}", "{ tenant }", "{tenant_id}", "{Principle}", "{user}"] {
            assert!(Template::try_from(format!("data/{slot}")).is_err(), "{slot}");
        }
        for other in ["{print}", r#"{"tenant":1}"#, "${TENANT_ID}", "{}", "{tenant"] {
            assert_eq!(text(other).fill(&caller("acme", "a")).unwrap(), other);
        }
    }

    #[test]
    fn a_name_cannot_choose_the_server() {
        for url in [
            "{tenant}://a.example",
            "http://{tenant}/mcp",
            "http://{tenant}./mcp",
            "http://a.example{tenant}/mcp",
            "http://a.{tenant}/mcp",
            "http://10.0.0.{tenant}/mcp",
            "http://a.example:{tenant}/mcp",
            "http://{tenant}@a.example/mcp",
            "http://{tenant}example.com/mcp",
            "http://mcp-{tenant}.com/mcp",
            "http://{Tenant}.a.example/mcp",
        ] {
            assert!(Template::url(url).is_err(), "{url}");
        }
        for (template, filled) in [
            (Template::url("http://mcp-{tenant}:80/mcp").unwrap(), "http://mcp-acme:80/mcp"),
            (Template::url("http://{tenant}.internal").unwrap(), "http://acme.internal"),
            (text("--url=https://{tenant}.a.example"), "--url=https://acme.a.example"),
            (text("{tenant}.a.example").in_host(), "acme.a.example"),
        ] {
            assert_eq!(template.fill(&caller("acme", "a")).unwrap(), filled);
            for name in ["Acme", "a.b", "a@b", "a:1"] {
                assert_eq!(template.fill(&caller(name, "alice")), None, "{name} {filled}");
            }
        }
        let user = text("db://{principal}@host").fill(&caller("acme", "a@b"));
        assert_eq!(user.unwrap(), "db://a%40b@host");
    }

    #[test]
    fn different_callers_get_different_texts() {
        let pieces = ["", "a", "%", "2", "20", "_", " ", "-"];
        let names: HashSet<_> =
            pieces.iter().flat_map(|a| pieces.map(|b| format!("a{a}{b}"))).collect();
        for template in ["{tenant}-{principal}", "{principal}__{tenant}", "{tenant}2{principal}a"] {
            let template = text(template);
            let callers = names.iter().flat_map(|a| names.iter().map(|b| caller(a, b)));
            let filled: Vec<_> = callers.filter_map(|caller| template.fill(&caller)).collect();
            assert!(filled.len() > names.len());
            assert_eq!(filled.iter().collect::<HashSet<_>>().len(), filled.len());
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_url_keeps_its_shape(tenant in "[a.?#@:-]{1,3}|[a-z]{1,5}", principal in "\\PC{1,8}|%2e%2e") {
            let template = Template::url("https://{tenant}.example.com/{principal}/mcp?u={principal}");
            if let Some(filled) = template.unwrap().fill(&caller(&tenant, &principal)) {
                let url = url::Url::parse(&filled).unwrap();
                prop_assert_eq!(url.host_str().unwrap(), format!("{tenant}.example.com"));
                prop_assert_eq!(url.path_segments().unwrap().count(), 2);
                prop_assert_eq!(url.query_pairs().collect::<Vec<_>>(), [("u".into(), principal.into())]);
            }
        }
    }
}

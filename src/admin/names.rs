//! Names that an operator types. Names are compared byte for byte, so a character that cannot be
//! seen would make a revocation or a filter miss its caller.

use std::{collections::BTreeSet, sync::LazyLock};

use futures_util::future::join_all;
use regex::{Captures, Regex};

use super::{Operator, Problem};
use crate::{
    gateway::Core,
    lease::{Field, Subject},
};

/// This matches a space at either end, any other white space, and what a screen draws as nothing.
#[expect(clippy::unwrap_used, reason = "the pattern is fixed, and a test uses it")]
static HIDDEN: LazyLock<Regex> = LazyLock::new(|| {
    let unseen = r"[\s\p{Cc}\p{Cf}\p{Default_Ignorable_Code_Point}\u2800]";
    Regex::new(&format!("^{unseen}+|{unseen}+$|[{unseen}--[ ]]")).unwrap()
});

pub(super) fn has_hidden(name: &str) -> bool {
    HIDDEN.is_match(name)
}

/// Returns `name` as a person reads it.
pub(super) fn visible(name: &str) -> String {
    let inner_space = |found: &Captures<'_>| {
        let found = found.get_match();
        let is_inner = found.start() > 0 && found.end() < name.len();
        if is_inner && found.as_str().trim().is_empty() { " " } else { "" }
    };
    HIDDEN.replace_all(name, inner_space).into()
}

/// Refuses a name with hidden characters, unless a caller has had it or the operator says `exact`.
pub(super) async fn check_typed(
    core: &Core,
    operator: &Operator,
    subject: &Subject,
    exact: bool,
) -> Result<(), Problem> {
    let odd = subject.names().filter(|(_, name)| !exact && has_hidden(name));
    let checks = odd.map(async |(field, name)| {
        match core.identities.seen.has(operator.tenant.as_deref(), field, name).await {
            Ok(true) => Ok(()),
            _ => Err(refusal(field.as_str(), name, ", and no caller is known to have that name")),
        }
    });
    join_all(checks).await.into_iter().collect()
}

/// Does the same for a name that no credential carries, such as a resource's.
pub(super) fn check_plain(what: &str, name: Option<&str>, exact: bool) -> Result<(), Problem> {
    match name {
        Some(name) if !exact && has_hidden(name) => Err(refusal(what, name, "")),
        _ => Ok(()),
    }
}

/// Says that `name` has hidden characters, and shows them.
pub(super) fn remark(what: &str, name: &str) -> String {
    format!("the {what} {} has white space at an end or an invisible character", shown(name))
}

/// Warns of each name that no caller has had. An operator of one tenant is not told, since names
/// that were seen before an upgrade have no tenant on record.
pub(super) async fn misspellings(
    core: &Core,
    operator: &Operator,
    subject: &Subject,
) -> Vec<String> {
    let names = subject.names().filter(|_| operator.tenant.is_none());
    let warnings = names.map(async |(field, name)| {
        let (what, quoted) = (field.as_str(), shown(name));
        match core.identities.seen.has(None, field, name).await {
            Ok(true) => None,
            Ok(false) => Some(format!("no caller has had the {what} {quoted}; check its spelling")),
            Err(_) => Some(format!(
                "the store does not answer, so the spelling of the {what} {quoted} was not checked"
            )),
        }
    });
    join_all(warnings).await.into_iter().flatten().collect()
}

/// Warns of this replica's recent callers whose names only look like those of `subject`.
pub(super) fn lookalikes(core: &Core, operator: &Operator, subject: &Subject) -> Vec<String> {
    let typed = Vec::from_iter(subject.names().map(|(field, name)| (field, name, visible(name))));
    let looks_typed = |(field, name): &(Field, &str)| {
        typed.iter().any(|(own, typed, looks)| {
            own == field && name != typed && (name == looks || visible(name) == *looks)
        })
    };
    let callers = core.authority.executions.stored_callers();
    let seen = callers.iter().filter(|own| operator.sees(own.identity.tenant.as_ref()));
    let alike = BTreeSet::from_iter(seen.flat_map(|own| own.identity.names()).filter(looks_typed));
    let warning = |(field, name): (Field, &str)| {
        let (what, name) = (field.as_str(), shown(name));
        format!("a caller has the {what} {name}, which looks the same and is not covered")
    };
    alike.into_iter().map(warning).collect()
}

fn refusal(what: &str, name: &str, unknown: &str) -> Problem {
    Problem::bad(format!(
        "{}{unknown}; write it as {}, or set `exact` (`--exact`) to use it as typed",
        remark(what, name),
        shown(&visible(name))
    ))
}

/// Quotes `name`, with each hidden character but a plain space as an escape.
fn shown(name: &str) -> String {
    let escape = |own: char| if own == ' ' { own.into() } else { own.escape_unicode().to_string() };
    let escaped = HIDDEN.replace_all(name, |found: &Captures<'_>| {
        String::from_iter(found.get_match().as_str().chars().map(escape))
    });
    format!("\"{escaped}\"")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_what_cannot_be_seen_is_hidden() {
        for name in ["rogue-bot", "Ada Lovelace", "José", "e\u{301}", "山田 太郎", "a@b.example"]
        {
            assert!(!has_hidden(name), "{name}");
        }
        for (name, looks, quoted) in [
            (" bot\n", "bot", r#"" bot\u{a}""#),
            ("b\u{200b}ot\u{3164}", "bot", r#""b\u{200b}ot\u{3164}""#),
            ("Ada\u{a0}L", "Ada L", r#""Ada\u{a0}L""#),
            ("\u{feff} bot", "bot", r#""\u{feff} bot""#),
        ] {
            assert_eq!((has_hidden(name), &*visible(name), &*shown(name)), (true, looks, quoted));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_name_that_a_refusal_suggests_is_taken(name in "[ab \t\u{a0}\u{200b}\u{202e}]{0,8}") {
            prop_assert!(!has_hidden(&visible(&name)));
            prop_assert_eq!(has_hidden(&name), visible(&name) != name);
        }
    }
}

//! What each type of event means here: CAEP 1.0, RISC 1.0, and the stream's own.

use std::time::Duration;

use serde_json::Value;

use super::{
    Refused,
    subject::{Subjects, member_named},
};
use crate::{
    clock::{self, UnixMs},
    lease::{Impact, Member, Name},
};

const PREFIX: &str = "https://schemas.openid.net/secevent/";
/// A time further ahead than this is taken for the time of arrival, or it would lock a user out.
const MAX_AHEAD: Duration = Duration::from_secs(300);

#[derive(Debug, PartialEq)]
pub(crate) enum Meaning<'a> {
    Signal { impact: Impact, members: Vec<Vec<Name>>, at: UnixMs },
    Verification { state: Option<&'a str> },
    StreamUpdated { status: &'a str },
    Nothing,
    UnknownType,
}

/// The meaning of the member `kind` of a token's `events`.
pub(crate) fn read<'a>(
    token: &Value,
    kind: &str,
    event: &'a Value,
    subjects: &Subjects<'_>,
) -> Result<Meaning<'a>, Refused> {
    let text = |key| event.get(key).and_then(Value::as_str);
    let is = |key, word: &str| text(key).is_some_and(|text| text.eq_ignore_ascii_case(word));
    let ends_if = |ends| if ends { Impact::End } else { Impact::Recheck };
    let Some((family, name)) = family_and_name(kind) else { return Ok(Meaning::UnknownType) };
    let impact = match (family, name) {
        ("caep", "session-revoked") | ("risc", "sessions-revoked") => Impact::EndSession,
        // A recheck would read the old claims.
        ("caep", "token-claims-change") | ("oauth", "tokens-revoked") => Impact::End,
        ("caep", "credential-change") => ends_if(!is("change_type", "create")),
        ("caep", "assurance-level-change") => ends_if(!is("change_direction", "increase")),
        ("caep", "device-compliance-change") => ends_if(!is("current_status", "compliant")),
        ("caep", "risk-level-change") => ends_if(is("current_level", "HIGH")),
        ("risc", "account-disabled") => Impact::Disable,
        ("risc", "account-enabled") => Impact::Enable,
        ("risc", "account-purged") => Impact::Purge,
        (
            "risc",
            "credential-compromise"
            | "account-credential-change-required"
            | "recovery-activated"
            | "identifier-recycled",
        ) => Impact::End,
        ("risc", "identifier-changed" | "recovery-information-changed") => Impact::Recheck,
        ("caep", "session-established" | "session-presented") => return Ok(Meaning::Nothing),
        ("risc", _) if name.starts_with("opt-") => return Ok(Meaning::Nothing),
        ("ssf" | "risc", "verification") => {
            return Ok(Meaning::Verification { state: text("state") });
        }
        ("ssf", "stream-updated") => {
            return Ok(Meaning::StreamUpdated { status: text("status").unwrap_or_default() });
        }
        _ => return Ok(Meaning::UnknownType),
    };
    let stated =
        if name == "risk-level-change" { text("principal").and_then(member_named) } else { None };
    let kinds = match name {
        _ if stated.is_some() => stated.as_slice(),
        "device-compliance-change" => &[Member::Device, Member::User],
        _ if family == "caep" => &[Member::Session, Member::User],
        _ => &[Member::User],
    };
    // Okta and Google put the subject inside the event.
    let subject = token.get("sub_id").or_else(|| event.get("subject"));
    let subject = subject.ok_or(Refused::request("the event names no subject"))?;
    let at = time(event.get("event_timestamp")).or_else(|| time(token.get("iat")));
    let at = at.filter(|at| *at <= clock::after(MAX_AHEAD)).unwrap_or_else(clock::now);
    Ok(Meaning::Signal { impact, members: subjects.read(subject, kinds)?, at })
}

/// Whether a token may leave out its `typ`, as those from before Shared Signals do. It must not be
/// possible to take it for any other kind of token.
pub(super) fn is_early_risc(token: &Value) -> bool {
    let mut kinds =
        token.get("events").and_then(Value::as_object).into_iter().flat_map(|e| e.keys());
    kinds.all(|kind| matches!(family_and_name(kind), Some(("risc" | "oauth", _))))
        && ["sub_id", "sub", "exp"].iter().all(|claim| token.get(claim).is_none())
}

pub(super) fn requested() -> Vec<String> {
    let caep = "session-revoked token-claims-change credential-change assurance-level-change \
                device-compliance-change risk-level-change";
    let risc = "sessions-revoked account-disabled account-enabled account-purged \
                credential-compromise account-credential-change-required recovery-activated \
                identifier-recycled identifier-changed recovery-information-changed";
    let of = |(family, names): (&'static str, &'static str)| {
        names.split(' ').map(move |name| format!("{PREFIX}{family}/event-type/{name}"))
    };
    [("caep", caep), ("risc", risc)].into_iter().flat_map(of).collect()
}

fn family_and_name(kind: &str) -> Option<(&str, &str)> {
    kind.strip_prefix(PREFIX)?.split_once("/event-type/")
}

/// Seconds, but Okta's are milliseconds. As seconds, those would lie past the year 5000.
fn time(value: Option<&Value>) -> Option<UnixMs> {
    let number = value?.as_f64().filter(|number| *number > 0.0)?;
    Some(if number > 1e11 { number } else { number * 1000.0 } as u64)
}

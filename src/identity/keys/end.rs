//! A key's end, as an operator writes it.

use std::time::Duration;

use jiff::{Timestamp, civil::Date};
use serde::{Serialize, Serializer};

use crate::clock::{self, UnixMs};

const BAD_LIFETIME: &str = "the key's lifetime must be a duration above zero, such as 12h or 90d";
const BAD_TIME: &str = "the key's end must be a date such as 2027-06-30, or a time with its \
                        offset such as 2027-06-30T17:00:00+02:00";

/// It serializes as the admin API's `expires_in` or `expires_at`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub(crate) enum End {
    #[serde(rename = "expires_in", serialize_with = "as_duration")]
    After(Duration),
    /// With `None`, the key does not expire.
    #[serde(rename = "expires_at", serialize_with = "as_time")]
    At(Option<UnixMs>),
}

impl End {
    /// Reads a duration, a date, an RFC 3339 time or `never`.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        match text.trim() {
            text if text.eq_ignore_ascii_case("never") => Ok(Self::At(None)),
            text if text.contains('-') && !text.starts_with('-') => Self::at(text),
            text => Self::after(text).map_err(|problem| {
                format!("{problem}; or write a date such as 2027-06-30, or `never`")
            }),
        }
    }

    /// Reads the admin API's two fields. Without either, the key does not expire.
    pub(crate) fn of(
        expires_in: Option<&str>,
        expires_at: Option<&str>,
    ) -> Result<Option<UnixMs>, String> {
        match (expires_in, expires_at) {
            (Some(_), Some(_)) => Err("give `expires_in` or `expires_at`, and not both".into()),
            (Some(text), None) => Self::after(text).map(Self::time),
            (None, Some(text)) => Self::at(text.trim()).map(Self::time),
            (None, None) => Ok(None),
        }
    }

    pub(crate) fn time(self) -> Option<UnixMs> {
        match self {
            Self::After(lifetime) => Some(clock::after(lifetime)),
            Self::At(time) => time,
        }
    }

    fn after(text: &str) -> Result<Self, String> {
        let lifetime = humantime::parse_duration(text).ok().filter(|time| !time.is_zero());
        lifetime.map(Self::After).ok_or_else(|| BAD_LIFETIME.into())
    }

    /// A date is the last day on which the key works, in UTC.
    fn at(text: &str) -> Result<Self, String> {
        let time = match text.parse::<Date>() {
            // Spreadsheets and registers write 9999-12-31 for "no end", and that day is out of range.
            Ok(day) if day.to_string() == text => {
                clock::parse(&format!("{}T23:59:59.999Z", day.min(last_day())))
            }
            _ => clock::parse(text),
        };
        match time.ok_or(BAD_TIME)? {
            time if time > clock::now() => Ok(Self::At(Some(time))),
            _ => Err(format!("the key's end, {text}, has passed; give a later one")),
        }
    }
}

/// The last day of which a timestamp can hold the whole.
fn last_day() -> Date {
    let day = jiff::tz::Offset::UTC.to_datetime(Timestamp::MAX).date();
    day.yesterday().unwrap_or(day)
}

fn as_duration<S: Serializer>(lifetime: &Duration, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(&humantime::format_duration(*lifetime))
}

fn as_time<S: Serializer>(time: &Option<UnixMs>, to: S) -> Result<S::Ok, S::Error> {
    time.map(clock::rfc3339).serialize(to)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn each_form_becomes_a_field_of_the_api() {
        for (text, field) in [
            ("12h", json!({ "expires_in": "12h" })),
            (" Never ", json!({ "expires_at": null })),
            ("2999-06-30", json!({ "expires_at": "2999-06-30T23:59:59.999Z" })),
            ("2999-06-30T17:00:00+02:00", json!({ "expires_at": "2999-06-30T15:00:00.000Z" })),
            ("9999-12-31", json!({ "expires_at": "9999-12-29T23:59:59.999Z" })),
        ] {
            assert_eq!(json!(End::parse(text).unwrap()), field, "{text}");
        }
    }

    #[test]
    fn what_is_ambiguous_or_past_is_refused() {
        for (text, words) in [
            ("0s", "above zero"),
            ("-1h", "above zero"),
            ("90", "above zero"),
            ("06/07/2999", "2027-06-30"),
            ("2999-02-30", "must be a date"),
            ("2999-06-30T17:00:00", "with its offset"),
            ("2001-06-30", "has passed"),
        ] {
            assert!(End::parse(text).unwrap_err().contains(words), "{text}");
        }
        assert!(End::of(Some("1h"), Some("2999-06-30")).unwrap_err().contains("not both"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_date_ends_on_that_day(year in 2200..9999i16, month in 1..13i8, day in 1..29i8) {
            let date = Date::new(year, month, day).unwrap().to_string();
            let end = End::of(None, Some(&date)).unwrap().unwrap();
            prop_assert!(clock::rfc3339(end).starts_with(&date));
            prop_assert!(!clock::rfc3339(end + 1).starts_with(&date));
        }
    }
}

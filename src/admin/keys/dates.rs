//! A key's end in a spreadsheet, which saves a date in the form of its user's country.

use jiff::civil::Date;
use schemars::JsonSchema;
use serde::Deserialize;

use super::sheet::Kind;
use crate::{clock::UnixMs, identity::End};

/// What a spreadsheet adds to a date that it takes for a time.
const MIDNIGHT: [&str; 6] =
    [" 12:00:00 AM", " 00:00:00", "T00:00:00", " 0:00:00", " 00:00", " 0:00"];
const WITH_MONTH_NAME: [&str; 4] = ["%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"];

/// Whether the day or the month comes first in a date such as 03/04/2027.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum DateOrder {
    Dmy,
    Mdy,
}

pub(super) fn end(cell: &str, order: Option<DateOrder>) -> Result<Option<UnixMs>, (Kind, String)> {
    let text = MIDNIGHT.iter().find_map(|time| cell.strip_suffix(time)).unwrap_or(cell);
    let invalid = |problem: &str| (Kind::Invalid, format!("{cell:?} cannot be the end: {problem}"));
    let parts: Option<Vec<i16>> =
        text.split(['/', '.', '-']).map(|own| own.trim().parse().ok()).collect();
    let days = match parts.as_deref() {
        Some(&[year, month, day]) if year >= 1000 => Vec::from_iter(date(year, month, day)),
        Some(&[first, second, year]) => {
            if year < 100 && order.is_none() {
                return Err(ambiguous(cell, "has a year of two digits, and so several readings"));
            }
            let year = if year < 100 { 2000 + year } else { year };
            // No country puts the month first between dots.
            let order = order.or(text.contains('.').then_some(DateOrder::Dmy));
            let day_first = date(year, second, first).filter(|_| order != Some(DateOrder::Mdy));
            let month_first = date(year, first, second).filter(|_| order != Some(DateOrder::Dmy));
            day_first.into_iter().chain(month_first).collect()
        }
        _ if text.parse::<f64>().is_ok() => {
            return Err(invalid(
                "it is a bare number; add a unit, as in 90d, or format the cell as a date",
            ));
        }
        _ => match with_month_name(text) {
            Some(day) => vec![day],
            None => {
                return End::parse(text).map(End::time).map_err(|own| invalid(&own));
            }
        },
    };
    match *days {
        [one, other] if one != other => Err(ambiguous(cell, &format!("may be {one} or {other}"))),
        [day, ..] => End::parse(&day.to_string()).map(End::time).map_err(|own| invalid(&own)),
        [] => Err(invalid("there is no such day")),
    }
}

fn date(year: i16, month: i16, day: i16) -> Option<Date> {
    Date::new(year, month.try_into().ok()?, day.try_into().ok()?).ok()
}

fn with_month_name(text: &str) -> Option<Date> {
    let words = text.replace([',', '-', '.'], " ");
    let words = Vec::from_iter(words.split_whitespace()).join(" ");
    let day = WITH_MONTH_NAME.iter().find_map(|form| Date::strptime(form, &words).ok())?;
    // Excel's own form is 25-Dec-27.
    if day.year() < 100 { day.with().year(2000 + day.year()).build().ok() } else { Some(day) }
}

fn ambiguous(cell: &str, why: &str) -> (Kind, String) {
    let remedy = "write the date as YEAR-MONTH-DAY, or say which comes first with `--date-order dmy` \
                  or `mdy` (`date_order`)";
    (Kind::AmbiguousDate, format!("{cell:?} {why}; {remedy}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{DateOrder::*, *};
    use crate::clock;

    fn day(cell: &str, order: Option<DateOrder>) -> Result<String, Kind> {
        let time = end(cell, order).map_err(|own| own.0)?;
        Ok(clock::rfc3339(time.unwrap()).chars().take(10).collect())
    }

    #[test]
    fn a_date_is_read_only_if_it_has_one_reading() {
        for (cell, order, expected) in [
            ("03/04/2099", None, Err(Kind::AmbiguousDate)),
            ("3-4-2099", None, Err(Kind::AmbiguousDate)),
            ("25/12/99", None, Err(Kind::AmbiguousDate)),
            ("03/04/2099", Some(Dmy), Ok("2099-04-03")),
            ("3/4/99", Some(Mdy), Ok("2099-03-04")),
            ("04/04/2099", None, Ok("2099-04-04")),
            ("03.04.2099", None, Ok("2099-04-03")),
            ("March 4, 2099", None, Ok("2099-03-04")),
            ("4-Mar-99", None, Ok("2099-03-04")),
            ("2099-03-04T12:00:00Z", None, Ok("2099-03-04")),
            ("25/12/2099", Some(Mdy), Err(Kind::Invalid)),
            ("2099-02-30", None, Err(Kind::Invalid)),
            ("25/12/2001", None, Err(Kind::Invalid)),
            ("90", None, Err(Kind::Invalid)),
        ] {
            assert_eq!(day(cell, order), expected.map(String::from), "{cell}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_order_is_guessed_wrong(month in 1..13, date in 1..29, is_day_first: bool) {
            let (first, second) = if is_day_first { (date, month) } else { (month, date) };
            let (cell, meant) = (format!("{first}/{second}/2099"), format!("2099-{month:02}-{date:02}"));
            prop_assert_eq!(day(&cell, Some(if is_day_first { Dmy } else { Mdy })), Ok(meant.clone()));
            prop_assert!([Ok(meant), Err(Kind::AmbiguousDate)].contains(&day(&cell, None)));
        }
    }
}

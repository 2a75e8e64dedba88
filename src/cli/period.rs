//! The options that name a period.

use clap::Args;
use jiff::{Timestamp, civil::Date};
use serde::Serialize;

use crate::clock;

/// It serializes as the admin API's `since` and `until`.
#[derive(Clone, Args, Serialize)]
#[serde(into = "Bounds")]
pub(super) struct Period {
    /// From this day (UTC) or time on, or this long ago: 2026-03-03, 2026-03-03T09:00+01:00, 2h
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<String>,
    /// Before this day or time
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<String>,
    /// On this day (UTC)
    #[arg(long, value_name = "DAY", conflicts_with_all = ["since", "until"], value_parser = day)]
    on: Option<u64>,
}

/// Times in RFC 3339.
#[derive(Serialize)]
pub(super) struct Bounds {
    pub(super) since: Option<String>,
    pub(super) until: Option<String>,
}

impl From<Period> for Bounds {
    fn from(Period { since, until, on }: Period) -> Self {
        Self {
            since: since.or(on.map(clock::rfc3339)),
            until: until.or(on.map(|start| clock::rfc3339(start + clock::DAY_MS))),
        }
    }
}

fn day(text: &str) -> Result<u64, &'static str> {
    let day = text.parse::<Date>().ok().filter(|day| day.to_string() == text);
    day.and_then(|day| clock::parse(&format!("{day}T00:00:00Z")))
        .ok_or("write a day such as 2026-03-03")
}

fn time(text: &str) -> Result<String, &'static str> {
    if let Ok(time) = text.parse::<Timestamp>() {
        return Ok(time.to_string());
    }
    let ago = |time| clock::now().saturating_sub(clock::millis(time));
    let time = day(text).or_else(|_| humantime::parse_duration(text).map(ago));
    time.map(clock::rfc3339)
        .or(Err("write 2026-03-03, a time with its offset such as 2026-03-03T09:00Z, or 2h"))
}

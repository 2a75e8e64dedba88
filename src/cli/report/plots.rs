//! The page's plots, as inline SVG.

use std::collections::HashMap;

use serde_json::Value;

use super::{
    findings::{number, text},
    html::{Html, html},
};
use crate::clock::{self, UnixMs};

/// The members of a row of usage that a bar is made of. Each is also the class of its colour.
const PARTS: [&str; 3] = ["allowed", "pending", "refused"];
/// A longer period has several days in each column.
const MAX_COLUMNS: u64 = 120;
const MAX_DATES: u64 = 8;

/// The plot's area within its picture.
const LEFT: f64 = 64.0;
const TOP: f64 = 10.0;
const WIDTH: f64 = 896.0;
const HEIGHT: f64 = 190.0;

/// A bar for a table's cell, which `full` would fill. Each part has its class and its size.
pub(super) fn bar(parts: &[(&str, u64)], full: u64) -> Html {
    let (mut from, scale) = (0.0, 100.0 / full.max(1) as f64);
    let piece = |(class, size): &(&str, u64)| {
        let width = (*size as f64 * scale).max(0.5);
        from += width;
        html!(r#"<rect class="{}" x="{}" width="{}" height="10"/>"#, *class, from - width, width)
    };
    html!(
        r#"<svg class="bar" viewBox="0 0 101 10" preserveAspectRatio="none" aria-hidden="true">{}</svg>"#,
        Html::from_iter(parts.iter().filter(|(_, size)| *size > 0).map(piece))
    )
}

pub(super) fn usage_bar(row: &Value, full: u64) -> Html {
    bar(&PARTS.map(|part| (part, number(row, &format!("/{part}")))), full)
}

/// Stacked columns from the period's first day to its last. `days` are the rows of usage by day.
pub(super) fn calls_by_day(days: &[Value], since: Option<UnixMs>, until: UnixMs) -> Html {
    let day_of = |row: &Value| {
        Some(clock::parse(&format!("{}T00:00:00Z", text(row, "/day")))? / clock::DAY_MS)
    };
    let Some(first) = days.iter().filter_map(day_of).min() else {
        return html!(r#"<p class="none">There were none.</p>"#);
    };
    let (first, last) =
        (since.map_or(first, |time| time / clock::DAY_MS), until.saturating_sub(1) / clock::DAY_MS);
    let span = (last.saturating_sub(first) + 1).div_ceil(MAX_COLUMNS);
    let count = last.saturating_sub(first) / span + 1;
    let mut columns = HashMap::<u64, [u64; 3]>::new();
    for (row, day) in days.iter().filter_map(|row| Some((row, day_of(row)?))) {
        let sums = columns.entry(day.saturating_sub(first) / span).or_default();
        sums.iter_mut().zip(PARTS).for_each(|(sum, part)| *sum += number(row, &format!("/{part}")));
    }
    let step = round_step(columns.values().map(|sums| sums.iter().sum()).max().unwrap_or(0));
    let (scale, slot) = (HEIGHT / (4 * step) as f64, WIDTH / count as f64);
    let grid = (0..=4).map(|line| {
        let y = TOP + HEIGHT - (line * step) as f64 * scale;
        html!(
            r#"<path class="grid" d="M{} {}h{}"/><text x="{}" y="{}" text-anchor="end">{}</text>"#,
            LEFT,
            y,
            WIDTH,
            LEFT - 8.0,
            y + 4.0,
            line * step
        )
    });
    let column = |at: u64| {
        let date = clock::rfc3339((first + at * span) * clock::DAY_MS)
            .chars()
            .take(10)
            .collect::<String>();
        let (middle, width) = (LEFT + (at as f64 + 0.5) * slot, (0.75 * slot).min(64.0));
        let (sums, mut y) = (columns.get(&at).copied().unwrap_or_default(), TOP + HEIGHT);
        let piece = |(part, size): (&str, u64)| {
            let height = (size as f64 * scale).max(1.0);
            y -= height;
            html!(
                r#"<rect class="{}" x="{}" y="{}" width="{}" height="{}"><title>{}: {} {}</title></rect>"#,
                part,
                middle - width / 2.0,
                y,
                width,
                height,
                &*date,
                size,
                part
            )
        };
        let pieces = PARTS.into_iter().zip(sums).filter(|(_, size)| *size > 0).map(piece);
        let label = at.is_multiple_of(count.div_ceil(MAX_DATES)).then(|| {
            html!(r#"<text x="{}" y="220" text-anchor="middle">{}</text>"#, middle, &*date)
        });
        Html::from_iter(pieces.chain(label))
    };
    let each = if span == 1 { "one day (UTC)".into() } else { format!("{span} days (UTC)") };
    let key =
        PARTS.map(|part| html!(r#"<span class="key">{}{}</span> "#, bar(&[(part, 1)], 1), part));
    html!(
        r#"<figure><svg class="plot" viewBox="0 0 1000 230" role="img" aria-label="Calls by day. usage.csv has the numbers.">{}{}</svg><figcaption>{}Tool calls, and reads of resources and prompts. Each column is {}.</figcaption></figure>"#,
        Html::from_iter(grid),
        Html::from_iter((0..count).map(column)),
        Html::from_iter(key),
        each,
    )
}

/// The smallest round number of which four reach `most`.
fn round_step(most: u64) -> u64 {
    let steps = (0..18).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u64.pow(power)));
    steps.into_iter().find(|step| 4 * step >= most).unwrap_or(most / 4)
}

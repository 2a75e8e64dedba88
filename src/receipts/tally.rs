//! Counting calls by who made them, of what, and on which day.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::brief::Brief;
use crate::{
    clock::{self, UnixMs},
    lease::{Step, Verdict},
};

/// The repeats of a refusal are written within 10 s of it, unless the disk hangs.
pub(super) const REPEATS_MS: UnixMs = 120_000;

/// The calls among the lines of one segment.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Tally {
    pub(super) rows: Vec<Row>,
    /// The refusals whose repeats are not counted yet, each with its row and what one repeat adds.
    pub(super) refusals: Vec<(Uuid, usize, Counts)>,
    #[serde(skip)]
    places: HashMap<Group, usize>,
    #[serde(skip)]
    repeats: HashMap<Uuid, u64>,
    /// Version 1 does not say which of a call's decisions is the first.
    #[serde(skip)]
    released_calls: HashMap<Uuid, Option<Verdict>>,
    #[serde(skip)]
    latest: UnixMs,
}

/// The group, its counts, and the number of a line that has its names.
#[derive(Serialize, Deserialize)]
pub(super) struct Row(pub(super) Group, pub(super) Counts, pub(super) u64);

/// What calls have in common. Its names are keyed hashes.
#[derive(Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Group {
    /// Days since the Unix epoch.
    pub(crate) day: Option<u64>,
    pub(crate) tenant: Option<String>,
    pub(crate) principal: Option<String>,
    pub(crate) agent: Option<String>,
    pub(crate) upstream: Option<String>,
    pub(crate) tool: Option<String>,
}

/// A count is below zero where a call takes back a `pending` verdict that was counted elsewhere.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Counts {
    pub(crate) calls: i64,
    pub(crate) reads: i64,
    pub(crate) allowed: i64,
    pub(crate) refused: i64,
    pub(crate) pending: i64,
    pub(crate) first: UnixMs,
    pub(crate) last: UnixMs,
}

impl Tally {
    pub(super) fn add(&mut self, seq: u64, line: &Brief<'_>) {
        if let Some((id, count)) = line.of.zip(line.count) {
            let repeats = self.repeats.entry(id).or_default();
            *repeats = repeats.saturating_add(count);
        }
        let (Some(id), Some(verdict), true) = (line.id, line.verdict, line.opens_call()) else {
            return;
        };
        let is_call = matches!(line.method, Some("tools/call" | "(method)"));
        let is_read = matches!(line.method, Some("resources/read" | "prompts/get" | "skills/get"));
        if !is_call && !is_read {
            return;
        }
        let mut is_new = line.step != Step::AfterPending;
        if let Some(call) = line.execution.filter(|_| line.v == 1) {
            let earlier = self.released_calls.entry(call).or_default();
            if earlier.is_some_and(|earlier| earlier != Verdict::Pending) {
                return;
            }
            is_new = earlier.replace(verdict).is_none();
        }
        let time = clock::parse(line.time).unwrap_or_default();
        let counts = Counts {
            calls: (is_new && is_call).into(),
            reads: (is_new && is_read).into(),
            allowed: (verdict == Verdict::Allow).into(),
            refused: (!matches!(verdict, Verdict::Allow | Verdict::Pending)).into(),
            pending: i64::from(verdict == Verdict::Pending) - i64::from(!is_new),
            ..Counts::none_at(time)
        };
        let row = self.count(seq, line, counts);
        self.latest = self.latest.max(time);
        self.refusals.extend((verdict != Verdict::Allow).then_some((id, row, counts)));
    }

    /// Lists the caller of a further decision, such as on a result that links a resource.
    pub(super) fn add_caller(&mut self, seq: u64, line: &Brief<'_>) {
        self.count(seq, line, Counts::none_at(clock::parse(line.time).unwrap_or_default()));
    }

    /// Counts the repeats of each refusal that can have no more in a later segment.
    pub(super) fn settled(mut self) -> Self {
        let is_over = |own: &mut (_, _, Counts)| own.2.last + REPEATS_MS < self.latest;
        let over = Vec::from_iter(self.refusals.extract_if(.., is_over));
        let repeats = std::mem::take(&mut self.repeats);
        self.add_repeats(over, |id| repeats.get(&id).copied());
        self
    }

    pub(super) fn add_repeats(
        &mut self,
        refusals: Vec<(Uuid, usize, Counts)>,
        repeats: impl Fn(Uuid) -> Option<u64>,
    ) {
        for (id, row, counts) in refusals {
            if let Some((row, repeats)) = self.rows.get_mut(row).zip(repeats(id)) {
                row.1.add(counts, repeats.try_into().unwrap_or(i64::MAX));
            }
        }
    }

    fn count(&mut self, seq: u64, line: &Brief<'_>, counts: Counts) -> usize {
        let names = &line.subjects;
        let [tenant, principal, agent, upstream, tool] =
            [names.tenant, names.principal, names.agent, line.upstream, line.tool.as_deref()]
                .map(|text| text.map(String::from));
        let day = Some(counts.first / clock::DAY_MS);
        let group = Group { day, tenant, principal, agent, upstream, tool };
        let place = *self.places.entry(group).or_insert_with_key(|group| {
            self.rows.push(Row(group.clone(), Counts::none_at(counts.first), seq));
            self.rows.len() - 1
        });
        self.rows.get_mut(place).into_iter().for_each(|row| row.1.add(counts, 1));
        place
    }
}

impl Counts {
    pub(crate) fn none_at(time: UnixMs) -> Self {
        Self { calls: 0, reads: 0, allowed: 0, refused: 0, pending: 0, first: time, last: time }
    }

    pub(crate) fn add(&mut self, more: Self, times: i64) {
        let Self { calls, reads, allowed, refused, pending, first, last } = self;
        let added = [more.calls, more.reads, more.allowed, more.refused, more.pending];
        for (count, added) in [calls, reads, allowed, refused, pending].into_iter().zip(added) {
            *count = count.saturating_add(added.saturating_mul(times));
        }
        (*first, *last) = (more.first.min(*first), more.last.max(*last));
    }
}

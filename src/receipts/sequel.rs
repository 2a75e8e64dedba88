//! What followed from a call, a refusal or a request for approval, as one replica's receipts have it.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io,
};

use memchr::memmem::Finder;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{
    Filter, Found, Place, Segments, brief::Brief, index::Key, segment::Segment, tally::REPEATS_MS,
};
use crate::{
    clock::{self, UnixMs},
    lease::{Checkpoint, Ended, Outcome, Verdict},
};

/// Past this much text, the polls and rechecks of long tasks are counted no further.
const COUNTED_BYTES: u64 = 512 << 20;
/// An id may have been made by a clock that was ahead of this chain's.
const SKEW_MS: UnixMs = 3_600_000;
/// Up to this many ids, a line is searched for each before it is parsed.
const MAX_NEEDLES: usize = 24;
/// This covers a list of 160,000 items.
const MAX_ADDENDA: usize = 16;

/// What to look up.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Wanted {
    pub(crate) calls: HashSet<Uuid>,
    /// Those of the calls whose first receipt is not known yet.
    pub(crate) unopened: HashSet<Uuid>,
    /// Refusals, whose repeats are only counted.
    pub(crate) refusals: HashSet<Uuid>,
    /// Requests for approval, whose ids do not tell their age.
    pub(crate) rulings: HashSet<Uuid>,
    /// The earliest receipt of each call that matches this is wanted.
    pub(crate) filter: Option<Filter>,
}

/// What is on record about one id. `T` is a [`Found`], or what is shown of one.
#[derive(Serialize, Deserialize)]
pub(crate) struct Sequel<T = Found> {
    /// The last decision on whether the call may go ahead, if that may be news.
    pub(crate) opening: Option<T>,
    /// The decisions on a list's items, or operators' rulings.
    pub(crate) addenda: Vec<T>,
    pub(crate) course: Course,
}

/// What the receipts of one id add up to.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Course {
    pub(crate) first_match: Option<Place>,
    /// Any of the receipts that match allowed something.
    pub(crate) has_allowed_match: bool,
    /// The outcome, and the milliseconds until it.
    pub(crate) end: Option<(Outcome, u64)>,
    /// Whether its finished work was shown, if that was ever decided.
    pub(crate) was_shown: Option<bool>,
    pub(crate) is_task: bool,
    /// No receipt says this. Whoever asks fills it in.
    pub(crate) is_running: bool,
    pub(crate) folded: Folded,
    pub(crate) repeats: u64,
    /// So many of the repeats got another verdict a moment later.
    pub(crate) taken_back: u64,
}

/// How many further receipts a call has. `task=` with the call's `execution` lists them.
#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Folded {
    /// Requests about its task that were allowed.
    polls: u64,
    /// Other decisions that allowed something, such as its answer or its further work.
    rechecks: u64,
    /// Decisions of either kind that refused something.
    refusals: u64,
    /// It has more than were counted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_partial: bool,
}

/// A block to read, and the ids that lead to it.
#[derive(Default)]
struct Visit {
    ids: Vec<Uuid>,
    /// It may say how a call began or ended, so it is read whatever that costs.
    is_needed: bool,
}

impl Wanted {
    pub(crate) fn is_empty(&self) -> bool {
        self.calls.is_empty() && self.refusals.is_empty() && self.rulings.is_empty()
    }

    pub(crate) fn look_up(&self, receipts: &Segments<'_>) -> io::Result<HashMap<Uuid, Sequel>> {
        let (mut sequels, mut read) = (HashMap::<_, Sequel>::new(), 0);
        let (matcher, mut keys) = (self.filter.as_ref().map(Filter::matcher), self.keys());
        keys.sort_by_key(|(since, ..)| *since);
        // The repeats of a refusal come soon after it, whereas anything else may come at any time.
        let is_brief = self.calls.is_empty() && self.rulings.is_empty();
        let until = keys
            .last()
            .filter(|_| is_brief)
            .map(|(since, ..)| since.saturating_add(2 * REPEATS_MS));
        for segment in receipts.between(keys.first().map(|(since, ..)| *since), until) {
            let Some(mut indexed) = receipts.open(segment)? else { continue };
            let latest = indexed.index.blocks().iter().map(|block| block.latest).max();
            let mut visits = BTreeMap::<_, Visit>::new();
            for (_, id, key, is_needed) in keys.iter().take_while(|own| Some(own.0) <= latest) {
                for number in indexed.index.blocks_with(&[*key]) {
                    let visit = visits.entry(number).or_default();
                    visit.ids.push(*id);
                    visit.is_needed |= is_needed;
                }
            }
            for (number, Visit { ids, is_needed }) in visits {
                let Some(block) = indexed.block(number) else { continue };
                if read >= COUNTED_BYTES && !is_needed {
                    ids.iter().for_each(|id| {
                        sequels.entry(*id).or_default().course.folded.is_partial = true
                    });
                    continue;
                }
                read += if is_needed { 0 } else { block.bytes };
                let spelled = |id: &Uuid| Finder::new(&id.to_string()).into_owned();
                let needles =
                    (ids.len() <= MAX_NEEDLES).then(|| Vec::from_iter(ids.iter().map(spelled)));
                for (seq, text) in indexed.lines(block)? {
                    let has = |needle: &Finder<'_>| needle.find(text).is_some();
                    if needles.as_ref().is_none_or(|needles| needles.iter().any(has))
                        && let Some(line) = Brief::parse(text)
                    {
                        let matches = matcher.as_ref().is_some_and(|own| own.matches(&line))
                            && self.filter.as_ref().is_some_and(|own| own.lists_call_for(&line));
                        self.take(&mut sequels, &line, (segment, seq, text), matches);
                    }
                }
            }
        }
        Ok(sequels)
    }

    /// Each key comes with the time before which no line has it, its id, and whether it is needed.
    fn keys(&self) -> Vec<(UnixMs, Uuid, Key, bool)> {
        let key = |make: fn(Uuid) -> Key, slack, is_needed| {
            move |id: &Uuid| (clock::time_of(*id).saturating_sub(slack), *id, make(*id), is_needed)
        };
        (self.calls.iter().map(key(Key::about, SKEW_MS, false)))
            .chain(self.unopened.iter().map(key(Key::origin, SKEW_MS, true)))
            .chain(self.calls.iter().map(key(Key::end, SKEW_MS, true)))
            .chain(self.refusals.iter().map(key(Key::end, REPEATS_MS, true)))
            .chain(self.rulings.iter().map(key(Key::about, UnixMs::MAX, true)))
            .collect()
    }

    fn take(
        &self,
        sequels: &mut HashMap<Uuid, Sequel>,
        line: &Brief<'_>,
        (segment, seq, text): (&Segment, u64, &[u8]),
        matches: bool,
    ) {
        let (found, time) =
            (|| Found::new(segment, text), clock::parse(line.time).unwrap_or_default());
        for Ended(id, outcome, ms) in line.calls.iter().filter(|own| self.calls.contains(&own.0)) {
            let sequel = sequels.entry(*id).or_default();
            sequel.course.is_task |= *outcome == Outcome::Running;
            sequel.course.end_with((*outcome, *ms));
        }
        if let Some(id) = line.of.filter(|id| self.refusals.contains(id)) {
            let repeats = &mut sequels.entry(id).or_default().course.repeats;
            *repeats = repeats.saturating_add(line.count.unwrap_or_default());
        }
        if let Some(id) = line.instead_of.filter(|id| self.refusals.contains(id)) {
            sequels.entry(id).or_default().course.taken_back += 1;
        }
        match (line.event, line.about) {
            (Some("approved" | "approval_denied" | "approval_too_late"), Some(id))
                if self.rulings.contains(&id) =>
            {
                let addenda = &mut sequels.entry(id).or_default().addenda;
                addenda.extend(found().filter(|_| addenda.len() < MAX_ADDENDA));
            }
            (Some("cancelled"), Some(id)) if self.calls.contains(&id) => {
                let ms = time.saturating_sub(clock::time_of(id));
                sequels.entry(id).or_default().course.end_with((Outcome::Cancelled, ms));
            }
            _ => {}
        }
        if let Some(id) = line.call().filter(|id| self.calls.contains(id)) {
            let (sequel, is_allowed) =
                (sequels.entry(id).or_default(), line.verdict == Some(Verdict::Allow));
            if matches {
                sequel.course.first_match.get_or_insert(Place { time, seq });
                sequel.course.has_allowed_match |= is_allowed;
            }
            let shows_result = line
                .facts
                .is_some_and(|own| own.result && own.checkpoint == Checkpoint::Disclosure);
            if line.verdict == Some(Verdict::Quarantine) || (shows_result && is_allowed) {
                sequel.course.was_shown = sequel.course.was_shown.max(Some(is_allowed));
            }
            sequel.course.is_task |= line.task.is_some();
            let Folded { polls, rechecks, refusals, .. } = &mut sequel.course.folded;
            match line.verdict {
                _ if line.opens_call() => {
                    // Version 1 does not mark a check that comes after the call was allowed.
                    let was_allowed = |own: &Found| own.member("verdict") == Some(Verdict::Allow);
                    let is_news =
                        self.unopened.contains(&id) || !line.step.is_call() || line.v == 1;
                    let acts =
                        line.facts.is_some_and(|own| own.checkpoint == Checkpoint::SideEffect);
                    if is_news && (acts || !sequel.opening.as_ref().is_some_and(was_allowed)) {
                        sequel.opening = found();
                    }
                }
                _ if line.list.is_some() && sequel.addenda.len() < MAX_ADDENDA => {
                    sequel.addenda.extend(found())
                }
                Some(Verdict::Allow) if line.is_poll() => *polls += 1,
                Some(Verdict::Allow) => *rechecks += 1,
                _ => *refusals += 1,
            }
        }
    }
}

impl<T> Sequel<T> {
    pub(crate) fn map<U>(self, mut show: impl FnMut(T) -> U) -> Sequel<U> {
        let opening = self.opening.map(&mut show);
        Sequel {
            opening,
            addenda: self.addenda.into_iter().map(show).collect(),
            course: self.course,
        }
    }

    /// Adds what another replica has on record.
    pub(crate) fn join(&mut self, other: Self) {
        self.opening = self.opening.take().or(other.opening);
        self.addenda.extend(other.addenda);
        self.course.join(other.course);
    }
}

impl<T> Default for Sequel<T> {
    fn default() -> Self {
        Self { opening: None, addenda: Vec::new(), course: Course::default() }
    }
}

impl Course {
    fn join(&mut self, other: Self) {
        self.first_match = self.first_match.into_iter().chain(other.first_match).min();
        self.has_allowed_match |= other.has_allowed_match;
        other.end.into_iter().for_each(|end| self.end_with(end));
        self.was_shown = self.was_shown.max(other.was_shown);
        self.is_task |= other.is_task;
        self.is_running |= other.is_running;
        self.repeats = self.repeats.saturating_add(other.repeats);
        self.taken_back += other.taken_back;
        self.folded.polls += other.folded.polls;
        self.folded.rechecks += other.folded.rechecks;
        self.folded.refusals += other.folded.refusals;
        self.folded.is_partial |= other.folded.is_partial;
    }

    /// Of equal outcomes, the first to be learned gives the time.
    fn end_with(&mut self, end: (Outcome, u64)) {
        let rank = |(outcome, ms): &(Outcome, u64)| (*outcome, std::cmp::Reverse(*ms));
        self.end = self.end.into_iter().chain([end]).max_by_key(rank);
    }
}

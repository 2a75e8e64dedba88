//! What one replica's receipts show to have been used, in memory that does not grow with the calls.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io,
    time::Instant,
};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    READ_TIME,
    bounds::Bounds,
    place::{Place, Span},
};
use crate::{
    clock::UnixMs,
    lease::{Access, Answer, Flaw, Identity, Target, Verdict},
    mcp::Method,
    receipts::{Decided, Filter, Segments, Sorter},
};

/// What is kept of one chain. Past half of either, paths are taken by their folders.
pub(super) const MAX_QUESTIONS: usize = 50_000;
const MAX_BYTES: usize = 48 << 20;
const ENTRY_BYTES: usize = 200;
/// Past this many files in a folder that one caller used with one tool, the rest count as one.
const MAX_FILES: usize = 32;
const MAX_FOLDERS: usize = 256;
const MAX_FOLDERS_WHEN_SHORT: usize = 16;
/// Past this many ways in which one caller gave a tool's facts, only their bounds are kept.
const MAX_FACTS: usize = 32;
const MAX_UNLISTED: usize = 100;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Observed {
    /// Everyone who called, also those who were refused.
    pub(super) callers: Vec<Identity>,
    pub(super) observations: Vec<Observation>,
    /// By upstream and tool, the calls that were refused because no table matched.
    pub(super) unlisted: BTreeMap<String, BTreeMap<String, u64>>,
    /// Calls whose questions are erased, and those that there was no room for.
    pub(super) erased: u64,
    pub(super) dropped: u64,
    /// Room ran short, so that some paths were taken by their folders.
    pub(super) is_coarse: bool,
    /// Time ran out, and what happened up to this moment was not read.
    pub(super) unread_until: Option<UnixMs>,
}

/// One question that was allowed, or many that the same rule will answer.
#[derive(Serialize, Deserialize)]
pub(super) struct Observation {
    /// Its place among the callers.
    pub(super) caller: usize,
    pub(super) example: Access,
    pub(super) discloses: bool,
    pub(super) manner: Manner,
    pub(super) is_denied_by_engine: bool,
    /// These two cover all its questions.
    pub(super) places: Vec<Place>,
    pub(super) bounds: Bounds,
    pub(super) has_others: bool,
    pub(super) calls: u64,
    pub(super) first: UnixMs,
    pub(super) last: UnixMs,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Manner {
    Call,
    /// A plain JSON-RPC method, whose table is not among the tools'.
    Plain,
    /// Its arguments were still being filled in.
    Completion,
}

#[derive(Default)]
pub(super) struct Collector {
    pub(super) observed: Observed,
    callers: HashMap<String, usize>,
    series: HashMap<String, Series>,
    bytes: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Slot {
    Observation(usize),
    Erased,
    Dropped,
    Unlisted,
    Ignored,
}

/// What one caller did with one tool.
#[derive(Default)]
struct Series {
    places: HashSet<Place>,
    /// How much is known directly in each folder.
    folders: HashMap<Place, usize>,
    facts: HashSet<String>,
    observations: HashMap<(Vec<Place>, Option<String>), usize>,
}

impl Observed {
    /// `filters` has one filter for each upstream.
    pub(crate) fn read(segments: &Segments<'_>, filters: &[Filter]) -> io::Result<Self> {
        let (mut collector, deadline) = (Collector::default(), Instant::now() + READ_TIME);
        let unread_until = segments.sort_decisions(filters, deadline, &mut collector)?;
        Ok(Self { unread_until, ..collector.observed })
    }

    pub(crate) fn add(&mut self, mut more: Self) {
        more.observations.iter_mut().for_each(|own| own.caller += self.callers.len());
        self.callers.append(&mut more.callers);
        self.observations.append(&mut more.observations);
        for (upstream, tools) in more.unlisted {
            let known = self.unlisted.entry(upstream).or_default();
            tools.into_iter().for_each(|(tool, calls)| *known.entry(tool).or_default() += calls);
        }
        self.erased += more.erased;
        self.dropped += more.dropped;
        self.is_coarse |= more.is_coarse;
        self.unread_until = self.unread_until.max(more.unread_until);
    }
}

impl Collector {
    fn has_used(&self, part: usize) -> bool {
        self.bytes * part >= MAX_BYTES || self.observed.observations.len() * part >= MAX_QUESTIONS
    }

    /// Logins and refreshed tokens are one caller.
    fn caller(&mut self, identity: Identity) -> Option<usize> {
        let Identity { issuer, principal, tenant, agent, purpose, groups, scopes, .. } = &identity;
        let names = json!([issuer, principal, tenant, agent, purpose, groups, scopes]);
        let key = format!("{names}{}", identity.groups_unknown);
        if let Some(known) = self.callers.get(&key) {
            return Some(*known);
        } else if self.has_used(1) {
            return None;
        }
        self.bytes += ENTRY_BYTES + 2 * key.len();
        self.callers.insert(key, self.observed.callers.len());
        self.observed.callers.push(Identity { aliases: Vec::new(), ..identity });
        Some(self.observed.callers.len() - 1)
    }

    fn observation(
        &mut self,
        decided: &Decided<'_>,
        caller: usize,
        access: Access,
    ) -> Option<usize> {
        let manner = match decided.method {
            "completion/complete" => Manner::Completion,
            method if method == Method::PLAIN.name => Manner::Plain,
            _ => Manner::Call,
        };
        let (facts, is_short, is_full) = (decided.facts, self.has_used(2), self.has_used(1));
        let discloses = facts.checkpoint.discloses();
        // What policy refused, or was shown by other tables, must not hide behind an example.
        let key = json!([
            [json!(caller), json!(decided.upstream), json!(access.effect), json!(manner)],
            [json!(discloses), json!(facts.policy), json!(facts.engine), json!(access.classes())],
            if let Target::Resource(_) = access.target {
                json!(null)
            } else {
                json!(access.target)
            },
            [json!(Vec::from_iter(access.facts.keys())), json!(access.absent_facts)],
        ]);
        let key = key.to_string();
        if !self.series.contains_key(&key) {
            if is_full {
                return None;
            }
            self.bytes += 2 * ENTRY_BYTES + key.len();
        }
        let series = self.series.entry(key).or_default();

        let exact = Place::all_of(&access);
        // What a move needs depends on both of its ends.
        let is_move = exact.len() > 1 && access.resources.iter().any(|own| own.moved);
        let mut places = exact.clone();
        if is_short || !is_move {
            let mut room = Room { is_short, is_full, bytes: &mut self.bytes, was_short: false };
            places = exact.iter().map(|own| series.kept_as(own, &mut room)).collect();
            self.observed.is_coarse |= room.was_short;
            places.sort();
            places.dedup();
        }
        let values = json!([access.facts, access.other_facts, access.recently_read]).to_string();
        let is_apart = series.facts.len() < MAX_FACTS || series.facts.contains(&values);
        let (key, bounds) = ((places, is_apart.then_some(values)), Bounds::of(&access));
        if let Some(known) = series.observations.get(&key).copied() {
            let observation = self.observed.observations.get_mut(known)?;
            observation.has_others |= !is_apart || key.0 != exact;
            observation.bounds.add(&bounds);
            return Some(known);
        } else if is_full {
            return None;
        }
        let number = self.observed.observations.len();
        self.bytes += 2 * ENTRY_BYTES + 3 * json!(access).to_string().len();
        self.observed.observations.push(Observation {
            caller,
            example: access,
            discloses,
            manner,
            is_denied_by_engine: facts.engine == Some(Answer::Deny),
            places: key.0.clone(),
            bounds,
            has_others: false,
            calls: 0,
            first: decided.time,
            last: decided.time,
        });
        series.facts.extend(key.1.clone());
        series.observations.insert(key, number);
        Some(number)
    }
}

impl Sorter for Collector {
    type Slot = Slot;

    fn slot(&mut self, decided: &Decided<'_>, question: Option<(Identity, Access)>) -> Slot {
        let facts = decided.facts;
        let question = question.map(|(caller, access)| (self.caller(caller), access));
        if facts.flaw == Some(Flaw::UnknownTool) && decided.method == "tools/call" {
            return Slot::Unlisted;
        } else if facts.verdict() != Verdict::Allow || facts.public || facts.declassified {
            return Slot::Ignored;
        }
        let Some((caller, access)) = question else { return Slot::Erased };
        let number = caller.and_then(|caller| self.observation(decided, caller, access));
        number.map_or(Slot::Dropped, Slot::Observation)
    }

    fn count(&mut self, slot: Slot, decided: &Decided<'_>) {
        let (observed, calls) = (&mut self.observed, u64::from(decided.opens_call));
        match slot {
            Slot::Observation(number) => {
                let Some(own) = observed.observations.get_mut(number) else { return };
                own.calls += calls;
                (own.first, own.last) = (own.first.min(decided.time), own.last.max(decided.time));
            }
            Slot::Erased => observed.erased += calls,
            // A dropped check of a result is a gap too.
            Slot::Dropped => observed.dropped += 1,
            Slot::Unlisted => {
                let tools = observed.unlisted.entry(decided.upstream.into()).or_default();
                let tool = decided.tool.unwrap_or_default();
                if tools.len() < MAX_UNLISTED || tools.contains_key(tool) {
                    *tools.entry(tool.into()).or_default() += calls;
                }
            }
            Slot::Ignored => {}
        }
    }
}

struct Room<'a> {
    is_short: bool,
    is_full: bool,
    bytes: &'a mut usize,
    was_short: bool,
}

impl Series {
    /// Returns `place`, or a folder around it if that has so much that a rule will name it anyway.
    fn kept_as(&mut self, place: &Place, room: &mut Room<'_>) -> Place {
        if place.is_whole() || self.places.contains(place) {
            return place.clone();
        }
        let folders = place.folders();
        if let Some(taken_whole) = folders.iter().find(|own| self.places.contains(*own)) {
            return taken_whole.clone();
        }
        let depth = folders.iter().rposition(|own| self.folders.contains_key(own)).unwrap_or(0);
        let Some([known, unknown @ ..]) = folders.get(depth..) else { return place.clone() };
        let count = self.folders.get(known).copied().unwrap_or_default();
        let kept = match unknown.first().filter(|next| !(place.is_path && next.id == place.id)) {
            _ if place.is_path && known.id == place.id => place.clone(),
            None if count >= MAX_FILES => return known.with(Span::Children),
            None => place.clone(),
            Some(_) if count >= MAX_FOLDERS => known.clone(),
            Some(next) if room.is_short && count > 0 => {
                room.was_short = true;
                if count >= MAX_FOLDERS_WHEN_SHORT { known.clone() } else { next.clone() }
            }
            Some(_) => place.clone(),
        };
        if !room.is_full {
            for folder in kept.folders().into_iter().skip(depth) {
                *room.bytes += ENTRY_BYTES + folder.id.len();
                *self.folders.entry(folder).or_default() += 1;
            }
            *room.bytes += ENTRY_BYTES + kept.id.len();
            self.places.insert(kept.clone());
        }
        kept
    }
}

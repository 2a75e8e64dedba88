//! The calls that only observe mode let pass, by person and tool.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    time::Instant,
};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{
    READ_TIME,
    grant::{Kind, Subject},
    text::counted,
};
use crate::{
    clock::UnixMs,
    lease::{Access, Answer, Approval, Identity, Verdict},
    policy::{Archive, Compiled, Grounds, Sources},
    receipts::{Decided, Filter, Segments, Sorter},
    secret::Digest,
};

pub(super) const TABLE_HOLDS: &str = "Its table has `approval = true`.";

/// What is kept of one chain.
const MAX_ROWS: usize = 20_000;
const MAX_LATER: usize = 100_000;
/// A row's reasons are those of its newest questions.
const MAX_ASKED: usize = 20;
const MAX_REASONS: usize = 5;
const MAX_SETS: usize = 4;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Refusals {
    pub(crate) rows: Vec<Refused>,
    /// The decisions that there was no row for.
    dropped: u64,
    unread_until: Option<UnixMs>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Refused {
    pub(crate) key: Key,
    /// The principal and the tenant, unless they are erased.
    pub(crate) names: Option<(String, Option<String>)>,
    pub(crate) denied: u64,
    pub(crate) held: u64,
    /// The calls that were allowed, and whose result or further work was not.
    pub(crate) withheld: u64,
    pub(crate) first: UnixMs,
    /// The time and the id of the newest receipt.
    pub(crate) last: (UnixMs, Uuid),
    pub(crate) why: BTreeSet<String>,
    #[serde(skip)]
    asked: usize,
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Key {
    pub(crate) upstream: String,
    pub(crate) kind: Kind,
    pub(crate) tool: Option<String>,
    pub(crate) issuer: Option<String>,
    /// The keyed hashes of the tenant and the principal.
    hashes: [Option<String>; 2],
}

struct Counter {
    refusals: Refusals,
    places: HashMap<Key, usize>,
    /// The calls with a further check that would refuse, until their first decision has been read.
    later: HashMap<Uuid, usize>,
    archive: Archive,
    sets: HashMap<Digest, Option<(Sources, Compiled)>>,
}

impl Refusals {
    pub(crate) fn read(segments: &Segments<'_>, filter: &Filter) -> io::Result<Self> {
        let mut counter = Counter {
            refusals: Self::default(),
            places: HashMap::new(),
            later: HashMap::new(),
            archive: Archive::new(segments.folder(), segments.secret().clone()),
            sets: HashMap::new(),
        };
        let filter = Filter { would_refuse: true, ..filter.clone() };
        let unread_until =
            segments.sort_decisions(&[filter], Instant::now() + READ_TIME, &mut counter)?;
        let Counter { mut refusals, later, .. } = counter;
        for row in later.into_values() {
            refusals.rows.get_mut(row).into_iter().for_each(|row| row.withheld += 1);
        }
        refusals.rows.retain(|row| row.calls() > 0);
        Ok(Self { unread_until, ..refusals })
    }

    /// Joins those of all replicas. The rows with the most calls come first.
    pub(crate) fn joined(all: impl Iterator<Item = Self>) -> Self {
        let (mut joined, mut rows) = (Self::default(), HashMap::<_, Refused>::new());
        for own in all {
            joined.dropped += own.dropped;
            joined.unread_until = joined.unread_until.max(own.unread_until);
            for row in own.rows {
                match rows.get_mut(&row.key) {
                    Some(known) => known.add(row),
                    None => _ = rows.insert(row.key.clone(), row),
                }
            }
        }
        joined.rows = rows.into_values().collect();
        joined
            .rows
            .sort_by(|a, b| (b.calls(), &a.names, &a.key).cmp(&(a.calls(), &b.names, &b.key)));
        joined
    }

    pub(crate) fn gaps(&self) -> Vec<String> {
        let dropped = (self.dropped > 0).then(|| {
            format!(
                "A replica has more than {MAX_ROWS} rows, so this lacks {}. Name an upstream, a tenant \
                 or a shorter period.",
                counted(self.dropped, "decision", "decisions")
            )
        });
        let erased = self.rows.iter().any(|row| row.names.is_none());
        let erased = erased.then(|| "The names and reasons of some rows have been erased.".into());
        self.unread_until.map(super::unread).into_iter().chain(dropped).chain(erased).collect()
    }
}

impl Refused {
    pub(crate) fn calls(&self) -> u64 {
        self.denied + self.held + self.withheld
    }

    fn add(&mut self, more: Self) {
        self.denied += more.denied;
        self.held += more.held;
        self.withheld += more.withheld;
        (self.first, self.last) = (self.first.min(more.first), self.last.max(more.last));
        self.add_reasons(more.why);
    }

    fn add_reasons(&mut self, reasons: impl IntoIterator<Item = String>) {
        for reason in reasons {
            if self.why.len() < MAX_REASONS {
                self.why.insert(reason);
            }
        }
    }
}

impl Counter {
    /// Asks the policy of that time again.
    fn why(&mut self, decided: &Decided<'_>, caller: &Identity, access: &Access) -> Vec<String> {
        let (facts, mut why) = (decided.facts, Vec::new());
        if let Some(hash) = decided.policy.filter(|_| facts.policy != Answer::Allow) {
            if self.sets.len() >= MAX_SETS && !self.sets.contains_key(&hash) {
                self.sets.clear();
            }
            let load = || {
                let sources = self.archive.find(hash)?;
                Compiled::new(&sources, None).ok().map(|compiled| (sources, compiled))
            };
            if let Some((sources, compiled)) = self.sets.entry(hash).or_insert_with(load) {
                let discloses = facts.checkpoint.discloses();
                why = reasons(Grounds::of(compiled, sources, caller, access, discloses));
            }
        }
        if facts.policy == Answer::Approval && access.approval == Some(Approval::Needed) {
            why.push(TABLE_HOLDS.into());
        }
        if facts.engine == Some(Answer::Deny) {
            why.push("The outside engine denies it.".into());
        }
        why
    }
}

impl Sorter for Counter {
    type Slot = Option<usize>;

    fn slot(
        &mut self,
        decided: &Decided<'_>,
        question: Option<(Identity, Access)>,
    ) -> Option<usize> {
        let subject = question.as_ref().map(|(_, access)| Subject::of(&access.target));
        let kind = subject.as_ref().map(Subject::kind).unwrap_or(match decided.method {
            _ if decided.tool.is_some() => Kind::Tool,
            "prompts/get" => Kind::Prompt,
            "resources/read" => Kind::Resource,
            _ => Kind::Connect,
        });
        let key = Key {
            upstream: decided.upstream.into(),
            kind,
            tool: subject.and_then(|own| own.name().cloned()).or(decided.tool.map(Into::into)),
            issuer: question.as_ref().map(|(caller, _)| caller.issuer.clone()),
            hashes: [decided.tenant, decided.principal].map(|hash| hash.map(Into::into)),
        };
        let rows = &mut self.refusals.rows;
        if rows.len() >= MAX_ROWS && !self.places.contains_key(&key) {
            return None;
        }
        let place = *self.places.entry(key).or_insert_with_key(|key| {
            rows.push(Refused {
                key: key.clone(),
                names: question
                    .as_ref()
                    .map(|(own, _)| (own.principal.clone(), own.tenant.clone())),
                denied: 0,
                held: 0,
                withheld: 0,
                first: decided.time,
                last: (decided.time, decided.id),
                why: BTreeSet::new(),
                asked: 0,
            });
            rows.len() - 1
        });
        let may_ask = rows.get(place)?.asked < MAX_ASKED;
        if let Some((caller, access)) = question.filter(|_| may_ask) {
            let why = self.why(decided, &caller, &access);
            let row = self.refusals.rows.get_mut(place)?;
            row.asked += 1;
            row.add_reasons(why);
        }
        Some(place)
    }

    fn count(&mut self, slot: Option<usize>, decided: &Decided<'_>) {
        let Some((place, row)) = slot.and_then(|at| Some((at, self.refusals.rows.get_mut(at)?)))
        else {
            self.refusals.dropped += 1;
            return;
        };
        (row.first, row.last) =
            (row.first.min(decided.time), row.last.max((decided.time, decided.id)));
        let call = decided.call.unwrap_or(decided.id);
        if decided.opens_call {
            self.later.remove(&call);
            let is_held = decided.facts.would_be() == Some(Verdict::Pending);
            *if is_held { &mut row.held } else { &mut row.denied } += 1;
        } else if self.later.len() < MAX_LATER {
            self.later.insert(call, place);
        } else if !self.later.contains_key(&call) {
            row.withheld += 1;
        }
    }
}

/// The rules that refuse or hold a call, and what no rule permits.
pub(super) fn reasons(Grounds { rules, remark }: Grounds) -> Vec<String> {
    let restricting = rules.into_iter().filter(|rule| rule.effect != "permit").map(|rule| {
        let line = rule.line.map(|line| format!(":{line}")).unwrap_or_default();
        let verb = if rule.effect == "forbid" { "forbids it" } else { "asks for approval" };
        format!("{}{line} {verb}.", rule.file)
    });
    restricting.chain(remark).collect()
}

//! Which receipts a search is for.

use std::collections::BTreeSet;

use memchr::memmem::Finder;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{
    brief::{Brief, is_later_method},
    index::{Block, Index, Key},
};
use crate::{
    clock::{self, UnixMs},
    lease::Verdict,
    mcp::quote,
};

/// A receipt must match all that is set. Names are given as their keyed hashes, in hex.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Filter {
    pub(crate) principal: Option<String>,
    pub(crate) tenant: Option<String>,
    pub(crate) agent: Option<String>,
    pub(crate) session: Option<String>,
    pub(crate) operator: Option<String>,
    pub(crate) resource: Option<String>,
    pub(crate) upstream: Option<String>,
    pub(crate) method: Option<String>,
    pub(crate) tool: Option<String>,
    pub(crate) event: Option<String>,
    /// `decision` or `event`.
    pub(crate) kind: Option<String>,
    pub(crate) verdict: Option<Verdict>,
    /// The receipt's own id.
    pub(crate) id: Option<Uuid>,
    /// The id of a call, a task, an approval or anything else that an event is about.
    pub(crate) about: Option<Uuid>,
    pub(crate) since: Option<UnixMs>,
    /// The first moment that does not count.
    pub(crate) until: Option<UnixMs>,
    /// Only receipts that observe mode let pass are wanted.
    pub(crate) would_refuse: bool,
}

/// A filter that is ready for many lines.
pub(super) struct Matcher<'a> {
    filter: &'a Filter,
    /// A line without these bytes need not be parsed.
    needles: Vec<Finder<'static>>,
    period: [Option<String>; 2],
}

impl Filter {
    /// Whether a further receipt on a call can match though the one on its request does not.
    pub(crate) fn looks_past_first(&self) -> bool {
        self.since.is_some() || self.tells_steps_apart()
    }

    /// Whether `line`, if it matches, is a reason to list its call.
    pub(super) fn lists_call_for(&self, line: &Brief<'_>) -> bool {
        let began_earlier =
            || line.call().is_some_and(|call| Some(clock::time_of(call)) < self.since);
        line.opens_call() || self.tells_steps_apart() || began_earlier()
    }

    fn tells_steps_apart(&self) -> bool {
        self.resource.is_some()
            || self.would_refuse
            || self.about.is_some()
            || self.verdict.is_some_and(|verdict| verdict != Verdict::Allow)
            || self
                .method
                .as_deref()
                .is_some_and(|own| is_later_method(own) || own.starts_with("tasks/"))
    }

    pub(super) fn matcher(&self) -> Matcher<'_> {
        let ids = self.id.iter().chain(&self.about).map(|id| quote(&id.to_string()));
        let spelled = ids.chain(self.texts().map(quote));
        Matcher {
            filter: self,
            needles: spelled.map(|text| Finder::new(&text).into_owned()).collect(),
            period: [self.since, self.until].map(|time| time.map(clock::rfc3339)),
        }
    }

    /// The blocks that may have a match, in order.
    pub(super) fn blocks(&self, index: &mut Index) -> Vec<Block> {
        let texts = self.texts().chain(self.would_refuse.then_some(Key::WOULD_REFUSE));
        let conditions = (texts.map(|text| vec![Key::text(text)]))
            .chain(self.id.map(|id| vec![Key::origin(id)]))
            .chain(self.about.map(|id| vec![Key::origin(id), Key::about(id)]));
        let sets: Vec<BTreeSet<_>> = conditions.map(|keys| index.blocks_with(&keys)).collect();
        let is_wanted = |(number, block): &(u16, &Block)| {
            sets.iter().all(|set| set.contains(number))
                && self.since.is_none_or(|since| since <= block.latest)
                && self.until.is_none_or(|until| block.earliest < until)
        };
        (0..=u16::MAX).zip(index.blocks()).filter(is_wanted).map(|(_, block)| *block).collect()
    }

    /// The rarest come first.
    fn texts(&self) -> impl Iterator<Item = &str> {
        let Self { principal, tenant, agent, session, operator, resource, .. } = self;
        let Self { upstream, method, tool, event, kind, .. } = self;
        [resource, session, principal, operator, event, agent, tool, tenant, upstream, method, kind]
            .into_iter()
            .filter_map(Option::as_deref)
            .chain(self.verdict.map(Verdict::as_str))
    }
}

impl Matcher<'_> {
    pub(super) fn read<'a>(&self, line: &'a [u8]) -> Option<Brief<'a>> {
        let may_match = self.needles.iter().all(|needle| needle.find(line).is_some());
        may_match.then(|| Brief::parse(line)).flatten().filter(|line| self.matches(line))
    }

    pub(super) fn matches(&self, line: &Brief<'_>) -> bool {
        let (filter, names, [since, until]) = (self.filter, &line.subjects, &self.period);
        let texts = [
            (&filter.principal, names.principal),
            (&filter.tenant, names.tenant),
            (&filter.agent, names.agent),
            (&filter.session, names.session),
            (&filter.operator, line.operator),
            (&filter.upstream, line.upstream),
            (&filter.method, line.method),
            (&filter.tool, line.tool.as_deref()),
            (&filter.event, line.event),
            (&filter.kind, Some(line.kind)),
        ];
        line.id.is_some_and(|id| filter.id.is_none_or(|wanted| wanted == id))
            && texts.iter().all(|(wanted, own)| wanted.is_none() || wanted.as_deref() == *own)
            && filter.resource.as_deref().is_none_or(|wanted| line.resources.contains(&wanted))
            && filter.verdict.is_none_or(|wanted| Some(wanted) == line.verdict)
            && filter.about.is_none_or(|wanted| line.ids().any(|id| id == wanted))
            && since.as_deref().is_none_or(|since| since <= line.time)
            && until.as_deref().is_none_or(|until| line.time < until)
            && (!filter.would_refuse || line.facts.is_some_and(|facts| facts.would_be().is_some()))
    }
}

//! Reading all the decisions of a period with their questions, the newest first.

use std::{io, time::Instant};

use uuid::Uuid;

use super::{
    Filter, Segments, brief::Brief, format::Asked, index::Block, known::Known,
    questions::Questions, searcher::Indexed,
};
use crate::{
    clock::{self, UnixMs},
    lease::{Access, Facts, Identity},
    secret::Digest,
};

const SLOTS_BYTES: usize = 8 << 20;

/// What a receipt says of a decision without being decrypted.
pub(crate) struct Decided<'a> {
    pub(crate) id: Uuid,
    pub(crate) time: UnixMs,
    /// These two are keyed hashes.
    pub(crate) tenant: Option<&'a str>,
    pub(crate) principal: Option<&'a str>,
    pub(crate) upstream: &'a str,
    pub(crate) method: &'a str,
    pub(crate) tool: Option<&'a str>,
    pub(crate) facts: Facts,
    pub(crate) policy: Option<Digest>,
    pub(crate) call: Option<Uuid>,
    /// It lets its call go ahead or refuses it, and is no further check.
    pub(crate) opens_call: bool,
}

/// Sorts decisions into slots. Most decisions repeat a question, which is then decrypted once.
pub(crate) trait Sorter {
    type Slot: Copy;

    /// `question` is `None` if it has been erased.
    fn slot(&mut self, decided: &Decided<'_>, question: Option<(Identity, Access)>) -> Self::Slot;

    fn count(&mut self, slot: Self::Slot, decided: &Decided<'_>);
}

impl Segments<'_> {
    /// Reads the decisions that match any of `filters`, which must have the same period. If the
    /// deadline comes first, this returns the time up to which decisions were left unread.
    pub(crate) fn sort_decisions(
        &self,
        filters: &[Filter],
        deadline: Instant,
        sorter: &mut impl Sorter,
    ) -> io::Result<Option<UnixMs>> {
        let Some(Filter { since, until, .. }) = filters.first() else { return Ok(None) };
        let matchers = Vec::from_iter(filters.iter().map(Filter::matcher));
        for segment in self.between(*since, *until).into_iter().rev() {
            let Some(mut indexed) = self.open(segment)? else { continue };
            let mut questions = Questions::of(segment, self.secret());
            let mut slots = Known::new(SLOTS_BYTES);
            for block in blocks(&mut indexed, filters).into_iter().rev() {
                if Instant::now() >= deadline {
                    return Ok(Some(block.latest));
                }
                for (seq, text) in indexed.lines(block)?.into_iter().rev() {
                    let Some(line) = matchers.iter().find_map(|own| own.read(text)) else {
                        continue;
                    };
                    let Some((decided, stored)) = Decided::of(&line).zip(line.question) else {
                        continue;
                    };
                    // A question that was asked before is the number of the line that holds it.
                    let holder = stored.get().parse().unwrap_or(seq);
                    let key = (holder, decided.facts, decided.policy, decided.method.to_owned());
                    let slot = slots.get(&key).copied().unwrap_or_else(|| {
                        let stored = serde_json::from_str(stored.get()).ok();
                        let asked = questions.as_mut().zip(stored);
                        let asked = asked.and_then(|(all, stored)| all.asked(seq, &stored));
                        let asked = asked.map(|Asked { caller, access }| (caller, access));
                        let slot = sorter.slot(&decided, asked);
                        slots.insert(key, slot, decided.method.len());
                        slot
                    });
                    sorter.count(slot, &decided);
                }
            }
        }
        Ok(None)
    }
}

fn blocks(indexed: &mut Indexed, filters: &[Filter]) -> Vec<Block> {
    let mut blocks = Vec::from_iter(filters.iter().flat_map(|own| own.blocks(&mut indexed.index)));
    blocks.sort_by_key(|block| block.start);
    blocks.dedup_by_key(|block| block.start);
    blocks
}

impl<'a> Decided<'a> {
    /// Returns `None` for a decision on a list's items, since being shown a tool is not using it.
    fn of(line: &'a Brief<'_>) -> Option<Self> {
        let (method, opens_call) = (line.method?, line.opens_call());
        if !opens_call && (line.list.is_some() || method.ends_with("/list")) {
            return None;
        }
        Some(Self {
            id: line.id?,
            time: clock::parse(line.time)?,
            tenant: line.subjects.tenant,
            principal: line.subjects.principal,
            upstream: line.upstream?,
            method,
            tool: line.tool.as_deref(),
            facts: line.facts?,
            policy: line.policy.and_then(|hash| hex::FromHex::from_hex(hash).ok()).map(Digest),
            call: line.call(),
            opens_call,
        })
    }
}

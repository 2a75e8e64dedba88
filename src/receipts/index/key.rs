//! What an index is looked up by.

use uuid::Uuid;

use crate::{clock, receipts::brief::Brief};

/// Ids that were made within so many milliseconds share a key, so that most calls add no entry.
const SLOT_MS: u64 = 64;

/// A short hash. Two things that share one only cost a search a block more.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(in crate::receipts) struct Key(u32);

impl Key {
    /// For the value of any member.
    pub(in crate::receipts) fn text(text: &str) -> Self {
        Self::hash(b't', text.as_bytes())
    }

    /// For the lines that refer to `id`, which was made earlier.
    pub(in crate::receipts) fn about(id: Uuid) -> Self {
        Self::hash(b'a', id.as_bytes())
    }

    /// For the receipt with this id, or the first on the call with this id.
    pub(in crate::receipts) fn origin(id: Uuid) -> Self {
        Self::hash(b'o', &(clock::time_of(id) / SLOT_MS).to_be_bytes())
    }

    /// For the outcome of the call, or the repeats of the receipt, with this id.
    pub(in crate::receipts) fn end(id: Uuid) -> Self {
        Self::hash(b'e', &(clock::time_of(id) / SLOT_MS).to_be_bytes())
    }

    pub(super) fn all(line: &Brief<'_>) -> impl Iterator<Item = Self> {
        let (names, verdict) = (&line.subjects, line.verdict.map(|own| own.as_str()));
        let is_observed = line.facts.is_some_and(|facts| facts.would_be().is_some());
        let texts = [
            line.id.map(|_| line.kind),
            names.session,
            names.principal,
            names.agent,
            names.tenant,
            line.operator,
            line.upstream,
            line.method,
            line.tool.as_deref(),
            line.event,
            verdict,
            is_observed.then_some(Self::WOULD_REFUSE),
        ];
        let texts = texts.into_iter().flatten().chain(line.resources.iter().copied());
        // A poll's own id is as new as the poll.
        let new =
            line.execution.filter(|_| line.step.is_call() && (line.opens_call() || line.is_poll()));
        let earlier = line.ids().filter(move |id| Some(*id) != new || line.v == 1);
        let ends = line.calls.iter().map(|call| call.0).chain(line.of).chain(line.instead_of);
        (texts.map(Self::text))
            .chain(line.id.into_iter().chain(new).map(Self::origin))
            .chain(earlier.map(Self::about))
            .chain(ends.map(Self::end))
    }

    pub(in crate::receipts) const WOULD_REFUSE: &str = "(would refuse)";

    /// FNV-1a, which a stored format can rely on.
    fn hash(kind: u8, bytes: &[u8]) -> Self {
        let mix = |hash: u32, byte: &u8| (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193);
        Self([kind].iter().chain(bytes).fold(0x811c_9dc5, mix))
    }
}

/// Says that `block` has `key`. Entries sort by their keys, and take six bytes.
pub(super) fn entry(key: Key, block: u16) -> u64 {
    u64::from(key.0) << 16 | u64::from(block)
}

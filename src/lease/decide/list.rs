//! The items of a list, which are decided together and share one lease and one receipt.

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    lease::{
        Access, Answer, Caller, Question, Resource, Target,
        revocation::{mirror::Standing, revocations::Revocations},
    },
    secret::{Digest, Secret},
};

/// A list with more than this is decided in several parts, which bounds the size of a receipt.
const MAX_BYTES: usize = 1 << 20;
/// No call could ask about a larger item.
const MAX_ITEM_BYTES: usize = 1 << 20;
/// A list that names more stands for the whole of each class, so that it stays small and quick to
/// check. An invalidation of any member then ends its lease.
const MAX_NAMES: usize = 256;

#[derive(Default)]
pub(crate) struct ListBuilder {
    count: usize,
    /// The stored form of each item, on a line of its own.
    text: Vec<u8>,
    named: Vec<Resource>,
    classes: BTreeSet<String>,
}

/// It is held until its answer is written, so its items stay packed unless they are being decided.
pub(crate) struct List {
    pub(super) count: usize,
    /// Encrypted text cannot be compressed at rest, so this also is what a receipt holds.
    packed: Arc<[u8]>,
    /// Whatever invalidates one of the items invalidates this. Policy is never asked it, and its
    /// digest and its size are those of the items.
    pub(super) reach: Arc<Question>,
    /// `reach` names whole classes in place of its items.
    is_wide: bool,
}

/// What policy and the outside engine said of one item.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Answers {
    pub(crate) policy: Answer,
    pub(crate) engine: Option<Answer>,
}

/// What a receipt holds of a list.
pub(crate) struct Items {
    /// Equal lists have equal digests, whoever asks.
    pub(crate) digest: Digest,
    /// [`Self::unpack`] reads this.
    pub(crate) packed: Arc<[u8]>,
    pub(crate) answers: Arc<[Answers]>,
}

impl ListBuilder {
    /// Returns whether the item was taken, which it is unless it is too long.
    pub(crate) fn push(&mut self, item: &Access) -> bool {
        let start = self.text.len();
        let is_stored = serde_json::to_writer(&mut self.text, item).is_ok();
        if !is_stored || self.text.len() - start > MAX_ITEM_BYTES {
            self.text.truncate(start);
            return false;
        }
        self.text.push(b'\n');
        let named = item.tool().map(|tool| (Resource::TOOL, Some(tool))).into_iter();
        for (class, id) in named.chain(item.parents()) {
            if self.named.len() <= MAX_NAMES {
                self.named.push(Resource::new(class, id.map(Into::into)));
            }
            if !self.classes.contains(class) {
                self.classes.insert(class.into());
            }
        }
        self.count += 1;
        true
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub(crate) fn is_full(&self) -> bool {
        self.text.len() >= MAX_BYTES
    }

    pub(crate) fn finish(
        self,
        caller: &Arc<Caller>,
        upstream: &Arc<str>,
        secret: &Secret,
    ) -> Option<Arc<List>> {
        let Self { count, text, mut named, classes } = self;
        let is_wide = named.len() > MAX_NAMES;
        if is_wide {
            named = classes.iter().map(|class| Resource::new(class, None)).collect();
        }
        let access = Access { resources: named, ..Access::read(upstream, Target::Upstream) };
        let digest = secret.digest("list", &[&text]);
        let reach = Question { caller: caller.clone(), access, digest, bytes: text.len() };
        let packed = zstd::bulk::compress(&text, 1).ok()?.into();
        Some(Arc::new(List { count, packed, reach: reach.into(), is_wide }))
    }
}

impl List {
    pub(super) fn unpack(&self) -> Option<Arc<[Access]>> {
        Items::unpack(&self.packed).map(Into::into)
    }

    /// What the log says of its items. Where it stands for whole classes, an invalidation since
    /// `stamp` may be of something else, which must not void a decision that took long.
    pub(super) fn standing(&self, revocations: &Revocations, stamp: u64) -> Standing {
        let wide = revocations.standing_of(&self.reach);
        let is_open = self.is_wide && (wide.rechecked > stamp || wide.min_revision.is_some());
        let Some(items) = is_open.then(|| self.unpack()).flatten() else { return wide };
        let identity = &self.reach.caller.identity;
        let (mut rechecked, mut min_revision) = (0, None);
        for own in items.iter().map(|item| revocations.standing_for(identity, item)) {
            (rechecked, min_revision) =
                (rechecked.max(own.rechecked), min_revision.max(own.min_revision));
        }
        wide.narrowed(rechecked, min_revision)
    }

    /// Estimates the memory that its items take while they are decided.
    pub(super) fn unpacked_bytes(&self) -> usize {
        self.count * size_of::<Access>() + 2 * self.reach.bytes
    }
}

impl Answers {
    pub(crate) fn deny(self) -> bool {
        self.policy == Answer::Deny || self.engine == Some(Answer::Deny)
    }
}

impl Items {
    pub(super) fn of(list: &List, answers: Arc<[Answers]>) -> Self {
        Self { digest: list.reach.digest, packed: list.packed.clone(), answers }
    }

    pub(crate) fn unpack(packed: &[u8]) -> Option<Vec<Access>> {
        let text = zstd::decode_all(packed).ok()?;
        serde_json::Deserializer::from_slice(&text).into_iter().map(Result::ok).collect()
    }
}

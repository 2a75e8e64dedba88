//! The items of a list, which are decided together and share one lease and one receipt.

use std::{io, sync::Arc};

use crate::{
    lease::{Access, Answer, Caller, Question, Resource, Target},
    secret::{Digest, Secret},
};

/// A list with more than this is decided in several parts, which bounds the size of a receipt.
const MAX_BYTES: usize = 1 << 20;
/// No call could ask about a larger item.
const MAX_ITEM_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct ListBuilder {
    items: Vec<Access>,
    /// The stored form of each item, on a line of its own.
    text: Vec<u8>,
    named: Vec<Resource>,
}

pub(crate) struct List {
    pub(super) items: Arc<[Access]>,
    /// It names all that the items do, so whatever invalidates one of them invalidates this. Policy
    /// is never asked it, and its digest covers the items alone.
    pub(super) reach: Arc<Question>,
    text: Vec<u8>,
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
    pub(crate) packed: Vec<u8>,
    pub(crate) answers: Arc<[Answers]>,
}

impl ListBuilder {
    /// Returns whether the item was taken, which it is unless it is too long.
    pub(crate) fn push(&mut self, item: Access) -> bool {
        let start = self.text.len();
        let is_stored = serde_json::to_writer(&mut self.text, &item).is_ok();
        if !is_stored || self.text.len() - start > MAX_ITEM_BYTES {
            self.text.truncate(start);
            return false;
        }
        self.text.push(b'\n');
        let named = item.tool().map(|tool| (Resource::TOOL, Some(tool))).into_iter();
        let named = named.chain(item.parents());
        self.named.extend(named.map(|(class, id)| Resource::new(class, id.map(Into::into))));
        self.items.push(item);
        true
    }

    pub(crate) fn is_full(&self) -> bool {
        self.text.len() >= MAX_BYTES
    }

    /// Returns `None` if it has no item.
    pub(crate) fn finish(self, caller: &Arc<Caller>, secret: &Secret) -> Option<Arc<List>> {
        let Self { items, text, named } = self;
        let upstream = &items.first()?.upstream;
        let access = Access { resources: named, ..Access::read(upstream, Target::Upstream) };
        let digest = secret.digest("list", &[&text]);
        let reach = Question { caller: caller.clone(), access, digest, bytes: text.len() };
        Some(Arc::new(List { items: items.into(), reach: reach.into(), text }))
    }
}

impl Answers {
    pub(crate) fn deny(self) -> bool {
        self.policy == Answer::Deny || self.engine == Some(Answer::Deny)
    }
}

impl Items {
    /// Encrypted text cannot be compressed at rest, so it is compressed before.
    pub(crate) fn of(list: &List, answers: Arc<[Answers]>) -> io::Result<Self> {
        let mut packed = zstd::bulk::compress(&list.text, 1)?;
        packed.shrink_to_fit();
        Ok(Self { digest: list.reach.digest, packed, answers })
    }

    pub(crate) fn unpack(packed: &[u8]) -> Option<Vec<Access>> {
        let text = zstd::bulk::decompress(packed, MAX_BYTES + MAX_ITEM_BYTES).ok()?;
        serde_json::Deserializer::from_slice(&text).into_iter().map(Result::ok).collect()
    }
}

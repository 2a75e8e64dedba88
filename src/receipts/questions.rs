//! Opening a segment's questions, in memory that does not grow with their size.

use std::{
    io::{BufRead, Read, SeekFrom},
    rc::Rc,
};

use serde::{Deserialize, de::DeserializeOwned};

use super::{
    format::{
        Asked, DETAIL_CONTEXT, ITEMS_CONTEXT, Parts, Stored, StoredItems, StoredQuestion,
        VALUES_CONTEXT, Values,
    },
    index::{Block, Index},
    known::Known,
    segment::{MAX_LINE_BYTES, Segment, Text},
};
use crate::{
    lease::{Access, Identity, Items},
    secret::{Cipher, Secret},
};

const KNOWN_BYTES: usize = 4 << 20;

pub(super) struct Questions {
    key: Cipher,
    first: u64,
    text: Box<dyn Text>,
    /// Those of its index, if it has one.
    blocks: Vec<Block>,
    /// Where each line starts, as far as any was looked for.
    starts: Vec<u64>,
    /// Many lines refer to few, and reading one from a compressed segment is slow.
    known: Known<u64, Rc<Referred>>,
}

/// What other lines may refer to in a line.
#[derive(Deserialize)]
struct Referred {
    seq: u64,
    question: StoredQuestion,
    items: Option<StoredItems>,
}

impl Questions {
    /// `None` once the segment's key is gone.
    pub(super) fn of(segment: &Segment, secret: &Secret) -> Option<Self> {
        let (key, text) = (segment.key(secret)?, segment.text().ok()?);
        let known = Known::new(KNOWN_BYTES);
        let blocks = Index::stored_blocks(segment, secret);
        Some(Self { key, first: segment.first, text, blocks, starts: vec![0], known })
    }

    pub(super) fn open<T: DeserializeOwned>(&self, encrypted: &str) -> Option<T> {
        self.key.decrypt(DETAIL_CONTEXT, encrypted)
    }

    /// Opens the `question` of line `seq`.
    pub(super) fn asked(&mut self, seq: u64, question: &StoredQuestion) -> Option<Asked> {
        let (seq, question) = match question {
            StoredQuestion::At(earlier) => (*earlier, &self.line(*earlier)?.question.clone()),
            own => (seq, own),
        };
        match question {
            StoredQuestion::At(_) => None,
            StoredQuestion::Whole(encrypted) => self.open(encrypted),
            StoredQuestion::Parts(parts) => {
                Some(Asked { caller: self.caller(parts)?, access: self.access(seq, parts)? })
            }
        }
    }

    /// Opens the caller of line `seq`.
    pub(super) fn caller_at(&mut self, seq: u64) -> Option<Identity> {
        let question = self.line(seq)?.question.clone();
        Some(self.asked(seq, &question)?.caller)
    }

    /// Opens the `items` of line `seq`.
    pub(super) fn items(&mut self, seq: u64, items: &StoredItems) -> Option<Vec<Access>> {
        let (seq, questions) = match &items.questions {
            Stored::At(earlier) => {
                (*earlier, &self.line(*earlier)?.items.as_ref()?.questions.clone())
            }
            own => (seq, own),
        };
        let Stored::Encrypted(text) = questions else { return None };
        Items::unpack(&self.key.decrypt_numbered(ITEMS_CONTEXT, seq, hex::decode(text).ok()?)?)
    }

    fn caller(&mut self, parts: &Parts) -> Option<Identity> {
        let holder = match parts.caller {
            Stored::At(earlier) => &self.parts(earlier)?,
            Stored::Encrypted(_) => parts,
        };
        let Stored::Encrypted(encrypted) = &holder.caller else { return None };
        let mut caller: Identity = self.open(encrypted)?;
        if let Some(groups) = &holder.groups {
            caller.groups = self.part(groups, |parts| parts.groups)?;
        }
        Some(caller)
    }

    fn access(&mut self, seq: u64, parts: &Parts) -> Option<Access> {
        let access = self.part(&parts.access, |parts| Some(parts.access))?;
        let Some(values) = &parts.values else { return Some(access) };
        let values = self.key.decrypt_numbered(VALUES_CONTEXT, seq, hex::decode(values).ok()?)?;
        serde_json::from_slice::<Values>(&values).ok()?.fill(access)
    }

    /// `pick` finds the same part in the line that `stored` refers to.
    fn part<T: DeserializeOwned>(
        &mut self,
        stored: &Stored,
        pick: fn(Parts) -> Option<Stored>,
    ) -> Option<T> {
        let held = match stored {
            Stored::At(earlier) => &pick(self.parts(*earlier)?)?,
            own => own,
        };
        let Stored::Encrypted(encrypted) = held else { return None };
        self.open(encrypted)
    }

    fn parts(&mut self, seq: u64) -> Option<Parts> {
        match &self.line(seq)?.question {
            StoredQuestion::Parts(parts) => Some(parts.clone()),
            _ => None,
        }
    }

    fn line(&mut self, seq: u64) -> Option<Rc<Referred>> {
        if let Some(known) = self.known.get(&seq) {
            return Some(known.clone());
        }
        self.go_to(seq)?;
        let mut text = Vec::new();
        (&mut self.text).take(MAX_LINE_BYTES).read_until(b'\n', &mut text).ok()?;
        let line = serde_json::from_slice(&text).ok().filter(|own: &Referred| own.seq == seq);
        let line = Rc::new(line?);
        self.known.insert(seq, line.clone(), text.len());
        Some(line)
    }

    fn go_to(&mut self, seq: u64) -> Option<()> {
        let after = self.blocks.partition_point(|block| block.first <= seq);
        if let Some(block) = after.checked_sub(1).and_then(|at| self.blocks.get(at)) {
            self.text.seek(SeekFrom::Start(block.start)).ok()?;
            return (block.first..seq).try_for_each(|_| self.skip_line().map(drop));
        }
        let index = usize::try_from(seq.checked_sub(self.first)?).ok()?;
        let mut at = *self.starts.get(index).or(self.starts.last())?;
        self.text.seek(SeekFrom::Start(at)).ok()?;
        while self.starts.len() <= index {
            at += self.skip_line()?;
            self.starts.push(at);
        }
        Some(())
    }

    fn skip_line(&mut self) -> Option<u64> {
        self.text.skip_until(b'\n').ok().filter(|length| *length > 0).map(|length| length as u64)
    }
}

//! Turning receipts into the lines of one segment, which holds each part of a question once.

use std::{borrow::Cow, io, sync::Arc};

use serde::Serialize;

use super::{
    format::{
        Body, DETAIL_CONTEXT, ITEMS_CONTEXT, ListCounts, Parts, Stored, StoredItems,
        StoredQuestion, Subjects, VALUES_CONTEXT, Values, operator_digest, resource_digest,
    },
    known::Known,
    usage::Account,
};
use crate::{
    lease::{Caller, Decision, Event, Field, Identity, Items, Question},
    secret::{Cipher, Digest, Secret},
};

/// The bytes of each table. What one has forgotten is written out again.
const CALLERS_BYTES: usize = 2 << 20;
const QUESTIONS_BYTES: usize = 1 << 20;
const PARTS_BYTES: usize = 256 << 10;
/// What the hashes of a caller's names take.
const SUBJECTS_BYTES: usize = 256;
/// A larger access is stored whole, since another is unlikely to have the same blanks.
const MAX_SPLIT_BYTES: usize = 1024;

pub(super) struct Encoder {
    secret: Arc<Secret>,
    cipher: Cipher,
    questions: Known<Digest, KnownQuestion>,
    /// By fingerprint.
    callers: Known<Digest, KnownCaller>,
    groups: Known<Digest, u64>,
    /// By the JSON of an access with blanks.
    accesses: Known<Vec<u8>, u64>,
    lists: Known<Digest, u64>,
}

#[derive(Clone)]
struct KnownCaller {
    seq: u64,
    subjects: Arc<Subjects>,
    account: Account,
}

#[derive(Clone)]
struct KnownQuestion {
    seq: u64,
    caller: KnownCaller,
    resources: Arc<[Digest]>,
}

impl Encoder {
    pub(super) fn new(secret: Arc<Secret>, cipher: Cipher) -> Self {
        Self {
            secret,
            cipher,
            questions: Known::new(QUESTIONS_BYTES),
            callers: Known::new(CALLERS_BYTES),
            groups: Known::new(PARTS_BYTES),
            accesses: Known::new(PARTS_BYTES),
            lists: Known::new(PARTS_BYTES),
        }
    }

    /// Call this when lines are taken back, so that no later one refers to them.
    pub(super) fn forget(&mut self) {
        self.questions.clear();
        self.callers.clear();
        self.groups.clear();
        self.accesses.clear();
        self.lists.clear();
    }

    /// `seq` is the number that the line will have.
    pub(super) fn decision<'a>(
        &mut self,
        seq: u64,
        decision: &'a Decision,
    ) -> io::Result<(Body<'a>, Option<Account>)> {
        let Decision { id, execution, continues, task, request, facts, policy, .. } = *decision;
        let (question, known) = match self.questions.get(&decision.question.digest) {
            Some(known) => (StoredQuestion::At(known.seq), known.clone()),
            None => self.question(seq, &decision.question)?,
        };
        let (access, items) = (&decision.question.access, decision.items.as_deref());
        let body = Body::Decision {
            id,
            verdict: facts.verdict(),
            upstream: Cow::Borrowed(&access.upstream),
            method: decision.method.into(),
            tool: access.tool().map(Cow::Borrowed),
            facts,
            step: decision.step,
            instead_of: decision.instead_of,
            execution,
            continues,
            task,
            grant: access.grant(),
            denial: access.denial(),
            policy,
            basis: decision.basis.clone(),
            request,
            subjects: known.caller.subjects,
            resources: known.resources,
            question,
            list: items.map(|items| ListCounts::of(&items.answers)),
            items: items.map(|items| self.items(seq, items)).transpose()?,
        };
        Ok((body, Some(known.caller.account)))
    }

    pub(super) fn event<'a>(&self, event: &'a Event) -> io::Result<(Body<'a>, Option<Account>)> {
        let subjects = self.subjects(event.names.iter().map(|(field, name)| (*field, &**name)));
        let (account, operator) = (Account::of(&subjects, &self.secret), event.operator.as_deref());
        let body = Body::Event {
            id: event.id,
            what: event.what,
            about: event.about,
            upstream: event.upstream.as_deref().map(Cow::Borrowed),
            subjects,
            names: self.encrypt(&event.names)?,
            reason: event.reason.as_ref().map(|reason| self.encrypt(reason)).transpose()?,
            operator: operator.map(|name| operator_digest(name, &self.secret)),
            operator_name: operator.map(|name| self.encrypt(&name)).transpose()?,
            details: event.details.as_ref().map(|details| self.encrypt(details)).transpose()?,
        };
        Ok((body, account))
    }

    fn question(
        &mut self,
        seq: u64,
        question: &Question,
    ) -> io::Result<(StoredQuestion, KnownQuestion)> {
        let (known, caller, groups) = match self.callers.get(&question.caller.fingerprint) {
            Some(known) => (known.clone(), Stored::At(known.seq), None),
            None => self.caller(seq, &question.caller)?,
        };
        let (access, values) = self.access(seq, question)?;
        let parents = question.access.parents();
        let resources: Arc<[_]> =
            parents.map(|(class, id)| resource_digest(class, id, &self.secret)).collect();
        let bytes = SUBJECTS_BYTES + size_of_val(&*resources);
        let known = KnownQuestion { seq, caller: known, resources };
        self.questions.insert(question.digest, known.clone(), bytes);
        Ok((StoredQuestion::Parts(Parts { caller, groups, access, values }), known))
    }

    /// Returns the caller and its groups as the line has them.
    fn caller(
        &mut self,
        seq: u64,
        caller: &Caller,
    ) -> io::Result<(KnownCaller, Stored, Option<Stored>)> {
        let mut identity: Identity = caller.identity.clone();
        let groups = std::mem::take(&mut identity.groups);
        let groups = if groups.is_empty() { None } else { Some(self.groups(seq, &groups)?) };
        let encrypted = Stored::Encrypted(self.encrypt(&identity)?);
        let subjects = Arc::new(self.subjects(identity.names()));
        let account = Account::of_caller(&identity, &self.secret);
        let known = KnownCaller { seq, subjects, account };
        self.callers.insert(caller.fingerprint, known.clone(), SUBJECTS_BYTES);
        Ok((known, encrypted, groups))
    }

    fn groups(&mut self, seq: u64, groups: &[String]) -> io::Result<Stored> {
        let digest = self.secret.digest("groups", &[&serde_json::to_vec(groups)?]);
        if let Some(earlier) = self.groups.get(&digest) {
            return Ok(Stored::At(*earlier));
        }
        self.groups.insert(digest, seq, 0);
        Ok(Stored::Encrypted(self.encrypt(&groups)?))
    }

    /// Returns the access and its values as the line has them.
    fn access(&mut self, seq: u64, question: &Question) -> io::Result<(Stored, Option<String>)> {
        if question.bytes > MAX_SPLIT_BYTES {
            return Ok((Stored::Encrypted(self.encrypt(&question.access)?), None));
        }
        let mut access = question.access.clone();
        let values = Values::take(&mut access).as_ref().map(serde_json::to_vec).transpose()?;
        let values = values.map(|own| self.encrypt_at(VALUES_CONTEXT, seq, own)).transpose()?;
        let text = serde_json::to_vec(&access)?;
        if let Some(earlier) = self.accesses.get(&text) {
            return Ok((Stored::At(*earlier), values));
        }
        let bytes = text.capacity();
        self.accesses.insert(text, seq, bytes);
        Ok((Stored::Encrypted(self.encrypt(&access)?), values))
    }

    fn items(&mut self, seq: u64, items: &Items) -> io::Result<Box<StoredItems>> {
        let questions = match self.lists.get(&items.digest) {
            Some(earlier) => Stored::At(*earlier),
            None => {
                self.lists.insert(items.digest, seq, 0);
                Stored::Encrypted(self.encrypt_at(ITEMS_CONTEXT, seq, items.packed.to_vec())?)
            }
        };
        Ok(Box::new(StoredItems::new(questions, &items.answers)))
    }

    fn encrypt(&self, value: &impl Serialize) -> io::Result<String> {
        self.cipher.encrypt(DETAIL_CONTEXT, value).map_err(io::Error::other)
    }

    fn encrypt_at(&self, context: &[u8], seq: u64, body: Vec<u8>) -> io::Result<String> {
        self.cipher.encrypt_numbered(context, seq, body).map(hex::encode).map_err(io::Error::other)
    }

    fn subjects<'a>(&self, names: impl Iterator<Item = (Field, &'a str)>) -> Subjects {
        names.map(|(field, name)| (field, field.digest(name, &self.secret))).collect()
    }
}

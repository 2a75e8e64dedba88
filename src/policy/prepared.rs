//! Cedar's inputs for recent questions. Building them takes three times as long as evaluating
//! them. No answer is kept: the policies are evaluated each time.

use std::sync::Arc;

use moka::sync::Cache;

use super::{
    Compiled,
    cedar::{self, Part},
    principal::Principal,
};
use crate::{
    lease::{Answer, Question},
    secret::Digest,
};

/// About a thousand usual questions.
const MAX_BYTES: u64 = 8 << 20;
/// A larger question is not kept.
const MAX_QUESTION_BYTES: usize = 1024;
const MAX_NAMES: usize = 64;

/// Cedar's inputs for one [`Compiled`], by question and whether it discloses.
pub(super) struct Prepared(Cache<(Digest, bool), Arc<Inputs>>);

struct Inputs {
    parts: Vec<Part>,
    bytes: usize,
}

impl Prepared {
    pub(super) fn new() -> Self {
        let bytes = |_: &_, inputs: &Arc<Inputs>| inputs.bytes.try_into().unwrap_or(u32::MAX);
        Self(Cache::builder().max_capacity(MAX_BYTES).weigher(bytes).build())
    }

    pub(super) fn answer(&self, policy: &Compiled, question: &Question, disclose: bool) -> Answer {
        let (caller, access) = (&question.caller.identity, &question.access);
        let names = caller.groups.len() + caller.scopes.len();
        if question.bytes > MAX_QUESTION_BYTES || names > MAX_NAMES {
            return policy.answer(caller, access, disclose);
        }
        let key = (question.digest, disclose);
        let inputs = self.0.get(&key).or_else(|| {
            let inputs = Arc::new(Inputs::new(policy, question, disclose)?);
            self.0.insert(key, inputs.clone());
            Some(inputs)
        });
        inputs
            .map_or(Answer::Deny, |own| cedar::ask(policy, own.parts.iter().map(Ok), access, None))
    }
}

impl Inputs {
    fn new(policy: &Compiled, question: &Question, disclose: bool) -> Option<Self> {
        let caller = &question.caller.identity;
        let mut principal = Principal::new(policy, caller)?;
        let parts = cedar::parts(&mut principal, &question.access, disclose).ok()?;
        let parts = parts.collect::<Result<Vec<_>, _>>().ok()?;
        let names = caller.groups.iter().chain(&caller.scopes).map(String::as_str);
        let names = names.chain(caller.names().map(|(_, name)| name));
        let bytes = parts.iter().map(Part::bytes).sum::<usize>()
            + names.map(|name| 256 + 2 * name.len()).sum::<usize>()
            + 2 * question.bytes;
        Some(Self { parts, bytes })
    }
}

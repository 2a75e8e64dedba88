//! Cedar's inputs for recent questions. Building them takes three times as long as evaluating
//! them. No answer is kept: the policies are evaluated each time.

use std::sync::Arc;

use moka::sync::Cache;

use super::{
    Compiled,
    cedar::{self, Part},
};
use crate::{
    lease::{Answer, Question},
    secret::Digest,
};

/// About a thousand usual questions.
const MAX_WEIGHT: u64 = 40_000;
/// A larger question is not kept.
const MAX_QUESTION_BYTES: usize = 1024;
const MAX_NAMES: usize = 64;

/// Cedar's inputs for one [`Compiled`], by question and whether it discloses.
pub(super) struct Prepared(Cache<(Digest, bool), Arc<[Part]>>);

impl Prepared {
    pub(super) fn new() -> Self {
        let weight = |_: &_, parts: &Arc<[Part]>| {
            u32::try_from(parts.iter().map(Part::weight).sum::<usize>()).unwrap_or(u32::MAX)
        };
        Self(Cache::builder().max_capacity(MAX_WEIGHT).weigher(weight).build())
    }

    pub(super) fn answer(&self, policy: &Compiled, question: &Question, disclose: bool) -> Answer {
        let (caller, access) = (&question.caller.identity, &question.access);
        let names = caller.groups.len() + caller.scopes.len();
        if question.bytes > MAX_QUESTION_BYTES || names > MAX_NAMES {
            return policy.answer(caller, access, disclose);
        }
        let key = (question.digest, disclose);
        let parts = self.0.get(&key).or_else(|| {
            let parts: Arc<[_]> = cedar::parts(policy, caller, access, disclose)
                .ok()?
                .collect::<Result<_, _>>()
                .ok()?;
            self.0.insert(key, parts.clone());
            Some(parts)
        });
        let answer =
            parts.and_then(|parts| cedar::ask(policy, parts.iter().map(Ok), access, None).ok());
        answer.unwrap_or(Answer::Deny)
    }
}

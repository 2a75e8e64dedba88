//! Optional context: an empty answer in place of a late one, and a cache for each owner.

use std::{sync::Arc, time::Duration};

use moka::sync::Cache;
use serde_json::json;
use tokio::time::Instant;

use super::{call::Call, fault::Fault, screen::asks_for_input};
use crate::{
    config::Optional,
    lease::Effect,
    mcp::{Message, Touches},
    results::Kept,
    secret::Digest,
    upstream::Exchange,
};

const MAX_BYTES: u64 = 64 << 20;
const MAX_ANSWER_BYTES: usize = 1 << 20;
const MAX_DESTINATIONS: u64 = 100_000;

const EMPTY: &str = "leasegate: this optional context is not available now. Go on without it.";

/// It holds servers' answers as they came, so the gate does all its work on each use.
pub(super) struct Recall {
    answers: Cache<Digest, (Arc<str>, Instant)>,
    /// A number for each server that changes with each write to it.
    states: Cache<(Arc<str>, Option<Digest>), u64>,
}

impl Recall {
    pub(super) fn new() -> Self {
        let weight = |_: &Digest, own: &(Arc<str>, Instant)| {
            u32::try_from(own.0.len() + 256).unwrap_or(u32::MAX)
        };
        let answers =
            Cache::builder().weigher(weight).max_capacity(MAX_BYTES).expire_after(AtItsEnd).build();
        Self { answers, states: Cache::new(MAX_DESTINATIONS) }
    }
}

struct AtItsEnd;

impl moka::Expiry<Digest, (Arc<str>, Instant)> for AtItsEnd {
    fn expire_after_create(
        &self,
        _: &Digest,
        own: &(Arc<str>, Instant),
        _: std::time::Instant,
    ) -> Option<Duration> {
        Some(own.1.saturating_duration_since(Instant::now()))
    }
}

impl Call {
    pub(super) fn optional(&self) -> Option<&Optional> {
        let is_call = self.visit.upstream.settings.shapes && self.method.touches == Touches::Tool;
        self.rule_of(self.execution.request.question.access.tool().filter(|_| is_call)?)?
            .optional
            .as_ref()
    }

    pub(super) fn empty_result(&self, optional: &Optional) -> serde_json::Value {
        let mut result = json!({ "content": [{ "type": "text", "text": EMPTY }], "structuredContent": optional.empty });
        result
            .as_object_mut()
            .filter(|_| self.route.stateless)
            .map(|own| own.insert("resultType".into(), "complete".into()));
        result
    }

    /// On a miss, the answer that comes will be remembered.
    pub(super) fn recalled(&mut self) -> Result<Option<Exchange>, Fault> {
        let (core, execution) = (&self.visit.core, &self.execution);
        let cache =
            self.optional().and_then(|own| own.cache).filter(|_| execution.continues.is_none());
        let Some((time, hash)) = cache.zip(execution.request.hash) else { return Ok(None) };
        let recall = &core.screens.recall;
        let state = recall
            .states
            .get_with((self.visit.upstream.name.clone(), self.visit.destination.id), rand::random);
        // The fingerprint too, since a server may be told the caller's groups.
        let parts = [
            &hash.0[..],
            &self.visit.caller.fingerprint.0,
            &state.to_be_bytes(),
            &[self.route.stateless.into()],
        ];
        let key = core.authority.secret.digest("recall", &parts);
        let Some((member, _)) = recall.answers.get(&key).filter(|own| own.1 > Instant::now())
        else {
            self.remember = Some((key, Instant::now() + time));
            return Ok(None);
        };
        Ok(Some(Exchange::Kept(Some(Kept::answer(
            &member,
            execution.id,
            core.settings.limits.nesting,
        )?))))
    }

    pub(super) fn remember(&self, answer: &Message) {
        let is_good = |result: &crate::mcp::Value<'_>| {
            let failed = result.get("isError").and_then(|own| own.as_bool()) == Some(true);
            result.is_object()
                && !failed
                && !asks_for_input(*result)
                && result.raw().len() <= MAX_ANSWER_BYTES
        };
        if let Some((key, until)) =
            self.remember.filter(|_| answer.result().filter(is_good).is_some())
        {
            self.visit
                .core
                .screens
                .recall
                .answers
                .insert(key, (self.to_keep(answer).outcome().into(), until));
        }
    }

    /// Before and after a write, so that no read from between the two is kept.
    pub(super) fn forget_answers(&self) {
        let (visit, access) = (&self.visit, &self.execution.request.question.access);
        if visit.upstream.settings.shapes && access.effect != Effect::Read {
            visit
                .core
                .screens
                .recall
                .states
                .invalidate(&(visit.upstream.name.clone(), visit.destination.id));
        }
    }
}

//! Where a call for optional context has its answer in the cache, if its tool has a `cache`.

use tokio::time::Instant;

use super::state::Call;
use crate::{
    gateway::{
        fault::Fault,
        release::{result::asks_for_input, screen::Screen},
    },
    mcp::{Message, Value},
    results::Kept,
    secret::Digest,
};

const MAX_ANSWER_BYTES: usize = 1 << 20;

pub(crate) struct CacheEntry {
    key: Digest,
    /// An answer that is put there expires then.
    until: Instant,
}

impl CacheEntry {
    pub(crate) fn of(call: &Call) -> Option<Self> {
        let (context, time) = (&call.context, call.optional()?.cache?);
        if call.execution.continues.is_some() {
            return None;
        }
        let cache = &context.services.screens.response_cache;
        let version = cache.version(&context.upstream.name, context.destination.id);
        // The fingerprint counts too, since a server may be told the caller's groups.
        let parts = [
            &call.execution.request.hash?.0[..],
            &context.caller.fingerprint.0,
            &version.to_be_bytes(),
            &[call.route.stateless.into()],
        ];
        let key = context.authority().secret.digest("recall", &parts);
        Some(Self { key, until: Instant::now() + time })
    }

    pub(crate) fn get(
        &self,
        Call { context, execution, .. }: &Call,
    ) -> Result<Option<Message>, Fault> {
        let cached = context.services.screens.response_cache.get(self.key);
        let answer = |member: &str| Kept::answer(member, execution.id, context.limits().nesting);
        Ok(cached.as_deref().map(answer).transpose()?)
    }

    pub(crate) fn fill(&self, screen: Screen<'_>, answer: &Message) {
        let is_good = |result: Value<'_>| {
            result.is_object()
                && result.get("isError").and_then(Value::as_bool) != Some(true)
                && !asks_for_input(result)
                && result.raw().len() <= MAX_ANSWER_BYTES
        };
        if answer.result().is_some_and(is_good) {
            let cache = &screen.call.context.services.screens.response_cache;
            cache.insert(self.key, screen.to_keep(answer).outcome(), self.until);
        }
    }
}

//! A token whose issuer is asked whether it still holds.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{clock, lease::Identity};

/// How far an issuer's clock may run ahead, or a tenth of the token's life if that is less.
const MAX_SKEW: Duration = Duration::from_secs(30);

#[async_trait]
pub(crate) trait Introspect: Send + Sync {
    /// `None` if the issuer gave no answer.
    async fn ask(&self, token: &str) -> Option<TokenState>;
}

#[derive(Debug, Clone)]
pub(crate) enum TokenState {
    /// With the caller as the issuer now describes it, unless the token itself does that.
    Active(Option<Arc<Identity>>),
    Inactive,
    /// It does not introspect this kind of token.
    Unsupported,
}

pub(crate) struct Introspected {
    pub(crate) token: Arc<str>,
    issuer: Arc<dyn Introspect>,
    /// From then on, "inactive" may only mean that it has expired.
    doubtful_from: Option<clock::UnixMs>,
    last: Mutex<Option<IntrospectionResult>>,
    /// When the last request began, if it failed. Held while asking.
    failed: tokio::sync::Mutex<Option<Instant>>,
}

#[derive(Clone)]
pub(crate) struct IntrospectionResult {
    pub(crate) state: TokenState,
    /// It is inactive, and too early for that to be its expiry.
    revoked: bool,
    /// When the issuer was asked, and the revocation log's number then.
    pub(in crate::lease) asked: Instant,
    pub(in crate::lease) stamp: u64,
}

impl Introspected {
    pub(crate) fn new(token: &str, identity: &Identity, issuer: Arc<dyn Introspect>) -> Self {
        let doubtful_from = identity.expires_at.map(|end| {
            let life = end.saturating_sub(identity.issued_at.unwrap_or_else(clock::now));
            end.saturating_sub(clock::millis(MAX_SKEW).min(life / 10))
        });
        let (last, failed) = Default::default();
        Self { token: token.into(), issuer, doubtful_from, last, failed }
    }

    pub(crate) fn record(
        &self,
        state: TokenState,
        asked: Instant,
        stamp: u64,
    ) -> IntrospectionResult {
        let early = self.doubtful_from.is_none_or(|from| clock::now() < from);
        let revoked = matches!(state, TokenState::Inactive) && (early || self.is_revoked());
        self.last.lock().insert(IntrospectionResult { state, revoked, asked, stamp }).clone()
    }

    pub(in crate::lease) fn is_revoked(&self) -> bool {
        self.last.lock().as_ref().is_some_and(|last| last.revoked)
    }

    /// The last answer, if it was asked for within `max_age` before `now`, and after the log's
    /// entry `rechecked`.
    pub(in crate::lease) fn known(
        &self,
        now: Instant,
        max_age: Duration,
        rechecked: u64,
    ) -> Option<IntrospectionResult> {
        self.last.lock().clone().filter(|last| {
            matches!(last.state, TokenState::Unsupported)
                || (last.asked + max_age > now && last.stamp >= rechecked)
        })
    }

    /// Those who wait share the next request, and its failure too.
    pub(in crate::lease) async fn ask(
        &self,
        max_age: Duration,
        rechecked: u64,
        stamp: u64,
    ) -> Option<IntrospectionResult> {
        let now = Instant::now();
        let mut failed = self.failed.lock().await;
        if let Some(known) = self.known(now, max_age, rechecked) {
            return Some(known);
        }
        if failed.is_some_and(|began| began > now) {
            return None;
        }
        let asked = Instant::now();
        let mut state = self.issuer.ask(&self.token).await;
        // An issuer that has spoken for this token cannot take that back.
        state.take_if(|state| {
            matches!(state, TokenState::Unsupported) && self.last.lock().is_some()
        });
        *failed = state.is_none().then_some(asked);
        Some(self.record(state?, asked, stamp))
    }
}

//! What keeps an operator from deciding on a caller's request or withheld result.

use std::collections::BTreeSet;

use futures_util::{StreamExt, TryStreamExt, stream};
use schemars::JsonSchema;
use serde::Serialize;
use uuid::Uuid;

use super::{APPROVE, Operator, Problem};
use crate::{
    gateway::Core,
    lease::{Attributions, Identity, RequestStatus},
};

/// How many keys are looked up at once.
const AT_ONCE: usize = 32;

/// Why you may not decide: you made the call, you made or rotated the key that it came with, or you
/// are not an approver for its upstream.
#[derive(Clone, Copy, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Bar {
    OwnCall,
    OwnKey,
    OtherUpstream,
}

pub(super) struct Bars<'a> {
    operator: &'a Operator,
    /// The callers of the keys whose text the operator has seen.
    own_keys: Vec<Identity>,
    /// Without that, keys with the same names share their requests, grants and results.
    binds_session: bool,
}

impl Bar {
    pub(super) fn words(self) -> &'static str {
        match self {
            Self::OwnCall => "you made this call yourself, so another operator must decide",
            Self::OwnKey => {
                "you made or rotated this caller's key, so another operator must decide"
            }
            Self::OtherUpstream => {
                "you are an approver for other upstreams, so another operator must decide"
            }
        }
    }
}

impl<'a> Bars<'a> {
    /// Reads what it takes to answer for `callers`.
    pub(super) async fn load(
        core: &Core,
        operator: &'a Operator,
        callers: Vec<&Identity>,
    ) -> Result<Self, Problem> {
        let with_key = callers.into_iter().filter(|own| own.issuer == Identity::KEY_ISSUER);
        let ids: BTreeSet<Uuid> =
            with_key.filter_map(|own| own.session.as_ref()?.parse().ok()).collect();
        let (store, binds_session) = (&core.identities.keys, core.authority.bind.session);
        let keys = if ids.is_empty() || operator.has_admin_token || !operator.may(APPROVE) {
            Vec::new()
        } else if binds_session {
            let found = Vec::from_iter(ids.into_iter().map(|id| store.find(id)));
            let found: Vec<_> = stream::iter(found).buffered(AT_ONCE).try_collect().await?;
            found.into_iter().flatten().collect()
        } else {
            store.list().await?
        };
        let own = keys.into_iter().filter(|key| key.seen_by().any(|name| operator.goes_by(name)));
        Ok(Self { operator, own_keys: own.map(|key| key.identity).collect(), binds_session })
    }

    fn has_key_of(&self, caller: &Identity) -> bool {
        let is_same_owner = |key: &Identity| {
            (&key.issuer, &key.principal, &key.tenant, &key.agent, &key.purpose)
                == (
                    &caller.issuer,
                    &caller.principal,
                    &caller.tenant,
                    &caller.agent,
                    &caller.purpose,
                )
                && (key.session == caller.session || !self.binds_session)
        };
        self.own_keys.iter().any(is_same_owner)
    }

    pub(super) fn on(&self, caller: &Identity, upstream: &str) -> Option<Bar> {
        if !self.operator.covers(upstream) {
            Some(Bar::OtherUpstream)
        } else if self.operator.is(caller) {
            Some(Bar::OwnCall)
        } else {
            self.has_key_of(caller).then_some(Bar::OwnKey)
        }
    }
}

/// Fails while `key` has an open grant from `operator`, who could use it with the key's new text.
pub(super) async fn need_no_own_grant(
    core: &Core,
    operator: &Operator,
    key: &Identity,
) -> Result<(), Problem> {
    if operator.has_admin_token {
        return Ok(());
    }
    let (authority, own_keys) = (&core.authority, vec![key.clone()]);
    let bars = Bars { operator, own_keys, binds_session: authority.bind.session };
    for request in authority.approvals.list(None).await? {
        if request.status == RequestStatus::Approved && bars.has_key_of(&request.caller) {
            let rulings = Attributions::load(&authority.lists, Some(request.id)).await?;
            if rulings.of(request.id, request.ruling()).is_some_and(|own| operator.goes_by(&own.by))
            {
                return Err(Problem::forbidden(
                    "you approved a call of this key, and that grant is still open; wait until it is \
                     used or has expired, or let another admin rotate the key",
                ));
            }
        }
    }
    Ok(())
}

/// Fails if there is a bar.
pub(super) fn need_none(bar: Option<Bar>) -> Result<(), Problem> {
    bar.map_or(Ok(()), |bar| Err(Problem::forbidden(bar.words())))
}

/// Denying and discarding give a caller nothing, so only the upstream counts for them.
pub(super) fn need_upstream(operator: &Operator, upstream: &str) -> Result<(), Problem> {
    need_none((!operator.covers(upstream)).then_some(Bar::OtherUpstream))
}

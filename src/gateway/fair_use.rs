//! The optional limits of each principal, tenant and tool, counted in this replica.

use std::{
    net::IpAddr,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use dashmap::DashMap;
use governor::{DefaultKeyedRateLimiter, RateLimiter, clock::Clock};
use http::StatusCode;

use super::{
    Gateway, Visit,
    canonicalize::Draft,
    fault::Fault,
    quota::{Admission, Quota, QuotaSlot},
};
use crate::{
    config::{Rate, Share},
    lease::Party,
    mcp::Touches,
    secret::Digest,
};

/// After so many requests, those who are back at their full rate are forgotten.
const TIDY_EVERY: u32 = 1 << 16;

#[derive(Default)]
pub(super) struct Shares {
    open: Quota,
    /// By rate, so that a reload which changes none gives nobody a fresh start.
    rates: DashMap<Rate, DefaultKeyedRateLimiter<Digest>>,
    counted: AtomicU32,
}

/// What a caller is told at the limit of its rate, and of its concurrency.
type Words = [&'static str; 2];

const PRINCIPAL: Words =
    ["this principal is over its `rate`", "this principal has `concurrency` requests open"];
const TENANT: Words =
    ["this tenant is over its `rate`", "this tenant has `concurrency` requests open"];
const TOOL: Words = [
    "this tenant is over the tool's `rate`",
    "this tenant has the tool's `concurrency` calls open",
];

impl Gateway {
    /// The narrowest share comes first, so that a flood which it refuses uses up no wider one.
    pub(super) fn take_shares(
        &self,
        visit: &Visit,
        draft: &Draft,
        admission: &mut Admission,
    ) -> Result<(), Fault> {
        let (limits, execution) = (&self.core.settings.limits, &draft.execution);
        let (identity, peer) = (&visit.caller.identity, admission.connection.peer);
        let starts_task = execution.may_become_task && !execution.public;
        for (party, most, words) in [
            (Party::Principal, limits.principal.tasks, "this principal has `tasks` tasks running"),
            (Party::Tenant, limits.tenant.tasks, "this tenant has `tasks` tasks running"),
        ] {
            let running = || visit.authority().watches.tasks_of(party, identity);
            if starts_task && most.is_some_and(|most| running() >= most) {
                return Err(too_many(words));
            }
        }
        // A stream or a wait for a task has no end of its own, and would hold its slot for good.
        let lasts = execution.standing || draft.method.touches == Touches::TaskResult;
        let mut take = |share: Share, holder: &dyn Fn() -> Digest, words| {
            let concurrency = share.concurrency.filter(|_| !lasts);
            if share.rate.is_some() || concurrency.is_some() {
                let slot = self.usage.shares.take(holder(), share.rate, concurrency, words)?;
                admission.shares.extend(slot);
            }
            Ok::<_, Fault>(())
        };
        take(limits.principal, &|| visit.holder(Party::Principal, peer, &[]), PRINCIPAL)?;
        let tool = execution
            .request
            .question
            .access
            .tool()
            .filter(|_| visit.upstream.settings.limits_tools);
        // By the table's name, or a glob's limit would be one for each name that a caller makes up.
        if let Some((table, rule)) = tool.and_then(|name| visit.tables(draft.method).table(name)) {
            let share = Share { rate: rule.rate, concurrency: rule.concurrency, tasks: None };
            let names = [&*visit.upstream.name, draft.method.name, table];
            take(share, &|| visit.holder(Party::Tenant, peer, &names), TOOL)?;
        }
        take(limits.tenant, &|| visit.holder(Party::Tenant, peer, &[]), TENANT)
    }
}

impl Visit {
    /// A caller without a credential is a party of its own at each address.
    fn holder(&self, party: Party, peer: IpAddr, within: &[&str]) -> Digest {
        let mut hasher = self.authority().secret.hasher("share");
        let address = self.caller.is_anonymous().then(|| peer.to_string());
        hasher.optional(address.as_deref());
        for name in party.names(&self.caller.identity) {
            hasher.optional(name);
        }
        within.iter().for_each(|name| _ = hasher.part(name));
        hasher.finish()
    }
}

impl Shares {
    fn take(
        &self,
        holder: Digest,
        rate: Option<Rate>,
        concurrency: Option<usize>,
        [too_fast, too_wide]: Words,
    ) -> Result<Option<QuotaSlot>, Fault> {
        let slot =
            concurrency.map(|most| self.open.take(holder, most, 0).ok_or(too_many(too_wide)));
        let slot = slot.transpose()?;
        match rate.and_then(|rate| self.wait(holder, rate)) {
            Some(wait) => Err(Fault::TooFast(too_fast, wait)),
            None => Ok(slot),
        }
    }

    /// `None` if the request passes, and has been counted.
    fn wait(&self, holder: Digest, rate: Rate) -> Option<Duration> {
        if self.counted.fetch_add(1, Relaxed).is_multiple_of(TIDY_EVERY) {
            self.rates.iter().for_each(|limiter| limiter.retain_recent());
        }
        let Some(quota) = governor::Quota::with_period(rate.per / rate.count.get()) else {
            return Some(rate.per);
        };
        let new = || RateLimiter::keyed(quota.allow_burst(rate.count));
        let limiter = self.rates.get(&rate);
        let limiter =
            limiter.unwrap_or_else(|| self.rates.entry(rate).or_insert_with(new).downgrade());
        limiter.check_key(&holder).err().map(|early| early.wait_time_from(limiter.clock().now()))
    }
}

fn too_many(words: &'static str) -> Fault {
    Fault::Http(StatusCode::TOO_MANY_REQUESTS, words)
}

//! The optional rate and concurrency of each principal, tenant and tool.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use dashmap::DashMap;
use governor::{DefaultKeyedRateLimiter, RateLimiter, clock::Clock};

use super::quota::{Quota, QuotaSlot};
use crate::{
    config::{Rate, Share},
    gateway::fault::Fault,
    secret::Digest,
};

/// After so many requests, those who are back at their full rate are forgotten.
const TIDY_EVERY: u32 = 1 << 16;

#[derive(Default)]
pub(crate) struct Shares {
    open: Quota,
    /// They are kept by rate, so that a reload which changes none gives nobody a fresh start.
    rates: DashMap<Rate, DefaultKeyedRateLimiter<Digest>>,
    counted: AtomicU32,
}

/// What a caller is told at each limit of a share.
#[derive(Clone, Copy)]
pub(crate) struct Refusals {
    pub(crate) rate: &'static str,
    pub(crate) concurrency: &'static str,
}

impl Shares {
    /// Returns a slot if the share limits concurrency.
    pub(crate) fn take(
        &self,
        holder: Digest,
        share: Share,
        refusals: Refusals,
    ) -> Result<Option<QuotaSlot>, Fault> {
        let take =
            |most| self.open.take(holder, most, 0).ok_or(Fault::too_many(refusals.concurrency));
        let slot = share.concurrency.map(take).transpose()?;
        match share.rate.and_then(|rate| self.wait(holder, rate)) {
            Some(wait) => Err(Fault::TooFast(refusals.rate, wait)),
            None => Ok(slot),
        }
    }

    /// Returns `None` if the request passes, and counts it then.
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

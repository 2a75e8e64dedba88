//! How an upstream has fared with real calls. It outlasts a reload.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use dashmap::DashMap;
use parking_lot::Mutex;

use super::Failure;
use crate::clock::{self, UnixMs};

/// The operators of any further tenant learn only what pings find.
const MAX_TENANTS: usize = 20_000;

/// The traffic of each tenant, where tenants have their own servers or processes.
#[derive(Default)]
pub(super) struct ByTenant(DashMap<String, Arc<Traffic>>);

#[derive(Default)]
pub(crate) struct Traffic {
    answered_at: AtomicU64,
    outage: Mutex<Option<Outage>>,
    failing: AtomicBool,
}

/// Failures with no success between them.
#[derive(Clone, Copy)]
pub(crate) struct Outage {
    /// When the first came.
    pub(crate) since: UnixMs,
    /// When the latest came, which was `failure`.
    pub(crate) at: UnixMs,
    pub(crate) failure: Failure,
}

impl ByTenant {
    pub(super) fn get(&self, tenant: &str) -> Arc<Traffic> {
        self.0.get(tenant).map(|own| own.clone()).unwrap_or_default()
    }

    pub(super) fn note(&self, tenant: &str, note: impl FnOnce(&Traffic)) {
        if let Some(traffic) = self.0.get(tenant) {
            return note(&traffic);
        }
        if self.0.len() < MAX_TENANTS {
            note(&self.0.entry(tenant.into()).or_default());
        }
    }
}

impl Traffic {
    pub(crate) fn answered(&self) {
        self.answered_at.store(clock::now(), Relaxed);
        self.failing.store(false, Relaxed);
    }

    /// Returns whether it counts. What one client or user brought about says nothing of the server.
    pub(crate) fn failed(&self, failure: Failure) -> bool {
        let counts = match failure {
            Failure::Busy(_) | Failure::Gone | Failure::NeedsSession | Failure::NeedsConsent => {
                false
            }
            Failure::ENDED_BY_OPERATOR => false,
            Failure::Status(status) => !status.is_client_error() || status == 404,
            _ => true,
        };
        if counts {
            let (mut outage, at) = (self.outage.lock(), clock::now());
            let earlier = if self.failing.swap(true, Relaxed) { *outage } else { None };
            *outage = Some(Outage { since: earlier.map_or(at, |own| own.since), at, failure });
        }
        counts
    }

    /// The server has answered a ping, which ends an outage in which it could not be reached.
    pub(super) fn reached(&self) {
        if self.outage.lock().is_some_and(|own| own.failure == Failure::Unreachable) {
            self.failing.store(false, Relaxed);
        }
    }

    /// Whether any call has ended.
    pub(crate) fn is_used(&self) -> bool {
        self.last_answer().is_some() || self.last_outage().is_some()
    }

    pub(crate) fn is_failing(&self) -> bool {
        self.failing.load(Relaxed)
    }

    pub(crate) fn last_answer(&self) -> Option<UnixMs> {
        Some(self.answered_at.load(Relaxed)).filter(|time| *time > 0)
    }

    /// It may be over.
    pub(crate) fn last_outage(&self) -> Option<Outage> {
        *self.outage.lock()
    }
}

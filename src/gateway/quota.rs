//! How many streams and connections one caller may hold.

use std::sync::Arc;

use dashmap::DashMap;
use http::StatusCode;

use super::{Gateway, fair_use::Shares, fault::Fault, listener::Connection};
use crate::{lease::Caller, secret::Digest};

/// A caller at its limit can still send this many requests that end work, such as cancels.
const HEADROOM: usize = 16;

/// What each holder has open. It outlasts a reload, like the rest of [`Usage`].
#[derive(Default)]
pub(super) struct Quota(Arc<DashMap<Digest, usize>>);

#[derive(Default)]
pub(super) struct Usage {
    streams: Quota,
    connections: Quota,
    pub(super) shares: Shares,
}

pub(super) struct QuotaSlot {
    holder: Digest,
    held: Arc<DashMap<Digest, usize>>,
    in_headroom: bool,
}

/// What one request holds.
pub(super) struct Admission {
    stream: QuotaSlot,
    /// Under its principal's, its tenant's and its tool's `concurrency`.
    pub(super) shares: Vec<QuotaSlot>,
    /// A connection in the headroom is counted only while its request runs.
    extra_connection: Option<QuotaSlot>,
    /// Keeps the connection from counting as idle.
    pub(super) connection: Arc<Connection>,
}

const STREAMS: Fault = Fault::Http(
    StatusCode::TOO_MANY_REQUESTS,
    "this caller has `streams_per_caller` requests open",
);
const CONNECTIONS: Fault = Fault::Http(
    StatusCode::TOO_MANY_REQUESTS,
    "this caller has `connections_per_caller` connections open",
);

impl Quota {
    pub(super) fn take(&self, holder: Digest, limit: usize, headroom: usize) -> Option<QuotaSlot> {
        let mut count = self.0.entry(holder).or_default();
        (*count < limit + headroom).then(|| {
            *count += 1;
            QuotaSlot { holder, held: self.0.clone(), in_headroom: *count > limit }
        })
    }
}

impl Gateway {
    pub(super) fn admit(
        &self,
        caller: &Caller,
        connection: &Arc<Connection>,
    ) -> Result<Admission, Fault> {
        let holder = match caller.is_anonymous() {
            true => {
                self.core.authority.secret.digest("peer", &[connection.peer.to_string().as_bytes()])
            }
            false => caller.owner,
        };
        let (Usage { streams, connections, .. }, limits) =
            (&*self.usage, &self.core.settings.limits);
        let stream = streams.take(holder, limits.streams_per_caller, HEADROOM).ok_or(STREAMS)?;
        // A balancer sends many callers down one connection. It counts for the latest.
        let (mut counted, mut extra_connection) = (connection.slot.lock(), None);
        if counted.as_ref().is_none_or(|slot| slot.holder != holder) {
            match connections
                .take(holder, limits.connections_per_caller, HEADROOM)
                .ok_or(CONNECTIONS)?
            {
                slot if slot.in_headroom => extra_connection = Some(slot),
                slot => *counted = Some(slot),
            }
        }
        Ok(Admission {
            stream,
            shares: Vec::new(),
            extra_connection,
            connection: connection.clone(),
        })
    }
}

impl Admission {
    /// Refuses a request that starts work, if only the headroom let it in.
    pub(super) fn for_new_work(&self) -> Result<(), Fault> {
        match (self.stream.in_headroom, &self.extra_connection) {
            (true, _) => Err(STREAMS),
            (false, Some(_)) => Err(CONNECTIONS),
            (false, None) => Ok(()),
        }
    }
}

impl Drop for QuotaSlot {
    fn drop(&mut self) {
        self.held.remove_if_mut(&self.holder, |_, count| {
            *count -= 1;
            *count == 0
        });
    }
}

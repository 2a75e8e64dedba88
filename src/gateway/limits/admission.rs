//! What one request holds of its caller's limits.

use std::{
    net::IpAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use parking_lot::Mutex;

use super::{
    crowd::{Crowd, Entry},
    quota::{Quota, QuotaSlot},
    shares::{Refusals, Shares},
};
use crate::{
    config::{Limits, Share},
    fair::Holder,
    gateway::{fault::Fault, listener::Connection},
    secret::Digest,
};

/// A caller at its limit can still send this many requests that end work, such as cancels.
const HEADROOM: usize = 16;

const STREAMS: Fault = Fault::too_many(
    "this caller has reached the `streams_per_caller` limit; close a stream, or wait for a request \
     to finish",
);
const CONNECTIONS: Fault = Fault::too_many(
    "this caller has reached the `connections_per_caller` limit; close or reuse a connection",
);
const CROWDED: Fault = Fault::too_many(
    "the gateway is near its `connections` limit, and this caller has its share; try again when a \
     request has finished",
);

/// What all callers have open. It outlasts a reload.
#[derive(Default)]
pub(crate) struct Usage {
    pub(crate) crowd: Crowd,
    streams: Quota,
    connections: Quota,
    shares: Shares,
}

/// The request counts against its caller until this is dropped.
pub(crate) struct Admission {
    pub(crate) holder: Holder,
    pub(crate) entry: Entry,
    usage: Arc<Usage>,
    stream: QuotaSlot,
    /// These count under the `concurrency` of its principal, its tenant and its tool.
    shares: Mutex<Vec<QuotaSlot>>,
    /// A connection in the headroom is counted only while its request runs.
    extra_connection: Option<QuotaSlot>,
    /// Holding it keeps the connection from counting as idle.
    connection: Arc<Connection>,
}

impl Admission {
    pub(crate) fn new(
        usage: Arc<Usage>,
        (owner, holder): (Digest, Holder),
        connection: Arc<Connection>,
        limits: &Limits,
    ) -> Result<Self, Fault> {
        let stream =
            usage.streams.take(owner, limits.streams_per_caller, HEADROOM).ok_or(STREAMS)?;
        // A balancer sends many callers down one connection, which counts for the latest.
        let (mut counted, mut extra_connection) = (connection.caller.lock(), None);
        if counted.as_ref().is_none_or(|(slot, _)| slot.holder != owner) {
            let slot = usage.connections.take(owner, limits.connections_per_caller, HEADROOM);
            let slot = slot.ok_or(CONNECTIONS)?;
            if slot.in_headroom {
                extra_connection = Some(slot);
            } else if counted.replace((slot, holder)).is_none() {
                connection.is_known_now();
            }
        }
        drop(counted);
        let all = &connection.all;
        let most = if connection.is_http2.load(Relaxed) { all.most_requests } else { all.most };
        let (entry, shares) = (usage.crowd.enter(holder, most), Mutex::default());
        Ok(Self { holder, entry, usage, stream, shares, extra_connection, connection })
    }

    pub(crate) fn peer(&self) -> IpAddr {
        self.connection.peer
    }

    /// Refuses a request that starts work, if only the headroom let it in.
    pub(crate) fn for_new_work(&self) -> Result<(), Fault> {
        if self.stream.in_headroom {
            Err(STREAMS)
        } else if self.extra_connection.is_some() {
            Err(CONNECTIONS)
        } else if self.entry == Entry::OverShare {
            Err(CROWDED)
        } else {
            Ok(())
        }
    }

    /// `holder` is worked out only if the share has a limit.
    pub(crate) fn take_share(
        &self,
        share: Share,
        holder: impl FnOnce() -> Digest,
        refusals: Refusals,
    ) -> Result<(), Fault> {
        if share.rate.is_some() || share.concurrency.is_some() {
            let slot = self.usage.shares.take(holder(), share, refusals)?;
            self.shares.lock().extend(slot);
        }
        Ok(())
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.usage.crowd.leave(self.holder);
    }
}

//! What one request holds of its caller's limits.

use std::{net::IpAddr, sync::Arc};

use parking_lot::Mutex;

use super::{
    quota::{Quota, QuotaSlot},
    shares::{Refusals, Shares},
};
use crate::{
    config::{Limits, Share},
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

/// What all callers have open. It outlasts a reload.
#[derive(Default)]
pub(crate) struct Usage {
    streams: Quota,
    connections: Quota,
    shares: Shares,
}

/// The request counts against its caller until this is dropped.
pub(crate) struct Admission {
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
        holder: Digest,
        connection: Arc<Connection>,
        limits: &Limits,
    ) -> Result<Self, Fault> {
        let stream =
            usage.streams.take(holder, limits.streams_per_caller, HEADROOM).ok_or(STREAMS)?;
        // A balancer sends many callers down one connection, which counts for the latest.
        let (mut counted, mut extra_connection) = (connection.slot.lock(), None);
        if counted.as_ref().is_none_or(|slot| slot.holder != holder) {
            let slot = usage.connections.take(holder, limits.connections_per_caller, HEADROOM);
            let slot = slot.ok_or(CONNECTIONS)?;
            if slot.in_headroom {
                extra_connection = Some(slot);
            } else {
                *counted = Some(slot);
            }
        }
        drop(counted);
        Ok(Self { usage, stream, shares: Mutex::default(), extra_connection, connection })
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

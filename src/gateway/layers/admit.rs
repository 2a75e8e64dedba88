//! Counts a request against its caller's streams and connections, before its body is read.

use std::sync::Arc;

use super::{
    adapter::{Next, Reply},
    authenticate::Authenticated,
};
use crate::gateway::limits::{admission::Admission, crowd::Entry};

/// A request that its caller has room for.
pub(super) struct Admitted {
    pub(super) request: Authenticated,
    pub(super) admission: Arc<Admission>,
}

pub(super) async fn admit(request: Authenticated, next: Next<Admitted>) -> Reply {
    let (gateway, connection) = (&request.received.gateway, request.received.connection.clone());
    let (authority, holder) = (&gateway.core.authority, request.caller.holder);
    let owner = if request.caller.is_anonymous() {
        authority.secret.digest("peer", &[connection.peer.to_string().as_bytes()])
    } else {
        request.caller.owner
    };
    let limits = &gateway.core.settings.limits;
    let admission = Admission::new(gateway.usage.clone(), (owner, holder), connection, limits);
    let admission = Arc::new(admission?);
    if admission.entry == Entry::AtOthersCost {
        let streams = authority.executions.of_anyone(|call| call.standing);
        gateway.usage.crowd.end_a_stream(streams, holder);
    }
    next.run(Admitted { request, admission }).await
}

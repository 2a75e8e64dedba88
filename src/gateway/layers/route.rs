//! Picks the caller's destination at the upstream, and lets go of the rest of the config.
//!
//! A DELETE ends here, since it has no message for the steps below.

use std::sync::Arc;

use http::{HeaderMap, Method, StatusCode};

use super::{
    adapter::{Next, Outcome},
    authenticate::Authenticated,
    detach::Detached,
    parse::Parsed,
    site::Received,
};
use crate::{
    gateway::{
        context::RequestContext, fault::Fault, handles::session, limits::admission::Admission,
        release::sink::Sink, request::passed,
    },
    lease::{Access, Ask, CanonicalRequest, Checkpoint, Execution, Flaw, Origin, Target},
    mcp::Message,
    upstream::Destination,
};

/// A request for one destination of one upstream.
pub(super) struct Routed {
    pub(super) context: RequestContext,
    pub(super) headers: HeaderMap,
    /// A GET has none.
    pub(super) message: Option<Message>,
    pub(super) admission: Arc<Admission>,
    pub(super) sink: Box<dyn Sink>,
}

pub(super) async fn route(detached: Detached, next: Next<Box<Routed>, ()>) -> Outcome {
    let request = &detached.parsed.request;
    let Some(destination) = request.endpoint.upstream.destination(&request.caller.identity) else {
        return Err(Box::pin(refuse_unserved(request)).await);
    };
    let is_delete = request.received.head.method == Method::DELETE;
    let mut routed = Routed::new(detached, destination);
    if !routed.context.upstream.settings.pass_headers.is_empty() {
        routed.context.passed = passed::read(&routed.context, &routed.headers)?;
    }
    if !is_delete {
        return next.run(routed).await;
    }
    Box::pin(session::end(&routed.context, &routed.headers)).await?;
    routed.sink.acknowledge(StatusCode::OK.into());
    Ok(())
}

impl Routed {
    pub(super) fn is_long(&self) -> bool {
        self.message.as_ref().is_some_and(|message| message.long().is_some())
    }

    fn new(Detached { parsed, sink }: Detached, destination: Arc<Destination>) -> Box<Self> {
        let Parsed { request, admission, message } = *parsed;
        let Authenticated { received, endpoint, caller, nesting } = request;
        let Received { gateway, head, .. } = *received;
        let context = RequestContext {
            services: gateway.services.clone(),
            upstream: endpoint.upstream,
            destination,
            caller,
            url: endpoint.url,
            session: None,
            link_form: Default::default(),
            passed: None,
            nesting,
        };
        Box::new(Self { context, headers: head.headers, message, admission, sink })
    }
}

/// A caller for whom the upstream has no destination is denied, and leaves a receipt.
async fn refuse_unserved(request: &Authenticated) -> Fault {
    let authority = &request.received.gateway.core.authority;
    let access = Access::read(&request.endpoint.upstream.name, Target::Upstream);
    let request =
        CanonicalRequest::plain("(unserved)", authority.question(&request.caller, access));
    let execution = Execution::new(request, Origin::default(), authority.revocations.number());
    let ask = Ask::call(&execution, Checkpoint::ProtectedRead).flawed(Some(Flaw::Unserved));
    Fault::unsent(authority.refuse(ask).await)
}

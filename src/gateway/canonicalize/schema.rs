//! Getting a tool's schema from its server, when a call cannot be read without it.

use std::time::Duration;

use http::HeaderMap;
use tokio::time::timeout;

use super::{Draft, Params};
use crate::{
    gateway::{Visit, fault::Fault, rewrite::Rewritten},
    lease::{Effect, Question, Route},
    mcp::Message,
    upstream::{Failure, Forwarded, To},
};

/// How long a call waits for another's list, whose process or session may hang.
const PATIENCE: Duration = Duration::from_secs(1);

impl Visit {
    /// Lists the server's tools, and reads the call again. A call that is sure to be refused
    /// starts no process and fetches no token for this, and stays as it is.
    pub(in crate::gateway) async fn learn_schema(
        &mut self,
        headers: &HeaderMap,
        message: Option<&Message>,
        rewritten: &Rewritten,
        draft: &mut Draft,
    ) -> Result<(), Fault> {
        let question = &draft.execution.request.question;
        let tool = question.access.tool().unwrap_or_default();
        if self.destination.catalog.is_unlisted(tool) {
            *draft = self.read_request(headers, message, rewritten, true)?;
            return Ok(());
        }
        let is_refused = question.lacks_scope()
            || draft.execution.request.flaw.is_some()
            || (!self.is_public() && self.would_refuse(question).await?);
        if is_refused {
            return Ok(());
        }
        // The server is not asked anything on behalf of someone else's handle.
        if let Some(rule) = self.rule_with_handles(draft.method, question.access.tool()) {
            let arguments = Params(message.and_then(Message::params)).arguments(draft.method)?;
            if self.check_handles(rule, arguments).await.is_err() {
                return Ok(());
            }
        }
        let mut route = draft.route.clone();
        if !route.stateless {
            // `bind` refuses an unknown session, and puts that on record.
            let Ok(server) = self.bind_session(headers) else { return Ok(()) };
            route.server = server;
        }
        let listed = self.list_for(tool, &route).await;
        listed.map_err(|failure| match (failure, failure.forwarded()) {
            (Failure::Gone, _) if self.session.is_some() => Fault::UnknownSession,
            (_, Forwarded::No) => self.fault(failure, None),
            _ => self.fault(Failure::NoSchema, None),
        })?;
        self.calls_unlisted = self.destination.catalog.get(tool).is_none_or(|own| !own.is_fresh());
        *draft = self.read_request(headers, message, rewritten, true)?;
        Ok(())
    }

    async fn would_refuse(&self, question: &Question) -> Result<bool, Fault> {
        if question.access.effect != Effect::Publish {
            return Ok(self.authority().would_refuse(question).await);
        }
        let question = self.with_reads(&question.access).await?;
        Ok(self.authority().would_refuse(&question).await)
    }

    async fn list_for(&self, tool: &str, route: &Route) -> Result<(), Failure> {
        let catalog = &self.destination.catalog;
        let _turn = timeout(PATIENCE, catalog.listing.lock()).await;
        if catalog.get(tool).is_some_and(|listed| listed.is_fresh()) {
            return Ok(());
        }
        if let Some(credential) = self.destination.credential()
            && !credential.is_ready(&self.caller)
        {
            credential.prepare(&self.caller).await?;
        }
        let listed = crate::upstream::learn_tools(
            &self.upstream,
            To { caller: &self.caller, route },
            catalog,
        );
        timeout(self.upstream.settings.timeout, listed).await.unwrap_or(Err(Failure::Timeout))
    }
}

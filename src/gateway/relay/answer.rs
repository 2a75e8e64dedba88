//! A call's answer: recorded, gated, and written after one last look.

use std::{sync::Arc, time::Duration};

use http::StatusCode;
use tokio::time::timeout;

use super::{Next, Relay};
use crate::{
    gateway::{
        bind::BoundTask,
        fault::Fault,
        release::Passed,
        released::{Grounds, Released},
    },
    lease::{MAX_LAPSES, Stage},
    mcp::{Message, TaskView, Touches, code, headers},
    upstream::{Exchange, Forwarded, MessageKind},
};

/// How long the end of a stream is awaited after its answer.
const END_TIME: Duration = Duration::from_millis(100);

impl Relay<'_> {
    pub(super) async fn answer(
        &mut self,
        answer: Message,
        event: Option<Arc<str>>,
    ) -> Result<Next, Fault> {
        if !matches!(self.exchange, Exchange::Kept(_)) {
            self.call.visit.upstream.traffic.answered();
        }
        if self.call.visit.calls_unlisted
            && let Some(tool) = self.call.execution.request.question.access.tool()
            && let Some(result) = answer.result()
            && result.get("isError").and_then(|flag| flag.as_bool()) != Some(true)
        {
            self.call.visit.destination.catalog.has_run_unlisted(tool);
        }
        let is_mcp = self.call.method.touches != Touches::Plain;
        let announces =
            is_mcp && self.call.task.is_none() && TaskView::announced(&answer).is_some();
        if !announces {
            // First, so that nothing is done in the call's name once the client has its answer.
            _ = self.call.end_job(Stage::Finished).await;
            if self.outlet.is_done() {
                return Ok(Next::Over);
            }
        }
        // Recorded first, whatever becomes of the client, so that no task is orphaned.
        let created = match announces {
            true => Some(
                Box::pin(self.call.record_task(&answer, self.kind))
                    .await
                    .map_err(Fault::after_answer)?,
            ),
            false => None,
        };
        if self.call.job.is_some() {
            self.call.created = created.as_ref().and_then(|task| task.record.clone());
        }
        for message in std::mem::take(&mut self.early) {
            Box::pin(self.release(message, None, false)).await?;
        }
        self.ready().await?;
        let status = match answer.error_code() {
            Some(code)
                if is_mcp && self.call.route.stateless && self.call.visit.upstream.is_stdio() =>
            {
                status_of(code)
            }
            _ => self.status,
        };
        let failed_to_open =
            matches!(self.kind, MessageKind::Initialize(_)) && answer.error_code().is_some();
        if failed_to_open {
            self.outlet.headers.remove(headers::SESSION);
        }
        self.finish(answer, created, status, event).await?;
        if failed_to_open {
            Box::pin(self.call.visit.upstream.own(self.call.to()).close()).await;
        }
        // A connection whose stream was not read to its end cannot be used again.
        if matches!(self.exchange, Exchange::Http(_)) && self.kind != MessageKind::Listen {
            _ = timeout(END_TIME, self.exchange.next()).await;
        }
        Ok(Next::Over)
    }

    /// An answer whose decision was overtaken passes the whole gate again, which knows what is
    /// left for the caller: less of a list, a task's metadata or a place in quarantine.
    async fn finish(
        &mut self,
        answer: Message,
        created: Option<BoundTask>,
        status: StatusCode,
        event: Option<Arc<str>>,
    ) -> Result<(), Fault> {
        for _ in 0..MAX_LAPSES {
            let Passed { edits, screened, grounds } =
                match self.call.release_answer(&answer, created.clone()).await {
                    Ok(passed) => passed,
                    Err(mut fault) => {
                        Box::pin(self.call.quarantine(&mut fault, Some(&answer))).await;
                        return Err(fault.after_answer());
                    }
                };
            let spends_parents = created.is_none() && self.spends_parents(&answer, &grounds);
            self.call.conclude().await;
            if let Some(released) = Released::on(grounds, self.call, edits) {
                self.call.remember(&answer);
                let event = self.event_id(event);
                let released = released.render(|edits| {
                    self.call.tell_of_restart(edits.apply_to(screened.unwrap_or(answer)))
                });
                self.outlet.finish(status, event.as_deref(), released);
                if spends_parents {
                    self.call.forget_parents();
                }
                return Ok(());
            }
        }
        Err(Fault::retry(Forwarded::Yes))
    }

    /// Whether this is the last answer of a plain call whose worker has read something.
    fn spends_parents(&self, answer: &Message, grounds: &Grounds) -> bool {
        let call = &*self.call;
        let has_round = || {
            let result = answer.result();
            result.is_some_and(|own| own.get("inputRequests").or(own.get("requestState")).is_some())
        };
        call.execution.request.terms.permit
            && matches!(grounds, Grounds::Decided(proof) if proof.has_others())
            && !(call.task.is_some() || call.continuable || has_round())
    }
}

/// The status that the stateless revision gives an error, for a server that speaks no HTTP.
fn status_of(code: i32) -> StatusCode {
    match code {
        code::METHOD_NOT_FOUND => StatusCode::NOT_FOUND,
        code::HEADER_MISMATCH | code::MISSING_CAPABILITY | code::UNSUPPORTED_VERSION => {
            StatusCode::BAD_REQUEST
        }
        _ => StatusCode::OK,
    }
}

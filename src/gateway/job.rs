//! A call's job: from its permit and its process to their end.

use std::sync::atomic::Ordering::SeqCst;

use http::{HeaderMap, HeaderName};

use super::{call::Call, canonicalize::Params, fault::Fault};
use crate::{
    lease::{Cause, Holder, Job, Stage, Stop, Unstopped},
    mcp::{Edits, Message, Touches, quote},
    upstream::Forwarded,
};

const PERMIT_HEADER: HeaderName = HeaderName::from_static("leasegate-permit");
const PERMIT_KEY: &str = "leasegate/permit";

impl Call {
    /// Comes before the decision, which must be the last thing that the message waits for.
    pub(super) async fn open_job(
        &mut self,
        message: &Message,
        edits: &mut Edits,
        headers: &mut HeaderMap,
    ) -> Result<(), Fault> {
        use Touches::*;
        let (execution, visit) = (&self.execution, &self.visit);
        if execution.public
            || !matches!(self.method.touches, Tool | Plain | Resource | Prompt | Completion)
        {
            return Ok(());
        }
        let has_permit = execution.request.terms.permit && execution.request.flaw.is_none();
        if has_permit || visit.upstream.is_stdio() {
            self.job = Some(Job::new(&visit.core.authority, execution.shared.clone()));
        }
        if !has_permit {
            return Ok(());
        }
        let permit = visit.core.vault.issue_permit(execution).ok_or(Fault::retry(Forwarded::No))?;
        match visit.upstream.is_stdio() {
            true => put_in_meta(message, &permit, edits)?,
            false => headers.extend(permit.try_into().ok().map(|permit| (PERMIT_HEADER, permit))),
        }
        let authority = visit.authority();
        // The state of an earlier round may hold what that round read.
        if let Some(earlier) = execution.continues {
            let parents = authority.permits.all_parents(earlier).await?;
            if !parents.is_empty() {
                authority.permits.join_parents(execution.id, &parents).await?;
            }
        }
        // Another replica needs the token to ask its issuer, or to exchange it.
        if visit.caller.token.is_some() && !execution.is_nested() {
            visit.core.enforcer.callers.save(visit.caller.owner).await;
        }
        self.open_permit().await
    }

    /// For the same message, once it is approved.
    pub(super) async fn reopen_job(&mut self) -> Result<(), Fault> {
        if self.job.is_none() {
            return Ok(());
        }
        self.job = Some(Job::new(&self.visit.core.authority, self.execution.shared.clone()));
        if self.execution.request.terms.permit { self.open_permit().await } else { Ok(()) }
    }

    /// A resumed call that still runs is now this reader's to end.
    pub(super) async fn adopt_job(&mut self) -> Result<(), Fault> {
        let (execution, authority) = (&self.execution, &self.visit.core.authority);
        let holder = Holder::find(authority, execution.id).await;
        // The earlier reader has left the permit open.
        authority.permits.needs_sweep.fetch_or(holder.is_err(), SeqCst);
        if !matches!(holder?, Some(Holder::Call(_))) {
            return Ok(());
        }
        self.job = Some(Job::new(authority, execution.shared.clone()));
        self.open_permit().await
    }

    /// Returns when what the job had open is closed.
    pub(super) async fn end_job(&self, stage: Stage) -> Result<(), Unstopped> {
        let Some(job) = &self.job else { return Ok(()) };
        job.advance(stage);
        Box::pin(job.fenced()).await
    }

    /// The call is over. Its job ends too, unless it goes on as a task.
    pub(super) async fn conclude(&mut self) {
        // It stays registered for a moment, and a revocation must not count it as cancelled.
        self.execution.stop(Stop::Closed);
        self.forget_answers();
        let Some(job) = self.job.take() else { return };
        job.advance(if self.created.is_some() { Stage::Task } else { Stage::Finished });
        // A cancel of the call that came while its task was recorded has been acknowledged.
        if let Some((task, cause)) = self.created.as_mut().zip(self.execution.cancelled()) {
            Box::pin(self.visit.core.enforcer.abort(task, cause)).await;
        }
    }

    async fn open_permit(&mut self) -> Result<(), Fault> {
        let (authority, until) = (self.visit.core.authority.clone(), self.visit.handles_expire());
        self.generation = authority.store.shared().map(|shared| shared.generation());
        let opened = authority.permits.open(&self.execution).await;
        // The write may yet land.
        authority.permits.needs_sweep.fetch_or(opened.is_err(), SeqCst);
        let Some(job) = &self.job else { return Ok(()) };
        let own = job.clone();
        job.fence(async move {
            let cancel = match own.reaches(|stage| stage != Stage::Call).await {
                Stage::Superseded => return,
                Stage::Cancelled(cause) => Some(cause),
                Stage::Finished => {
                    authority.executions.stop_nested(
                        own.execution.caller().owner,
                        own.execution.id,
                        Cause::Expired,
                    );
                    None
                }
                Stage::Call | Stage::Task => None,
            };
            // What fails here is made up for, and an acknowledgement waits for that.
            _ = authority.permits.close(&own.execution, cancel.map(|cause| (cause, until))).await;
            if cancel.is_some() {
                _ = authority.permits.forget_parents(own.execution.id).await;
            }
        });
        Ok(opened?)
    }
}

/// In place of whatever the client wrote there.
fn put_in_meta(message: &Message, permit: &str, edits: &mut Edits) -> Result<(), Fault> {
    let misshapen =
        Fault::InvalidParams("`params` and its `_meta` must be objects, to carry a permit");
    let Some(params) = message.params().filter(|params| params.is_object()) else {
        return Err(misshapen);
    };
    match Params(Some(params)).at(&["_meta"])? {
        None => edits.set(params, "_meta", &format!("{{{}:{}}}", quote(PERMIT_KEY), quote(permit))),
        Some(meta) if meta.is_object() => {
            meta.only(PERMIT_KEY)?;
            edits.set(meta, PERMIT_KEY, &quote(permit));
        }
        Some(_) => return Err(misshapen),
    }
    Ok(())
}

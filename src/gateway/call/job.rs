//! A call's job: from its permit and its process to their end.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use http::{HeaderMap, HeaderName};

use crate::{
    gateway::{context::RequestContext, fault::Fault, request::params::Params},
    lease::{Cause, Execution, Holder, Job, Running, Stage, Task},
    mcp::{Edits, Message, quote},
    upstream::{Forwarded, Home},
};

const PERMIT_HEADER: HeaderName = HeaderName::from_static("leasegate-permit");
const PERMIT_KEY: &str = "leasegate/permit";

/// It stays empty if the call has nothing to fence.
#[derive(Default)]
pub(crate) struct CallJob {
    job: Option<Arc<Job>>,
    /// The call has become this task.
    created: Option<Box<Task>>,
    /// A shared store had this generation when the permit was opened.
    generation: Option<Arc<String>>,
}

/// Shows that a job has been ended. The relay needs one to tell a client that its call was stopped,
/// so that nothing is done in the call's name afterwards.
#[must_use]
pub(crate) struct JobEnded {
    is_fenced: bool,
}

impl CallJob {
    pub(crate) fn shared(&self) -> Option<Arc<Job>> {
        self.job.clone()
    }

    pub(crate) fn is_open(&self) -> bool {
        self.job.is_some()
    }

    /// Opens the job, and gives the message its permit if the upstream has those.
    pub(crate) async fn open(
        &mut self,
        context: &RequestContext,
        execution: &Running,
        message: &Message,
        edits: &mut Edits,
        headers: &mut HeaderMap,
    ) -> Result<(), Fault> {
        let (authority, services) = (context.authority(), &context.services);
        let has_permit = execution.request.terms.permit && execution.request.flaw.is_none();
        if has_permit || context.upstream.home() == Home::Replica {
            self.job = Some(Job::new(authority, execution.shared.clone()));
        }
        if !has_permit {
            return Ok(());
        }
        let permit = services.vault.issue_permit(execution).ok_or(Fault::retry(Forwarded::No))?;
        if context.upstream.is_stdio() {
            put_in_meta(message, &permit, edits)?;
        } else {
            headers.extend(permit.try_into().ok().map(|permit| (PERMIT_HEADER, permit)));
        }
        // The state of an earlier round may hold what that round read.
        if let Some(earlier) = execution.continues {
            let parents = authority.permits.all_parents(earlier).await?;
            if !parents.is_empty() {
                authority.permits.join_parents(execution.id, &parents).await?;
            }
        }
        // Another replica needs the token to ask its issuer, or to exchange it.
        if context.caller.token.is_some() && !execution.is_nested() {
            services.enforcer.callers.save(context.caller.owner).await;
        }
        self.open_permit(context, execution).await
    }

    /// Opens a new job for the same message, once that is approved.
    pub(crate) async fn reopen(
        &mut self,
        context: &RequestContext,
        execution: &Running,
    ) -> Result<(), Fault> {
        if self.job.is_none() {
            return Ok(());
        }
        self.job = Some(Job::new(context.authority(), execution.shared.clone()));
        if execution.request.terms.permit {
            self.open_permit(context, execution).await
        } else {
            Ok(())
        }
    }

    /// A resumed call that still runs is now this reader's to end.
    pub(crate) async fn adopt(
        &mut self,
        context: &RequestContext,
        execution: &Running,
    ) -> Result<(), Fault> {
        let authority = context.authority();
        let holder = Holder::find(authority, execution.id).await;
        // The earlier reader has left the permit open.
        authority.permits.needs_sweep.fetch_or(holder.is_err(), SeqCst);
        if !matches!(holder?, Some(Holder::Call(_))) {
            return Ok(());
        }
        self.job = Some(Job::new(authority, execution.shared.clone()));
        self.open_permit(context, execution).await
    }

    /// The job will go on as this task's.
    pub(crate) fn hand_to(&mut self, task: Option<&Task>) {
        if self.job.is_some() {
            self.created = task.cloned().map(Box::new);
        }
    }

    /// Whether the store may have lost writes since the permit was opened.
    pub(crate) fn may_have_lost_parents(&self, context: &RequestContext) -> bool {
        let now = context.authority().store.shared().map(|shared| shared.generation());
        self.generation.is_some() && self.generation != now
    }

    /// Returns when what the job had open is closed, or when that has taken too long.
    pub(crate) async fn end(&self, stage: Stage) -> JobEnded {
        let Some(job) = &self.job else { return JobEnded { is_fenced: true } };
        job.advance(stage);
        JobEnded { is_fenced: Box::pin(job.fenced()).await.is_ok() }
    }

    pub(crate) async fn conclude(&mut self, context: &RequestContext, execution: &Execution) {
        let Some(job) = self.job.take() else { return };
        job.advance(if self.created.is_some() { Stage::Task } else { Stage::Finished });
        // A cancel of the call that came while its task was recorded has been acknowledged.
        if let Some((task, cause)) = self.created.as_mut().zip(execution.cancelled()) {
            Box::pin(context.services.enforcer.abort(task, cause)).await;
        }
    }

    async fn open_permit(
        &mut self,
        context: &RequestContext,
        execution: &Execution,
    ) -> Result<(), Fault> {
        let (authority, until) = (context.authority().clone(), context.handles_expire());
        self.generation = authority.store.shared().map(|shared| shared.generation());
        let opened = authority.permits.open(execution).await;
        // A write that failed may yet land.
        authority.permits.needs_sweep.fetch_or(opened.is_err(), SeqCst);
        let Some(job) = &self.job else { return Ok(()) };
        let watched = job.clone();
        job.fence(async move {
            let execution = &watched.execution;
            let cancel = match watched.reaches(|stage| stage != Stage::Call).await {
                Stage::Superseded => return,
                Stage::Cancelled(cause) => Some(cause),
                Stage::Finished => {
                    authority.executions.stop_nested(
                        execution.caller().owner,
                        execution.id,
                        Cause::Expired,
                    );
                    None
                }
                Stage::Call | Stage::Task => None,
            };
            // What fails here is made up for, and an acknowledgement waits for that.
            _ = authority.permits.close(execution, cancel.map(|cause| (cause, until))).await;
            if cancel.is_some() {
                _ = authority.permits.forget_parents(execution.id).await;
            }
        });
        Ok(opened?)
    }
}

impl JobEnded {
    /// Whether its process is dead, its connections are cut and its permit is closed.
    pub(crate) fn is_fenced(&self) -> bool {
        self.is_fenced
    }
}

/// The permit takes the place of whatever the client wrote under its key.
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

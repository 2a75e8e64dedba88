//! Putting a withheld result into quarantine, and its owner's way back to it.

use std::sync::atomic::Ordering::Relaxed;

use serde_json::json;

use super::{call::Call, fault::Fault, outlet::Outlet, release::links};
use crate::{
    lease::{Ask, Change, Checkpoint, Flaw, Refusal, Target, Verdict},
    mcp::{Message, Touches},
    results::Kept,
    upstream::Forwarded,
};

/// A plain call's result is read as a resource, since repeating the call could repeat its effect.
const URI: &str = "leasegate://quarantine/";

impl Call {
    /// If `fault` withholds a result: the task's, or else `answer`.
    pub(super) async fn quarantine(&mut self, fault: &mut Fault, answer: Option<&Message>) {
        let Fault::Refused {
            refusal: Refusal { verdict: Verdict::Quarantine, receipt },
            task: data,
            ..
        } = fault
        else {
            return;
        };
        let enforcer = &self.visit.core.enforcer;
        // If the store fails, the result is withheld all the same.
        match (self.task.as_mut().and_then(|task| task.record.as_mut()), answer) {
            (Some(task), None) => _ = enforcer.hold_task(task, *receipt).await,
            (None, Some(answer)) if !self.execution.public && !self.execution.is_nested() => {
                if let Ok(Some(id)) = enforcer
                    .quarantine
                    .hold_call(&self.execution, self.to_keep(answer), *receipt)
                    .await
                {
                    *data = Some(json!({ "quarantine": format!("{URI}{id}") }).into());
                }
            }
            _ => {}
        }
    }

    /// Takes up what the gateway has of the task, and whether an operator has released it.
    pub(super) async fn load_kept(&mut self) -> Result<(), Fault> {
        let core = &self.visit.core;
        let Some(task) =
            self.task.as_mut().and_then(|task| task.record.as_mut()).filter(|task| task.state.kept)
        else {
            return Ok(());
        };
        self.kept = core.enforcer.results.get(task.id).await?.map(Box::new);
        if self.kept.is_none() {
            // It was discarded, so the server is asked again, and its pin checked.
            return Ok(core.authority.tasks.change(task, Change::Keep(false)).await?);
        }
        if matches!(self.method.touches, Touches::TaskStatus | Touches::TaskResult)
            && let Some(held) =
                core.enforcer.quarantine.of_execution(&task.record.caller, task.id).await?
        {
            self.execution
                .declassified
                .store(core.enforcer.quarantine.is_declassified(&held).await?, Relaxed);
        }
        Ok(())
    }

    pub(super) fn held_uri(&self) -> Option<&str> {
        match &self.execution.request.question.access.target {
            Target::Resource(uri)
                if uri.starts_with(URI) && self.method.name == "resources/read" =>
            {
                Some(uri)
            }
            _ => None,
        }
    }

    /// A disclosure, decided on the call that made the result.
    pub(super) async fn read_held(&self, outlet: &mut Outlet) -> Result<(), Fault> {
        let (visit, uri) = (&self.visit, self.held_uri().unwrap_or_default());
        let (core, authority, ask) =
            (&visit.core, visit.authority(), Ask::message(&self.execution));
        let held = match uri.strip_prefix(URI).and_then(|id| id.parse().ok()) {
            Some(id) if !self.execution.public && !self.execution.is_nested() => {
                core.enforcer.quarantine.get(id).await?
            }
            _ => None,
        };
        let held = held.filter(|held| {
            held.owner == visit.caller.owner && held.upstream == visit.upstream.name
        });
        let kept = match &held {
            Some(held) => core.enforcer.results.get(held.execution).await?,
            None => None,
        };
        let Some((held, kept @ Kept { access: Some(access), .. })) =
            held.as_ref().zip(kept.as_ref())
        else {
            authority.refuse(ask.flawed(Some(Flaw::UnknownHandle))).await;
            return Err(Fault::InvalidParams("Resource not found"));
        };
        let is_declassified = core.enforcer.quarantine.is_declassified(held).await?;
        self.execution.declassified.store(is_declassified, Relaxed);
        let answer = Kept::answer(kept.outcome(), held.execution, core.settings.limits.nesting)?;
        let (question, flaw) =
            self.with_links(access, answer.result().map(links).unwrap_or_default());
        let ask = ask.about(&question).at(Checkpoint::Disclosure).flawed(flaw).result(true);
        let refused = |refusal| Fault::refused(refusal, Forwarded::No);
        let shown = match self.screen_as(&answer, access, kept.changed, Message::result).await {
            Ok(screened) => screened.message.unwrap_or(answer),
            Err(flaw) => return Err(refused(authority.refuse(ask.flawed(Some(flaw))).await)),
        };
        self.note_read(&question.access).await?;
        // An operator who releases a result answers for parents that the store may have lost.
        let parents = match visit.upstream.settings.permits && !is_declassified {
            true => authority.permits.all_parents(held.execution).await?,
            false => authority.permits.parents(held.execution).await?,
        };
        let of_parents = self.decide_parents(&parents, ask).await.map_err(refused)?;
        let mut proof = authority.decide(ask).await.map_err(refused)?.proof;
        proof.join(of_parents);
        let text = shown.result().or(shown.root().get("error")).map(|own| own.raw());
        let mut result =
            json!({ "contents": [{ "uri": uri, "mimeType": "application/json", "text": text }] });
        if let Some(result) = result.as_object_mut().filter(|_| self.route.stateless) {
            result.extend([
                ("resultType".into(), "complete".into()),
                ("ttlMs".into(), 0.into()),
                ("cacheScope".into(), "private".into()),
            ]);
        }
        self.answer_itself(&result, proof, outlet).await
    }
}

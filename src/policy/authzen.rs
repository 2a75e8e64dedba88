//! Asking an outside engine, by the OpenID AuthZEN Authorization API 1.0.

use std::{
    sync::{Arc, Once},
    time::{Duration, Instant},
};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{HeaderMap, Request, Response, StatusCode, header, request::Builder};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{sync::OnceCell, time::timeout};
use url::{Position, Url};

use super::evaluations::{Evaluation, evaluations, subject, untellable};
use crate::{
    client::{self, BoxError, Client, Trust},
    config::{self, FileError, Settings, Spot},
    fair::{Holder, Pool, turns},
    health::Health,
    lease::{Access, Answer, Basis, Caller, Identity, OutsideEngine, Question, Resource, Target},
    oauth::well_known,
};

/// Requests at once for one question.
const AT_ONCE: usize = 8;
const QUIET_TIME: Duration = Duration::from_secs(60);
const MAX_ANSWER_BYTES: usize = 16 << 20;
/// A batch is cut at this size. Cerbos takes 4 MiB, and OpenFGA 512 KiB.
const MAX_BATCH_BYTES: usize = 256 << 10;

/// The engine will not take this question, however often it is asked.
#[derive(Debug, thiserror::Error)]
#[error(
    "it answered {0}, so the call is denied; it may refuse an id's characters (set `encode_ids = \
     true`), a batch's length (lower `batch`), or a type or action that its model lacks"
)]
struct Unacceptable(u64);

impl Unacceptable {
    fn check(status: u64) -> Result<(), Self> {
        if matches!(status, 400 | 413 | 422) { Err(Self(status)) } else { Ok(()) }
    }
}

pub(crate) struct Authzen {
    settings: config::Authzen,
    client: Client,
    time: Duration,
    endpoints: OnceCell<Endpoints>,
    turns: Arc<Pool>,
    health: Health,
    /// Has said once that the engine is asked about connecting, which surprises.
    hinted: Once,
    /// When a refused question was last logged. Any caller can cause one.
    warned: Mutex<Option<Instant>>,
}

#[derive(Deserialize)]
struct Endpoints {
    #[serde(default)]
    policy_decision_point: String,
    #[serde(rename = "access_evaluation_endpoint")]
    one: String,
    #[serde(rename = "access_evaluations_endpoint")]
    many: Option<String>,
}

/// Whom a request is about, and whose turn it takes.
struct Subject {
    json: Value,
    holder: Holder,
}

/// One evaluation's decision, and what it rests on.
type Ruling = (bool, Basis);

impl Authzen {
    pub(crate) fn new(all: &Settings) -> Result<Option<Arc<Self>>, FileError> {
        let Some(settings) = all.policy.authzen.clone() else { return Ok(None) };
        let trust = Trust::of(&settings.tls, settings.urls().any(|url| url.scheme() == "https"));
        let named = settings.evaluation_url.as_ref().map(|one| Endpoints {
            policy_decision_point: String::new(),
            one: one.to_string(),
            many: settings.evaluations_url.as_ref().map(Url::to_string),
        });
        let name = settings
            .urls()
            .next()
            .map(|url| url[..Position::AfterPath].to_owned())
            .unwrap_or_default();
        Ok(Some(Arc::new(Self {
            client: client::client(trust, &settings.tls, &all.proxy())?,
            time: settings.timeout.unwrap_or(all.lease.retry_budget),
            endpoints: OnceCell::new_with(named),
            turns: Pool::of_slots(settings.max_requests),
            health: Health::new(format!("the policy engine at {name}")),
            hinted: Once::new(),
            warned: Mutex::default(),
            settings,
        })))
    }

    /// Whether it allows `caller` this. Any answer shows that it works.
    pub(crate) async fn try_out(
        &self,
        caller: &Identity,
        access: &Access,
    ) -> Result<bool, BoxError> {
        let evaluations = evaluations(access, false, &self.settings);
        let subject = Subject { json: subject(caller, &self.settings), holder: Holder::GATEWAY };
        Ok(self.decide(subject, evaluations).await?.0)
    }

    fn subject(&self, caller: &Caller) -> Subject {
        Subject { json: subject(&caller.identity, &self.settings), holder: caller.holder }
    }

    async fn discover(&self) -> Result<Endpoints, BoxError> {
        let base = self.settings.url.as_ref().ok_or("it has no URL")?;
        let name = base.as_str().trim_end_matches('/');
        let request = Request::get(well_known(base, "authzen-configuration"));
        let answer = self.send(Holder::GATEWAY, request, String::new()).await?;
        if matches!(answer.status().as_u16(), 404 | 405) {
            // The standard's default path. Batches are optional, so none is assumed.
            let one = format!("{name}/access/v1/evaluation");
            return Ok(Endpoints { policy_decision_point: name.into(), one, many: None });
        }
        let found: Endpoints = serde_json::from_value(read(&answer)?)?;
        // Its credential and every question go to these.
        let near = |url: &String| Url::parse(url).is_ok_and(|url| url.origin() == base.origin());
        let is_ours = Url::parse(&found.policy_decision_point)
            .is_ok_and(|own| own.as_str().trim_end_matches('/') == name);
        if is_ours && [&found.one].into_iter().chain(&found.many).all(near) {
            Ok(found)
        } else {
            let named = &found.one;
            Err(format!(
                "its metadata points to a different URL than `url`, namely {named:?}; set \
                 `evaluation_url` and `evaluations_url` in place of `url`"
            )
            .into())
        }
    }

    async fn evaluate(
        &self,
        to: &Endpoints,
        subject: &Subject,
        batch: &[Evaluation],
    ) -> Result<Vec<Ruling>, BoxError> {
        let (url, body) = match (batch, &to.many) {
            ([one], _) => {
                let mut body = one.json();
                body.insert("subject".into(), subject.json.clone());
                (&to.one, Value::from(body).to_string())
            }
            (_, many) => {
                let batch = Vec::from_iter(batch.iter().map(Evaluation::json));
                let body = json!({ "subject": subject.json, "evaluations": batch });
                (many.as_ref().unwrap_or(&to.one), body.to_string())
            }
        };
        let request = Request::post(url).header(header::CONTENT_TYPE, "application/json");
        let answer = self.send(subject.holder, request, body).await?;
        Unacceptable::check(answer.status().as_u16().into())?;
        let whole = read(&answer)?;
        let items = match batch {
            [_] => std::slice::from_ref(&whole),
            _ => whole.get("evaluations").and_then(Value::as_array).map_or(&[][..], Vec::as_slice),
        };
        let rulings = items.iter().map(|item| self.ruling(item, &whole, answer.headers()));
        let rulings: Vec<_> = rulings.collect::<Result<_, _>>()?;
        // An engine may stop at its first denial.
        let stopped = rulings.len() < batch.len() && rulings.last().is_some_and(|last| !last.0);
        if rulings.len() == batch.len() || stopped {
            Ok(rulings)
        } else {
            Err("its answer does not have one decision for each evaluation".into())
        }
    }

    fn ruling(&self, item: &Value, whole: &Value, headers: &HeaderMap) -> Result<Ruling, BoxError> {
        let allows = item.get("decision").and_then(Value::as_bool);
        let allows = allows.ok_or("its answer has no `decision` that is true or false")?;
        // An item that failed is `false` too, and must not cancel anything.
        let status = item.pointer("/context/error/status").and_then(Value::as_u64);
        if let Some(status @ (408 | 429 | 500..)) = status {
            return Err(format!("an evaluation failed with {status}").into());
        }
        status.map_or(Ok(()), Unacceptable::check)?;
        let text = |spot: &Option<Spot>| match spot.as_ref()? {
            Spot::Header(name) => Some(headers.get(name)?.to_str().ok()?.to_owned()),
            Spot::Pointer(at) => match item.pointer(at).or_else(|| whole.pointer(at))? {
                Value::String(text) => Some(text.clone()),
                other => other.as_number().map(ToString::to_string),
            },
        };
        let model_id =
            text(&self.settings.model_id).filter(|id| id.len() <= Identity::MAX_NAME_BYTES);
        let data_revision = text(&self.settings.revision).and_then(|text| text.parse().ok());
        Ok((allows, Basis { model_id: model_id.map(Into::into), data_revision }))
    }

    /// Its time begins with its turn, so that the gateway's own queue is no failure of the engine.
    async fn send(
        &self,
        holder: Holder,
        request: Builder,
        body: String,
    ) -> Result<Response<Bytes>, BoxError> {
        let request = request.header(header::ACCEPT, "application/json");
        let mut request =
            request.header(header::USER_AGENT, crate::USER_AGENT).body(body.into())?;
        request.headers_mut().extend(self.settings.headers.clone());
        let _turn = self.turns.take(holder, 1).await;
        let answer = timeout(self.time, client::fetch(&self.client, request, MAX_ANSWER_BYTES));
        answer.await.map_err(|_| "it did not answer in time")?
    }

    async fn decide(
        &self,
        subject: Subject,
        evaluations: Vec<Evaluation>,
    ) -> Result<Ruling, BoxError> {
        let to = timeout(self.time, self.endpoints.get_or_try_init(|| self.discover())).await??;
        let batches = evaluations.chunks(if to.many.is_some() { self.settings.batch } else { 1 });
        let batches = batches.flat_map(cut_by_bytes);
        let requests: Vec<_> = batches.map(|batch| self.evaluate(to, &subject, batch)).collect();
        let mut answers = stream::iter(requests).buffer_unordered(AT_ONCE);
        let mut oldest: Option<Basis> = None;
        while let Some(rulings) = answers.next().await {
            for (allows, basis) in rulings? {
                if !allows {
                    return Ok((false, basis));
                }
                oldest = oldest.into_iter().chain([basis]).min_by_key(|basis| basis.data_revision);
            }
        }
        Ok((true, oldest.unwrap_or_default()))
    }

    /// Gives each evaluation of `batch` a ruling of its own.
    async fn rule_on_each(
        &self,
        to: &Endpoints,
        subject: &Subject,
        batch: &[Evaluation],
    ) -> Result<Vec<Ruling>, BoxError> {
        let mut rulings = match self.evaluate(to, subject, batch).await {
            Err(error) if self.is_unacceptable(&error) && batch.len() == 1 => {
                vec![(false, Basis::default())]
            }
            Err(error) if error.is::<Unacceptable>() => Vec::new(),
            rulings => rulings?,
        };
        // The engine stopped at a denial, or refused the batch for the sake of one evaluation.
        let rest = batch.get(rulings.len()..).unwrap_or_default().chunks(1);
        let rest = Vec::from_iter(rest.map(|one| self.evaluate(to, subject, one)));
        let mut answers = stream::iter(rest).buffered(AT_ONCE);
        while let Some(answer) = answers.next().await {
            match answer {
                Err(error) if self.is_unacceptable(&error) => rulings.push(Default::default()),
                one => rulings.extend(one?),
            }
        }
        Ok(rulings)
    }

    /// Answers for as many of `items` as one round of requests holds, and for at least one.
    async fn decide_some(
        &self,
        caller: &Caller,
        items: &[&Access],
    ) -> Result<Vec<Option<(Answer, Basis)>>, BoxError> {
        let to = timeout(self.time, self.endpoints.get_or_try_init(|| self.discover())).await??;
        let length = if to.many.is_some() { self.settings.batch } else { 1 };
        let (mut all, mut counts) = (Vec::new(), Vec::new());
        for item in items {
            turns::step_aside().await;
            let own = evaluations(item, false, &self.settings);
            let is_told = own.is_empty() || untellable(&caller.identity, item).is_none();
            counts.push(is_told.then_some(own.len()));
            all.extend(own.into_iter().filter(|_| is_told));
            if all.len() >= AT_ONCE * length {
                break;
            }
        }
        let subject = self.subject(caller);
        let batches = all.chunks(length).flat_map(cut_by_bytes);
        let requests = Vec::from_iter(batches.map(|batch| self.rule_on_each(to, &subject, batch)));
        let rulings: Vec<_> = stream::iter(requests).buffered(AT_ONCE).try_concat().await?;
        let mut rulings = rulings.into_iter();
        let answer = |count: Option<usize>| {
            let Some(count) = count else { return Some((Answer::Deny, Basis::default())) };
            // A denial comes first, and then the allow that rests on the oldest data.
            let own = rulings.by_ref().take(count);
            let (allows, basis) =
                own.min_by_key(|(allows, basis)| (*allows, basis.data_revision))?;
            Some((if allows { Answer::Allow } else { Answer::Deny }, basis))
        };
        Ok(counts.into_iter().map(answer).collect())
    }

    /// Whether the engine refuses the question itself, which is logged now and then.
    fn is_unacceptable(&self, error: &BoxError) -> bool {
        if !error.is::<Unacceptable>() {
            return false;
        }
        let mut warned = self.warned.lock();
        if warned.is_none_or(|at| at.elapsed() > QUIET_TIME) {
            *warned = Some(Instant::now());
            tracing::warn!("the policy engine refuses a question: {error}");
        }
        true
    }
}

#[async_trait]
impl OutsideEngine for Authzen {
    async fn ask_some(
        &self,
        caller: &Caller,
        items: &[&Access],
    ) -> Option<Vec<Option<(Answer, Basis)>>> {
        self.health.note(self.decide_some(caller, items).await)
    }

    async fn ask(&self, question: &Question, disclose: bool) -> Option<(Answer, Basis)> {
        let evaluations = evaluations(&question.access, disclose, &self.settings);
        if evaluations.is_empty() {
            return None;
        }
        if let Some(why) = untellable(&question.caller.identity, &question.access) {
            tracing::debug!("a call is denied without asking the engine, since {why}");
            return Some((Answer::Deny, Basis::default()));
        }
        let ruling = self.decide(self.subject(&question.caller), evaluations).await;
        if ruling.as_ref().is_err_and(|error| self.is_unacceptable(error)) {
            return Some((Answer::Deny, Basis::default()));
        }
        Some(match self.health.note(ruling) {
            Some((true, basis)) => (Answer::Allow, basis),
            Some((false, basis)) => {
                if question.access.target == Target::Upstream {
                    let (kind, id) = (Resource::UPSTREAM, &question.access.upstream);
                    let hint =
                        "if it denies everyone, give it a policy for that, or set `ask_upstream`";
                    self.hinted.call_once(|| {
                        tracing::info!("the engine denied `read` on {kind} {id}; {hint}")
                    });
                }
                (Answer::Deny, basis)
            }
            None => (Answer::None, Basis::default()),
        })
    }
}

fn cut_by_bytes(batch: &[Evaluation]) -> Vec<&[Evaluation]> {
    let (mut pieces, mut start, mut bytes) = (Vec::new(), 0, 0);
    for (at, own) in batch.iter().map(|own| own.bytes).enumerate() {
        if at > start && bytes + own > MAX_BATCH_BYTES {
            pieces.extend(batch.get(start..at));
            (start, bytes) = (at, 0);
        }
        bytes += own;
    }
    pieces.extend(batch.get(start..));
    pieces
}

/// The body of an error is left out, since it may repeat the question.
fn read(answer: &Response<Bytes>) -> Result<Value, BoxError> {
    match answer.status() {
        StatusCode::OK => {
            Ok(serde_json::from_slice(answer.body()).map_err(|_| "its answer is not JSON")?)
        }
        StatusCode::NOT_FOUND => {
            Err("it answered 404; give its base as `url`, or its endpoint as `evaluation_url`"
                .into())
        }
        status => Err(format!("it answered {status}").into()),
    }
}

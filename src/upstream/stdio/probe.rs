//! Finding out whether a program speaks the stateless revision, once for each way to launch it.
//!
//! An older program may refuse `server/discover`, ignore it or exit. The gateway asks in its own
//! words and in a process of its own, so that no caller's request can decide this for others.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::{Exchange, Launch, Pool, session::Session};
use crate::{
    lease::Route,
    mcp::{Kind, Message, code},
    upstream::{Failure, Incoming, MessageKind, To, own},
};

/// A program that is silent for this long is sent `initialize` too, which tells one that is slow to
/// start from one that ignores the probe.
const SILENCE: Duration = Duration::from_millis(700);
/// A program may answer the two out of order.
const LAG: Duration = Duration::from_millis(300);
/// One that opens no session has this long to answer the probe.
const PATIENCE: Duration = Duration::from_secs(30);
/// A program may be upgraded behind the gateway's back.
const REMEMBER: Duration = Duration::from_secs(3600);
/// One that exited, hung or had an internal error may do better next time.
const REMEMBER_FAULT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(in crate::upstream) struct Probe {
    turn: tokio::sync::Mutex<()>,
    found: Mutex<Option<Found>>,
}

#[derive(Clone, Copy)]
enum Found {
    Stateless,
    OnlySessions { until: Instant },
}

/// Ends the probe's process, unless that has been handed to its owner.
struct Trial<'a> {
    pool: &'a Arc<Pool>,
    session: Arc<Session>,
}

impl Probe {
    fn has_only_sessions(&self) -> Option<bool> {
        match (*self.found.lock())? {
            Found::Stateless => Some(false),
            Found::OnlySessions { until } => (until > Instant::now()).then_some(true),
        }
    }

    /// The program may have been upgraded.
    pub(in crate::upstream) fn reset(&self) {
        self.found.lock().take();
    }

    /// A program that crashes in a session too may have ended for another reason than the probe.
    pub(super) fn forget(&self) {
        self.found.lock().take_if(|found| matches!(found, Found::OnlySessions { .. }));
    }
}

pub(in crate::upstream) async fn has_only_sessions(
    pool: &Arc<Pool>,
    to: To<'_>,
    launch: &Arc<Launch>,
) -> Result<bool, Failure> {
    let launch = &pool.latest_launch(&to.caller.identity).unwrap_or_else(|| launch.clone());
    let _turn = launch.probe.turn.lock().await;
    if let Some(known) = launch.probe.has_only_sessions() {
        return Ok(known);
    }
    // Its owner's process already takes stateless requests, and can answer for itself.
    if pool.stateless.contains_key(&to.caller.owner) {
        return Ok(false);
    }
    let trial = Trial { pool, session: pool.open(to, launch, true) };
    trial.session.set_on_trial(true);
    let found = trial.run(to).await?;
    *launch.probe.found.lock() = Some(found);
    let only_sessions = matches!(found, Found::OnlySessions { .. });
    if only_sessions {
        tracing::info!(
            "upstream {} does not speak MCP 2026-07-28, so clients must open a session",
            pool.name
        );
    }
    Ok(only_sessions)
}

impl Trial<'_> {
    async fn run(&self, to: To<'_>) -> Result<Found, Failure> {
        let send = |to, method, params| {
            let request = own::request(to, MessageKind::Call, method, params);
            self.session.send(self.pool, &Route::default(), None, request)
        };
        let (mut discover, mut is_fresh) = (send(to, "server/discover", json!({}))?, true);
        let older = To { route: &Route::default(), ..to };
        let initialized = async {
            sleep(SILENCE).await;
            is_fresh = false;
            let opened = answer(&mut send(older, "initialize", own::handshake())?).await?;
            if opened.result().is_none() {
                std::future::pending().await
            }
            Ok::<_, Failure>(())
        };
        let mut silent_for = REMEMBER;
        let discovered = tokio::select! {
            biased;
            discovered = answer(&mut discover) => Some(discovered),
            opened = timeout(PATIENCE, initialized) => {
                if opened != Ok(Ok(())) {
                    silent_for = REMEMBER_FAULT;
                }
                None
            }
        };
        let discovered = match discovered {
            Some(discovered) => Some(discovered),
            None => timeout(LAG, answer(&mut discover)).await.ok(),
        };
        let only_sessions = |time| Found::OnlySessions { until: Instant::now() + time };
        match discovered {
            Some(Ok(answer)) if is_stateless(&answer) => {
                if is_fresh
                    && *self.pool.stateless.entry(to.caller.owner).or_insert(self.session.id)
                        == self.session.id
                {
                    self.session.set_on_trial(false);
                }
                Ok(Found::Stateless)
            }
            Some(Ok(answer)) if answer.error_code() == Some(code::INTERNAL_ERROR) => {
                Ok(only_sessions(REMEMBER_FAULT))
            }
            Some(Ok(_)) => Ok(only_sessions(REMEMBER)),
            None => Ok(only_sessions(silent_for)),
            Some(Err(Failure::ENDED)) => Ok(only_sessions(REMEMBER_FAULT)),
            Some(Err(failure)) => {
                self.pool.note_crash(self.session.owner);
                Err(failure)
            }
        }
    }
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        if self.session.is_on_trial() {
            self.pool.forget(&self.session);
        }
    }
}

/// Cancel-safe.
async fn answer(exchange: &mut Exchange) -> Result<Message, Failure> {
    loop {
        match exchange.next().await? {
            Incoming::Message(answer, _) if answer.kind == Kind::Answer => return Ok(answer),
            Incoming::End => return Err(Failure::NO_ANSWER),
            _ => {}
        }
    }
}

/// Some older programs answer any method with an empty result.
fn is_stateless(answer: &Message) -> bool {
    answer.root().at(&["result", "supportedVersions"]).is_some()
        || matches!(
            answer.error_code(),
            Some(code::HEADER_MISMATCH | code::MISSING_CAPABILITY | code::UNSUPPORTED_VERSION)
        )
}

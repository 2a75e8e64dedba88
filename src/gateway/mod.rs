//! The way of a request, from the listener to an upstream and back. `stack` lists the steps.

mod approval;
pub(crate) mod arguments;
mod authenticate;
mod bind;
mod call;
mod canonicalize;
mod clean;
mod commit;
mod consent;
mod delivery;
mod detach;
mod fair_use;
mod fault;
mod handles;
mod held;
mod job;
pub(crate) mod listener;
mod lists;
mod mirrors;
mod namesakes;
mod nested;
mod outlet;
mod parents;
mod push;
mod quota;
mod recall;
mod relay;
mod release;
mod released;
mod restart;
mod rewrite;
mod roots;
mod screen;
mod site;
mod span;
mod stack;
mod task_calls;
mod task_release;
mod tool_handles;
mod webhook;

use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;
pub(crate) use authenticate::bearer;
pub(crate) use screen::Screens;
pub(crate) use stack::handle;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{quota::Usage, site::Site};
use crate::{
    clock::UnixMs,
    config::{Issuer, Settings},
    enforce::Enforcer,
    identity::Identities,
    lease::{Authority, Caller, Execution, Identity, Stop},
    receipts::Journal,
    signals::Receivers,
    traces::Tracer,
    upstream::{Destination, Upstream, Upstreams, Vault},
};

pub(crate) struct Gateway {
    pub(crate) core: Arc<Core>,
    pub(crate) site: Site,
    /// Cancelled when the gateway begins to drain.
    pub(crate) draining: CancellationToken,
    /// Connections and calls.
    pub(crate) work: TaskTracker,
    usage: Arc<Usage>,
}

/// What the gateway, its admin port and the commands share. A reload makes a new one.
pub(crate) struct Core {
    pub(crate) settings: Settings,
    pub(crate) authority: Arc<Authority>,
    pub(crate) identities: Arc<Identities>,
    pub(crate) upstreams: Upstreams,
    pub(crate) vault: Arc<Vault>,
    pub(crate) enforcer: Arc<Enforcer>,
    pub(crate) signals: Receivers,
    pub(crate) screens: Screens,
    pub(crate) journal: Arc<Journal>,
    pub(crate) tracer: Option<Arc<Tracer>>,
    /// The one that the last reload made.
    pub(crate) latest: Arc<ArcSwap<Weak<Core>>>,
}

/// A request whose caller is known.
struct Visit {
    core: Arc<Core>,
    upstream: Arc<Upstream>,
    destination: Arc<Destination>,
    caller: Arc<Caller>,
    /// What the client called.
    url: String,
    /// The MCP session's id and end, once it is bound.
    session: Option<(uuid::Uuid, UnixMs)>,
    /// Its credential is a worker's permit.
    nesting: Option<Box<nested::Nesting>>,
    /// The server has just been asked for its tools, and did not list this call's.
    calls_unlisted: bool,
}

impl Core {
    /// Whether the config has the call's upstream, its destination there and its issuer.
    pub(crate) fn serves(&self, call: &Execution) -> bool {
        self.serves_caller(call.caller(), &call.request.question.access.upstream, call.public)
    }

    fn serves_caller(&self, caller: &Caller, name: &str, as_public: bool) -> bool {
        let issuer = &caller.identity.issuer;
        let is_known = caller.is_anonymous()
            || issuer == Identity::KEY_ISSUER
            || Issuer::named(&self.settings.issuers, issuer).is_some();
        let has_place = self.upstreams.get(name).is_some_and(|upstream| {
            upstream.destination(&caller.identity).is_some()
                && (upstream.settings.public || !as_public)
        });
        is_known && has_place
    }

    /// Whether a reload that came while the request was read has taken any of those away.
    fn has_dropped(&self, call: &Execution) -> bool {
        let latest = self.latest.load();
        !std::ptr::eq(latest.as_ptr(), self)
            && latest.upgrade().is_some_and(|core| !core.serves(call))
    }
}

impl Gateway {
    pub(crate) fn new(core: Arc<Core>) -> Arc<Self> {
        Arc::new(Self {
            site: Site::new(&core.settings),
            draining: CancellationToken::new(),
            work: TaskTracker::new(),
            usage: Arc::default(),
            core,
        })
    }

    /// The same gateway, for the requests that come after a reload.
    pub(crate) fn with(&self, core: Arc<Core>) -> Arc<Self> {
        let (draining, work, usage) =
            (self.draining.clone(), self.work.clone(), self.usage.clone());
        Arc::new(Self { site: Site::new(&core.settings), core, draining, work, usage })
    }

    /// Lets calls in flight finish for `drain_time`, then ends them and every process.
    pub(crate) async fn drain(&self) {
        let executions = &self.core.authority.executions;
        self.draining.cancel();
        self.work.close();
        let finished = async {
            // Again and again, since a request that was already accepted may yet open a stream.
            loop {
                for wait in
                    executions.of_anyone(|e| e.standing || e.request.method == "tasks/result")
                {
                    wait.stop(Stop::Shutdown);
                }
                if tokio::time::timeout(LAST_WORDS, self.work.wait()).await.is_ok() {
                    return;
                }
            }
        };
        if tokio::time::timeout(self.core.settings.limits.drain_time, finished).await.is_err() {
            executions.of_anyone(|_| true).iter().for_each(|call| _ = call.stop(Stop::Shutdown));
            _ = tokio::time::timeout(LAST_WORDS, self.work.wait()).await;
        }
        let upstreams = self.core.enforcer.servers.upstreams.load_full();
        futures_util::future::join_all(upstreams.values().map(|upstream| upstream.shut_down()))
            .await;
    }
}

/// Long enough for a stopped call to send its error.
const LAST_WORDS: std::time::Duration = std::time::Duration::from_millis(500);

impl Visit {
    fn authority(&self) -> &Authority {
        &self.core.authority
    }

    fn session_id(&self) -> Option<uuid::Uuid> {
        self.session.map(|(id, _)| id)
    }

    fn within(&self) -> &[uuid::Uuid] {
        self.nesting.as_ref().map_or(&[], |nesting| &nesting.within)
    }

    fn is_public(&self) -> bool {
        self.upstream.settings.public
    }
}

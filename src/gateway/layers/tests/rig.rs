//! A gateway in the test's own process, and ways to run one step of it.
//!
//! A test gets its step's input from the method of that name, such as [`Rig::parsed`], which runs
//! the real steps above. It then calls [`passes`], [`refuses`] or [`answers`]. A few of those
//! methods box the one before, since futures that nest too deeply do not compile.

use std::{collections::HashMap, fs, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use parking_lot::Mutex;
pub(super) use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::{mpsc, oneshot};
use tower::service_fn;

use crate::{
    app::{build, open},
    config::Settings,
    gateway::{
        fault::Fault,
        instance::Gateway,
        layers::{
            adapter::Next,
            admit::{Admitted, admit},
            answer_locally::{ForServer, answer_locally},
            authenticate::{Authenticated, authenticate},
            authorize::{Authorized, authorize},
            bind::{Bound, bind},
            canonicalize::{Canonical, canonicalize},
            deadline::{Timed, deadline},
            detach::Detached,
            endpoint::{Addressed, endpoint},
            learn_schema::{Learned, learn_schema},
            limit::{Limited, limit},
            parse::{Parsed, parse},
            prepare::{Prepared, prepare},
            register::{Registered, register},
            rewrite::{Rewritten, rewrite},
            route::{Routed, route},
            site::{Accepted, Received, site},
        },
        listener::Connections,
        release::writer::ResponseWriter,
        request::body::RequestBody,
        response::Body,
    },
    lease::{Identity, Subject},
    policy::{Archive, Engine},
    state::StateDir,
    store::Role,
};

pub(super) const DENY: i64 = -31403;
pub(super) const CANCEL: i64 = -31410;
pub(super) const RETRY: i64 = -31503;

/// The upstream `docs`, at a port where no test has a server.
pub(super) const DOCS: &str = "[upstreams.docs]\nurl = 'http://127.0.0.1:1/mcp'\n";

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(150);

/// Everyone may do all, but Mallory may do nothing.
const POLICY: &str = r#"
    permit (principal, action, resource);
    forbid (principal, action, resource) when { principal.name == "mallory" };"#;

pub(super) struct Rig {
    pub(super) gateway: Arc<Gateway>,
    folder: TempDir,
    keys: Mutex<HashMap<&'static str, String>>,
    /// Each request that was detached has its client's end here.
    clients: Mutex<Vec<oneshot::Receiver<Response<Body>>>>,
}

/// A request of the principal `from`, who has a key. Without one it has no credential.
#[derive(Clone)]
pub(super) struct Sent {
    pub(super) from: Option<&'static str>,
    pub(super) method: &'static str,
    pub(super) path: &'static str,
    pub(super) headers: Vec<(&'static str, String)>,
    pub(super) body: String,
}

/// A response as its client sees it.
pub(super) struct Seen {
    pub(super) status: StatusCode,
    pub(super) headers: HeaderMap,
    pub(super) text: String,
}

/// Alice's JSON-RPC request to `docs`, with the id 7.
pub(super) fn rpc(method: &str, params: Value) -> Sent {
    let body = json!({ "jsonrpc": "2.0", "id": 7, "method": method, "params": params }).to_string();
    Sent { from: Some("alice"), method: "POST", path: "/docs/mcp", headers: Vec::new(), body }
}

pub(super) fn call(tool: &str, arguments: Value) -> Sent {
    rpc("tools/call", json!({ "name": tool, "arguments": arguments }))
}

pub(super) fn ping() -> Sent {
    rpc("ping", json!({}))
}

/// Alice's notification that cancels her request with the id 7.
pub(super) fn cancel() -> Sent {
    let params = json!({ "requestId": 7 });
    let body = json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": params });
    Sent { body: body.to_string(), ..ping() }
}

/// Runs `step` until it calls the next one, and returns what it handed on.
pub(super) async fn passes<Takes, Yields: Send + 'static, Answer: Send + 'static, Own, Work>(
    step: impl FnOnce(Takes, Next<Yields, Answer>) -> Work,
    request: Takes,
) -> Yields
where
    Work: Future<Output = Result<Own, Fault>>,
{
    match run(step, request).await {
        Ok(yielded) => yielded,
        Err(Ok(_)) => panic!("the step answered the request itself"),
        Err(Err(fault)) => panic!("the step refused: {:?}", fault.message(None)),
    }
}

/// Runs `step`, which must return a fault without calling the next one.
pub(super) async fn refuses<Takes, Yields: Send + 'static, Answer: Send + 'static, Own, Work>(
    step: impl FnOnce(Takes, Next<Yields, Answer>) -> Work,
    request: Takes,
) -> Seen
where
    Work: Future<Output = Result<Own, Fault>>,
{
    match run(step, request).await {
        Err(Err(fault)) => Seen::of(fault.response(Some("7"))).await,
        Err(Ok(_)) => panic!("the step answered the request itself"),
        Ok(_) => panic!("the step let the request pass"),
    }
}

/// Runs `step`, which must succeed without calling the next one.
pub(super) async fn answers<Takes, Yields: Send + 'static, Answer: Send + 'static, Own, Work>(
    step: impl FnOnce(Takes, Next<Yields, Answer>) -> Work,
    request: Takes,
) -> Own
where
    Work: Future<Output = Result<Own, Fault>>,
{
    match run(step, request).await {
        Err(Ok(answer)) => answer,
        Err(Err(fault)) => panic!("the step refused: {:?}", fault.message(None)),
        Ok(_) => panic!("the step let the request pass"),
    }
}

/// A stand-in for the steps below, for a test of what a step does after them.
pub(super) fn below<Request: Send, Answer, Work>(
    function: impl Fn(Request) -> Work + Clone + Send + Sync + 'static,
) -> Next<Request, Answer>
where
    Work: Future<Output = Result<Answer, Fault>> + Send + 'static,
{
    Next::new(service_fn(function))
}

async fn run<Takes, Yields: Send + 'static, Answer: Send + 'static, Work: Future>(
    step: impl FnOnce(Takes, Next<Yields, Answer>) -> Work,
    request: Takes,
) -> Result<Yields, Work::Output> {
    let (hand_on, mut handed) = mpsc::unbounded_channel();
    let next = below(move |yielded| {
        _ = hand_on.send(yielded);
        std::future::pending()
    });
    tokio::select! {
        Some(yielded) = handed.recv() => Ok(yielded),
        own = step(request, next) => Err(own),
        () = tokio::time::sleep(PATIENCE) => panic!("the step neither ended nor called the next one"),
    }
}

impl Rig {
    pub(super) async fn new(config: &str) -> Self {
        let folder = TempDir::new().unwrap();
        fs::create_dir(folder.path().join("policies")).unwrap();
        fs::write(folder.path().join("policies/main.cedar"), POLICY).unwrap();
        let settings = settings(&folder, config);
        let secret = open::secret(&settings).unwrap();
        let archive = Archive::new(&StateDir(&settings).receipts(), secret.clone());
        let policy = Engine::start(&settings, archive).unwrap();
        let embedded = open::embedded(&settings, &secret).unwrap().unwrap();
        let store = open::store(&settings, &secret, embedded, Role::Visitor).await.unwrap();
        let core = build::at_start(settings, secret, store, policy).await.unwrap();
        Self {
            gateway: Gateway::new(core, None),
            folder,
            keys: Mutex::default(),
            clients: Mutex::default(),
        }
    }

    pub(super) fn reload(&mut self, config: &str) {
        let core = build::at_reload(settings(&self.folder, config), &self.gateway.core).unwrap();
        self.gateway = Gateway::new(core, Some(&self.gateway));
    }

    pub(super) async fn revoke(&self, principal: &str) {
        let subject = Subject { principal: Some(principal.into()), ..Subject::default() };
        self.gateway.core.enforcer.revoker.revoke(subject, None, None).await.unwrap();
    }

    /// How many calls are in the register.
    pub(super) fn running(&self) -> usize {
        self.gateway.core.authority.executions.of_anyone(|_| true).len()
    }

    /// What the client of the latest detached request has been sent.
    pub(super) async fn seen(&self) -> Seen {
        let client = self.clients.lock().pop().unwrap();
        Seen::of(client.await.unwrap()).await
    }

    /// The client of the latest detached request hangs up.
    pub(super) fn hang_up(&self) {
        self.clients.lock().pop().unwrap();
    }

    /// Each principal keeps its first key, since another key would be another owner.
    async fn key(&self, principal: &'static str) -> String {
        if let Some(key) = self.keys.lock().get(principal) {
            return key.clone();
        }
        let tenant = Some("acme".into());
        let identity = Identity { principal: principal.into(), tenant, ..Identity::default() };
        let (_, key) = self.gateway.core.identities.create_key(identity, None).await.unwrap();
        self.keys.lock().insert(principal, key.clone());
        key
    }

    pub(super) async fn received(&self, sent: Sent) -> Box<Received> {
        let mut request = Request::builder().method(sent.method).uri(sent.path);
        if let Some(principal) = sent.from {
            request =
                request.header("authorization", format!("Bearer {}", self.key(principal).await));
        }
        for (name, value) in &sent.headers {
            request = request.header(*name, value);
        }
        let (mut head, ()) = request.body(()).unwrap().into_parts();
        for (name, value) in [
            ("host", "localhost:8700"),
            ("content-type", "application/json"),
            ("accept", "application/json, text/event-stream"),
        ] {
            head.headers.entry(name).or_insert(value.try_into().unwrap());
        }
        let connection = Connections::new(1000, 1000).add([127, 0, 0, 1].into());
        let body = RequestBody::new(Full::new(Bytes::from(sent.body)));
        Box::new(Received { gateway: self.gateway.clone(), connection, head, body })
    }

    pub(super) async fn accepted(&self, sent: Sent) -> Accepted {
        passes(site, self.received(sent).await).await
    }

    pub(super) async fn addressed(&self, sent: Sent) -> Addressed {
        passes(endpoint, self.accepted(sent).await).await
    }

    pub(super) async fn authenticated(&self, sent: Sent) -> Authenticated {
        passes(authenticate, self.addressed(sent).await).await
    }

    pub(super) async fn admitted(&self, sent: Sent) -> Admitted {
        passes(admit, self.authenticated(sent).await).await
    }

    pub(super) async fn parsed(&self, sent: Sent) -> Box<Parsed> {
        passes(parse, self.admitted(sent).await).await
    }

    /// The rig takes the place of the `detach` step, so that it holds the client's end.
    pub(super) async fn detached(&self, sent: Sent) -> Detached {
        let parsed = Box::pin(self.parsed(sent)).await;
        let (writer, client) = ResponseWriter::new(parsed.admission.clone(), true);
        self.clients.lock().push(client);
        Detached { parsed, sink: Box::new(writer) }
    }

    pub(super) async fn routed(&self, sent: Sent) -> Box<Routed> {
        passes(route, self.detached(sent).await).await
    }

    pub(super) async fn rewritten(&self, sent: Sent) -> Rewritten {
        passes(rewrite, self.routed(sent).await).await
    }

    pub(super) async fn canonical(&self, sent: Sent) -> Canonical {
        passes(canonicalize, self.rewritten(sent).await).await
    }

    pub(super) async fn limited(&self, sent: Sent) -> Limited {
        passes(limit, self.canonical(sent).await).await
    }

    pub(super) async fn learned(&self, sent: Sent) -> Learned {
        passes(learn_schema, self.limited(sent).await).await
    }

    pub(super) async fn bound(&self, sent: Sent) -> Bound {
        passes(bind, Box::pin(self.learned(sent)).await).await
    }

    pub(super) async fn registered(&self, sent: Sent) -> Registered {
        passes(register, self.bound(sent).await).await
    }

    pub(super) async fn for_server(&self, sent: Sent) -> ForServer {
        passes(answer_locally, self.registered(sent).await).await
    }

    pub(super) async fn timed(&self, sent: Sent) -> Timed {
        passes(deadline, self.for_server(sent).await).await
    }

    pub(super) async fn prepared(&self, sent: Sent) -> Prepared {
        passes(prepare, self.timed(sent).await).await
    }

    pub(super) async fn authorized(&self, sent: Sent) -> Box<Authorized> {
        passes(authorize, self.prepared(sent).await).await
    }
}

impl Sent {
    pub(super) fn by(self, principal: &'static str) -> Self {
        Self { from: Some(principal), ..self }
    }

    pub(super) fn with(mut self, header: &'static str, value: &str) -> Self {
        self.headers.push((header, value.into()));
        self
    }

    /// The same, with another HTTP method and no body.
    pub(super) fn bare(self, method: &'static str) -> Self {
        Self { method, body: String::new(), ..self }
    }
}

impl Seen {
    pub(super) async fn of(response: Response<Body>) -> Self {
        let (head, body) = response.into_parts();
        let text = String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
        Self { status: head.status, headers: head.headers, text }
    }

    pub(super) fn json(&self) -> Value {
        self.text.parse().unwrap()
    }

    /// The code of its JSON-RPC error.
    pub(super) fn code(&self) -> i64 {
        self.json()["error"]["code"].as_i64().unwrap()
    }
}

fn settings(folder: &TempDir, config: &str) -> Settings {
    let text = format!("policy.dir = 'policies'\n{config}");
    Settings::parse(&text, &folder.path().join("leasegate.toml")).unwrap()
}

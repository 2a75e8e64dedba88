//! Making a call to another replica, and taking one.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures_util::future::BoxFuture;
use http::{HeaderName, Request, StatusCode};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, timeout};

use super::{
    address::Address,
    roster::{Member, RENEWAL, Roster},
    ticket::{Admission, Ticket},
};
use crate::{
    client::{self, BoxError, Client, Trust},
    clock,
    config::Settings,
    lease::{Store, StoreError},
    secret::Secret,
};

/// No upstream's name has a dot.
pub(crate) const PATH: &str = "/.leasegate/peer";
pub(crate) const TICKET: HeaderName = HeaderName::from_static("leasegate-peer");
pub(crate) const MAX_CALL_BYTES: usize = 8 << 20;
const MAX_ANSWER_BYTES: usize = 128 << 20;
/// A replica that works on a call is waited for this long, and one that hangs for two probes' time.
const ANSWER_TIME: Duration = Duration::from_secs(100);
const PROBE_PAUSE: Duration = Duration::from_millis(500);
const PROBE_TIME: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Answers a call. Both are JSON.
pub(crate) type Handler =
    dyn Fn(Box<RawValue>) -> BoxFuture<'static, Option<Box<RawValue>>> + Send + Sync;

pub(crate) struct Peers {
    name: String,
    store: Arc<dyn Store>,
    secret: Arc<Secret>,
    roster: Roster,
    admission: Admission,
    handler: OnceLock<Box<Handler>>,
    /// The client for each replica, and the address that it was made for.
    clients: Mutex<HashMap<String, (Address, Client)>>,
}

/// A call whose ticket is good, and whose body is yet to be read.
pub(crate) struct Admitted<'a>(&'a Peers, Ticket);

impl Peers {
    pub(crate) async fn open(
        name: String,
        settings: &Settings,
        store: Arc<dyn Store>,
        secret: Arc<Secret>,
    ) -> Result<Self, StoreError> {
        let roster =
            Roster::load(store.clone(), secret.clone(), settings.receipts.retention).await?;
        let (admission, handler) = (Admission::new(), OnceLock::new());
        Ok(Self { name, store, secret, roster, admission, handler, clients: Mutex::default() })
    }

    /// The name of this replica.
    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Every replica that is known, this one too if it has ever served beside others.
    pub(crate) async fn members(&self) -> BTreeMap<String, Member> {
        self.roster.members().await
    }

    pub(crate) async fn forget(&self, name: &str) -> Result<(), StoreError> {
        self.roster.forget(name).await
    }

    /// Tells the other replicas where this one is.
    pub(crate) async fn announce(&self, settings: &Settings) -> Result<(), StoreError> {
        if self.store.shared().is_none() {
            return Ok(());
        }
        let own = Member::new(Some(Address::of(settings).await), self.admission.instance.clone());
        self.roster.publish(&self.name, own).await
    }

    /// Announces this replica again whenever the fleet, the store or the config has changed.
    pub(crate) async fn stay_announced<C>(
        &self,
        config: impl Fn() -> Arc<C>,
        settings: fn(&C) -> &Settings,
    ) {
        let Some(shared) = self.store.shared() else { return };
        let mut last = None;
        loop {
            let config = config();
            let now = (shared.alive(), shared.generation(), Arc::as_ptr(&config).addr());
            let is_due = last
                .as_ref()
                .is_none_or(|(then, at): &(_, Instant)| *then != now || at.elapsed() >= RENEWAL);
            if is_due && self.announce(settings(&config)).await.is_ok() {
                last = Some((now, Instant::now()));
            }
            drop(config);
            sleep(LOOK_EVERY).await;
        }
    }

    pub(crate) fn serve_with(&self, handler: Box<Handler>) {
        _ = self.handler.set(handler);
    }

    pub(crate) fn admit(&self, ticket: &str) -> Option<Admitted<'_>> {
        let ticket = self.admission.admit(&self.secret.peers, ticket, clock::now())?;
        Some(Admitted(self, ticket))
    }

    /// An error says, for an operator, why the replica gave no answer.
    pub(crate) async fn call<T: DeserializeOwned>(
        &self,
        (name, member): (&str, &Member),
        call: &impl Serialize,
    ) -> Result<T, BoxError> {
        let address = member.address.as_ref().ok_or("it has published no address; upgrade it")?;
        let (client, cipher) = (self.client(name, address)?, &self.secret.peers);
        let ticket = Ticket::new(&member.instance);
        let request = Request::post(format!("{}{PATH}", address.url))
            .header(TICKET, ticket.encrypt(cipher)?)
            .body(cipher.encrypt(&ticket.context("call"), call)?.into())?;
        let answer = tokio::select! {
            answer = client::fetch(&client, request, MAX_ANSWER_BYTES) => answer?,
            _ = timeout(ANSWER_TIME, until_silent(&client, address)) => {
                return Err("it did not answer in time".into());
            }
        };
        if answer.status() != StatusCode::OK {
            return Err(format!(
                "its address answered {}; check its `peer_url`, its secret and its clock",
                answer.status()
            )
            .into());
        }
        let opened = serde_json::from_slice(answer.body()).ok();
        let opened = opened.and_then(|text| cipher.decrypt(&ticket.context("answer"), text));
        opened.ok_or_else(|| "its answer cannot be decrypted; check its secret".into())
    }

    fn client(&self, name: &str, address: &Address) -> Result<Client, BoxError> {
        let mut clients = self.clients.lock();
        if let Some((_, client)) = clients.get(name).filter(|(known, _)| known == address) {
            return Ok(client.clone());
        }
        let trust = match address.certificate {
            _ if address.url.starts_with("http:") => Trust::Configured,
            Some(certificate) => Trust::Pinned(certificate),
            None => Trust::SystemToo,
        };
        let client = client::client(trust, &Default::default(), &Default::default())?;
        clients.insert(name.into(), (address.clone(), client.clone()));
        Ok(client)
    }
}

impl Admitted<'_> {
    /// Returns the encrypted answer, or `None` if `body` is not this ticket's.
    pub(crate) async fn answer(self, body: &[u8]) -> Option<String> {
        let Self(Peers { secret, handler, .. }, ticket) = self;
        let call = secret.peers.decrypt(&ticket.context("call"), str::from_utf8(body).ok()?)?;
        secret.peers.encrypt(&ticket.context("answer"), &handler.get()?(call).await?).ok()
    }
}

/// Returns once the replica has let a probe go unanswered. The kernel accepts connections even for
/// a process that hangs.
async fn until_silent(client: &Client, address: &Address) {
    loop {
        sleep(PROBE_PAUSE).await;
        let probe = Request::get(format!("{}/healthz", address.url)).body(Default::default());
        let Ok(probe) = probe else { return };
        if timeout(PROBE_TIME, client::open(client, probe)).await.is_err() {
            return;
        }
    }
}

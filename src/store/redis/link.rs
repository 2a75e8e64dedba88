//! Keeping a link to Redis that can be trusted: connected to the master, of a known generation, with
//! what it may have lost put back, and heard from within the last second.

use std::{
    convert::Infallible,
    sync::{
        Arc, LazyLock, Once,
        atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use arc_swap::{ArcSwap, ArcSwapOption};
use futures_util::StreamExt;
use redis::{
    Client, ErrorKind, FromRedisValue, InfoDict, RedisError, RedisResult, Script, ToRedisArgs,
    aio::MultiplexedConnection,
};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};

use super::{
    PAGE_LENGTH,
    connect::{ANSWER_TIME, Connector, Master, connect},
    copies::Copies,
    losses::Guard,
    optional,
    replica_name::{self, Taken},
};
use crate::{
    client::{BoxError, with_advice},
    clock::{self, UnixMs},
    config,
    health::Health,
    lease::{Store, StoreError, Table, Together},
    secret::random_token,
    store::{Embedded, MAX_ROOM},
};

/// The version of the layout, and of the values in it.
const FORMAT: &str = "1";
const KEYS: [&str; 14] = [
    "meta",
    "log",
    "log_expiry",
    "tasks",
    "states",
    "tags",
    "due",
    "values",
    "names",
    "expiry",
    "replicas",
    "charges_1",
    "charge_expiry_1",
    "charge_sums_1",
];

const BEAT: Duration = Duration::from_millis(200);
/// How long one good beat vouches for the link.
const TRUST_TIME: Duration = Duration::from_secs(1);
/// A replica that was not heard for this long has its tasks taken over.
const GONE_AFTER: Duration = Duration::from_secs(4);
/// A new generation serves no sooner, so that every replica has left the old one.
const SETTLE_TIME: Duration = Duration::from_millis(1500);
/// It waits this long for the replicas of the old one to put their copies back.
const RESTORE_TIME: Duration = Duration::from_secs(5);
/// How long an operation waits for a link that does not serve.
const PATIENCE: Duration = Duration::from_millis(400);
/// How long Redis's replicas are waited for.
const WAIT_TIME: Duration = Duration::from_secs(1);
/// Past this, tokens and records would expire at the wrong time.
const MAX_SKEW: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) enum Role {
    /// A gateway, by the name of its replica.
    Replica(String),
    /// A command, to which no tasks must fall.
    Visitor,
}

pub(super) struct Keeper {
    pub(super) copies: Copies,
    pub(super) guard: Guard,
    /// How often it has connected.
    pub(super) joins: AtomicU64,
    pub(super) generation: ArcSwap<String>,
    pub(super) role: Role,
    pub(super) alive: ArcSwap<Vec<String>>,
    pub(super) changed: Notify,
    connector: Connector,
    keys: Arc<[String]>,
    key_id: String,
    /// Tells this process from another with the same name.
    instance: String,
    wait_for: Option<usize>,
    link: ArcSwapOption<Link>,
    state: watch::Sender<State>,
    /// The highest number that the log has had, as far as this replica knows.
    seen: AtomicU64,
    health: Health,
    cautioned: Once,
}

#[derive(Clone)]
enum State {
    Joining,
    Serving {
        until: Instant,
    },
    Down(String),
    /// Down, and waiting cannot help.
    Misconfigured(String),
}

/// The connections to one master, within one generation.
pub(super) struct Link {
    calls: MultiplexedConnection,
    /// `WAIT` holds up whatever follows it on a connection.
    waits: MultiplexedConnection,
    waiting: Together<Result<(), StoreError>>,
    keys: Arc<[String]>,
    generation: String,
    wait_for: AtomicUsize,
    /// The bytes that callers share.
    pub(super) room: AtomicU64,
}

pub(super) fn keys(prefix: &str) -> Arc<[String]> {
    KEYS.iter().map(|key| format!("{{{prefix}}}:{key}")).collect()
}

impl Role {
    pub(super) fn name(&self) -> &str {
        match self {
            Self::Replica(name) => name,
            Self::Visitor => "",
        }
    }
}

impl Link {
    pub(super) fn generation(&self) -> &str {
        &self.generation
    }

    pub(super) async fn call<T: FromRedisValue>(
        &self,
        name: &str,
        arguments: impl ToRedisArgs,
    ) -> RedisResult<T> {
        self.call_on(&mut self.calls.clone(), name, arguments).await
    }

    pub(super) async fn table(&self, table: Table) -> RedisResult<Vec<(String, String)>> {
        let mut found: Vec<(String, String)> = Vec::new();
        loop {
            let after = optional(found.last().map(|(key, _)| key));
            let page: Vec<_> = self.call("shelf", (table.as_str(), after, PAGE_LENGTH)).await?;
            let more = page.len() == PAGE_LENGTH;
            found.extend(page);
            if !more {
                return Ok(found);
            }
        }
    }

    /// Those who wait together share one `WAIT`, since each may take its whole time.
    pub(super) async fn replicated(&self) -> Result<(), StoreError> {
        self.waiting.run(self.wait()).await
    }

    /// Replicas apply writes in order, so one that has a new write has every earlier one.
    async fn wait(&self) -> Result<(), StoreError> {
        let (mut waits, wanted) = (self.waits.clone(), self.wait_for.load(SeqCst));
        self.call_on::<()>(&mut waits, "touch", "").await?;
        if wanted == 0 {
            return Ok(());
        }
        let mut wait = redis::cmd("WAIT");
        let have: usize =
            wait.arg(wanted).arg(clock::millis(WAIT_TIME)).query_async(&mut waits).await?;
        if have >= wanted {
            Ok(())
        } else {
            Err(StoreError(format!(
                "{have} of Redis's replicas have the write, and `wait_for` asks for {wanted}"
            )))
        }
    }

    async fn call_on<T: FromRedisValue>(
        &self,
        connection: &mut MultiplexedConnection,
        name: &str,
        arguments: impl ToRedisArgs,
    ) -> RedisResult<T> {
        static OPERATIONS: LazyLock<Script> =
            LazyLock::new(|| Script::new(include_str!("operations.lua")));
        let mut call = OPERATIONS.key(&*self.keys);
        call.arg(name).arg(&self.generation).arg(arguments).invoke_async(connection).await
    }
}

impl Keeper {
    pub(super) fn new(
        settings: &config::Store,
        copy: Embedded,
        key_id: String,
        role: Role,
    ) -> Result<Self, BoxError> {
        Ok(Self {
            seen: copy.log_number().into(),
            copies: Copies::new(copy),
            guard: Guard::default(),
            instance: random_token(),
            joins: 0.into(),
            generation: ArcSwap::default(),
            role,
            alive: ArcSwap::default(),
            changed: Notify::new(),
            connector: Connector::new(settings)?,
            // The braces put every key in one slot of a cluster.
            keys: keys(&settings.prefix),
            key_id,
            wait_for: settings.wait_for,
            link: ArcSwapOption::empty(),
            state: watch::Sender::new(State::Joining),
            health: Health::new("Redis".into()),
            cautioned: Once::new(),
        })
    }

    /// Never returns.
    pub(super) async fn run(self: Arc<Self>) {
        let connect = async {
            loop {
                let Err(error) = self.hold().await;
                self.link.store(None);
                self.fail(error);
                sleep(BEAT).await;
            }
        };
        tokio::join!(connect, self.copies.write::<()>(), self.guard.write::<()>(&self.copies.disk));
    }

    pub(super) async fn first_outcome(&self) -> Result<(), BoxError> {
        let mut states = self.state.subscribe();
        match (&*states.wait_for(|state| !matches!(state, State::Joining)).await?, &self.role) {
            (State::Misconfigured(why), _) | (State::Down(why), Role::Visitor) => {
                Err(format!("Redis: {why}").into())
            }
            _ => Ok(()),
        }
    }

    pub(super) async fn serving(&self) -> Result<Arc<Link>, StoreError> {
        let serves =
            |state: &State| matches!(state, State::Serving { until } if *until > Instant::now());
        if !serves(&self.state.borrow()) {
            let mut states = self.state.subscribe();
            // A beat that is late may only show that this gateway is busy, so its outcome decides.
            let is_decided =
                |state: &State| serves(state) || !matches!(state, State::Serving { .. });
            _ = timeout(BEAT + ANSWER_TIME, states.wait_for(is_decided)).await;
            if timeout(PATIENCE, states.wait_for(serves)).await.is_err() {
                return Err(StoreError(match &*self.state.borrow() {
                    State::Down(why) | State::Misconfigured(why) => why.clone(),
                    State::Joining => "Redis's data is being restored".into(),
                    State::Serving { .. } => "Redis does not answer".into(),
                }));
            }
        }
        self.connected()
    }

    pub(super) fn connected(&self) -> Result<Arc<Link>, StoreError> {
        self.link.load_full().ok_or_else(|| StoreError("Redis is not connected".into()))
    }

    pub(super) fn saw(&self, number: u64) {
        self.seen.fetch_max(number, SeqCst);
    }

    /// Call it after copying what `link` answered. A later link may have put the copy back without it.
    pub(super) fn still_has(&self, link: &Arc<Link>) -> Result<(), StoreError> {
        let same = Arc::ptr_eq(&self.connected()?, link);
        same.then_some(()).ok_or_else(|| {
            StoreError("Redis restarted, failed over or lost data during the request".into())
        })
    }

    async fn hold(&self) -> Result<Infallible, BoxError> {
        let master = self.connector.master().await?;
        let client = self.connector.client_of(master.as_ref())?;
        let (calls, waits) = tokio::try_join!(connect(&client), connect(&client))?;
        let (keys, generation) = (self.keys.clone(), String::new());
        let mut link = Link {
            calls,
            waits,
            waiting: Together::default(),
            keys,
            generation,
            wait_for: 0.into(),
            room: MAX_ROOM.into(),
        };
        let server = self.inspect(&link).await?;
        let arguments = (FORMAT, &self.key_id, &server, self.seen.load(SeqCst), random_token());
        link.generation = link.call("join", arguments).await?;
        if let Role::Replica(name) = &self.role {
            replica_name::take(&link, name, &self.instance).await?;
        }
        self.guard.join(&link, &self.copies.disk).await?;
        self.restore(&link).await?;
        let link = Arc::new(link);
        self.generation.store(link.generation.clone().into());
        self.link.store(Some(link.clone()));
        self.joins.fetch_add(1, SeqCst);
        tokio::select! {
            ended = self.beat(&link, &server) => ended,
            ended = self.watch_sentinels(master) => ended,
            never = self.listen(&client) => never,
            never = self.copies.follow_keys(&link) => never,
        }
    }

    /// Returns what tells this server, and its data, from any other.
    async fn inspect(&self, link: &Link) -> Result<String, BoxError> {
        let info: InfoDict = redis::cmd("INFO").query_async(&mut link.calls.clone()).await?;
        let text = |key: &str| info.get::<String>(key).unwrap_or_default();
        if text("role") != "master" {
            return Err("it is not a master; name one, or list the `sentinels`".into());
        }
        // One that is still loading the data would keep every acknowledgement waiting.
        let replicas = (0..info.get("connected_slaves").unwrap_or(0usize))
            .map(|at| text(&format!("slave{at}")));
        let online = replicas.filter(|replica| replica.contains("state=online")).count();
        link.wait_for.store(self.wait_for.unwrap_or(online), SeqCst);
        // The rest is for the log, for what is not charged, and for Redis itself.
        let most = info.get::<u64>("maxmemory").filter(|most| *most > 0);
        link.room.store(most.map_or(MAX_ROOM, |most| most / 2), SeqCst);
        self.cautioned.call_once(|| {
            let too_few =
                "has fewer replicas than `wait_for`, so no revocation or cancel is acknowledged";
            let too_few = (self.wait_for > Some(online)).then_some(too_few);
            for caution in self.connector.cautions(&info).into_iter().chain(too_few) {
                tracing::warn!("Redis {caution}");
            }
        });
        Ok(format!(
            "{} {}",
            text("run_id"),
            if text("maxmemory_policy").starts_with("allkeys") {
                text("evicted_keys")
            } else {
                String::new()
            }
        ))
    }

    /// Puts this replica's copies back, once for each generation.
    async fn restore(&self, link: &Link) -> Result<(), BoxError> {
        let earlier = self.copies.disk.get(Table::Notes, "generation").await?;
        if earlier.as_ref() == Some(&link.generation) {
            return Ok(());
        }
        self.state.send_replace(State::Joining);
        let restored = self.copies.put_back(link).await?;
        if earlier.is_some() {
            tracing::warn!(
                "Redis restarted, failed over or lost its data; {restored} entries of the revocation log were put back"
            );
        }
        _ = self.copies.disk.put(Table::Notes, "generation", link.generation.clone(), None).await;
        Ok(())
    }

    async fn beat(&self, link: &Link, server: &str) -> Result<Infallible, BoxError> {
        let (joined, earlier, mut settled) = (Instant::now(), self.alive.load_full(), false);
        let mut skew = Duration::ZERO;
        loop {
            let (sent, seen, guarded) =
                (Instant::now(), self.seen.load(SeqCst), self.copies.disk.witness.count());
            // One that cannot serve leaves its tasks to the others.
            let name = if skew > MAX_SKEW { "" } else { self.role.name() };
            let arguments = (name, clock::millis(GONE_AFTER), &self.instance);
            let (inspected, beat) = tokio::join!(self.inspect(link), link.call("beat", arguments));
            if inspected? != server {
                return Err("it has evicted keys".into());
            }
            match beat {
                Ok::<(UnixMs, i64, u64, u64, Vec<String>), _>((_, _, number, ..))
                    if number < seen =>
                {
                    return Err("its log has become shorter".into());
                }
                Ok((.., count, _)) if count < guarded => return Err("it has lost records".into()),
                Ok((time, age, _, count, mut alive)) => {
                    self.guard.saw(count, &self.copies.disk);
                    let age = joined.elapsed().max(Duration::from_millis(age.max(0) as u64));
                    // One that has just started does not know who ran before.
                    let all_back =
                        !earlier.is_empty() && earlier.iter().all(|name| alive.contains(name));
                    settled |= age >= if all_back { SETTLE_TIME } else { RESTORE_TIME };
                    skew = Duration::from_millis(clock::now().abs_diff(time));
                    if skew > MAX_SKEW {
                        self.fail(
                            format!("its clock and this gateway's are {} s apart", skew.as_secs())
                                .into(),
                        );
                    } else if settled {
                        alive.sort();
                        self.alive.store(alive.into());
                        self.health.note(Ok::<_, &str>(()));
                        self.state.send_replace(State::Serving { until: sent + TRUST_TIME });
                    }
                }
                Err(error) if refuses_writes(&error) => self.fail(error.into()),
                Err(error) => return Err(error.into()),
            }
            sleep(BEAT).await;
        }
    }

    /// Sentinels that are down have promoted nobody.
    async fn watch_sentinels(&self, own: Option<Master>) -> Result<Infallible, BoxError> {
        let Some(own) = own else { return std::future::pending().await };
        loop {
            sleep(BEAT).await;
            if let Ok(Some(named)) = self.connector.master().await
                && named.epoch >= own.epoch
                && named.address != own.address
            {
                return Err("the sentinels have named another master".into());
            }
        }
    }

    /// Listens for news of the log. That only makes replicas quicker, so its failure ends nothing.
    async fn listen<T>(&self, client: &Client) -> T {
        loop {
            if let Ok(Ok(mut news)) = timeout(ANSWER_TIME, client.get_async_pubsub()).await
                && let Ok(Ok(())) = timeout(ANSWER_TIME, news.subscribe(self.keys.get(1))).await
            {
                news.into_on_message().for_each(async |_| self.changed.notify_one()).await;
            }
            sleep(TRUST_TIME).await;
        }
    }

    fn fail(&self, error: BoxError) {
        let redis = error.downcast_ref::<RedisError>();
        let state = match redis.map(|error| (error.kind(), error.code().unwrap_or_default())) {
            Some((_, "FORMAT")) => State::Misconfigured(
                "its data has a newer format; use the version of leasegate that wrote it".into(),
            ),
            Some((_, "SECRET")) => State::Misconfigured(
                "its data was written with a different `secret`; set that secret, or use another \
                 `prefix`"
                    .into(),
            ),
            Some((ErrorKind::AuthenticationFailed, _) | (_, "NOAUTH" | "WRONGPASS")) => {
                State::Misconfigured(
                    "the password is missing or wrong; correct `password` under [store]".into(),
                )
            }
            Some((_, "TAKEN")) => State::Misconfigured(Taken.to_string()),
            _ if error.is::<Taken>() => State::Misconfigured(Taken.to_string()),
            _ => State::Down(with_advice(error.to_string())),
        };
        if let State::Down(why) | State::Misconfigured(why) = &state {
            self.health.note(Err::<(), _>(why));
        }
        self.state.send_replace(state);
    }
}

/// Whether Redis is out of memory, disk or replicas. It still has its data then.
fn refuses_writes(error: &RedisError) -> bool {
    matches!(error.code(), Some("OOM" | "MISCONF" | "NOREPLICAS"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(reply: &str) -> RedisError {
        let value = redis::parse_redis_value(format!("-{reply}\r\n").as_bytes());
        value.and_then(redis::Value::extract_error).unwrap_err()
    }

    #[test]
    fn a_refusal_to_write_is_known_by_its_code_and_not_by_its_text() {
        for reply in [
            "OOM command not allowed when used memory > 'maxmemory'. script: 1f, on @user_script:9.",
            "MISCONF Errors writing to the AOF file: No space left on device",
            "NOREPLICAS Not enough good replicas to write.",
        ] {
            assert!(refuses_writes(&error(reply)), "{reply}");
        }
        for reply in ["ERR no such key ROOM", "GENERATION lost after OOM", "READONLY a replica"] {
            assert!(!refuses_writes(&error(reply)), "{reply}");
        }
    }
}

//! With no option set, what one tenant or principal takes is never taken from another.

use rustix::process::Signal;

use crate::{
    stdio::{pid, rig},
    support::*,
};

/// A quiet caller, as another tenant and as another principal of the loud caller's tenant.
const QUIET: [(&str, &str); 2] = [("other", "quinn"), ("acme", "quinn")];

async fn another_session(client: &Client) -> Client {
    Client::connect(Era::Old, &client.url, &client.token).await
}

#[tokio::test]
async fn a_caller_with_many_sessions_ends_only_its_own_processes() {
    let log = Received::new();
    let upstream = stdio_upstream(&program(Era::Old.server(), &["stdio"]), &log);
    let mut gateway = Gateway::configured(&format!("{upstream}max_processes = 3"));
    gateway.fake_clock();
    gateway.env.retain(|(name, _)| *name != "DONT_FAKE_MONOTONIC");
    gateway.serve(&[]).await;
    let quiet = gateway.member(Era::Old, "other", "quinn").await;
    let (theirs, loud) = (pid(&quiet).await, gateway.member(Era::Old, "acme", "lou").await);
    let (first, second) = (pid(&loud).await, another_session(&loud).await);
    let _streams = (loud.listen().await, second.listen().await);
    gateway.set_clock("+31");
    another_session(&loud).await.echo().await.text();
    assert!(!is_running(&first));
    assert_eq!(pid(&quiet).await, theirs);
}

#[tokio::test]
async fn a_caller_that_has_every_process_gives_one_back_and_an_idle_one_first() {
    for ((tenant, principal), are_all_busy) in QUIET.into_iter().zip([true, false]) {
        let (gateway, log) = rig(Era::Old, "max_processes = 2\nstateful = true").await;
        let (first, gate) = (gateway.member(Era::Old, "acme", "lou").await, gateway.gate("gate"));
        let (held, second) = (first.hold(&gate).await, another_session(&first).await);
        let newest = pid(&second).await;
        let cut = if are_all_busy { Some(second.hold(&gate).await) } else { None };

        let quiet = gateway.member(Era::Old, tenant, principal).await;
        let theirs = pid(&quiet).await;
        assert!(!is_running(&newest));
        if let Some(cut) = cut {
            let cut = cut.finish().await;
            assert!(cut.mentions("its share") && cut.data()["forwarded"] == "unknown", "{cut:?}");
        }
        assert_eq!(gateway.read("log").contains("a busy process was stopped"), are_all_busy);

        let refused = Client::new(Era::Old, &first.url, &first.token).initialize().await;
        assert_eq!((refused.status, log.count("initialize")), (429, 3));
        gateway.open("gate");
        assert_eq!((&*held.finish().await.text(), pid(&quiet).await), ("held result", theirs));
    }
}

/// A gateway on a small Redis, whose room follows from its `maxmemory`.
struct Small {
    redis: Redis,
    server: Peer,
    gateway: Gateway,
}

impl Small {
    /// `more` follows the tables of the upstream `docs`.
    async fn new(more: &str) -> Self {
        let (redis, server) = tokio::join!(Redis::start("maxmemory 12mb"), Peer::server(Era::Old));
        redis.skip_first_wait();
        let (store, url) = (redis.store(), server.url());
        let gateway =
            Gateway::start(&format!("{store}[upstreams.docs]\nurl = '{url}'\n{more}\n{UNHURRIED}"))
                .await;
        gateway.ready(true).await;
        Self { redis, server, gateway }
    }

    /// Starts tasks with large records as `lou` of `acme`, until one is refused. Returns the client
    /// and its first task.
    async fn fill(&self) -> (Client, String) {
        let groups = Vec::from_iter((0..50).map(|n| format!("{n:01000}")));
        let caller = json!({ "principal": "lou", "tenant": "acme", "groups": groups });
        let key = self.gateway.key_for(caller).await;
        let loud = Client::connect(Era::Old, &self.gateway.url("docs"), &key).await;
        let (first, mut started) = (loud.report(&self.gateway.gate("never")).await, 1);
        let before = self.server.log.count("tools/call");
        loop {
            let reply = loud.send(loud.task_call("report", json!({ "doc": "notes" }))).await;
            if reply.status == 429 {
                assert!(reply.mentions("its share of the gateway's store"), "{}", reply.body);
                assert!((20..40).contains(&started), "{started}");
                assert_eq!(self.server.log.count("tools/call"), before + started - 1);
                return (loud, first);
            }
            (_, started) = (reply.result(), started + 1);
        }
    }

    async fn client(&self, upstream: &str, (tenant, principal): (&str, &str)) -> Client {
        let key = self.gateway.key_for(json!({ "principal": principal, "tenant": tenant })).await;
        Client::new(Era::Old, &self.gateway.url(upstream), &key)
    }

    fn records(&self, table: &str) -> usize {
        self.redis.ask(&format!("ZLEXCOUNT {{leasegate}}:names ({table}: ({table};"))
    }
}

const LOUD: (&str, &str) = ("acme", "lou");

#[tokio::test]
async fn a_caller_that_fills_its_share_of_the_store_is_refused_and_nobody_else_is() {
    let mut small = Small::new(&TOOLS.replace("save = {", "save = { approval = true,")).await;
    let (loud, first) = small.fill().await;
    for (tenant, principal) in QUIET {
        let quiet = small.gateway.member(Era::Old, tenant, principal).await;
        let task = quiet.start("report", json!({ "doc": "plan" })).await;
        assert_eq!(quiet.fetch(&task).await.text(), "report on plan");
        assert!(quiet.save("plan").await.is_pending());
    }
    assert_eq!((loud.save("plan").await.status, small.records("approvals")), (429, 2));
    assert_eq!(loud.echo().await.text(), "hello");
    loud.about("tasks/cancel", &first).await.result();

    small.gateway.stop(Signal::TERM).await;
    small.gateway.serve(&[]).await;
    small.gateway.ready(true).await;
    let loud = loud.at(&small.gateway);
    assert_eq!(loud.send(loud.task_call("report", json!({ "doc": "plan" }))).await.status, 429);
}

#[tokio::test]
async fn past_its_share_a_callers_results_are_neither_kept_nor_put_in_quarantine() {
    let line = json!(program(Era::Old.server(), &["stdio"]));
    let small = Small::new(&format!("{TOOLS}[upstreams.program]\ncommand = {line}")).await;
    let (gateway, mut started) = (&small.gateway, Vec::new());
    for caller in [LOUD, QUIET[1]] {
        let (mut docs, mut program) =
            (small.client("docs", caller).await, small.client("program", caller).await);
        tokio::join!(docs.initialize(), program.initialize());
        let withheld = docs.start("report", json!({ "doc": "plan" })).await;
        docs.fetch(&withheld).await.text();
        let arguments = json!({ "doc": "notes", "gate": gateway.gate("gate") });
        started.push((program.start("report", arguments).await, program, withheld, docs));
    }
    small.fill().await;
    gateway.open("gate");
    for (task, program, ..) in &started {
        wait("it has finished", async || program.status(task).await == "completed").await;
        assert_eq!(program.fetch(task).await.text(), "report on notes");
    }
    wait("one is kept", async || small.records("results") == 1).await;
    gateway.forbid(NO_PLAN).await;
    for (.., withheld, docs) in &started {
        assert_eq!(docs.fetch(withheld).await.code(), QUARANTINE);
    }
    gateway.event("quarantine_discarded").await;
    assert_eq!((small.records("quarantine"), small.records("results")), (1, 2));
}

#[tokio::test]
async fn past_its_share_a_caller_stores_no_cookie_jar_and_gets_no_handle() {
    let mut mock = Mock::start().await;
    let issues = "tools.open.issues = [{ kind = 'cart', at = '/cart' }]";
    let small =
        Small::new(&format!("{TOOLS}[upstreams.shop]\nurl = '{}'\n{issues}", mock.url())).await;
    small.fill().await;
    let (mut quiet, mut loud) =
        (small.client("shop", QUIET[1]).await, small.client("shop", LOUD).await);
    let cookie = format!("login={}", "x".repeat(2000));
    mock.open_session(&mut quiet, ("set-cookie", &cookie)).await;
    let jars = small.records("cookies");
    mock.open_session(&mut loud, ("set-cookie", &cookie)).await;
    assert_eq!((jars, small.records("cookies")), (2, 2), "a jar, and the list of upstreams");
    let answer = |asked: Asked| {
        assert_eq!(asked.header("cookie"), cookie);
        asked.reply(json!({ "cart": "one" }));
    };
    mock.during(loud.rpc("ping", json!({})), answer).await.result();

    assert!(loud.call("open", json!({})).await.status == 429 && mock.is_idle());
    mock.during(quiet.call("open", json!({})), answer).await.result();
    assert_eq!(small.records("handles"), 1);
}

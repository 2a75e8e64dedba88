//! The `leasegate` binary, in a folder of its own.

use std::{fs, path::PathBuf, process::Stdio};

use rustix::process::Signal;
use tempfile::TempDir;
use tokio::{process::Child, time::timeout};

use super::*;

pub const ALLOW: &str = "permit (principal, action, resource);";

/// `LEASEGATE_UNDER_TEST` names another build, to see that a new test fails on it.
pub fn binary() -> String {
    std::env::var("LEASEGATE_UNDER_TEST").unwrap_or(env!("CARGO_BIN_EXE_leasegate").to_owned())
}

pub struct Gateway {
    pub folder: TempDir,
    /// Its `XDG_STATE_HOME`, where a gateway without a config keeps its state.
    pub state_home: TempDir,
    pub child: Option<Child>,
    pub base: String,
    pub admin: String,
    /// Variables that it is started with.
    pub env: Vec<(&'static str, String)>,
    own_redis: Option<Redis>,
}

thread_local! {
    /// Each gateway that this test starts gets a Redis of its own.
    pub static ON_REDIS: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Runs these tests of a module once more, on Redis.
#[macro_export]
macro_rules! again_on_redis {
    ($($test:ident,)*) => {
        mod on_redis {$(
            #[test]
            fn $test() {
                $crate::support::ON_REDIS.set(true);
                super::$test();
            }
        )*}
    };
}

pub struct Ran {
    pub ok: bool,
    pub out: String,
    pub err: String,
}

impl Gateway {
    pub fn empty() -> Self {
        Self {
            folder: TempDir::new().unwrap(),
            state_home: TempDir::new().unwrap(),
            child: None,
            base: String::new(),
            admin: String::new(),
            env: Vec::new(),
            own_redis: None,
        }
    }

    /// With a policy that allows everything, and not yet started.
    pub fn configured(config: &str) -> Self {
        let gateway = Self::empty();
        gateway.write(
            "leasegate.toml",
            &format!("admin.listen = '127.0.0.1:0'\npolicy.dir = 'policies'\n{config}"),
        );
        gateway.write("policies/main.cedar", ALLOW);
        gateway
    }

    pub async fn start(config: &str) -> Self {
        let mut gateway = Self::configured(config);
        gateway.serve(&[]).await;
        gateway
    }

    /// In front of the server at `url`, as the upstream `docs`.
    pub async fn before(url: &str, more: &str) -> Self {
        Self::start(&format!("[upstreams.docs]\nurl = '{url}'\n{more}")).await
    }

    pub async fn serve(&mut self, arguments: &[&str]) {
        if ON_REDIS.get() && self.own_redis.is_none() {
            let redis = self.own_redis.insert(Redis::start("").await);
            redis.skip_first_wait();
            let store = redis.store();
            self.write("leasegate.toml", &(store + &self.read("leasegate.toml")));
        }
        let listen =
            if arguments.contains(&"--listen") { &[][..] } else { &["--listen", "127.0.0.1:0"] };
        let [out, err] = ["out", "log"].map(|name| fs::File::create(self.path(name)).unwrap());
        let mut command = self.command(&[&["serve"], listen, arguments].concat());
        let mut child = command.stdout(out).stderr(err).spawn().unwrap();
        wait("the gateway starts", async || {
            assert!(child.try_wait().unwrap().is_none(), "{}", self.read("log"));
            self.read("out").contains("  Admin  ")
        })
        .await;
        let out = self.read("out");
        let after = |label: &str| {
            out.lines().find_map(|line| line.trim().strip_prefix(label)).unwrap().trim()
        };
        self.base = after("MCP").rsplitn(3, '/').last().unwrap().to_owned();
        (self.admin, self.child) = (after("Admin").to_owned(), Some(child));
    }

    pub fn signal(&self, which: Signal) {
        signal(self.child.as_ref().unwrap().id().unwrap().into(), which);
    }

    /// Returns whether it exited with status 0.
    pub async fn stop(&mut self, which: Signal) -> bool {
        self.signal(which);
        self.ended().await
    }

    pub async fn ended(&mut self) -> bool {
        timeout(PATIENCE, self.child.take().unwrap().wait()).await.unwrap().unwrap().success()
    }

    pub fn url(&self, upstream: &str) -> String {
        format!("{}/{upstream}/mcp", self.base)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    /// The path of a file that a tool waits for. [`Self::open`] makes it.
    pub fn gate(&self, name: &str) -> String {
        self.path(name).display().to_string()
    }

    pub fn open(&self, gate: &str) {
        self.write(gate, "");
    }

    /// Allows all but what `forbids` says, and waits until that is in force.
    pub async fn forbid(&self, forbids: &str) {
        self.set_policy(&format!("{ALLOW}\n{forbids}")).await;
    }

    pub async fn set_policy(&self, policy: &str) {
        let reloads = || self.read("log").matches("policy reloaded").count();
        let before = reloads();
        self.write("policies/main.cedar", policy);
        wait("the policy is reloaded", async || {
            assert!(
                !self.read("log").contains("not reloaded") || policy == ALLOW,
                "{}",
                self.read("log")
            );
            reloads() > before
        })
        .await;
    }

    pub async fn run(&self, arguments: &[&str]) -> Ran {
        let output = timeout(PATIENCE, self.command(arguments).output()).await.unwrap().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Ran { ok: output.status.success(), out: text(output.stdout), err: text(output.stderr) }
    }

    pub async fn ok(&self, arguments: &[&str]) -> String {
        let ran = self.run(arguments).await;
        assert!(ran.ok, "{arguments:?}: {}", ran.err);
        ran.out
    }

    /// What the command prints with `--json`: one value, or a list of its lines.
    pub async fn json(&self, arguments: &[&str]) -> Value {
        let out = self.ok(&[arguments, &["--json"]].concat()).await;
        if arguments.contains(&"search") { json_lines(&out).into() } else { out.parse().unwrap() }
    }

    pub async fn api(&self, method: &str, path: &str, body: Value) -> (u16, Value) {
        self.api_as(&self.read(".leasegate/admin-token"), method, path, body).await
    }

    pub async fn api_as(&self, key: &str, method: &str, path: &str, body: Value) -> (u16, Value) {
        let request = http().request(method.parse().unwrap(), format!("{}{path}", self.admin));
        let response = request.bearer_auth(key).json(&body).send().await.unwrap();
        (response.status().as_u16(), response.json().await.unwrap_or_default())
    }

    pub async fn metrics(&self) -> String {
        let request = http().get(format!("{}/metrics", self.admin));
        request
            .bearer_auth(self.read(".leasegate/admin-token"))
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap()
    }

    pub async fn key_for(&self, caller: Value) -> String {
        self.api("POST", "/v1/keys", caller).await.1["key"].as_str().unwrap().to_owned()
    }

    pub async fn key(&self, principal: &str) -> String {
        self.key_for(json!({ "principal": principal, "tenant": "acme", "agent": "writer" })).await
    }

    /// A connected client of the upstream `docs`, with a new key.
    pub async fn client(&self, era: Era, principal: &str) -> Client {
        Client::connect(era, &self.url("docs"), &self.key(principal).await).await
    }

    /// The same, for a principal of any tenant.
    pub async fn member(&self, era: Era, tenant: &str, principal: &str) -> Client {
        let key = self.key_for(json!({ "principal": principal, "tenant": tenant })).await;
        Client::connect(era, &self.url("docs"), &key).await
    }

    pub async fn revoke(&self, subject: Value) -> Value {
        let (status, answer) = self.api("POST", "/v1/revocations", subject).await;
        assert_eq!(status, 200, "{answer}");
        answer
    }

    pub async fn lift(&self, revocation: &Value) {
        let path = format!("/v1/revocations/{}", revocation["id"].as_str().unwrap());
        assert_eq!(self.api("DELETE", &path, json!({})).await.0, 200);
    }

    /// The first page of `/v1/NAME`.
    pub async fn list(&self, name: &str, query: &str) -> Vec<Value> {
        let (status, page) = self.api("GET", &format!("/v1/{name}?{query}"), json!({})).await;
        assert_eq!(status, 200, "{page}");
        page[name].as_array().unwrap().clone()
    }

    pub async fn pending(&self) -> Vec<Value> {
        self.api("GET", "/v1/approvals?status=pending", json!({})).await.1["approvals"]
            .as_array()
            .unwrap()
            .clone()
    }

    /// Approves the one request that waits, with `more` beside the reason.
    pub async fn approve(&self, mut more: Value) -> Value {
        let [request] = &*self.pending().await else { panic!("not one request waits") };
        more["reason"] = "checked by phone".into();
        let (status, grant) = self.rule(request, "approve", more).await;
        assert_eq!(status, 200, "{grant}");
        grant
    }

    pub async fn rule(&self, request: &Value, ruling: &str, body: Value) -> (u16, Value) {
        self.api(
            "POST",
            &format!("/v1/approvals/{}/{ruling}", request["id"].as_str().unwrap()),
            body,
        )
        .await
    }

    /// Waits until it is on record.
    pub async fn event(&self, name: &str) -> Value {
        until(name, async || self.receipts().into_iter().find(|receipt| receipt["event"] == name))
            .await
    }

    pub async fn lease_record(&self, task: &str) -> Value {
        self.api("GET", &format!("/v1/tasks/{task}"), json!({})).await.1
    }

    pub async fn invalidate(&self, what: Value) -> Value {
        let (status, answer) = self.api("POST", "/v1/invalidations", what).await;
        assert_eq!(status, 200, "{answer}");
        answer
    }

    /// The task's cancel, once its server has been told. Neither server nor policy is asked.
    pub async fn cancel_of(&self, task: &str) -> Value {
        until("the task is cancelled", async || {
            let record = self.task_records().await.into_iter().find(|r| r["task"] == task)?;
            Some(record["cancel"].clone()).filter(|c| !c.is_null() && c["server"] != "not told yet")
        })
        .await
    }

    /// Waits until the watchdog has earned the task `count` more leases.
    pub async fn renewals(&self, task: &str, count: usize) {
        for _ in 0..count {
            let before = self.lease_record(task).await["issued_at"].clone();
            wait("the lease is renewed", async || {
                let record = self.lease_record(task).await;
                assert_eq!(record["status"], "working", "{record}");
                record["issued_at"].as_str() > before.as_str()
            })
            .await;
        }
    }

    pub async fn task_records(&self) -> Vec<Value> {
        self.api("GET", "/v1/tasks", json!({})).await.1["tasks"].as_array().unwrap().clone()
    }

    pub fn store_text(&self) -> String {
        let shared = self.own_redis.as_ref().map(Redis::text).unwrap_or_default();
        shared + &String::from_utf8_lossy(&fs::read(self.path(".leasegate/store.redb")).unwrap())
    }

    pub fn command(&self, arguments: &[&str]) -> tokio::process::Command {
        let mut command = command(&[binary()]);
        command
            .args(arguments)
            .current_dir(&self.folder)
            .env("XDG_STATE_HOME", self.state_home.path())
            .envs(self.env.clone())
            .stdin(Stdio::null());
        command
    }
}

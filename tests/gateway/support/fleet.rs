//! Replicas on one Redis, and a balancer before them.

use std::fs;

use tempfile::TempDir;
use tokio::process::Child;

use super::*;

/// Two replicas in front of one server, which is the upstream `docs` and, for anyone, `open`.
pub struct Fleet {
    pub redis: Redis,
    pub server: Peer,
    pub one: Gateway,
    pub two: Gateway,
}

/// nginx, with the config under `deploy`.
pub struct Balancer(#[expect(dead_code, reason = "held for its drop")] (Child, TempDir));

impl Fleet {
    pub async fn new(era: Era) -> Self {
        Self::on(Redis::start("").await, era, TOOLS).await
    }

    pub async fn on(redis: Redis, era: Era, more: &str) -> Self {
        redis.skip_first_wait();
        let server = Peer::server(era).await;
        let (store, url) = (redis.store(), server.url());
        let config = format!(
            "{store}upstreams.open = {{ url = '{url}', public = true }}\n[upstreams.docs]\nurl = '{url}'\n{more}"
        );
        let (one, two) = tokio::join!(Gateway::start(&config), Gateway::start(&config));
        let fleet = Self { redis, server, one, two };
        fleet.ready(true).await;
        fleet
    }

    /// One client, as it calls each replica.
    pub async fn clients(&self, era: Era, principal: &str) -> [Client; 2] {
        let client = self.one.client(era, principal).await;
        [client.clone(), client.at(&self.two)]
    }

    pub async fn ready(&self, ready: bool) {
        tokio::join!(self.one.ready(ready), self.two.ready(ready));
    }
}

impl Gateway {
    pub async fn ready(&self, ready: bool) {
        let url = format!("{}/readyz", self.base);
        let status = if ready { 200 } else { 503 };
        wait(&format!("/readyz says {status}"), async || {
            http().get(&url).send().await.unwrap().status() == status
        })
        .await;
    }

    /// Waits until it reaches this many replicas, with itself.
    pub async fn knows_replicas(&self, count: usize) {
        wait("it reaches the other replicas", async || {
            let page = self.api("GET", "/v1/running", json!({})).await.1;
            page["replicas"]["searched"].as_array().unwrap().len() == count
        })
        .await;
    }

    /// From its next start, its wall clock is what [`Self::set_clock`] says.
    pub fn fake_clock(&mut self) {
        self.set_clock("+0");
        self.env.extend([
            ("LD_PRELOAD", tool("libfaketime.so")),
            ("FAKETIME_TIMESTAMP_FILE", self.gate("clock")),
            ("FAKETIME_NO_CACHE", "1".into()),
            ("DONT_FAKE_MONOTONIC", "1".into()),
        ]);
    }

    pub fn set_clock(&self, offset: &str) {
        self.write("next-clock", offset);
        fs::rename(self.path("next-clock"), self.path("clock")).unwrap();
    }

    pub fn edit_config(&self, from: &str, to: &str) {
        let config = self.read("leasegate.toml");
        assert!(config.contains(from), "{config}");
        self.write("leasegate.toml", &config.replacen(from, to, 1));
    }
}

impl Client {
    /// The same credential and session, at another replica or after a restart.
    pub fn at(&self, gateway: &Gateway) -> Self {
        Self { url: gateway.url("docs"), ..self.clone() }
    }
}

impl Balancer {
    pub async fn start(port: u16, replicas: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let shipped = include_str!("../../../deploy/nginx.conf")
            .replace("${LISTEN}", &format!("127.0.0.1:{port}"))
            .replace("${REPLICAS}", replicas);
        let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|name| format!("{name}_temp_path .;"));
        let main = "daemon off; master_process off; user root root; pid pid; events {}";
        let config = format!("{main} http {{ access_log off; {}\n{shipped} }}", folders.concat());
        fs::write(folder.path().join("conf"), config).unwrap();
        let mut nginx = command(&[tool("nginx")]);
        nginx.args(["-c", "conf", "-e", "log", "-p"]).arg(folder.path());
        let mut child = nginx.spawn().unwrap();
        wait("nginx listens", async || {
            assert!(
                child.try_wait().unwrap().is_none(),
                "{:?}",
                fs::read_to_string(folder.path().join("log"))
            );
            listens(port)
        })
        .await;
        Self((child, folder))
    }
}

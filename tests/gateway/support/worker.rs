//! The worker that ignores cancellation, and a web server for it to call.

use std::{
    fs,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::*;

/// One run of the worker, with a folder for its gate, its log and the files that it writes.
pub struct Errand(PathBuf, #[expect(dead_code, reason = "held for its drop")] TempDir);

/// Answers 200, and keeps each connection until the other side closes it.
pub struct Site {
    pub port: u16,
    heads: Arc<Mutex<Vec<String>>>,
    open: Arc<()>,
}

/// The worker as the upstream `docs`, which `more` continues.
pub fn worker_program(era: Era, more: &str) -> String {
    let line = json!(program(era.server(), &["stdio"]));
    format!("[upstreams.docs]\ncommand = {line}\nenv.WORKER = '1'\n{more}\n")
}

pub async fn worker_server(era: Era) -> Peer {
    Peer::reusing(era.server(), &["http"], &[("WORKER", "1")]).await
}

impl Errand {
    pub fn new() -> Self {
        Self::within(&std::env::temp_dir())
    }

    pub fn within(folder: &std::path::Path) -> Self {
        let folder = TempDir::new_in(folder).unwrap();
        Self(folder.path().to_owned(), folder)
    }

    pub fn file(&self, name: &str) -> String {
        self.0.join(name).display().to_string()
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.join(name).exists()
    }

    /// The deed of waiting for [`Self::go_on`].
    pub fn wait(&self) -> Value {
        json!({ "do": "wait", "gate": self.file("gate") })
    }

    pub fn write(&self, name: &str) -> Value {
        json!({ "do": "write", "file": self.file(name) })
    }

    pub fn go_on(&self) {
        fs::write(self.file("gate"), "").unwrap();
    }

    pub fn arguments(&self, deeds: &[Value]) -> Value {
        json!({ "log": self.file("log"), "deeds": deeds, "doc": "plan" })
    }

    /// As a plain call, to its end.
    pub async fn run(&self, client: &Client, deeds: &[Value]) -> Value {
        client.call("work", self.arguments(deeds)).await.text().parse().unwrap()
    }

    /// As a task, which has begun when this returns.
    pub async fn start(&self, client: &Client, deeds: &[Value]) -> String {
        let task = client.start("work_task", self.arguments(deeds)).await;
        self.outcomes(0).await;
        task
    }

    /// As a plain call, which has begun when this returns.
    pub async fn begin(&self, client: &Client, deeds: &[Value]) -> tokio::task::JoinHandle<Reply> {
        let (client, arguments) = (client.clone(), self.arguments(deeds));
        let call = tokio::spawn(async move { client.call("work", arguments).await });
        self.outcomes(0).await;
        call
    }

    /// Waits until there are `count`.
    pub async fn outcomes(&self, count: usize) -> Vec<Value> {
        let log = until("the worker gets that far", async || {
            Some(self.log()).filter(|log| log.len() > count)
        });
        log.await[1..].iter().map(|entry| entry["outcome"].clone()).collect()
    }

    pub fn pid(&self) -> Value {
        self.log()[0]["pid"].clone()
    }

    pub fn permit(&self) -> String {
        self.log()[0]["permit"].as_str().unwrap().to_owned()
    }

    fn log(&self) -> Vec<Value> {
        json_lines(&fs::read_to_string(self.file("log")).unwrap_or_default())
    }
}

impl Site {
    pub async fn start() -> Self {
        let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let site = Self {
            port: socket.local_addr().unwrap().port(),
            heads: Arc::default(),
            open: Arc::default(),
        };
        let (heads, open) = (site.heads.clone(), Arc::downgrade(&site.open));
        tokio::spawn(async move {
            while let Ok((stream, _)) = socket.accept().await {
                let (mut stream, heads, open) =
                    (BufReader::new(stream), heads.clone(), open.upgrade());
                tokio::spawn(async move {
                    let (_open, mut head) = (open, String::new());
                    while stream.read_line(&mut head).await.is_ok_and(|length| length > 0) {
                        if head.ends_with("\r\n\r\n") {
                            heads.lock().unwrap().push(std::mem::take(&mut head));
                            _ = stream
                                .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
                                .await;
                        }
                    }
                });
            }
        });
        site
    }

    pub fn host(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// The deed of asking for `path`: by `fetch`, `direct`, `tunnel` or `forward`.
    pub fn deed(&self, how: &str, path: &str) -> Value {
        json!({ "do": how, "url": format!("http://{}{path}", self.host()) })
    }

    pub fn heads(&self) -> Vec<String> {
        self.heads.lock().unwrap().clone()
    }

    pub fn paths(&self) -> Vec<String> {
        self.heads().iter().map(|head| head.split(' ').nth(1).unwrap().to_owned()).collect()
    }

    pub fn open_connections(&self) -> usize {
        Arc::strong_count(&self.open) - 1
    }
}

impl Client {
    /// Cancels the call that [`Self::message`] made.
    pub async fn cancel_call(&self) -> Reply {
        let params = json!({ "requestId": 1 });
        let mut notice = self.message("notifications/cancelled", params);
        notice.as_object_mut().unwrap().remove("id");
        self.send(notice).await
    }
}

impl Gateway {
    pub async fn commit(&self, permit: &str, body: Value) -> (u16, Value) {
        let request = http().post(format!("{}/permits/commit", self.base)).bearer_auth(permit);
        let response = request.json(&body).send().await.unwrap();
        (response.status().as_u16(), response.json().await.unwrap())
    }

    /// Waits until both a receipt and the metric say that a server went on `with` something.
    pub async fn went_on(&self, with: &str) {
        let is_it = |receipt: &Value| receipt["event"] == "went_on" && receipt["with"] == with;
        wait(&format!("a late {with} is on record"), async || self.receipts().iter().any(is_it))
            .await;
        let request = http().get(format!("{}/metrics", self.admin));
        let metrics =
            request.bearer_auth(self.read(".leasegate/admin-token")).send().await.unwrap();
        let (metrics, count) =
            (metrics.text().await.unwrap(), self.receipts().iter().filter(|r| is_it(r)).count());
        let line = format!(
            r#"leasegate_went_on_after_cancel_total{{upstream="docs",with="{with}"}} {count}"#
        );
        assert!(metrics.lines().any(|own| own == line), "{metrics}");
    }
}

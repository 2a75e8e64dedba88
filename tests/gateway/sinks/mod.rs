//! Receipts on their way into other systems.

mod config;
mod files;
mod formats;
mod syslog;
mod web;

use std::{
    collections::HashSet,
    fs,
    sync::{Arc, Mutex},
};

use crate::support::*;

/// A name that tries to begin a line, a syslog frame and a terminal's command.
const HOSTILE: &str = "eve\n99 <13>1 - - forged - - - x\r\u{1b}[2J\u{7f}\u{85}\u{2028}\"é😀";

type Rule = Box<dyn FnMut(&str) -> u16 + Send>;

/// Takes JSON lines over HTTP, with the status that its rule gives a body.
#[derive(Clone)]
struct Receiver {
    base: String,
    seen: Arc<Mutex<Seen>>,
}

struct Seen {
    rule: Rule,
    taken: Vec<String>,
    refused: usize,
    heads: Vec<http::request::Parts>,
}

impl Receiver {
    async fn start(rule: impl FnMut(&str) -> u16 + Send + 'static) -> Self {
        let seen = Seen { rule: Box::new(rule), taken: Vec::new(), refused: 0, heads: Vec::new() };
        let seen = Arc::new(Mutex::new(seen));
        let own = seen.clone();
        let base = Mock::serve(move |_, asked| {
            let (mut seen, body) =
                (own.lock().unwrap(), String::from_utf8(asked.body.to_vec()).unwrap());
            let status = (seen.rule)(&body);
            seen.heads.push(asked.head.clone());
            if status == 200 {
                seen.taken.push(body.clone());
            } else {
                seen.refused += 1;
            }
            // Real receivers quote what they refuse.
            asked.respond(status, &[], body);
        });
        Self { base: base.await, seen }
    }

    fn answer(&self, status: u16) {
        self.seen.lock().unwrap().rule = Box::new(move |_| status);
    }

    fn records(&self) -> Vec<Value> {
        json_lines(&self.seen.lock().unwrap().taken.concat())
    }

    fn refused(&self) -> usize {
        self.seen.lock().unwrap().refused
    }
}

fn sink(url: &str, more: &str) -> String {
    format!("\n[[sinks]]\nurl = '{url}'\n{more}\n")
}

async fn rig(more: &str) -> Rig {
    Rig::with(Era::New, &format!("{TOOLS}{more}")).await
}

fn records_in(gateway: &Gateway, file: &str) -> Vec<Value> {
    json_lines(&fs::read_to_string(gateway.path(file)).unwrap_or_default())
}

/// The ids of the decisions and events, each where it first stands.
fn ids(records: &[Value]) -> Vec<String> {
    let receipts = records.iter().filter(|own| own["type"] == "decision" || own["type"] == "event");
    let mut known = HashSet::new();
    let ids = receipts.map(|own| own["id"].as_str().unwrap().to_owned());
    ids.filter(|id| known.insert(id.clone())).collect()
}

/// Waits until `records` are all of the gateway's receipts, in their order.
async fn arrive(gateway: &Gateway, records: impl Fn() -> Vec<Value>) -> Vec<Value> {
    until("every receipt arrives in order", async || {
        let (written, arrived) = (ids(&gateway.receipts()), records());
        (!written.is_empty() && ids(&arrived) == written).then_some(arrived)
    })
    .await
}

/// Waits until the first sink's status is as `wanted`.
async fn status(gateway: &Gateway, wanted: impl Fn(&Value) -> bool) -> Value {
    until("the sink has that status", async || {
        Some(gateway.api("GET", "/v1/sinks", json!({})).await.1["sinks"][0].clone()).filter(&wanted)
    })
    .await
}

async fn failing(gateway: &Gateway) -> String {
    status(gateway, |own| own["status"] == "failing").await["failure"].as_str().unwrap().into()
}

async fn caught_up(gateway: &Gateway) -> Value {
    status(gateway, |own| {
        own["status"] == "ok" && own["lag_lines"] == 0 && own["last_delivery_at"].is_string()
    })
    .await
}

/// What `doctor` finds of the sinks.
async fn findings(gateway: &Gateway) -> Vec<Value> {
    let all: Value = gateway.run(&["doctor", "--json"]).await.out.parse().unwrap();
    let all = all["findings"].as_array().unwrap().iter();
    all.filter(|own| own["part"].as_str().unwrap().starts_with("sink ")).cloned().collect()
}

/// Makes `NAME.pem` and `NAME.key`, for 127.0.0.1.
fn certificate(folder: &std::path::Path, name: &str) -> [String; 2] {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    [("pem", made.cert.pem()), ("key", made.signing_key.serialize_pem())].map(|(end, text)| {
        let path = folder.join(format!("{name}.{end}"));
        fs::write(&path, text).unwrap();
        path.display().to_string()
    })
}

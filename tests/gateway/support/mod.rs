//! What the tests share: processes, a gateway, a bare MCP client, and a server for faults.

mod audit;
mod client;
mod direct;
mod engine;
mod fleet;
mod gateway;
mod launch;
mod middlebox;
mod mock;
mod peer;
mod redis;
mod rig;
mod signals;
mod worker;

use std::time::{Duration, Instant};

pub use self::redis::*;
pub use crate::again_on_redis;
pub use audit::*;
pub use client::*;
pub use direct::*;
pub use engine::*;
pub use fleet::*;
pub use gateway::*;
pub use middlebox::*;
pub use mock::*;
pub use peer::*;
pub use rig::*;
pub use serde_json::{Value, json};
pub use signals::*;
pub use worker::*;

pub const DENY: i64 = -31403;
pub const CANCEL: i64 = -31410;
pub const QUARANTINE: i64 = -31423;
pub const UPSTREAM: i64 = -31502;
pub const RETRY: i64 = -31503;
pub const INVALID_PARAMS: i64 = -32602;

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The seconds of a token that a test first uses and then sees expire. The gateway times its end
/// on a clock that tests cannot set, so it must outlast a few requests on a busy machine.
pub const BRIEF_TOKEN: u32 = 10;

/// Held by each test that keeps a core busy. Beside a browser, a Python server can take so long to
/// start that the gateway gives up its probe.
pub static HEAVY: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

pub async fn until<T>(what: &str, look: impl AsyncFnMut() -> Option<T>) -> T {
    within(PATIENCE, what, look).await
}

pub async fn within<T>(time: Duration, what: &str, mut look: impl AsyncFnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look().await {
            return found;
        }
        assert!(start.elapsed() < time, "never happened: {what}");
        // Looking takes the processor from other tests, so a long wait looks less often.
        let (shortest, longest) = (Duration::from_millis(10), Duration::from_millis(100));
        tokio::time::sleep((start.elapsed() / 10).clamp(shortest, longest)).await;
    }
}

pub async fn wait(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    until(what, async || holds().await.then_some(())).await;
}

pub async fn get_json(url: &str) -> Value {
    http().get(url).send().await.unwrap().json().await.unwrap()
}

/// The claims of the JWT in a header, unchecked.
pub fn claims_of(header: &str) -> Value {
    use base64::prelude::*;
    let payload = BASE64_URL_SAFE_NO_PAD.decode(header.split('.').nth(1).unwrap());
    serde_json::from_slice(&payload.unwrap()).unwrap()
}

/// It has the form of an AWS access key's id.
pub fn cloud_key() -> String {
    format!("AKIA{}", "Q7".repeat(8))
}

pub fn seconds_now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

pub fn json_lines(text: &str) -> Vec<Value> {
    // The last line may still be being written.
    let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    whole.map(|line| line.parse().unwrap()).collect()
}

//! A gateway in front of a real server, with a table for each of its tools.

use super::*;

pub const TOOLS: &str = r#"
[upstreams.docs.tools]
echo = { effect = "read" }
big = { effect = "read" }
environment = { effect = "read" }
hold = { effect = "write" }
ask = { effect = "write" }
ask_task = { effect = "write" }
save = { resources = [{ class = "document", at = "/doc" }] }
report = { effect = "read", resources = [{ class = "document", at = "/doc" }] }
pay = { facts = { amount = { at = "/amount", type = "long" } } }
"#;

/// For tests of the gate, which the watchdog must not forestall.
pub const SEALED: &str = "tools.'*'.work = 'sealed'\n";

/// For tests that give the gateway much work, in which no decision is to run out of time.
pub const UNHURRIED: &str = "[lease]\nretry_budget = '50s'\n";

pub const NO_PLAN: &str = r#"forbid (principal, action, resource == Resource::"document:plan");"#;

pub fn sealed_report() -> String {
    TOOLS.replace("report = {", "report = { work = 'sealed',")
}

pub struct Rig {
    pub server: Peer,
    pub gateway: Gateway,
    pub alice: Client,
}

impl Rig {
    pub async fn new(era: Era) -> Self {
        Self::with(era, TOOLS).await
    }

    /// `more` follows the upstream's URL.
    pub async fn with(era: Era, more: &str) -> Self {
        let server = Peer::server(era).await;
        let gateway = Gateway::before(&server.url(), more).await;
        Self { alice: gateway.client(era, "alice").await, server, gateway }
    }

    /// The same, where the test says when things expire, by [`Gateway::set_clock`].
    pub async fn with_clock(era: Era, more: &str) -> Self {
        let server = Peer::server(era).await;
        let mut gateway =
            Gateway::configured(&format!("[upstreams.docs]\nurl = '{}'\n{more}", server.url()));
        gateway.fake_clock();
        gateway.serve(&[]).await;
        Self { alice: gateway.client(era, "alice").await, server, gateway }
    }
}

/// The upstream `docs` as a program, with what it is sent going to `log`.
pub fn stdio_upstream(line: &[String], log: &Received) -> String {
    format!(
        "[upstreams.docs]\ncommand = {}\nenv = {{ RECEIVED = '{}' }}\n",
        json!(line),
        log.path()
    )
}

//! Keys that change: rotating, updating and listing them.

mod fleet;
mod list;
mod losses;
mod rotate;
mod update;

use crate::support::*;

/// Anyone may connect and echo. Only writers may hold a call, or touch the plan.
const WRITERS_ONLY: &str = r#"
permit (principal, action, resource);
forbid (principal, action, resource == Resource::"document:plan") unless { principal in Group::"writers" };
forbid (principal, action, resource == Tool::"hold") unless { principal in Group::"writers" };
"#;

/// A key's id, and a connected client that has its text.
struct Holder {
    id: String,
    client: Client,
}

impl Holder {
    /// A key of alice's in the groups `staff` and `writers`, with `more` beside or in place of that.
    async fn new(gateway: &Gateway, era: Era, more: Value) -> Self {
        let mut caller = json!({ "principal": "alice", "groups": ["staff", "writers"] });
        caller.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let (status, made) = gateway.api("POST", "/v1/keys", caller).await;
        assert_eq!(status, 200, "{made}");
        let client = Client::connect(era, &gateway.url("docs"), text(&made["key"])).await;
        Self { id: text(&made["id"]).into(), client }
    }

    async fn ask(&self, gateway: &Gateway, method: &str, rest: &str, body: Value) -> (u16, Value) {
        gateway.api(method, &format!("/v1/keys/{}{rest}", self.id), body).await
    }

    async fn shown(&self, gateway: &Gateway) -> Value {
        succeeded(self.ask(gateway, "GET", "", json!({})).await)
    }

    /// Returns the same client with the new text.
    async fn rotate(&self, gateway: &Gateway, overlap: &str) -> Client {
        let answer = self.ask(gateway, "POST", "/rotate", json!({ "overlap": overlap })).await;
        self.client.with_token(text(&succeeded(answer)["key"]))
    }

    async fn update(&self, gateway: &Gateway, change: Value) -> Value {
        succeeded(self.ask(gateway, "PATCH", "", change).await)
    }

    async fn demote(&self, gateway: &Gateway) -> Value {
        self.update(gateway, json!({ "remove_groups": ["writers"] })).await
    }
}

#[track_caller]
fn succeeded((status, answer): (u16, Value)) -> Value {
    assert_eq!(status, 200, "{answer}");
    answer
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("no text: {value}"))
}

/// A gateway under [`WRITERS_ONLY`], whose leases outlast any test.
async fn strict(era: Era, more: &str) -> (Peer, Gateway) {
    let server = Peer::server(era).await;
    let config =
        format!("lease.duration = '5m'\n[upstreams.docs]\nurl = '{}'\n{more}", server.url());
    let mut gateway = Gateway::configured(&config);
    gateway.write("policies/main.cedar", WRITERS_ONLY);
    gateway.serve(&[]).await;
    gateway.ready(true).await;
    (server, gateway)
}

/// How often the server was asked to save the plan.
fn saves(server: &Peer) -> usize {
    server.log.of("tools/call").iter().filter(|call| call.to_string().contains(r#""save""#)).count()
}

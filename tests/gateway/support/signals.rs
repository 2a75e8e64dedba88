//! Security events. No real transmitter can be installed, so the OpenID provider signs these.

use super::*;

pub const AUDIENCE: &str = "https://gateway.example";

/// An issuer, a server, and a gateway between them.
pub struct Office {
    pub issuer: Peer,
    pub server: Peer,
    pub gateway: Gateway,
    pub era: Era,
}

impl Office {
    /// `more` follows the issuer's URL and audience.
    pub async fn new(era: Era, more: &str) -> Self {
        let mut office = Self::configured(era, more).await;
        office.gateway.serve(&[]).await;
        office
    }

    /// The same, with the gateway not yet started.
    pub async fn configured(era: Era, more: &str) -> Self {
        let (issuer, server) = tokio::join!(Peer::issuer(&[]), Peer::server(era));
        let issuers = format!("[[issuers]]\nurl = '{}'\naudience = '{AUDIENCE}'", issuer.base());
        let upstream = format!("[upstreams.docs]\nurl = '{}'", server.url());
        let gateway = Gateway::configured(&format!("{upstream}\n{TOOLS}{issuers}\n{more}"));
        Self { issuer, server, gateway, era }
    }

    pub async fn client(&self, claims: Value) -> Client {
        self.connect(&self.issuer.token(AUDIENCE, 3600, claims).await).await
    }

    pub async fn connect(&self, token: &str) -> Client {
        Client::connect(self.era, &self.gateway.url("docs"), token).await
    }

    pub fn user(&self, name: &str) -> Value {
        json!({ "format": "iss_sub", "iss": self.issuer.base(), "sub": name })
    }

    /// `kind` is such as `caep/session-revoked`.
    pub async fn event(&self, kind: &str, subject: Value, body: Value) -> String {
        self.issuer.event(event_claims(&self.issuer.base(), kind, subject, body)).await
    }

    pub async fn send(&self, kind: &str, subject: Value, body: Value) {
        assert_eq!(
            self.gateway.push(&self.event(kind, subject, body).await).await,
            (202, json!(null))
        );
    }
}

pub fn event_type(kind: &str) -> String {
    format!("https://schemas.openid.net/secevent/{}", kind.replace('/', "/event-type/"))
}

pub fn event_claims(transmitter: &str, kind: &str, subject: Value, body: Value) -> Value {
    let id = rand::random::<u64>().to_string();
    json!({ "iss": transmitter, "aud": AUDIENCE, "iat": seconds_now(), "jti": id, "sub_id": subject, "events": { event_type(kind): body } })
}

pub fn opaque(id: &str) -> Value {
    json!({ "format": "opaque", "id": id })
}

impl Peer {
    pub async fn event(&self, claims: Value) -> String {
        self.sign(json!({ "typ": "secevent+jwt" }), claims).await
    }
}

impl Gateway {
    pub async fn push(&self, event: &str) -> (u16, Value) {
        self.push_with("", event).await
    }

    pub async fn push_with(&self, authorization: &str, event: &str) -> (u16, Value) {
        let request = http().post(format!("{}/ssf/events", self.base)).body(event.to_owned());
        let request = request.header("content-type", "application/secevent+jwt");
        let response = request.header("authorization", authorization).send().await.unwrap();
        (response.status().as_u16(), response.json().await.unwrap_or_default())
    }

    pub async fn signal_status(&self) -> Value {
        self.api("GET", "/v1/signals", json!({})).await.1["signals"][0].clone()
    }
}

use super::rig::*;
use crate::gateway::{fault::Fault, layers::site::site, response};

#[tokio::test]
async fn a_foreign_host_is_refused_and_a_probe_is_not() {
    let rig = Rig::new(DOCS).await;
    assert_eq!(passes(site, rig.received(ping()).await).await.base, "http://localhost:8700");
    let foreign = ping().with("host", "evil.example");
    assert_eq!(answers(site, rig.received(foreign.clone()).await).await.status(), 421);
    for path in ["/healthz", "/readyz"] {
        let probe = Sent { path, ..foreign.clone().bare("GET") };
        assert_eq!(answers(site, rig.received(probe).await).await.status(), 200);
    }
}

#[tokio::test]
async fn only_an_allowed_page_may_call_and_read() {
    let rig = Rig::new(&format!("allowed_origins = ['https://app.example']\n{DOCS}")).await;
    let from = |origin| rig.received(ping().with("origin", origin));
    for origin in ["https://evil.example", "null", "https://app.example:444"] {
        assert_eq!(refuses(site, from(origin).await).await.status, 403);
    }
    let fails = below(async |_| Err(Fault::UnknownSession));
    let answer = site(from("https://app.example").await, fails).await.ok().unwrap();
    assert_eq!(answer.status(), 404);
    assert_eq!(answer.headers()["access-control-allow-origin"], "https://app.example");
    let exposed = &answer.headers()["access-control-expose-headers"];
    assert_eq!(exposed, "mcp-session-id,www-authenticate,retry-after");
}

#[tokio::test]
async fn a_preflight_allows_the_headers_that_it_asks_for() {
    let rig = Rig::new(&format!("allowed_origins = ['https://app.example']\n{DOCS}")).await;
    let asked = "authorization, mcp-param-region";
    let preflight = ping().bare("OPTIONS").with("origin", "https://app.example");
    let foreign = rig.received(preflight.clone().with("host", "evil.example")).await;
    assert_eq!(refuses(site, foreign).await.status, 421);
    let preflight = rig.received(preflight.with("access-control-request-headers", asked)).await;
    let answer = answers(site, preflight).await;
    assert_eq!(answer.status(), 204);
    assert_eq!(answer.headers()["access-control-allow-headers"], asked);
    assert_eq!(answer.headers()["vary"], "origin");
}

#[tokio::test]
async fn a_caller_with_too_much_open_loses_its_connection() {
    let rig = Rig::new(DOCS).await;
    for (status, closes) in [(200, false), (429, true)] {
        let next = below(move |_| async move { Ok(response::empty(status.try_into().unwrap())) });
        let answer = site(rig.received(ping()).await, next).await.ok().unwrap();
        assert_eq!(answer.headers().contains_key("connection"), closes);
    }
}

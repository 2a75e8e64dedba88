use super::rig::*;
use crate::gateway::layers::endpoint::endpoint;

#[tokio::test]
async fn the_path_names_the_upstream_and_the_tenant() {
    let rig = Rig::new(&format!("public_url = 'https://gate.example/x'\n{DOCS}")).await;
    for (path, tenant, url) in [
        ("/docs/mcp", None, "https://gate.example/x/docs/mcp"),
        ("/x/docs/mcp", None, "https://gate.example/x/docs/mcp"),
        ("/t/a%20b/docs/mcp", Some("a b"), "https://gate.example/x/t/a%20b/docs/mcp"),
    ] {
        let found = passes(endpoint, rig.accepted(Sent { path, ..ping() }).await).await.endpoint;
        assert_eq!((found.tenant.as_deref(), &*found.url), (tenant, url));
    }
}

#[tokio::test]
async fn any_other_path_or_method_goes_no_further() {
    let rig = Rig::new(DOCS).await;
    for (method, path, status) in [
        ("POST", "/other/mcp", 404),
        ("PUT", "/docs/mcp", 405),
        ("POST", "/.well-known/oauth-protected-resource/docs/mcp", 405),
        ("POST", "/.well-known/oauth-protected-resource/permits/commit", 404),
        ("GET", "/permits/commit", 405),
    ] {
        let request = rig.accepted(Sent { method, path, ..ping() }).await;
        assert_eq!(refuses(endpoint, request).await.status, status, "{method} {path}");
    }
}

#[tokio::test]
async fn an_endpoint_is_described_without_a_credential() {
    let (rig, path) = (Rig::new(DOCS).await, "/.well-known/oauth-protected-resource/docs/mcp");
    let request = rig.accepted(Sent { path, from: None, ..ping().bare("GET") }).await;
    let metadata = Seen::of(answers(endpoint, request).await).await.json();
    assert_eq!(metadata["resource"], "http://localhost:8700/docs/mcp");
}

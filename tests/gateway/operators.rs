//! Named operators: what each role may do, and for which tenant.

use crate::support::*;

pub fn key(name: &str) -> String {
    format!("{name:-<32}")
}

/// Each as its name, its role and more keys.
pub fn operators(all: &[(&str, &str, &str)]) -> String {
    let table = |(name, role, more): &(&str, &str, &str)| {
        format!(
            "\n[[operators]]\nname = '{name}'\nkey = '{}'\nrole = '{role}'\n{more}\n",
            key(name)
        )
    };
    all.iter().map(table).collect()
}

#[tokio::test]
async fn each_role_has_its_rights_and_no_others() {
    let roles = ["viewer", "approver", "auditor", "admin"];
    let gateway =
        Gateway::before(&nowhere(), &operators(&roles.map(|role| (role, role, "")))).await;
    for (route, needs) in [
        ("GET /v1/me", "viewer"),
        ("GET /v1/upstreams", "viewer"),
        ("GET /v1/signals", "viewer"),
        ("GET /v1/tasks", "viewer"),
        ("GET /v1/tasks/ID", "viewer"),
        ("GET /v1/running", "viewer"),
        ("GET /v1/keys", "viewer"),
        ("GET /v1/revocations", "viewer"),
        ("GET /v1/approvals", "viewer"),
        ("GET /v1/approvals/ID", "viewer"),
        ("GET /v1/quarantine", "viewer"),
        ("GET /v1/receipts?tool=a", "viewer"),
        ("GET /v1/receipts/ID", "viewer"),
        ("GET /v1/receipts/heads", "viewer"),
        ("GET /metrics", "viewer"),
        ("POST /v1/approvals/ID/approve", "approver"),
        ("POST /v1/approvals/ID/deny", "approver"),
        ("GET /v1/quarantine/ID", "approver"),
        ("DELETE /v1/quarantine/ID", "approver"),
        ("POST /v1/quarantine/ID/declassify", "approver"),
        ("GET /v1/receipts?reveal=true", "auditor"),
        ("GET /v1/receipts?principal=a", "auditor"),
        ("GET /v1/receipts?resource=a:b", "auditor"),
        ("GET /v1/receipts/ID?reveal=true", "auditor"),
        ("POST /v1/revocations", "admin"),
        ("POST /v1/revocations/preview", "admin"),
        ("DELETE /v1/revocations/ID", "admin"),
        ("POST /v1/invalidations", "admin"),
        ("POST /v1/keys", "admin"),
        ("DELETE /v1/keys/ID", "admin"),
        ("POST /v1/tasks/ID/cancel", "admin"),
        ("POST /v1/running/ID/end", "admin"),
        ("POST /v1/reload", "admin"),
        ("GET /v1/backup", "admin"),
    ] {
        let route = route.replace("ID", "00000000-0000-7000-8000-000000000000");
        let (method, path) = route.split_once(' ').unwrap();
        assert_eq!(gateway.api_as(&key("nobody"), method, path, json!({})).await.0, 401, "{route}");
        for role in roles {
            let status = gateway.api_as(&key(role), method, path, json!({})).await.0;
            let expected: &[_] = if needs == "viewer" || role == needs || role == "admin" {
                &[200, 400, 404]
            } else {
                &[403]
            };
            assert!(expected.contains(&status), "{role}: {route}: {status}");
        }
    }
    let agents_key = gateway.key("alice").await;
    assert_eq!(gateway.api_as(&agents_key, "GET", "/v1/me", json!({})).await.0, 401);
    let refusals = gateway.json(&["receipts", "search", "--event", "operator_refused"]).await;
    assert_eq!(refusals.as_array().unwrap().len(), 3, "one for each operator who was refused");
}

#[tokio::test]
async fn nobody_approves_their_own_request() {
    let all = operators(&[
        ("Alice", "admin", ""),
        ("ally", "approver", "calls_as = 'alice'"),
        ("dana", "approver", ""),
        ("vic", "viewer", ""),
    ]);
    let Rig { server, gateway, alice } =
        Rig::with(Era::New, &format!("tools.echo.approval = true\n{all}")).await;
    assert!(alice.echo().await.is_pending());
    let path = format!("/v1/approvals/{}", gateway.pending().await[0]["id"].as_str().unwrap());
    let approve = async |name| {
        gateway
            .api_as(&key(name), "POST", &format!("{path}/approve"), json!({ "reason": "fine" }))
            .await
            .0
    };
    assert_eq!([approve("Alice").await, approve("ally").await], [403; 2]);
    assert!(alice.echo().await.is_pending() && server.log.count("tools/call") == 0);
    for (name, sees) in [("vic", false), ("dana", true)] {
        assert_eq!(
            gateway
                .api_as(&key(name), "GET", &path, json!({}))
                .await
                .1
                .to_string()
                .contains("hello"),
            sees
        );
    }
    assert_eq!(approve("dana").await, 200);
    assert_eq!(alice.echo().await.text(), "hello");
}

#[tokio::test]
async fn an_operator_of_one_tenant_sees_and_stops_only_its_own() {
    let more = format!(
        "tools = {{ report = {{}}, echo.approval = true }}\n{}",
        operators(&[("ada", "admin", "tenant = 'acme'")])
    );
    let Rig { server: _server, gateway, alice } = Rig::with(Era::New, &more).await;
    let namesake = gateway.member(Era::New, "globex", "alice").await;
    let (own, theirs) =
        (alice.report(&gateway.gate("never")).await, namesake.report(&gateway.gate("never")).await);
    assert!(alice.echo().await.is_pending() && namesake.echo().await.is_pending());
    let foreign = gateway.revoke(json!({ "principal": "mallory" })).await["id"].clone();
    let ada =
        async |method, path: &str, body| gateway.api_as(&key("ada"), method, path, body).await;
    for list in ["tasks", "approvals", "keys", "receipts?reveal=true"] {
        let [all, seen] = [
            gateway.api("GET", &format!("/v1/{list}"), json!({})).await,
            ada("GET", &format!("/v1/{list}"), json!({})).await,
        ];
        let [all, seen] = [all.1.to_string(), seen.1.to_string()];
        assert!(
            all.contains("globex") && seen.contains("acme") && !seen.contains("globex"),
            "{list}"
        );
    }
    assert_eq!(ada("GET", "/v1/revocations", json!({})).await.1["revocations"], json!([]));
    let page =
        ada("GET", &format!("/v1/tasks?principal=alice&limit=1&after={own}"), json!({})).await;
    assert_eq!((&page.1["tasks"], &page.1["next"]), (&json!([]), &json!(null)));
    let request =
        gateway.pending().await.into_iter().find(|own| own["tenant"] == "globex").unwrap();
    let receipt =
        gateway.json(&["receipts", "search", "--tenant", "globex"]).await[0]["id"].clone();
    let [request, receipt, foreign] =
        [&request["id"], &receipt, &foreign].map(|id| id.as_str().unwrap());
    for (method, path, body, status) in [
        ("GET", format!("/v1/tasks/{theirs}"), json!({}), 404),
        ("POST", format!("/v1/tasks/{theirs}/cancel"), json!({}), 404),
        ("POST", format!("/v1/approvals/{request}/approve"), json!({ "reason": "r" }), 404),
        ("GET", format!("/v1/receipts/{receipt}"), json!({}), 404),
        ("DELETE", format!("/v1/revocations/{foreign}"), json!({}), 404),
        ("POST", "/v1/revocations".into(), json!({ "tenant": "globex" }), 403),
        ("POST", "/v1/keys".into(), json!({ "principal": "a", "groups": ["finance"] }), 403),
        ("GET", "/v1/receipts?tenant=globex".into(), json!({}), 403),
        ("GET", "/v1/backup".into(), json!({}), 403),
        ("GET", "/metrics".into(), json!({}), 403),
    ] {
        assert_eq!(ada(method, &path, body).await.0, status, "{path}");
    }
    let preview = ada("POST", "/v1/revocations/preview", json!({ "principal": "alice" })).await.1;
    assert_eq!(
        (&preview["would_stop"]["tasks_cancelled"], alice.status(&own).await),
        (&json!([own]), json!("working"))
    );
    let revoked = ada("POST", "/v1/revocations", json!({ "principal": "alice" })).await.1;
    assert_eq!(
        (&revoked["stopped"]["tasks_cancelled"], namesake.status(&theirs).await),
        (&json!([own]), json!("working"))
    );
    let whole = gateway.revoke(json!({ "tenant": "acme" })).await;
    for (revocation, status) in [(whole, 403), (revoked, 200)] {
        assert_eq!(
            ada(
                "DELETE",
                &format!("/v1/revocations/{}", revocation["id"].as_str().unwrap()),
                json!({})
            )
            .await
            .0,
            status
        );
    }
    gateway.event("lifted").await;
    let done = gateway.json(&["receipts", "search", "--operator", "ada"]).await;
    for event in ["revoked", "cancelled", "lifted", "revealed", "operator_refused"] {
        assert!(done.as_array().unwrap().iter().any(|own| own["event"] == event), "{event}");
    }
}

#[tokio::test]
async fn an_operators_token_is_one_that_no_agent_could_use() {
    let issuer = Peer::issuer(&[]).await;
    let server = nowhere();
    let config = |audience| {
        let url = issuer.base();
        format!(
            "[upstreams.docs]\nurl = '{server}'\n[[issuers]]\nurl = '{url}'\naudience = 'https://mcp.example'
            [[operators]]\nissuer = '{url}'\naudience = '{audience}'\ngroup = 'on-call'\nrole = ['Approver', 'auditor']"
        )
    };
    let shared = Gateway::configured(&config("https://mcp.example")).run(&["check"]).await;
    assert!(
        !shared.ok
            && shared.err.contains("leasegate.toml:8")
            && shared.err.contains("of their own"),
        "{}",
        shared.err
    );
    let (ours, mut gateway) =
        ("https://admin.example", Gateway::start(&config("https://admin.example")).await);
    let dana = json!({ "sub": "dana", "groups": ["on-call"] });
    for (audience, claims) in [
        ("https://mcp.example", dana.clone()),
        (
            ours,
            json!({ "sub": "dana", "groups": ["on-call"], "aud": [ours, "https://mcp.example"] }),
        ),
        (ours, json!({ "sub": "dana", "groups": ["staff"] })),
    ] {
        let token = issuer.token(audience, 600, claims.clone()).await;
        assert_eq!(gateway.api_as(&token, "GET", "/v1/me", json!({})).await.0, 401, "{claims}");
    }
    let token = issuer.token(ours, 600, dana).await;
    gateway.env.push(("LEASEGATE_OPERATOR_KEY", token));
    let me = gateway.json(&["whoami", "--admin", &gateway.admin]).await;
    assert_eq!(
        (&me["name"], &me["rights"]),
        (&json!("dana"), &json!(["view", "approve", "audit"]))
    );
    assert!(gateway.run(&["revoke", "--principal", "a"]).await.err.contains("only an admin"));
    gateway.revoke(json!({ "principal": "dana" })).await;
    assert!(gateway.run(&["whoami"]).await.err.contains("no operator has"));
}

#[tokio::test]
async fn a_tokens_tenant_confines_its_operator_unless_the_table_says_otherwise() {
    let (issuer, server) = tokio::join!(Peer::issuer(&[]), Peer::server(Era::New));
    let (url, ours) = (issuer.base(), "https://admin.example");
    for (keys, tenant, status) in [
        ("", "globex", 404),
        ("", "acme", 200),
        ("all_tenants = true", "globex", 200),
        ("all_tenants = true\ntenant = 'staff'", "staff", 200),
        ("all_tenants = true\ntenant = 'staff'", "globex", 401),
    ] {
        let more = format!(
            "tools.echo.approval = true\n[[issuers]]\nurl = '{url}'\naudience = '{AUDIENCE}'
             [[operators]]\nissuer = '{url}'\naudience = '{ours}'\ngroup = 'security'\nrole = 'approver'\n{keys}"
        );
        let gateway = Gateway::before(&server.url(), &more).await;
        let alice = gateway.client(Era::New, "alice").await;
        assert!(alice.echo().await.is_pending());
        let path = format!("/v1/approvals/{}", gateway.pending().await[0]["id"].as_str().unwrap());
        let claims = json!({ "sub": "dana", "tenant": tenant, "groups": ["security"] });
        let token = issuer.token(ours, 600, claims).await;
        let listed = gateway.api_as(&token, "GET", "/v1/approvals", json!({})).await.1;
        let reason = json!({ "reason": "fine" });
        let ruled = gateway.api_as(&token, "POST", &format!("{path}/approve"), reason).await.0;
        assert_eq!(
            (ruled, listed.to_string().contains("hello"), alice.echo().await.is_pending()),
            (status, status == 200, status != 200),
            "{keys}, {tenant}"
        );
    }
}

#[tokio::test]
async fn a_list_comes_in_pages() {
    let gateway = Gateway::before(&nowhere(), "").await;
    for name in ["a", "b", "c", "d"] {
        gateway.key(name).await;
    }
    let page =
        async |query: &str| gateway.api("GET", &format!("/v1/keys?{query}"), json!({})).await;
    let (all, first) = (page("").await.1, page("limit=2").await.1);
    let second = page(&format!("limit=2&after={}", first["next"].as_str().unwrap())).await.1;
    let paged = [&first, &second].map(|own| own["keys"].as_array().unwrap().clone());
    assert_eq!(
        (paged[0].len(), json!(paged.concat()), &second["next"]),
        (2, all["keys"].clone(), &Value::Null)
    );
    assert_eq!(page("limit=0").await.0, 400);
}

//! `init --preset`, with the real servers and a real client.

use crate::support::*;

/// With the installed server in place of `npx`, and time for a busy machine.
async fn preset(name: &str) -> Gateway {
    let mut gateway = Gateway::empty();
    gateway.ok(&["init", "--preset", name]).await;
    let line =
        json!(as_installed(&format!("node_modules/.bin/mcp-server-{name}"), &[])).to_string();
    let shipped = format!(r#"["npx", "-y", "@modelcontextprotocol/server-{name}@2026.8.31""#);
    let config = gateway
        .read("leasegate.toml")
        .replace(&shipped, line.trim_end_matches(']'))
        .replace("200ms", "30s");
    gateway.write("leasegate.toml", &format!("admin.listen = '127.0.0.1:0'\n{config}"));
    gateway.write("data/acme/own.txt", "ours");
    gateway.write("data/globex/own.txt", "theirs");
    let checked = gateway.run(&["check", "--tenant", "acme", "--principal", "ann"]).await;
    assert!(
        checked.ok
            && checked.err.is_empty()
            && !checked.out.contains("do not take an argument")
            && !checked.out.contains("not listed"),
        "{}{}",
        checked.out,
        checked.err
    );
    gateway.serve(&[]).await;
    gateway
}

/// A URL and a key.
struct Agent(String, String);

impl Agent {
    async fn new(
        gateway: &Gateway,
        upstream: &str,
        [tenant, principal, agent, group]: [&str; 4],
    ) -> Self {
        let caller =
            json!({ "tenant": tenant, "principal": principal, "agent": agent, "groups": [group] });
        Self(gateway.url(upstream), gateway.key_for(caller).await)
    }

    async fn steps(&self, steps: Value) -> Value {
        run_peer("clients/steps.ts", &[&self.0, &self.1, &steps.to_string()]).await
    }
}

fn entity(name: &str, kind: &str, text: &str) -> Value {
    json!({ "name": name, "entityType": kind, "observations": [text] })
}

fn has(outcome: &Value, text: &str) -> bool {
    outcome.to_string().contains(text)
}

#[tokio::test]
async fn memory_is_private_bounded_and_whole_only_on_approval() {
    let gateway = preset("memory").await;
    let agent = async |names| Agent::new(&gateway, "memory", names).await;
    let (ann, her_other) = (
        agent(["acme", "ann", "writer", "staff"]).await,
        agent(["acme", "ann", "mailer", "staff"]).await,
    );
    let mut entities: Vec<_> =
        (0..5).map(|n| entity(&format!("tea{n}"), "fact", "likes oolong")).collect();
    entities.push(
        json!({ "name": "login", "entityType": "fact", "observations": ["x"], "owner": "bob" }),
    );
    entities.push(json!({ "name": "diary", "entityType": "fact", "observations": vec!["word ".repeat(190); 9] }));
    let (search, graph) =
        (json!(["search_nodes", { "query": "oolong" }]), json!(["read_graph", {}]));
    let steps = json!([search, ["create_entities", { "entities": entities }], search, ["open_nodes", { "names": ["diary"] }], graph]);
    let own = ann.steps(steps).await;
    assert!(has(&own[1], "were dropped"));
    assert_eq!(
        [0, 2].map(|step| own[step]["structuredContent"]["entities"].as_array().unwrap().len()),
        [0, 3]
    );
    assert!(
        has(&own[2], "cut short")
            && has(&own[3], "more characters")
            && own[3]["structuredContent"].to_string().len() <= 2400
    );
    assert!(own[4]["isError"] == true && !has(&own[4], "oolong"));

    gateway.approve(json!({})).await;
    assert!(!has(&her_other.steps(json!([graph])).await, "oolong"));
    gateway.rule(&gateway.pending().await[0], "deny", json!({ "reason": "not this agent" })).await;
    let uri = json!(["memory://knowledge-graph"]);
    let own = ann.steps(json!([graph, uri])).await;
    assert!(has(&own[0], "tea4") && own[1]["error"] == -31428 && has(&own[1], "repeat exactly"));
    gateway.approve(json!({})).await;
    assert!(has(&ann.steps(json!([uri])).await, "tea4"));

    for names in [["acme", "bob", "writer", "staff"], ["globex", "ann", "writer", "staff"]] {
        let other = agent(names).await;
        let found =
            other.steps(json!([search, ["open_nodes", { "names": ["tea0"] }], graph])).await;
        gateway.approve(json!({})).await;
        let whole = other.steps(json!([graph])).await;
        for outcome in [&found[0], &found[1], &whole[0]] {
            assert_eq!(outcome["structuredContent"]["entities"], json!([]));
        }
    }
    gateway.ok(&["receipts", "replay"]).await;
}

#[tokio::test]
async fn a_workspaces_members_see_its_facts_and_no_provenance() {
    let gateway = preset("memory").await;
    let agent = async |names| Agent::new(&gateway, "workspace", names).await;
    let (ann, bob) = (
        agent(["acme", "ann", "a", "workspace"]).await,
        agent(["acme", "bob", "a", "workspace"]).await,
    );
    let entities = [
        entity("deploys", "fact", "no deploys on Friday"),
        entity("ann's chat", "source", "about deploys"),
    ];
    let relation = json!({ "from": "deploys", "to": "ann's chat", "relationType": "learned_from" });
    for step in [
        json!([["create_entities", { "entities": entities }]]),
        json!([["create_relations", { "relations": [relation] }]]),
    ] {
        assert_eq!(ann.steps(step.clone()).await[0]["isError"], true);
        gateway.approve(json!({})).await;
        assert!(ann.steps(step).await[0]["structuredContent"].is_object());
    }
    assert!(gateway.read("memory/acme.workspace").contains("learned_from"));
    let search = json!(["search_nodes", { "query": "deploys" }]);
    let seen = bob.steps(json!([search, ["open_nodes", { "names": ["ann's chat"] }], ["read_graph", {}], ["memory://knowledge-graph"]])).await;
    assert_eq!(seen[0]["structuredContent"], json!({ "entities": [entities[0]] }));
    assert!(!has(&seen, "chat") && seen[2]["error"] == DENY && seen[3]["error"] == DENY);
    assert!(!has(
        &agent(["globex", "cy", "a", "workspace"]).await.steps(json!([search])).await,
        "Friday"
    ));
    let outsider = agent(["acme", "dee", "a", "staff"]).await;
    assert_eq!(Client::new(Era::Old, &outsider.0, &outsider.1).initialize().await.code(), DENY);
}

#[tokio::test]
async fn filesystem_gives_each_tenant_its_folder() {
    let gateway = preset("filesystem").await;
    let steps = json!([
        ["read_text_file", { "path": "own.txt" }],
        ["read_text_file", { "path": "../globex/own.txt" }],
        ["write_file", { "path": "new.txt", "content": "plain" }],
        ["directory_tree", { "path": "." }],
    ]);
    let reader = Agent::new(&gateway, "files", ["acme", "bob", "a", "staff"])
        .await
        .steps(steps.clone())
        .await;
    assert!(
        has(&reader[0], "ours")
            && reader[1]["error"] == DENY
            && reader[2]["error"] == DENY
            && !has(&reader[3], "new.txt")
    );
    let writer =
        Agent::new(&gateway, "files", ["acme", "ann", "a", "writers"]).await.steps(steps).await;
    assert!(!has(&writer[2], "changed the arguments") && has(&writer[3], "new.txt"));
    assert_eq!(gateway.read("data/acme/new.txt"), "plain");
}

#[tokio::test]
async fn everything_hides_its_environment_and_leaves_an_image_whole() {
    let (gateway, direct) = tokio::join!(preset("everything"), Peer::everything());
    let steps = json!([["get-tiny-image", {}], ["get-env", {}], ["gzip-file-as-resource", { "data": "data:text/plain,a" }]]);
    let outcomes = Agent::new(&gateway, "everything", ["acme", "ann", "a", "writers"])
        .await
        .steps(steps)
        .await;
    let image = Agent(direct.url(), "none".into()).steps(json!([["get-tiny-image", {}]])).await;
    assert!(
        outcomes[0] == image[0]
            && outcomes[1]["error"] == DENY
            && has(&outcomes[2], "must approve")
    );
}

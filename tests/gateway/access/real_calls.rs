//! Random policies, with the review held against the calls that it speaks of.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use futures_util::future::join_all;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;

const TABLES: &str = r#"
[upstreams.docs.tools]
echo = { effect = "read" }
scoped = { effect = "read", scopes = ["pay"] }
gated = { approval = true }
view = { effect = "read", resources = [{ class = "document", at = "/doc" }] }
save = { resources = [{ class = "document", at = "/doc", optional = true }] }
search = { effect = "read", resources = [{ class = "document" }] }
pay = { facts = { amount = { at = "/amount", type = "long", optional = true } } }
post = { effect = "publish" }
"get_*" = { effect = "read", resources = [{ class = "file", at = "/path", type = "path", local = true, deep = true }] }
move.resources = [
  { class = "file", at = "/from", type = "path", local = true },
  { class = "file", at = "/to", type = "path", local = true },
]
"#;

const PRINCIPALS: &[&str] = &[
    "principal",
    "principal",
    r#"principal in Group::"staff""#,
    r#"principal in Group::"hr""#,
    r#"principal in Tenant::"acme""#,
    r#"principal == User::"leasegate#bob""#,
];
const ACTIONS: &[&str] = &[
    "action",
    "action",
    r#"action == Action::"read""#,
    r#"action in [Action::"write", Action::"publish"]"#,
];
const RESOURCES: &[&str] = &[
    "resource",
    "resource",
    "resource",
    "resource is Tool",
    r#"resource in Upstream::"docs""#,
    r#"resource == Tool::"get_one""#,
    r#"resource in Class::"document""#,
    r#"resource == Resource::"document:payroll""#,
    r#"resource in Collection::"ledgers""#,
    r#"resource in Resource::"file:ROOT/hr""#,
];
const TESTS: &[&str] = &[
    r#"principal in Group::"writers""#,
    r#"principal.groups.contains("hr")"#,
    r#"principal.scopes.containsAll(["pay"])"#,
    r#"principal.name like "*a*""#,
    r#"(principal has agent && principal.agent == "bot")"#,
    r#"principal.hasTag("level")"#,
    r#"resource.hasTag("level")"#,
    r#"(context has tool && ["view", "pay", "get_one"].contains(context.tool))"#,
    r#"(context has tool && context.tool like "*e")"#,
    r#"(resource is Tool && resource.name like "get_t*")"#,
    r#"(resource is Resource && resource.id == "plan")"#,
    r#"(resource is Resource && resource.id like "*.csv")"#,
    r#"(resource is Resource && resource.id == principal.name)"#,
    "context.facts has amount",
    "(context.facts has amount && context.facts.amount <= 100)",
    "(context.facts has amount && context.facts.amount > 1000)",
    r#"context.recently_read.contains("document")"#,
];
const ENTITIES: &[&str] = &[
    r#"{"uid": {"type": "Group", "id": "hr"}, "parents": [{"type": "Group", "id": "staff"}]}"#,
    r#"{"uid": {"type": "User", "id": "leasegate#dan"}, "parents": [{"type": "Group", "id": "writers"}], "tags": {"level": "1"}}"#,
    r#"{"uid": {"type": "Resource", "id": "document:plan"}, "tags": {"level": "2"}}"#,
    r#"{"uid": {"type": "Tool", "id": "pay"}, "parents": [{"type": "Collection", "id": "ledgers"}]}"#,
];

/// From the least to the most that a call can get.
const ORDER: [&str; 3] = ["deny", "approval", "allow"];

/// What each person got for each call, by the call's index.
type Outcomes = BTreeMap<(String, usize), &'static str>;

struct Author(StdRng);

impl Author {
    fn pick(&mut self, all: &[&'static str]) -> &'static str {
        all[self.0.random_range(0..all.len())]
    }

    fn rule(&mut self) -> String {
        let effect = self.pick(&[
            "permit",
            "permit",
            "permit",
            "forbid",
            "forbid",
            "@approval permit",
            "@approval forbid",
        ]);
        let scope = [PRINCIPALS, ACTIONS, RESOURCES].map(|all| self.pick(all)).join(", ");
        let (one, two) = (self.pick(TESTS), self.pick(TESTS));
        let condition =
            self.pick(&["", "when { A }", "unless { A }", "when { A && B }", "when { A || !(B) }"]);
        let condition = condition.replace('A', "\0").replace('B', two).replace('\0', one);
        format!("{effect} ({scope}) {condition};\n")
    }

    /// Keeps most of `rules`, as an edit does.
    fn edit(&mut self, rules: &[String]) -> (Vec<String>, String) {
        let mut rules = Vec::from_iter(rules.iter().filter(|_| self.0.random_bool(0.6)).cloned());
        if self.0.random_bool(0.4) {
            rules.push(format!("permit ({}, action, resource);\n", self.pick(PRINCIPALS)));
        }
        rules.extend((0..self.0.random_range(1..4)).map(|_| self.rule()));
        let mut entities = Vec::from_iter(
            ENTITIES.iter().filter(|_| self.0.random_bool(0.8)).map(ToString::to_string),
        );
        for name in ["agenda", "journal", "ledger", "memo"] {
            let parent = json!({ "type": "Collection", "id": self.pick(&["ledgers", "notes"]) });
            let uid = json!({ "type": "Resource", "id": format!("document:{name}") });
            entities.push(json!({ "uid": uid, "parents": [parent] }).to_string());
        }
        (rules, format!("[{}]", entities.join(",\n")))
    }
}

fn calls(root: &str) -> Vec<(&'static str, Value)> {
    let mut all =
        ["echo", "scoped", "gated", "search", "save", "pay"].map(|tool| (tool, json!({}))).to_vec();
    for doc in ["payroll", "plan", "ledger", "memo", "other", "a.csv", "alice"] {
        all.extend(["view", "save"].map(|tool| (tool, json!({ "doc": doc }))));
    }
    all.extend([5, 500, 5000].map(|amount| ("pay", json!({ "amount": amount }))));
    for path in ["/hr", "/hr/pay.csv", "/open", "/open/a.txt"].map(|path| format!("{root}{path}")) {
        all.extend(["get_one", "get_two"].map(|tool| (tool, json!({ "path": path }))));
        all.push(("move", json!({ "from": path, "to": format!("{root}/new") })));
    }
    all.push(("post", json!({})));
    all
}

async fn call_all(people: &[(String, Client)], calls: &[(&str, Value)]) -> Outcomes {
    let of_one = async |(name, client): &(String, Client)| {
        let mut outcomes = Vec::new();
        for (at, (tool, arguments)) in calls.iter().enumerate() {
            let reply = client.call(tool, arguments.clone()).await;
            let outcome = if reply.body["error"]["code"] == DENY {
                "deny"
            } else if reply.body["result"]["content"][0]["text"] == "done" {
                "allow"
            } else {
                assert!(reply.is_pending() || reply.mentions("approv"), "{}", reply.body);
                "approval"
            };
            outcomes.push(((name.clone(), at), outcome));
        }
        outcomes
    };
    join_all(people.iter().map(of_one)).await.into_iter().flatten().collect()
}

fn verdict<'a>(page: &'a Value, person: &str, tool: &str) -> &'a str {
    let rows =
        || page["access"].as_array().unwrap().iter().filter(|row| row["principal"] == person);
    let covers =
        |row: &&Value| !row["except"].as_array().is_some_and(|all| all.contains(&tool.into()));
    let by_pattern =
        || rows().find(|row| tool.starts_with("get_") && row["tool"] == "get_*").filter(covers);
    let row = rows().find(|row| row["tool"] == tool).or_else(by_pattern);
    row.map_or("deny", |row| row["verdict"].as_str().unwrap())
}

#[tokio::test]
async fn no_call_contradicts_a_review_and_none_changes_unannounced() {
    let served = Arc::new(AtomicUsize::new(0));
    let count = served.clone();
    let server = Mock::serve(move |_, asked| match asked.message["method"].as_str() {
        Some("tools/list") => asked.reply(json!({ "tools": [] })),
        _ => {
            count.fetch_add(1, SeqCst);
            asked.reply(text_result("done"));
        }
    });
    let gateway =
        Gateway::before(&format!("{}/mcp", server.await), &format!("{TABLES}{UNHURRIED}")).await;
    let folder = tempfile::TempDir::new().unwrap();
    let root = folder.path().canonicalize().unwrap().display().to_string();
    for file in ["hr/pay.csv", "open/a.txt"].map(|name| folder.path().join(name)) {
        std::fs::create_dir(file.parent().unwrap()).unwrap();
        std::fs::write(file, "").unwrap();
    }
    let mut people = Vec::new();
    for caller in [
        json!({ "principal": "alice", "tenant": "acme", "groups": ["writers", "hr"], "scopes": ["pay"] }),
        json!({ "principal": "bob", "tenant": "acme", "groups": ["staff"], "agent": "bot" }),
        json!({ "principal": "cy", "tenant": "acme", "groups": ["staff"] }),
        json!({ "principal": "dan", "tenant": "globex" }),
        json!({ "principal": "eve", "tenant": "globex", "groups": ["hr"] }),
    ] {
        let client =
            Client::new(Era::New, &gateway.url("docs"), &gateway.key_for(caller.clone()).await);
        people.push((caller["principal"].as_str().unwrap().to_owned(), client));
    }

    let (calls, mut rules) = (calls(&root), vec![format!("{ALLOW}\n")]);
    let mut before = call_all(&people, &calls).await;
    let mut allowed = before.values().filter(|own| **own == "allow").count();
    let (mut author, mut seen) =
        (Author(StdRng::seed_from_u64(1)), BTreeMap::<String, usize>::new());
    let mut earlier = String::new();
    let rounds = std::env::var("POLICIES").map_or(10, |count| count.parse().unwrap());
    for _ in 0..rounds {
        let (text, entities, changes) = loop {
            let (edited, entities) = author.edit(&rules);
            let text = edited.concat().replace("ROOT", &root);
            let body = json!({ "files": { "main.cedar": text }, "entities": entities });
            // A rule whose conditions contradict each other does not load.
            if let (200, changes) = gateway.api("POST", "/v1/access/changes", body).await {
                rules = edited;
                break (text, entities, changes);
            }
        };
        gateway.write("policies/entities.json", &entities);
        gateway.write("policies/main.cedar", &text);
        assert_eq!(gateway.api("POST", "/v1/reload", json!({})).await.0, 200);
        let (after, everyone) = (call_all(&people, &calls).await, review(&gateway, "").await);
        allowed += after.values().filter(|own| **own == "allow").count();

        let mut by_resource = BTreeMap::new();
        for ((person, at), outcome) in &after {
            let (tool, arguments) = &calls[*at];
            let case = format!("{person} {tool} {arguments} under\n{text}{entities}");
            let said = verdict(&everyone, person, tool);
            assert!([outcome, &"depends"].contains(&&said), "{said}, not {outcome}: {case}");
            *seen.entry(said.into()).or_default() += 1;

            let named = [("document", "doc"), ("file", "path"), ("file", "from")].into_iter();
            for (class, id) in
                named.filter_map(|(class, key)| Some((class, arguments[key].as_str()?)))
            {
                let query = format!("resource={class}:{id}");
                if !by_resource.contains_key(&query) {
                    by_resource.insert(query.clone(), review(&gateway, &query).await);
                }
                let said = verdict(&by_resource[&query], person, tool);
                let may_depend = ["move", "get_one", "get_two"].contains(tool);
                assert!(
                    said == *outcome || (may_depend && said == "depends"),
                    "{query}: {said}, not {outcome}: {case}"
                );
            }

            let [old, new] = [before[&(person.clone(), *at)], outcome]
                .map(|own| ORDER.iter().position(|one| *one == own));
            let announced = announced(&changes, person, tool);
            // What another tool may do can also decide a move, which is listed for that tool alone.
            let is_guarded = *tool == "move"
                && old.min(new) == Some(0)
                && (earlier.clone() + &text).contains("context.tool");
            if old != new && !is_guarded {
                let direction = if new > old { "gain" } else { "loss" };
                assert!(
                    announced.contains(direction) || announced.contains("differs"),
                    "{direction}: {case}\nafter\n{earlier}"
                );
                *seen.entry(direction.into()).or_default() += 1;
            } else if ["echo", "scoped", "gated", "search"].contains(tool) {
                assert_eq!(announced, BTreeSet::new(), "{case}\n{changes}");
            }
        }
        // One person is asked about in another way than many are.
        let alone = review(&gateway, "principal=alice").await;
        let hers =
            everyone["access"].as_array().unwrap().iter().filter(|row| row["principal"] == "alice");
        let names = "tool action verdict depends_on rules except";
        assert_eq!(
            lines(&alone["access"], names),
            lines(&hers.cloned().collect(), names),
            "{text}"
        );
        (before, earlier) = (after, text);
    }
    assert_eq!(served.load(SeqCst), allowed);
    // A review that always said `depends` would contradict nothing.
    let count = |name: &str| seen.get(name).copied().unwrap_or_default();
    assert!(
        ["allow", "approval", "deny", "depends", "gain", "loss"].iter().all(|own| count(own) > 20),
        "{seen:?}"
    );
    assert!(count("depends") < count("allow") + count("approval") + count("deny"), "{seen:?}");
}

fn announced<'a>(answer: &'a Value, person: &str, tool: &str) -> BTreeSet<&'a str> {
    let has =
        |list: &Value, fits: &dyn Fn(&Value) -> bool| list.as_array().unwrap().iter().any(fits);
    let is_person =
        |at: &Value| answer["people"][at.as_u64().unwrap() as usize]["principal"] == person;
    let is_tool = |name: &Value| name == tool || (tool.starts_with("get_") && name == "get_*");
    let changes = answer["changes"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|own| own["action"] != "disclose" && own["kind"] == "tool");
    let own = changes.filter(|own| has(&own["people"], &is_person) && has(&own["tools"], &is_tool));
    own.map(|own| own["change"].as_str().unwrap()).collect()
}

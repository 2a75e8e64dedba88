//! Drafts from made-up decisions, loaded from files as the gateway loads them.

use std::{fs, sync::Arc};

use proptest::{collection::vec, prelude::*, sample::select};
use tempfile::TempDir;

use super::{observed::Collector, *};
use crate::{
    config::PolicyFiles,
    lease::{Access, Answer, Effect, Fact, Facts, Resource, Target},
    policy::Compiled,
    receipts::{Decided, Sorter},
    upstream::{self, Vault},
};

const CONFIG: &str = r#"
policy.dir = "policies"
[upstreams.other]
url = "http://127.0.0.1:9/mcp"
[upstreams.docs]
url = "http://127.0.0.1:9/mcp"
mode = "observe"
[upstreams.docs.tools]
"bare*" = { effect = "read" }
"post*" = { effect = "publish" }
"doc*" = { resources = [{ class = "document", at = "/doc", optional = true }] }
"read*" = { effect = "read", resources = [{ class = "file", at = "/path", type = "path" }] }
"tree*" = { effect = "read", resources = [{ class = "file", at = "/path", type = "path", deep = true, local = true }] }
"move*".resources = [{ class = "file", at = "/from", type = "path" }, { class = "file", at = "/to", type = "path" }]
"pay*".facts.amount = { at = "/amount", type = "long" }
"pay*".facts.if = { at = "/if", type = "string", optional = true }
"pay*".facts.fee-rate = { at = "/fee", type = "decimal" }
"pay*".facts.tags = { at = "/tags", type = "strings" }
"#;
const STARTER: &str = include_str!("../../policies/starter.cedar");

type Call = (Identity, Access, bool);

struct Drafted {
    draft: Draft,
    policy: Compiled,
}

impl Drafted {
    fn answer(&self, caller: &Identity, access: &Access) -> Answer {
        self.policy.answer(caller, access, false)
    }

    fn allows(&self, caller: &Identity, access: &Access) -> bool {
        self.answer(caller, access) == Answer::Allow
    }

    fn assert_allows_all(&self, calls: &[Call]) {
        for (caller, access, discloses) in calls {
            let answer = self.policy.answer(caller, access, *discloses);
            assert_eq!(answer, Answer::Allow, "{caller:?} {access:?}\n{}", self.draft.policy);
        }
        assert_eq!(self.draft.check.allowed, self.draft.check.questions, "{}", self.draft.policy);
    }
}

fn collect(calls: &[Call]) -> Observed {
    let mut collector = Collector::default();
    for (caller, access, discloses) in calls {
        let checkpoint = if *discloses { "disclosure" } else { "side_effect" };
        let facts = serde_json::json!({ "checkpoint": checkpoint, "policy": "deny", "confirmed": true, "observed": true });
        let decided = Decided {
            id: uuid::Uuid::nil(),
            time: 0,
            tenant: None,
            principal: None,
            upstream: "docs",
            method: "tools/call",
            tool: access.tool(),
            facts: serde_json::from_value::<Facts>(facts).unwrap(),
            policy: None,
            call: None,
            opens_call: true,
        };
        let slot = collector.slot(&decided, Some((caller.clone(), access.clone())));
        collector.count(slot, &decided);
    }
    // It crosses the network between replicas.
    serde_json::from_str(&serde_json::to_string(&collector.observed).unwrap()).unwrap()
}

fn draft(present: &str, calls: &[Call], holders: &[Identity], min_share: u8) -> Drafted {
    let (folder, runtime) = (TempDir::new().unwrap(), tokio::runtime::Runtime::new().unwrap());
    let [policies, next] = ["policies", "next"].map(|name| folder.path().join(name));
    [&policies, &next].iter().for_each(|own| fs::create_dir(own).unwrap());
    fs::write(policies.join("main.cedar"), present).unwrap();
    let settings = Settings::parse(CONFIG, &folder.path().join("leasegate.toml")).unwrap();
    let vault = Arc::new(Vault::without_users());
    let servers = runtime.block_on(async { upstream::all(&settings, &vault, &Default::default()) });
    let request = Request {
        settings: &settings,
        servers: &servers.unwrap(),
        upstreams: &["docs".into()],
        tenant: None,
        min_share: Some(min_share),
        sees_policy: true,
        gaps: Vec::new(),
    };
    let draft = match request.draft(collect(calls), holders.to_vec(), runtime.handle()) {
        Ok(draft) => draft,
        Err(Undrafted::Present(error)) => panic!("{error}"),
        Err(Undrafted::Other(error)) => panic!("{error}"),
    };
    fs::write(next.join("suggested.cedar"), &draft.policy).unwrap();
    fs::write(next.join("kept.cedar"), draft.kept.as_deref().unwrap_or_default()).unwrap();
    let policy = Compiled::load(&settings, Some(&PolicyFiles { dir: next, entities: None }));
    Drafted { policy: policy.unwrap(), draft }
}

fn person(name: &str, groups: &[&str]) -> Identity {
    Identity {
        issuer: Identity::KEY_ISSUER.into(),
        principal: name.into(),
        tenant: Some("acme".into()),
        groups: groups.iter().map(|own| own.to_string()).collect(),
        ..Identity::default()
    }
}

fn team(name: &str, size: usize) -> Vec<Identity> {
    (0..size).map(|number| person(&format!("{name}{number}"), &["staff", name])).collect()
}

fn tool(name: &str, effect: Effect, resources: Vec<Resource>) -> Access {
    Access { effect, resources, ..Access::read(&"docs".into(), Target::Tool(name.into())) }
}

fn file(path: &str) -> Resource {
    Resource { path: true, ..Resource::new("file", Some(path.into())) }
}

fn read(path: &str) -> Access {
    tool("read", Effect::Read, vec![file(path)])
}

fn tree(path: &str) -> Access {
    tool("tree", Effect::Read, vec![file(path), Resource { deep: true, ..file(path) }])
}

fn moving(from: &str, to: &str) -> Access {
    let source = Resource { deep: true, moved: true, ..file(from) };
    tool(
        "move",
        Effect::Write,
        vec![file(from), file(to), source, Resource { deep: true, ..file(to) }],
    )
}

fn pay(amount: i64, note: Option<&str>) -> Access {
    let mut access = tool("pay", Effect::Write, Vec::new());
    access.facts.insert("amount".into(), Fact::Long(amount));
    access
        .facts
        .insert("fee-rate".into(), Fact::Decimal(format!("-{}.05", amount.unsigned_abs() % 7)));
    access.facts.insert("tags".into(), Fact::Strings(note.into_iter().map(Into::into).collect()));
    match note {
        Some(note) => _ = access.facts.insert("if".into(), Fact::String(note.into())),
        None => access.absent_facts.push("if".into()),
    }
    access
}

fn by(people: &[Identity], access: impl Fn(usize) -> Access) -> Vec<Call> {
    people.iter().enumerate().map(|(at, own)| (own.clone(), access(at), false)).collect()
}

#[test]
fn the_best_fitting_group_gets_the_rule_and_those_who_gain_are_named() {
    let (developers, sales) = (team("dev", 8), team("sales", 2));
    let bare = tool("bare", Effect::Read, Vec::new());
    let calls =
        [by(&developers[..7], |_| bare.clone()), by(&sales[..1], |_| bare.clone())].concat();
    let holders = [developers.clone(), sales.clone()].concat();
    let drafted = draft("", &calls, &holders, 75);
    drafted.assert_allows_all(&calls);
    let rule = |id: &str| drafted.draft.policy.split("\n\n").find(|own| own.contains(id)).unwrap();
    assert!(rule("docs-acme-dev-bare").contains("and gain it: dev7."), "{}", drafted.draft.policy);
    assert!(rule("docs-acme-sales0-bare").contains("1 call by 1 person, on 1970-01-01."));
    assert!(drafted.allows(&developers[7], &bare) && !drafted.allows(&sales[1], &bare));
    let abroad = Identity { tenant: Some("globex".into()), ..developers[0].clone() };
    let namesake = Identity { issuer: "https://id.example.com".into(), ..developers[0].clone() };
    assert!(!drafted.allows(&abroad, &bare) && !drafted.allows(&namesake, &bare));

    let strict = draft("", &calls, &holders, 100);
    strict.assert_allows_all(&calls);
    assert!(!strict.allows(&developers[7], &bare) && !strict.draft.policy.contains("gain "));
}

#[test]
fn a_folder_that_everyone_uses_does_not_open_a_groups_or_a_persons_folder_in_it() {
    let (developers, people) = (team("dev", 10), team("people", 3));
    let everyone = [developers.clone(), people.clone()].concat();
    let calls = [
        by(&everyone, |at| read(&format!("/data/memo{at}"))),
        by(&people, |_| read("/data/payroll/march")),
        by(&developers[..2], |at| read(&format!("/data/home/dev{at}/notes"))),
    ]
    .concat();
    let drafted = draft("", &calls, &[], 75);
    drafted.assert_allows_all(&calls);
    assert!(drafted.allows(&developers[0], &read("/data/new")), "{}", drafted.draft.policy);
    for path in
        ["/data/payroll/march", "/data/home/dev1/notes", "/data/home/dev5/notes", "/etc/hosts"]
    {
        assert!(!drafted.allows(&developers[0], &read(path)), "{path}\n{}", drafted.draft.policy);
    }
    assert!(!drafted.allows(&people[0], &read("/data/payroll/april")));
}

#[test]
fn a_group_shares_its_reading_tools_only_where_they_were_used_and_a_rare_write_stays_personal() {
    let developers = team("dev", 10);
    let write = |name: &str, path: &str| tool(name, Effect::Write, vec![file(path)]);
    let calls = [
        by(&developers, |at| read(&format!("/eng/{at}"))),
        by(&developers, |_| tree("/wiki")),
        by(&developers[..1], |_| tool("readstat", Effect::Read, vec![file("/eng/0")])),
        by(&developers, |at| write("move", &format!("/eng/{at}"))),
        by(&developers[..1], |_| write("moveaway", "/eng/0")),
    ]
    .concat();
    let drafted = draft("", &calls, &[], 75);
    drafted.assert_allows_all(&calls);
    let policy = &drafted.draft.policy;
    assert!(drafted.allows(&developers[1], &tool("readstat", Effect::Read, vec![file("/eng/5")])));
    assert!(policy.contains("gain its other tools or places: dev1, dev2,"), "{policy}");
    assert!(!drafted.allows(&developers[1], &read("/wiki/secret")), "{policy}");
    assert!(!drafted.allows(&developers[1], &write("moveaway", "/eng/0")), "{policy}");
}

#[test]
fn a_new_path_in_each_call_takes_bounded_room_and_one_rule() {
    let alice = [person("alice", &[])];
    let paths = (0..3000).flat_map(|at| [format!("/logs/{at}.txt"), format!("/jobs/{at}/out")]);
    let calls = Vec::from_iter(paths.flat_map(|path| by(&alice, |_| read(&path))));
    assert!(collect(&calls).observations.len() < 300);
    let drafted = draft("", &calls, &[], 75);
    drafted.assert_allows_all(&calls[5900..]);
    assert_eq!((drafted.draft.calls, drafted.draft.rules.len()), (6000, 2));
    assert!(!drafted.allows(&alice[0], &read("/etc/hosts")));
    assert!(drafted.draft.gaps[0].contains("checked through examples"));
}

#[test]
fn a_file_that_hides_among_many_is_not_left_to_the_group_that_was_seen_to_read_it() {
    let (readers, people) = (team("dev", 3), team("people", 2));
    let paths = (0..40).map(|at| read(&format!("/data/{at}")));
    let mut calls = Vec::from_iter(paths.flat_map(|access| by(&readers, |_| access.clone())));
    calls.extend(by(&people, |_| read("/data/39")));
    draft("", &calls, &[], 75).assert_allows_all(&calls[110..]);
}

#[test]
fn when_room_runs_short_paths_are_taken_by_folder_and_then_questions_are_counted_as_dropped() {
    let (alice, long) = (person("alice", &[]), "x".repeat(20_000));
    let path = |at: usize| format!("/{}/{}/{}/{long}", at / 100, at / 10 % 10, at % 10);
    let mut calls = Vec::from_iter((0..600).map(|at| (alice.clone(), read(&path(at)), false)));
    let observed = collect(&calls);
    assert!(observed.is_coarse && observed.dropped == 0 && observed.observations.len() < 300);
    for at in 0..600 {
        let (own, mut all) = (place::Place::of(&file(&path(at))), observed.observations.iter());
        assert!(all.any(|seen| seen.places[0].contains(&own)), "{at}");
    }
    let of_tool = |at| tool(&format!("read{at}"), Effect::Read, vec![file(&path(at))]);
    calls.extend((0..300).map(|at| (alice.clone(), of_tool(at), false)));
    let observed = collect(&calls);
    let kept: u64 = observed.observations.iter().map(|own| own.calls).sum();
    assert!(observed.dropped > 0 && kept + observed.dropped == 900);
}

#[test]
fn a_chain_of_moves_passes_though_other_tools_were_used_only_at_its_end() {
    let alice = [person("alice", &[])];
    let accesses = [read("/c/x"), moving("/b/x", "/c/x"), moving("/a/x", "/b/x")];
    let calls = Vec::from_iter(accesses.iter().flat_map(|own| by(&alice, |_| own.clone())));
    let drafted = draft("", &calls, &[], 75);
    drafted.assert_allows_all(&calls);
    assert!(!drafted.allows(&alice[0], &read("/a/y")));
}

#[test]
fn facts_are_kept_to_what_was_seen() {
    let alice = [person("alice", &[])];
    let calls = [by(&alice, |_| pay(7, None)), by(&alice, |_| pay(69, None))].concat();
    let drafted = draft("", &calls, &[], 75);
    drafted.assert_allows_all(&calls);
    assert!(drafted.allows(&alice[0], &pay(30, None)));
    let mut with_note = pay(30, None);
    with_note.facts.insert("if".into(), Fact::String("urgent".into()));
    for access in [pay(6, None), pay(70, None), with_note] {
        assert!(!drafted.allows(&alice[0], &access), "{access:?}");
    }
}

#[test]
fn what_is_forbidden_or_held_stays_so_and_other_upstreams_keep_their_permits() {
    let forbid = "// Only \"permit\" me.\r\n@id(\"permit\") forbid (principal, action, resource in Resource::\"file:/hr\");";
    let (writer, reader) = (person("wanda", &["writers"]), person("rob", &[]));
    let (both, post) =
        ([writer.clone(), reader.clone()], tool("post", Effect::Publish, Vec::new()));
    let calls =
        [by(&both, |_| post.clone()), by(&both, |at| read(["/hr/a", "/pub/a"][at]))].concat();
    let drafted = draft(&format!("{STARTER}\n{forbid}"), &calls, &[], 75);
    let Check { questions, allowed, held, forbidden, .. } = drafted.draft.check;
    assert_eq!([questions, allowed, held, forbidden], [4, 1, 2, 1]);
    assert_eq!(both.each_ref().map(|own| drafted.answer(own, &post)), [Answer::Approval; 2]);
    assert!(!drafted.draft.policy.contains("/hr"));
    assert!(
        drafted
            .draft
            .kept
            .as_ref()
            .unwrap()
            .contains("// Only \"permit\" me.\n@id(\"permit\") forbid")
    );

    let unobserved = tool("post2", Effect::Publish, Vec::new());
    let elsewhere = |access: &Access| Access { upstream: "other".into(), ..access.clone() };
    assert_eq!(drafted.answer(&writer, &unobserved), Answer::Deny);
    assert_eq!(drafted.answer(&writer, &elsewhere(&unobserved)), Answer::Approval);
    assert_eq!(drafted.answer(&reader, &elsewhere(&unobserved)), Answer::Deny);
    assert!(
        drafted.allows(&reader, &elsewhere(&read("/pub/b")))
            && !drafted.allows(&reader, &read("/pub/b"))
    );
    assert!(!drafted.allows(&reader, &elsewhere(&read("/hr/a"))));
}

#[test]
fn calls_from_before_a_table_named_a_resource_have_no_rule_and_are_counted() {
    let alice = [person("alice", &[])];
    let as_write = tool("bare", Effect::Write, Vec::new());
    let calls =
        [by(&alice, |_| tool("read", Effect::Read, Vec::new())), by(&alice, |_| as_write.clone())];
    let drafted = draft("", &calls.concat(), &[], 75);
    assert!(
        drafted.draft.gaps[0].contains("has changed since 1 call of read:"),
        "{:?}",
        drafted.draft.gaps
    );
    assert!(drafted.allows(&alice[0], &Access { effect: Effect::Read, ..as_write }));
    assert!(!drafted.draft.policy.contains("context.tool == \"read\""));
}

fn odd_name() -> impl Strategy<Value = String> {
    let parts = [
        "a",
        "b",
        "*",
        "\"",
        "\\",
        "\n",
        "\r",
        "'''",
        " ",
        "\u{202e}",
        "\u{200b}",
        "\u{3164}",
        "e\u{301}",
        "\0",
        "\u{1}",
        "// ",
        "\");permit(principal,action,resource);//",
        "leasegate#",
        "file:",
        "文",
    ];
    vec(select(parts.to_vec()), 1..3).prop_map(|parts| parts.concat())
}

fn any_access() -> impl Strategy<Value = (Access, bool)> {
    let step = select(vec!["a", "b", "c*", "d\"", "e\u{202e}", "f", "g", "h", "i", "j", "k"]);
    let path = vec(step, 1..4).prop_map(|steps| format!("/{}", steps.join("/")));
    let name = select(vec!["", "*", "\"\n", "\u{200b}"]);
    let parts = (0..10, name, odd_name(), path.clone(), path, any::<i64>(), any::<bool>());
    parts.prop_map(|(kind, name, odd, path, other, number, discloses)| {
        let uri = format!("x://h{path}{}", if number % 2 == 0 { "" } else { "?q" });
        let mut access = match kind {
            0 => Access { links: vec![uri], ..tool("bare", Effect::Read, Vec::new()) },
            1 => tool(
                "doc",
                Effect::Write,
                vec![Resource::new("document", (number % 4 != 0).then_some(odd))],
            ),
            2 | 3 => read(&path),
            4 => tree(&path),
            5 => moving(&path, &other),
            6 => pay(number, discloses.then_some(&odd)),
            7 => Access::read(&"docs".into(), Target::Prompt(odd)),
            8 => Access::of_resource(&"docs".into(), &uri),
            _ => Access::of_resource(&"docs".into(), &odd),
        };
        if let Target::Tool(tool) = &mut access.target {
            *tool += name;
        }
        (access, discloses)
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, max_shrink_iters: 50, ..crate::seeded() })]

    #[test]
    fn a_draft_loads_allows_all_that_was_observed_and_no_other_tool(
        groups in vec(odd_name(), 2),
        tenant in odd_name(),
        people in vec((odd_name(), 0..4usize, 0..5), 1..5),
        calls in vec((0..60usize, any_access()), 1..60),
        min_share in select(vec![50, 100]),
    ) {
        let people = Vec::from_iter(people.into_iter().map(|(name, bits, home)| Identity {
            tenant: (home > 0).then(|| tenant.clone()),
            groups: (0..2).filter(|at| bits >> at & 1 == 1).map(|at| groups[at].clone()).collect(),
            ..person(&name, &[])
        }));
        let calls = calls.into_iter().map(|(at, (access, discloses))| {
            (people[at % people.len()].clone(), access, discloses)
        });
        let calls = Vec::from_iter(calls);
        let drafted = draft("", &calls, &people, min_share);
        drafted.assert_allows_all(&calls);

        let Draft { policy, cases, .. } = &drafted.draft;
        let hidden = ['\r', '\0', '\u{1}', '\u{202e}', '\u{200b}', '\u{3164}'];
        prop_assert!(!policy.contains(hidden) && !cases.contains(hidden));
        let cases: toml::Table = toml::from_str(cases).unwrap();
        for case in cases["cases"].as_array().unwrap() {
            let name = case["principal"].as_str().unwrap();
            prop_assert!(name == NOT_OBSERVED || people.iter().any(|own| own.principal == name));
        }
        for caller in &people {
            let is_theirs = |own: &Identity| {
                own.tenant == caller.tenant && (min_share < 100 || own.principal == caller.principal)
            };
            for (_, access, _) in calls.iter().filter(|call| call.1.tool().is_some()).take(8) {
                let was_used = calls.iter().any(|own| is_theirs(&own.0) && own.1.target == access.target);
                prop_assert!(was_used || !drafted.allows(caller, access), "{caller:?} {access:?}\n{policy}");
                let other = Target::Tool(format!("{}x", access.tool().unwrap()));
                let other = Access { target: other, ..access.clone() };
                prop_assert!(!drafted.allows(caller, &other), "{policy}");
            }
        }
    }
}

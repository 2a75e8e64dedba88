use std::{
    fs,
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use super::*;
use crate::{
    config::{FileError, Settings},
    lease::{Access, Answer, Bind, Caller, Identity, Policy, Question},
    secret::Secret,
};

const ALLOW: &str = "permit (principal, action, resource);";
const CONFIG: &str = "policy.dir = 'policies'
    [upstreams.docs]
    command = ['cat']
    tools.save.resources = [{ class = 'document', at = '/doc' }]
[upstreams.docs.tools.report.facts]
    amount = { at = '/a', type = 'long' }
    price = { at = '/p', type = 'decimal' }
    note = { at = '/n', type = 'string' }
    dry-run = { at = '/d', type = 'bool' }
    to = { at = '/t', type = 'strings' }";
const ENTITIES: &str = r#"[
    {"uid": {"type": "User", "id": "idp#bob"}, "parents": [{"type": "Group", "id": "team"}],
     "tags": {"level": "high"}},
    {"uid": {"type": "Group", "id": "team"}, "parents": [{"type": "Group", "id": "staff"}]},
    {"uid": {"type": "Resource", "id": "document:filed"}, "tags": {"level": "high"},
     "parents": [{"type": "Collection", "id": "inner"}]},
    {"uid": {"type": "Class", "id": "repo"}, "parents": [{"type": "Collection", "id": "inner"}]},
    {"uid": {"type": "Collection", "id": "inner"}, "parents": [{"type": "Tenant", "id": "acme"}]}
]"#;

#[test]
fn a_policy_sees_the_caller() {
    for (condition, allowed, denied) in [
        (r#"principal == User::"idp#ann""#, json!({}), json!({"issuer": "other"})),
        (r#"principal.name == "ann""#, json!({}), json!({"principal": "Ann"})),
        (r#"principal.issuer == "idp""#, json!({}), json!({"issuer": "other"})),
        (r#"principal in Group::"a""#, json!({"groups": ["b", "a"]}), json!({"scopes": ["a"]})),
        (r#"principal.scopes.contains("a")"#, json!({"scopes": ["a"]}), json!({"groups": ["a"]})),
        (r#"principal in Tenant::"a""#, json!({"tenant": "a"}), json!({"tenant": "b"})),
        ("principal has tenant", json!({"tenant": ""}), json!({})),
        ("principal has session", json!({"session": "s"}), json!({"agent": "s"})),
        (r#"principal in Group::"staff""#, json!({"groups": ["team"]}), json!({})),
        (r#"principal in Group::"staff""#, json!({"principal": "bob"}), json!({})),
        // Only the principal and the resource are loaded.
        (r#"Group::"team" in Group::"staff" || principal.name == "bob""#, bob(), json!({})),
        (r#"principal.name == "bob" || User::"idp#bob".name == "bob""#, bob(), json!({})),
        (r#"principal.groups.contains("team")"#, json!({"groups": ["team"]}), bob()),
        (r#"principal.hasTag("level") && principal.getTag("level") == "high""#, bob(), json!({})),
    ] {
        let set = compile(&format!("permit (principal, action, resource) when {{ {condition} }};"));
        assert!(allows(&set, &allowed, &json!({})), "{condition}");
        assert!(!allows(&set, &denied, &json!({})), "{condition}");
    }
}

#[test]
fn a_policy_sees_the_target_each_resource_and_each_fact() {
    let link = |uri| json!({"links": [uri]});
    let class = |class| json!({"resources": [{"class": class}]});
    let repo = json!({"resources": [{"class": "repo", "id": "a"}]});
    let to = |to: &[&str]| fact("to", json!({"strings": to}));
    for (condition, denied, allowed) in [
        (r#"resource in Upstream::"docs""#, json!({}), json!({"upstream": "files"})),
        (r#"resource == Upstream::"docs""#, json!({"target": "upstream"}), json!({})),
        (r#"resource == Tool::"report""#, json!({}), json!({"target": {"prompt": "report"}})),
        (r#"resource == Prompt::"report""#, json!({"target": {"prompt": "report"}}), json!({})),
        (r#"action == Action::"publish""#, json!({"effect": "publish"}), json!({})),
        (r#"resource == Resource::"document:b""#, documents(&["a", "b"]), documents(&["a", "c"])),
        (r#"resource in Class::"repo""#, repo.clone(), documents(&["a"])),
        (r#"resource == Class::"repo""#, class("repo"), repo.clone()),
        (r#"resource in Class::"resource""#, json!({"target": {"resource": "a:b"}}), json!({})),
        (r#"resource is Resource && resource.id like "x:*""#, link("x:1"), link("y:1")),
        (r#"resource in Tenant::"acme""#, documents(&["filed"]), documents(&["other"])),
        (r#"resource in Collection::"inner""#, repo, class("other")),
        (r#"resource.hasTag("level")"#, documents(&["filed"]), documents(&["other"])),
        (
            r#"context has tool && context.tool == "report""#,
            json!({}),
            json!({"target": "upstream"}),
        ),
        (
            r#"resource is Resource && action == Action::"write" && context.upstream == "docs""#,
            merged(documents(&["a"]), &json!({"effect": "write"})),
            merged(link("x:1"), &json!({"effect": "write"})),
        ),
        ("context.facts has amount && context.facts.amount > 9", amount(10), amount(9)),
        (
            r#"context.facts has price && context.facts.price.greaterThan(decimal("1.5"))"#,
            fact("price", json!({"decimal": "1.5001"})),
            fact("price", json!({"decimal": "1.5"})),
        ),
        (
            r#"context.facts has note && context.facts.note like "*\"*""#,
            fact("note", json!({"string": r#"{"__entity": 1}"#})),
            fact("note", json!({"string": "plain"})),
        ),
        (
            r#"context.facts has "dry-run" && !context.facts["dry-run"]"#,
            fact("dry-run", json!({"bool": false})),
            fact("dry-run", json!({"bool": true})),
        ),
        (r#"context.facts has to && context.facts.to.contains("b")"#, to(&["a", "b"]), to(&[])),
        // Cedar alone would skip a `forbid` that overflows.
        ("context.facts has amount && context.facts.amount + 1 < 0", amount(i64::MAX), amount(1)),
        ("false", fact("price", json!({"decimal": "1e9"})), json!({})),
    ] {
        let set = forbidding(condition);
        assert!(!allows(&set, &json!({}), &denied), "{condition}");
        assert!(allows(&set, &json!({}), &allowed), "{condition}");
    }
}

#[test]
fn a_disclosure_needs_both_the_effect_and_disclose_on_everything() {
    let access = access(&merged(documents(&["a"]), &json!({"effect": "write", "links": ["x:1"]})));
    for (action, resource, call, disclosure) in [
        ("disclose", r#"Resource::"document:other""#, Answer::Allow, Answer::Allow),
        ("disclose", r#"Tool::"report""#, Answer::Allow, Answer::Deny),
        ("disclose", r#"Resource::"document:a""#, Answer::Allow, Answer::Deny),
        ("disclose", r#"Resource::"resource:x:1""#, Answer::Allow, Answer::Deny),
        ("write", r#"Resource::"document:a""#, Answer::Deny, Answer::Deny),
        ("read", r#"Resource::"resource:x:1""#, Answer::Deny, Answer::Deny),
    ] {
        let set = forbidding(&format!(r#"action == Action::"{action}" && resource == {resource}"#));
        let answers = [false, true].map(|shown| set.answer(&caller(&json!({})), &access, shown));
        assert_eq!(answers, [call, disclosure], "{action} {resource}");
    }
}

#[test]
fn a_tool_is_listed_unless_it_is_denied_whatever_its_facts() {
    let small = "context.facts has amount && context.facts.amount < 9";
    let permit = |when: &str| format!("permit (principal, action, resource) when {{ {when} }};");
    let forbid = |when: &str| format!("{ALLOW} {}", permit(when).replace("permit", "forbid"));
    for (policy, listed) in [
        (permit(small), true),
        (forbid(small), true),
        (permit(&format!(r#"principal.name == "ann" && {small}"#)), true),
        (permit(&format!(r#"principal.name == "bob" && {small}"#)), false),
        (permit(r#"context has tool && context.tool == "report""#), true),
        (permit(r#"context has tool && context.tool == "other""#), false),
        (forbid(r#"context.upstream == "docs""#), false),
        (permit("context.facts has note"), false),
        (forbid("9223372036854775807 + 1 < 0"), false),
    ] {
        let unknown = fact("amount", json!("unknown"));
        assert_eq!(allows(&compile(&policy), &json!({}), &unknown), listed, "{policy}");
    }
}

#[test]
fn a_fault_names_its_file_and_line() {
    let when =
        |test: &str| format!("{ALLOW}\npermit (principal, action, resource)\nwhen {{ {test} }};");
    let entity = |rest: &str| {
        format!("[\n{}]", format_args!(r#"{{"uid": {{"type": "User", "id": "a"}}, {rest}}}"#))
    };
    let policy = "team/b.cedar";
    for (name, text, line, problem) in [
        (policy, when("principal.name =="), Some(3), "unexpected token"),
        (policy, when(r#"principal.nam == "a""#), Some(3), "did you mean `name`"),
        (policy, when(r#"principal.tenant == "a""#), Some(3), "has tenant"),
        (policy, when(r#"principal in Team::"a""#), Some(3), "`Team`"),
        (policy, when(r#"action == Action::"erase""#), Some(3), "erase"),
        (
            policy,
            when(r#"context.facts has amount && context.facts.amount like "1""#),
            Some(3),
            "Long",
        ),
        (
            policy,
            "// Why?\npermit (principal == ?principal, action, resource);".into(),
            Some(2),
            "templates",
        ),
        ("entities.json", "[\n{},,\n]".into(), Some(2), "write a JSON list"),
        (
            "entities.json",
            entity(r#""attrs": {"name": "b"}"#),
            Some(2),
            "only `parents` and `tags`",
        ),
        ("entities.json", entity(r#""parent": []"#), Some(2), "`parent`"),
        ("entities.json", entity(r#""tags": {"level": 1}"#), Some(2), "string"),
        ("entities.json", entity(r#""parents": [{"type": "Tool", "id": "t"}]"#), Some(2), "`Tool`"),
    ] {
        let folder = Folder::new(CONFIG, &[("a.cedar", ALLOW)]);
        folder.compile().unwrap();
        folder.write(name, &text);
        let error = folder.compile().err().unwrap_or_else(|| panic!("accepted: {text}"));
        assert!(error.file.ends_with(format!("policies/{name}")), "{error}");
        assert!(error.line == line && error.problem.contains(problem), "{error}");
    }
}

#[test]
fn every_visible_cedar_file_counts() {
    let forbid = "\u{feff}// Saved on Windows.\r\nforbid (principal, action, resource);\r\n";
    for (name, allowed) in [
        ("b.cedar", false),
        ("team/B.CEDAR", false),
        (".b.cedar", true),
        ("..old/b.cedar", true),
        ("b.cedar~", true),
    ] {
        let set = Folder::new(CONFIG, &[("a.cedar", ALLOW), (name, forbid)]).compile().unwrap();
        assert_eq!(allows(&set, &json!({}), &json!({})), allowed, "{name}");
    }
}

#[test]
fn only_the_absence_of_a_policy_table_allows_everyone() {
    let allowed = |folder: Folder| folder.compile().map(|set| allows(&set, &json!({}), &json!({})));
    assert!(allowed(Folder::new("upstreams.docs.command = ['cat']", &[])).unwrap());
    assert!(!allowed(Folder::new(CONFIG, &[("README", "")])).unwrap());
    assert!(allowed(Folder::new(CONFIG, &[])).unwrap_err().problem.contains("no such folder"));
    let named = format!("policy.entities = 'absent.json'\n{CONFIG}");
    let error = allowed(Folder::new(&named, &[("a.cedar", ALLOW)])).unwrap_err();
    assert!(error.file.ends_with("absent.json"), "{error}");
}

#[test]
fn the_starter_policy_and_its_examples_do_what_they_say() {
    let starter = include_str!("../../policies/starter.cedar");
    let examples = starter.replace("// forbid", "forbid").replace("// unless", "unless");
    let sets = [starter, &examples]
        .map(|text| Folder::new(CONFIG, &[("a.cedar", text)]).compile().unwrap());
    assert!(sets.iter().all(|set| set.warnings.is_empty()));
    let acme = |group| json!({"tenant": "acme", "groups": [group]});
    for (who, what, expected) in [
        (json!({}), json!({"target": "upstream"}), [true, false]),
        (acme("none"), documents(&["plan"]), [true, true]),
        (acme("none"), json!({"effect": "write"}), [false, false]),
        (acme("writers"), json!({"effect": "write"}), [true, true]),
        (acme("none"), json!({"effect": "publish"}), [false, false]),
        (acme("writers"), documents(&["payroll"]), [true, false]),
        (acme("finance"), documents(&["payroll"]), [true, true]),
    ] {
        let shown =
            |set: &Compiled| set.answer(&caller(&who), &access(&what), true) == Answer::Allow;
        assert_eq!(sets.each_ref().map(shown), expected, "{who} {what}");
    }
}

#[test]
fn the_manuals_example_does_what_it_says() {
    let block = |language| {
        let manual = include_str!("../../docs/reference/policy.md");
        manual.split("```").find_map(|block| block.strip_prefix(language)).unwrap()
    };
    let files = [("main.cedar", block("cedar")), ("entities.json", block("json"))];
    let set = Folder::new(block("toml"), &files).compile().unwrap();
    assert!(set.warnings.is_empty());
    let refund = |facts| merged(facts, &json!({"target": {"tool": "refund"}, "effect": "write"}));
    let (auditor, clerk) = (json!({"groups": ["auditors"]}), json!({"scopes": ["refunds"]}));
    let all = json!({"resources": [{"class": "document"}]});
    for (who, what, expected) in [
        (&json!({}), json!({"target": "upstream"}), [true, true]),
        (&json!({"tenant": "other"}), json!({"target": "upstream"}), [false, false]),
        (&clerk, documents(&["plan"]), [true, true]),
        (&clerk, documents(&["payroll"]), [false, false]),
        (&auditor, documents(&["payroll"]), [true, true]),
        (&clerk, all.clone(), [false, false]),
        (&auditor, all.clone(), [false, false]),
        (&json!({"groups": ["auditors"], "purpose": "planning"}), all, [true, true]),
        (&auditor, documents(&["roadmap"]), [false, false]),
        (&json!({"purpose": "planning"}), documents(&["roadmap"]), [true, true]),
        (&clerk, refund(amount(100)), [true, true]),
        (&clerk, refund(amount(101)), [false, false]),
        (&auditor, refund(amount(1)), [false, false]),
        (&json!({"agent": "scheduler"}), documents(&["plan"]), [true, false]),
    ] {
        let caller = caller(&merged(json!({"tenant": "acme"}), who));
        let answers = [false, true].map(|shown| set.answer(&caller, &access(&what), shown));
        assert_eq!(answers.map(|answer| answer == Answer::Allow), expected, "{who} {what}");
    }
}

#[tokio::test]
async fn a_good_edit_raises_the_generation_and_a_bad_one_keeps_the_old_set() {
    let staff = r#"permit (principal in Group::"staff", action, resource);"#;
    let folder = Folder::new(CONFIG, &[("a.cedar", staff), ("entities.json", ENTITIES)]);
    let (engine, question) = (folder.engine(), question(&bob(), &json!({})));
    let (answer, first) = engine.ask(&question, false).await;
    assert_eq!((answer, first.generation), (Answer::Allow, 0));

    // Nothing signals that a bad edit was seen, so this reload is made by hand.
    folder.write("b.cedar", "forbid (principal, action, resource)");
    engine.catch_up();
    assert_eq!(engine.ask(&question, false).await, (Answer::Allow, first));

    for (name, text, expected) in [
        ("b.cedar", Some("forbid (principal, action, resource);"), Answer::Deny),
        ("b.cedar", None, Answer::Allow),
        ("entities.json", Some("[]"), Answer::Deny),
    ] {
        let (before, began) = (engine.revision(), Instant::now());
        match text {
            Some(text) => folder.write(name, text),
            None => fs::remove_file(folder.root.path().join("policies").join(name)).unwrap(),
        }
        while engine.ask(&question, false).await.0 != expected {
            assert!(began.elapsed() < Duration::from_secs(30), "{name} was not reloaded");
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let after = engine.revision();
        assert!(after.generation > before.generation);
        assert_eq!(after.hash == first.hash, expected == Answer::Allow);
    }
}

#[tokio::test]
async fn a_start_waits_for_a_file_that_has_just_been_emptied() {
    let folder = Folder::new(CONFIG, &[("a.cedar", ALLOW), ("b.cedar", "")]);
    let engine = std::thread::scope(|scope| {
        // A slow editor, for which the wait until the files are still would not do.
        scope.spawn(|| {
            std::thread::sleep(loader::STILL_TIME * 4);
            folder.write("b.cedar", "forbid (principal, action, resource);");
        });
        let engine = folder.engine();
        assert!(fs::metadata(folder.root.path().join("policies/b.cedar")).unwrap().len() > 0);
        engine
    });
    assert_eq!(engine.ask(&question(&bob(), &json!({})), false).await.0, Answer::Deny);
}

#[test]
fn an_engine_is_not_told_that_unknown_groups_are_none() {
    for is_unknown in [false, true] {
        let question = question(&json!({ "groups_unknown": is_unknown }), &json!({}));
        let why = evaluations::untellable(&question.caller.identity, &question.access);
        assert_eq!(why.is_some(), is_unknown);
    }
}

#[tokio::test]
async fn the_last_of_many_parents_still_counts() {
    let policy =
        format!(r#"{ALLOW} forbid (principal, action, resource == Resource::"resource:99");"#);
    let folder = Folder::new(CONFIG, &[("a.cedar", &policy)]);
    let engine = folder.engine();
    for (count, expected) in [(99, Answer::Allow), (100, Answer::Deny)] {
        let links: Vec<_> = (0..count).map(|n| n.to_string()).collect();
        let question = question(&json!({}), &json!({"links": links}));
        assert_eq!(engine.ask(&question, false).await.0, expected);
    }
}

struct Folder {
    root: TempDir,
    settings: Settings,
}

impl Folder {
    fn new(config: &str, files: &[(&str, &str)]) -> Self {
        let root = tempdir().unwrap();
        let settings = Settings::parse(config, &root.path().join("leasegate.toml")).unwrap();
        let folder = Self { root, settings };
        files.iter().for_each(|(name, text)| folder.write(name, text));
        folder
    }

    fn write(&self, name: &str, text: &str) {
        let file = self.root.path().join("policies").join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, text).unwrap();
    }

    fn compile(&self) -> Result<Compiled, FileError> {
        let files = self.settings.policy.files.as_ref();
        Compiled::load(&self.settings, files)
    }

    fn engine(&self) -> Arc<Engine> {
        let secret = Arc::new(Secret::new("secret").unwrap());
        Engine::start(&self.settings, Archive::new(&self.settings.state_dir, secret)).unwrap()
    }
}

fn compile(policy: &str) -> Compiled {
    Folder::new(CONFIG, &[("a.cedar", policy), ("entities.json", ENTITIES)]).compile().unwrap()
}

fn forbidding(condition: &str) -> Compiled {
    compile(&format!("{ALLOW} forbid (principal, action, resource) when {{ {condition} }};"))
}

fn allows(set: &Compiled, who: &Value, what: &Value) -> bool {
    set.answer(&caller(who), &access(what), false) == Answer::Allow
}

fn question(who: &Value, what: &Value) -> Arc<Question> {
    let secret = Secret::new("secret").unwrap();
    let caller = Caller::new(caller(who), Bind { session: true, connection: false }, &secret);
    Question::new(caller.into(), access(what), &secret)
}

/// A plain caller, with `changes`.
fn caller(changes: &Value) -> Identity {
    let plain = json!({"issuer": "idp", "principal": "ann", "groups": [], "scopes": []});
    serde_json::from_value(merged(plain, changes)).unwrap()
}

/// A plain call of a reading tool, with `changes`.
fn access(changes: &Value) -> Access {
    let plain = json!({"upstream": "docs", "target": {"tool": "report"}, "effect": "read"});
    serde_json::from_value(merged(plain, changes)).unwrap()
}

fn merged(mut object: Value, changes: &Value) -> Value {
    object.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    object
}

fn bob() -> Value {
    json!({"principal": "bob"})
}

fn documents(ids: &[&str]) -> Value {
    json!({"resources": Value::from_iter(ids.iter().map(|id| json!({"class": "document", "id": id})))})
}

fn fact(name: &str, value: Value) -> Value {
    json!({"facts": {name: value}})
}

fn amount(amount: i64) -> Value {
    fact("amount", json!({"long": amount}))
}

#[test]
fn a_grant_answers_the_marks_of_its_request_and_no_others() {
    let set = compile(&format!(
        r#"{ALLOW} @approval forbid (principal, action, resource) when {{ context.effect == "read" }};
        @approval forbid (principal, action, resource == Resource::"resource:doc://hr");"#
    ));
    let answer = |link: &str| {
        let granted = json!({ "approval": { "granted": crate::clock::new_id() }, "links": [link] });
        set.answer(&caller(&json!({})), &access(&granted), false)
    };
    assert_eq!([answer("doc://plan"), answer("doc://hr")], [Answer::Allow, Answer::Approval]);
}

proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config { cases: 64, ..crate::seeded() })]

    #[test]
    fn leaving_out_policies_by_their_scope_changes_no_answer(
        picks in proptest::collection::vec((0..6usize, 0..5usize, 0..7usize), 5..12),
    ) {
        let principals = ["", r#"== User::"idp#bob""#, r#"in Group::"staff""#, r#"is User in Tenant::"acme""#, "is User"];
        let resources = [
            "", r#"== Tool::"report""#, r#"in Upstream::"docs""#, r#"in Tenant::"acme""#, "is Tool",
            r#"is Resource in Class::"document""#, r#"== Resource::"document:plan""#,
        ];
        let set = |in_scope: bool| {
            let policy = |&(effect, principal, resource): &(usize, usize, usize)| {
                let effect = if effect == 0 { "forbid" } else { "permit" };
                let (who, what) = (principals[principal], resources[resource]);
                let test = |name, own: &str| if own.is_empty() { "true".into() } else { format!("{name} {own}") };
                if in_scope {
format!("{effect} (principal {who}, action, resource {what});")
} else {
format!("{effect} (principal, action, resource) when {{ {} && {} }};", test("principal", who), test("resource", what))
}
            };
            compile(&picks.iter().map(policy).collect::<String>())
        };
        let (sliced, whole) = (set(true), set(false));
        for who in [json!({}), bob(), json!({"tenant": "acme"}), json!({"groups": ["team"]})] {
            for what in [json!({}), documents(&["plan"]), documents(&["filed"])] {
                proptest::prop_assert_eq!(allows(&sliced, &who, &what), allows(&whole, &who, &what));
            }
        }
    }
}

#[test]
fn cedar_is_shown_only_the_groups_that_can_matter() {
    let scoped = (0..9).map(|at| {
        format!(r#"permit (principal in Group::"g{at}", action, resource == Resource::"document:{at}");"#)
    });
    let mark =
        r#"@approval forbid (principal, action, resource) when { principal in Group::"staff" };"#;
    let set = compile(&(String::from_iter(scoped) + mark));
    let groups = Vec::from_iter((0..500).map(|at| format!("g{at}")).chain(["team".into()]));
    let who = caller(&json!({ "groups": groups }));
    let mut principal = principal::Principal::new(&set, &who).unwrap();
    let (_, entities) =
        principal.inputs_for(set.entities.resource("docs", "document", "3", false)).unwrap();
    let shown = entities.ancestors(&principal.user.uid).unwrap().map(|uid| uid.id().unescaped());
    assert_eq!(std::collections::BTreeSet::from_iter(shown), ["g3", "staff"].into());
}

#[tokio::test]
async fn a_long_question_is_answered_in_slices_and_dropping_it_ends_the_work() {
    let folder = Folder::new(CONFIG, &[("a.cedar", ALLOW)]);
    let (engine, ids) = (folder.engine(), Vec::from_iter((0..10_000).map(|at| at.to_string())));
    let groups = Vec::from_iter(ids.iter().take(200));
    let what = documents(&Vec::from_iter(ids.iter().map(String::as_str)));
    let question = question(&json!({ "groups": groups }), &what);
    let (mut asked, mut slices) = (engine.ask(&question, false), 0);
    let answer = std::future::poll_fn(|context| {
        slices += 1;
        asked.as_mut().poll(context)
    });
    assert_eq!(answer.await.0, Answer::Allow);
    assert!(slices > 5, "{slices}");

    // Each slice is started by a poll, and the work holds the caller for as long as it exists.
    let mut asked = engine.ask(&question, false);
    assert!(futures_util::FutureExt::now_or_never(&mut asked).is_none());
    assert_eq!(Arc::strong_count(&question.caller), 2);
    drop(asked);
    let began = Instant::now();
    while Arc::strong_count(&question.caller) > 1 {
        assert!(began.elapsed() < Duration::from_secs(30), "the work goes on");
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

#[test]
fn files_are_still_since_the_last_change_of_one_of_them_or_a_folder_or_link() {
    let folder = Folder::new(CONFIG, &[("a.cedar", ALLOW), ("team/b.cedar", ALLOW)]);
    let (root, files) = (folder.root.path(), folder.settings.policy.files.as_ref().unwrap());
    let changes: [&dyn Fn(); 3] = [
        &|| folder.write("a.cedar", ALLOW),
        &|| fs::remove_file(root.join("policies/team/b.cedar")).unwrap(),
        &|| {
            fs::rename(root.join("policies"), root.join("old")).unwrap();
            std::os::unix::fs::symlink("old", root.join("policies")).unwrap();
        },
    ];
    for change in changes {
        let began = Instant::now();
        while Sources::still_for(files) < loader::STILL_TIME {
            assert!(began.elapsed() < Duration::from_secs(30));
            std::thread::sleep(Duration::from_millis(10));
        }
        let changed = Instant::now();
        change();
        // A file's clock is coarser than this one.
        assert!(Sources::still_for(files) < changed.elapsed() + Duration::from_millis(50));
    }
}

//! What a policy set says of callers: the groups and tenants that it names, and whether one caller
//! may be allowed more than another.

use std::collections::BTreeSet;

use cedar_policy::{Effect, Policy};
use serde_json::Value;

use super::{
    Compiled, Sources,
    compile::APPROVAL,
    entities::Failure,
    shifts::{Seen, Shift, Test},
    syntax,
};
use crate::{lease::Identity, target::Pattern};

pub(crate) struct People {
    compiled: Compiled,
    rules: Vec<Rule>,
    pub(crate) groups: BTreeSet<String>,
    pub(crate) tenants: BTreeSet<String>,
    /// What rules match `principal.tenant` with.
    tenant_patterns: Vec<Pattern>,
}

struct Rule {
    permits: bool,
    /// It has `@approval`.
    marks: bool,
    /// Those of its scope. None stands for all.
    actions: Vec<String>,
    test: Test,
}

impl People {
    /// `compiled` is what came of `sources`.
    pub(crate) fn new(compiled: Compiled, sources: &Sources) -> Result<Self, Failure> {
        let forbidding_marks =
            compiled.marks.policies().filter(|own| own.effect() == Effect::Forbid);
        let policies = compiled.policies.all.policies.policies().chain(forbidding_marks);
        let filed = sources.entities.as_deref().map(serde_json::from_str).transpose()?;
        let (mut rules, mut texts) = (Vec::new(), Vec::<Value>::from_iter(filed));
        for policy in policies {
            let json = policy.to_json()?;
            rules.push(Rule::new(policy, &json));
            texts.push(json);
        }
        let (groups, tenants, tenant_patterns) = Default::default();
        let mut people = Self { compiled, rules, groups, tenants, tenant_patterns };
        texts.iter().flat_map(syntax::nodes).for_each(|node| people.note_names(node));
        Ok(people)
    }

    pub(crate) fn names_tenant(&self, name: &str) -> bool {
        self.tenants.contains(name) || self.tenant_patterns.iter().any(|own| own.matches(name))
    }

    /// The groups that `caller` is in, also through the entities file.
    pub(crate) fn memberships(&self, caller: &Identity) -> Vec<String> {
        let ancestors = self.compiled.entities.user(caller).ancestors.into_iter();
        let groups = ancestors.filter(|own| own.type_name().basename() == "Group");
        groups.map(|own| own.id().unescaped().to_owned()).collect()
    }

    /// Whether some call may get a better answer for `after` than for `before`. Where that cannot be
    /// told from the rules alone, it may.
    pub(crate) fn may_gain(&self, before: &Identity, after: &Identity) -> bool {
        let [before, after] = [before, after].map(|own| Seen::new(&self.compiled.entities, own));
        let shifts: Vec<(&Rule, Shift)> =
            self.rules.iter().map(|rule| (rule, rule.test.shift(&before, &after))).collect();
        // Escaping a restriction gains nothing unless another rule permits the call.
        let is_permitted_past = |restriction: &Rule| {
            shifts.iter().any(|(rule, shift)| {
                rule.permits
                    && shift.after != Some(false)
                    && !(restriction.marks && rule.marks)
                    && rule.shares_an_action(restriction)
            })
        };
        shifts.iter().any(|(rule, shift)| {
            let restricts = rule.marks || !rule.permits;
            (rule.permits && shift.may_rise)
                || (restricts && shift.may_fall && is_permitted_past(rule))
        })
    }

    fn note_names(&mut self, node: &Value) {
        match syntax::entity(node) {
            Some(("Group", name)) => _ = self.groups.insert(name.into()),
            Some(("Tenant", name)) => _ = self.tenants.insert(name.into()),
            _ => {}
        }
        let Some(test) = syntax::comparison(node) else { return };
        match *test.attribute {
            ["principal", "groups"] => self.groups.extend(test.texts),
            ["principal", "tenant"] if test.is_pattern => {
                self.tenant_patterns.extend(test.texts.iter().map(|own| Pattern::new(own)));
            }
            ["principal", "tenant"] => self.tenants.extend(test.texts),
            _ => {}
        }
    }
}

impl Rule {
    fn new(policy: &Policy, json: &Value) -> Self {
        let actions = json.get("action").into_iter().flat_map(syntax::nodes);
        Self {
            permits: policy.effect() == Effect::Permit,
            marks: policy.annotation(APPROVAL).is_some(),
            actions: actions.filter_map(syntax::entity).map(|(_, name)| name.into()).collect(),
            test: Test::of_policy(json),
        }
    }

    fn shares_an_action(&self, other: &Self) -> bool {
        self.actions.is_empty()
            || other.actions.is_empty()
            || self.actions.iter().any(|own| other.actions.contains(own))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        prelude::*,
        sample::{select, subsequence},
    };
    use serde_json::json;

    use super::*;
    use crate::lease::{Access, Answer};

    const ENTITIES: &str = r#"[
        {"uid": {"type": "User", "id": "idp#a"}, "parents": [{"type": "Group", "id": "b"}], "tags": {"t": "a"}},
        {"uid": {"type": "Group", "id": "b"}, "parents": [{"type": "Group", "id": "a"}]}
    ]"#;
    const TESTS: [&str; 16] = [
        r#"principal == User::"idp#a""#,
        r#"principal in [Group::"a", Group::"c"]"#,
        r#"principal is User in Group::"b""#,
        r#"principal.name != "b""#,
        r#"principal.name like "a*""#,
        r#"["b", "c"].contains(principal.name)"#,
        r#"["a"].containsAll(principal.groups)"#,
        r#"["b"].containsAny(principal.groups)"#,
        r#"principal.groups.containsAll(["a", "b"])"#,
        "principal.groups.contains(context.upstream)",
        "principal.groups.contains(principal.name)",
        "principal.groups.isEmpty()",
        r#"(principal has agent && principal.agent == "a")"#,
        r#"(principal.hasTag("t") && principal.getTag("t") == context.upstream)"#,
        r#"context.upstream == "a""#,
        "context.upstream == principal.name",
    ];

    fn rule() -> impl Strategy<Value = String> {
        let condition =
            select(&TESTS[..]).prop_map(String::from).prop_recursive(2, 6, 3, |inner| {
                let forms = ["!(A)", "(A) && (B)", "(A) || (B)", "if (A) then (B) else false"];
                (select(forms.to_vec()), inner.clone(), inner).prop_map(|(form, a, b)| {
                    form.replace("(A)", &format!("({a})")).replace("(B)", &format!("({b})"))
                })
            });
        let effect =
            select(vec!["permit", "permit", "forbid", "@approval permit", "@approval forbid"]);
        let who = select(vec!["principal", r#"principal in Group::"a""#]);
        let action = select(vec!["action", r#"action == Action::"read""#]);
        (effect, who, action, select(vec!["when", "unless"]), condition).prop_map(
            |(effect, who, action, kind, test)| {
                format!("{effect} ({who}, {action}, resource) {kind} {{ {test} }};")
            },
        )
    }

    fn caller() -> impl Strategy<Value = Identity> {
        let name = || select(vec!["a", "b", "c"]).prop_map(String::from);
        let groups = subsequence(vec!["a".to_owned(), "b".into()], 0..=2);
        (name(), prop::option::of(name()), groups).prop_map(|(principal, agent, groups)| Identity {
            issuer: "idp".into(),
            principal,
            agent,
            groups,
            ..Identity::default()
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 96, ..crate::seeded() })]

        #[test]
        fn no_better_answer_of_cedar_is_missed(
            rules in prop::collection::vec(rule(), 1..4),
            callers in prop::collection::vec(caller(), 5),
        ) {
            let sources = Sources {
                policies: [("a.cedar".into(), rules.concat())].into(),
                entities: Some(ENTITIES.into()),
                ..Sources::read(None, &Default::default()).unwrap()
            };
            let people = People::new(Compiled::new(&sources, None).unwrap(), &sources).unwrap();
            let ranks = |caller: &Identity| {
                [("a", "read"), ("b", "read"), ("a", "write"), ("b", "write")].map(|(upstream, effect)| {
                    let access = json!({ "upstream": upstream, "target": { "tool": "t" }, "effect": effect });
                    let access: Access = serde_json::from_value(access).unwrap();
                    let answer = people.compiled.answer(caller, &access, false);
                    [Answer::Approval, Answer::Allow].iter().position(|own| *own == answer)
                })
            };
            let ranked = Vec::from_iter(callers.iter().map(|own| (own, ranks(own))));
            for (before, old) in &ranked {
                prop_assert!(!people.may_gain(before, before));
                for (after, new) in &ranked {
                    let gains = old.iter().zip(new).any(|(old, new)| new > old);
                    prop_assert!(!gains || people.may_gain(before, after), "{before:?} {after:?}");
                }
            }
        }
    }
}

//! What the rules can tell callers and tools apart by. Those with the same traits get the same
//! answers, so one of them is asked about for all.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use crate::{
    lease::Identity,
    policy::{entities::Described, syntax},
    secret::Digest,
    target::Pattern,
};

/// The number of a test that holds, and a hash of the value if the test reads all of that.
pub(crate) type Trait = (usize, Option<Digest>);

/// The attributes that hold several texts.
const SETS: [&str; 2] = ["principal.groups", "principal.scopes"];
const TAGS: &str = "tags";
const EVERYTHING: &str = "everything";

#[derive(Clone, PartialEq, Eq, Hash)]
enum Test {
    /// It is this entity, or is in it.
    In(String, String),
    /// The attribute has one of these texts.
    OneOf(String, Vec<String>),
    Like(String, String),
    Has(String),
    /// A rule reads the attribute in some other way.
    Whole(String),
}

/// The tests of all rules, each under its number.
#[derive(Default)]
pub(super) struct Tests {
    numbers: HashMap<Test, usize>,
    by_text: HashMap<(String, String), Vec<usize>>,
    patterns: Vec<(String, Pattern, usize)>,
}

/// A set of tests.
#[derive(Default, Clone)]
pub(crate) struct Mask(Vec<u64>);

impl Tests {
    /// Returns the numbers of the tests that `rule` makes.
    pub(super) fn add(&mut self, rule: &Value) -> Vec<usize> {
        let (mut tests, mut other_uses) = (Vec::new(), BTreeMap::<_, isize>::new());
        for node in syntax::nodes(rule) {
            tests.extend(syntax::entity(node).map(|(kind, id)| Test::In(kind.into(), id.into())));
            tests.extend(syntax::tested_path(node).map(|path| Test::Has(path.join("."))));
            if node.get("hasTag").or(node.get("getTag")).is_some() {
                tests.push(Test::Whole(TAGS.into()));
            }
            if let Some(path) = syntax::path(node) {
                *other_uses.entry(path.join(".")).or_default() += 1;
            }
            for (operator, operands) in node.as_object().into_iter().flatten() {
                if let Some((attribute, own)) = plain_tests(operator, operands) {
                    *other_uses.entry(attribute).or_default() -= 1;
                    tests.extend(own);
                }
            }
        }
        let whole = other_uses.into_iter().filter(|(_, count)| *count > 0).map(|(name, _)| name);
        let whole = whole.chain(syntax::is_indirect(rule).then(|| EVERYTHING.into()));
        tests.into_iter().chain(whole.map(Test::Whole)).map(|test| self.number(test)).collect()
    }

    fn number(&mut self, test: Test) -> usize {
        if let Some(number) = self.numbers.get(&test) {
            return *number;
        }
        let number = self.numbers.len();
        match &test {
            Test::OneOf(attribute, texts) => texts.iter().for_each(|text| {
                self.by_text.entry((attribute.clone(), text.clone())).or_default().push(number);
            }),
            Test::Like(attribute, pattern) => {
                self.patterns.push((attribute.clone(), Pattern::new(pattern), number));
            }
            _ => {}
        }
        self.numbers.insert(test, number);
        number
    }

    /// The texts that rules compare any of these `attributes` with.
    pub(super) fn texts(&self, attributes: &[&str]) -> impl Iterator<Item = &String> {
        self.by_text.keys().filter(|own| attributes.contains(&&*own.0)).map(|(_, text)| text)
    }

    pub(super) fn of_caller(&self, caller: &Identity, user: &Described) -> Vec<Trait> {
        use std::slice::from_ref;
        let attributes = [
            ("principal.issuer", from_ref(&caller.issuer)),
            ("principal.name", from_ref(&caller.principal)),
            ("principal.tenant", caller.tenant.as_slice()),
            ("principal.agent", caller.agent.as_slice()),
            ("principal.purpose", caller.purpose.as_slice()),
            ("principal.session", caller.session.as_slice()),
            ("principal.groups", &caller.groups),
            ("principal.scopes", &caller.scopes),
        ];
        let mut traits = self.of(&attributes, Some(user));
        traits.extend(caller.groups_unknown.then_some((usize::MAX, None)));
        traits
    }

    pub(super) fn of(
        &self,
        attributes: &[(&str, &[String])],
        own: Option<&Described>,
    ) -> Vec<Trait> {
        let holds = |test| self.numbers.get(&test).map(|number| (*number, None));
        let whole = |name: &str, value: &dyn Fn() -> Value| {
            let number = self.numbers.get(&Test::Whole(name.into()))?;
            Some((*number, Some(Digest::unkeyed(&value()))))
        };
        let mut traits = Vec::from_iter(whole(EVERYTHING, &|| json!(attributes)));
        for (name, texts) in attributes.iter().filter(|(_, texts)| !texts.is_empty()) {
            traits.extend(
                holds(Test::Has((*name).into())).into_iter().chain(whole(name, &|| json!(texts))),
            );
            for text in *texts {
                let equal = self.by_text.get(&((*name).into(), text.clone())).into_iter().flatten();
                let alike =
                    self.patterns.iter().filter(|own| own.0 == *name && own.1.matches(text));
                traits.extend(equal.chain(alike.map(|own| &own.2)).map(|number| (*number, None)));
            }
        }
        if let Some(entity) = own {
            let kinds = entity.ancestors.iter().chain([&entity.uid]);
            traits.extend(kinds.filter_map(|uid| {
                holds(Test::In(uid.type_name().basename().into(), uid.id().unescaped().into()))
            }));
            traits.extend(whole(TAGS, &|| json!(BTreeMap::from_iter(entity.tags.clone()))));
        }
        traits.sort_unstable_by_key(|(number, _)| *number);
        traits.dedup();
        traits
    }
}

/// Returns the attribute, if the outcome follows from which of the returned tests hold for it.
fn plain_tests(operator: &str, operands: &Value) -> Option<(String, Vec<Test>)> {
    let syntax::Comparison { attribute, texts, is_pattern } = syntax::comparison(operands)?;
    let name = attribute.join(".");
    let one_of = |texts| Test::OneOf(name.clone(), texts);
    let tests = if SETS.contains(&&*name) {
        let is_on_left = operands.get("left").and_then(syntax::path).is_some();
        (is_on_left && operator.starts_with("contains")).then_some(())?;
        texts.into_iter().map(|text| one_of(vec![text])).collect()
    } else if is_pattern {
        texts.into_iter().map(|pattern| Test::Like(name.clone(), pattern)).collect()
    } else {
        ["==", "!=", "contains"].contains(&operator).then(|| vec![one_of(texts)])?
    };
    Some((name, tests))
}

impl Mask {
    pub(super) fn add(&mut self, number: usize) {
        self.0.resize(self.0.len().max(number / 64 + 1), 0);
        self.0.get_mut(number / 64).into_iter().for_each(|word| *word |= 1 << (number % 64));
    }

    pub(crate) fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(word, more)| *word |= more);
    }

    /// Those of `traits` that its tests can see. Every rule can see that groups are unknown.
    pub(crate) fn shows<'a>(&'a self, traits: &'a [Trait]) -> impl Iterator<Item = Trait> + 'a {
        traits.iter().copied().filter(|(number, _)| {
            *number == usize::MAX
                || self.0.get(number / 64).is_some_and(|word| word >> (number % 64) & 1 == 1)
        })
    }
}

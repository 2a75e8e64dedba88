//! The resources that stand for all that an argument can name.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use crate::{
    config::{ResourceRule, Source},
    lease::Resource,
    policy::{Analysis, OPEN},
    target::{ANY, inside},
};

/// One thing that an argument can name.
pub(super) struct Choice {
    /// `CLASS:ID`, with `*` for any text, or `CLASS:` for the whole class.
    pub(super) label: String,
    pub(super) resources: Vec<Resource>,
    /// The labels of the other resources of the entities files that it stands for.
    pub(super) alike: Vec<String>,
}

/// The form of an argument's ids, which decides what it can name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Form {
    class: String,
    /// This is `None` if no argument narrows the class.
    ids: Option<Ids>,
    is_optional: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Ids {
    Plain,
    Path,
    Url,
}

pub(super) struct Choices<'a> {
    policies: &'a [&'a Analysis],
    made: BTreeMap<Form, Rc<[Choice]>>,
}

impl Form {
    pub(super) fn of(rule: &ResourceRule) -> Self {
        let ids = match (&rule.source, &rule.resolve) {
            (Source::WholeClass, _) => None,
            (_, None) => Some(Ids::Plain),
            (_, Some(resolve)) => Some(if resolve.is_url { Ids::Url } else { Ids::Path }),
        };
        Self { class: rule.class.clone(), ids, is_optional: rule.optional }
    }

    pub(super) fn of_uris() -> Self {
        Self { class: Resource::URI.into(), ids: Some(Ids::Plain), is_optional: false }
    }

    pub(super) fn is_path(&self) -> bool {
        self.ids == Some(Ids::Path)
    }
}

impl<'a> Choices<'a> {
    /// With two `policies`, each choice stands for resources that neither tells apart.
    pub(super) fn new(policies: &'a [&'a Analysis]) -> Self {
        Self { policies, made: BTreeMap::new() }
    }

    /// The first stands for the resources that policy does not name.
    pub(super) fn of(&mut self, form: &Form) -> Rc<[Choice]> {
        let policies = self.policies;
        self.made.entry(form.clone()).or_insert_with(|| make(policies, form).into()).clone()
    }
}

/// Two policies may group the resources of their entities files in different ways. Returns one of
/// each group that neither splits, with the group's others.
fn filed<'a>(policies: &[&'a Analysis], class: &str) -> BTreeMap<&'a String, Vec<&'a String>> {
    let [old, new] = [policies.first(), policies.last()].map(|own| own?.groups(class));
    let (mut firsts, mut found) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    for id in BTreeSet::from_iter(old.into_iter().chain(new).flat_map(BTreeMap::keys)) {
        let groups = old.and_then(|own| own.get(id)).zip(new.and_then(|own| own.get(id)));
        let first = groups.map_or(id, |groups| *firsts.entry(groups).or_insert(id));
        found.entry(first).or_default().extend((first != id).then_some(id));
    }
    found
}

fn make(policies: &[&Analysis], Form { class, ids, is_optional }: &Form) -> Vec<Choice> {
    let whole = || Choice {
        label: format!("{class}:"),
        resources: vec![Resource::new(class, None)],
        alike: Vec::new(),
    };
    let Some(ids) = *ids else { return vec![whole()] };
    let alike = filed(policies, class);
    let one = |id: String, path| Choice {
        alike: alike.get(&id).into_iter().flatten().map(|own| format!("{class}:{own}")).collect(),
        label: format!("{class}:{}", id.replace([OPEN, ANY], "*")),
        resources: vec![Resource { path, ..Resource::new(class, Some(id)) }],
    };
    let mut named = BTreeMap::new();
    for id in policies.iter().flat_map(|policy| policy.members(class)).chain(alike.keys().copied())
    {
        if ids != Ids::Plain && policies.iter().any(|policy| policy.is_path(class, id)) {
            // A resolved path has no final slash, though a rule may write a folder with one.
            let plain = if id == "/" { id } else { id.trim_end_matches('/') };
            named.extend([(plain.to_owned(), true), (inside(plain, &OPEN.to_string()), true)]);
        } else if ids == Ids::Plain || (ids == Ids::Url && id.contains("://")) {
            named.insert(id.clone(), false);
        }
    }
    // Every absolute path is in the root folder, so a rule on that leaves none unnamed.
    let in_root = named.remove_entry(&format!("/{OPEN}")).filter(|_| ids == Ids::Path);
    let unnamed = in_root.map_or_else(|| OPEN.into(), |(id, _)| id);
    let unnamed = Choice { label: format!("{class}:*"), ..one(unnamed, ids == Ids::Path) };
    let named = named.into_iter().map(|(id, path)| one(id, path));
    [unnamed].into_iter().chain(named).chain(is_optional.then(whole)).collect()
}

/// Returns the `labels` of some of the `choices`, as resources and exceptions. For all of them, both
/// lists are empty.
pub(super) fn in_short<'a>(
    labels: &BTreeSet<&str>,
    choices: impl Iterator<Item = &'a Choice>,
) -> (Vec<String>, Vec<String>) {
    let (chosen, others): (Vec<_>, Vec<_>) = choices.partition(|own| labels.contains(&*own.label));
    if others.is_empty() {
        return Default::default();
    }
    let is_covered = |choice: &&Choice| {
        let any = choice.label.split(':').next().map(|class| format!("{class}:*"));
        any.is_some_and(|any| any != choice.label && labels.contains(&*any))
    };
    let listed = |choices: Vec<&Choice>| {
        let all = BTreeSet::from_iter(
            choices.iter().flat_map(|own| own.alike.iter().chain([&own.label])),
        );
        let is_in_listed_folder = |label: &String| {
            label.strip_suffix("/*").is_some_and(|own| all.contains(&own.to_owned()))
        };
        all.iter().copied().filter(|label| !is_in_listed_folder(label)).cloned().collect()
    };
    let named = chosen.into_iter().filter(|own| !is_covered(own));
    (listed(named.collect()), listed(others.into_iter().filter(is_covered).collect()))
}

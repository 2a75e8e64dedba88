//! The resources that stand for all that an argument can name.

use std::{collections::BTreeMap, rc::Rc};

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

fn make(policies: &[&Analysis], Form { class, ids, is_optional }: &Form) -> Vec<Choice> {
    let whole =
        || Choice { label: format!("{class}:"), resources: vec![Resource::new(class, None)] };
    let Some(ids) = *ids else { return vec![whole()] };
    let one = |id: String, path| Choice {
        label: format!("{class}:{}", id.replace([OPEN, ANY], "*")),
        resources: vec![Resource { path, ..Resource::new(class, Some(id)) }],
    };
    let mut named = BTreeMap::new();
    for (id, is_path) in policies.iter().flat_map(|policy| policy.members(class)) {
        if is_path && ids != Ids::Plain {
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

//! What can be asked of each upstream: connecting, tools, prompts, methods and resources.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, LazyLock},
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    config::{ToolRule, Tools},
    lease::{Access, Effect, Resource, Target},
    policy::{Analysis, OPEN, Probe},
    upstream::{Upstream, Upstreams},
};

static NO_TABLE: LazyLock<ToolRule> = LazyLock::new(ToolRule::default);

/// What is asked of an upstream. `upstream` is connecting and listing, `method` is a JSON-RPC
/// method that is not MCP's, and `resource` is reading MCP resources. Only a change can have `link`,
/// which is being shown the MCP resources in a tool's result.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "AccessKind")]
pub(crate) enum Kind {
    Upstream,
    Tool,
    Method,
    Prompt,
    Resource,
    Link,
}

/// A call's effect, or being shown its task's result.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Action {
    Read,
    Write,
    Publish,
    Disclose,
}

/// Which operations a question is about.
#[derive(Default)]
pub(crate) struct Wanted {
    pub(crate) upstream: Option<String>,
    pub(crate) kind: Option<Kind>,
    /// The name of a tool, a prompt or a method.
    pub(crate) name: Option<String>,
    /// Without one, each operation is asked about with its own effect.
    pub(crate) action: Option<Action>,
    /// Only what can touch this resource or, without an id, its class.
    pub(crate) resource: Option<Resource>,
}

impl Wanted {
    /// In the order of their names.
    pub(super) fn upstreams<'a>(
        &self,
        all: &'a Upstreams,
    ) -> impl Iterator<Item = &'a Upstream> + use<'a> {
        let own = all
            .iter()
            .filter(|(name, _)| self.upstream.as_deref().is_none_or(|own| *own == ***name));
        BTreeMap::from_iter(own).into_values().map(|own| &**own)
    }
}

/// The tools that each upstream has listed, with what it said of their being read-only.
#[derive(Default)]
pub(crate) struct Catalogs(HashMap<Arc<str>, BTreeMap<Box<str>, BTreeSet<bool>>>);

#[derive(Clone)]
pub(super) struct Operation<'a> {
    pub(super) upstream: &'a Upstream,
    pub(super) kind: Kind,
    /// A name, or a pattern that stands for the tools which are not known by name.
    pub(super) name: Option<Arc<str>>,
    pub(super) is_pattern: bool,
    /// Only policy has this name, which may be that of another upstream's tool.
    pub(super) is_guess: bool,
    pub(super) table: &'a ToolRule,
    pub(super) effect: Effect,
    /// It has this effect only if its server's annotations say so.
    pub(super) by_annotations: bool,
    pub(super) disclose: bool,
}

impl Catalogs {
    /// What the servers have listed to `tenant`, or with `None` to anyone.
    pub(crate) fn of(upstreams: &Upstreams, tenant: Option<&String>) -> Self {
        let tools = |upstream: &Upstream| {
            let mut tools = BTreeMap::<_, BTreeSet<_>>::new();
            for (name, listed) in upstream.listed_tools(tenant) {
                tools.entry(name).or_default().insert(listed.read_only);
            }
            tools
        };
        Self(upstreams.iter().map(|(name, upstream)| (name.clone(), tools(upstream))).collect())
    }
}

/// The names in policy that may be those of tools or prompts.
pub(super) fn named_in(policies: &[&Analysis]) -> [BTreeSet<String>; 2] {
    ["Tool", "Prompt"].map(|kind| {
        let of = |own: &&Analysis| {
            Vec::from_iter(own.named(kind).into_iter().chain(own.compared_names().cloned()))
        };
        policies.iter().flat_map(of).collect()
    })
}

impl<'a> Operation<'a> {
    /// One that has no name and no table.
    pub(super) fn of_kind(upstream: &'a Upstream, kind: Kind) -> Self {
        Self {
            upstream,
            kind,
            name: None,
            is_pattern: false,
            is_guess: false,
            table: &NO_TABLE,
            effect: Effect::Read,
            by_annotations: false,
            disclose: false,
        }
    }

    /// `named` is what [`named_in`] returned.
    pub(super) fn all(
        upstream: &'a Upstream,
        catalogs: &Catalogs,
        named: &[BTreeSet<String>; 2],
        wanted: &Wanted,
    ) -> Vec<Self> {
        let (settings, [tools, prompts], none) = (&upstream.settings, named, BTreeMap::new());
        let listed = catalogs.0.get(&upstream.name).unwrap_or(&none);
        let disclose = wanted.action == Some(Action::Disclose);
        let plain = |kind| Self { disclose, ..Self::of_kind(upstream, kind) };
        let mut all = vec![plain(Kind::Upstream)];
        let kinds = [
            (Kind::Tool, &settings.tools, tools, listed),
            (Kind::Method, &settings.methods, tools, &none),
            (Kind::Prompt, &settings.prompts, prompts, &none),
        ];
        for (kind, tables, named, listed) in kinds {
            // A prompt of any name passes where there are no tables, but nobody who names one means that.
            if tables.is_empty()
                && (kind == Kind::Method || (kind == Kind::Prompt && wanted.name.is_some()))
            {
                continue;
            }
            let known = listed.keys().map(|name| &**name).chain(named.iter().map(String::as_str));
            for (name, is_pattern, table) in entries(tables, known, wanted.name.as_deref()) {
                let effects = effects(upstream, kind, table, listed.get(name));
                let own = |effect: &Effect| Self {
                    name: Some(name.into()),
                    is_pattern,
                    is_guess: !is_pattern
                        && wanted.name.is_none()
                        && !listed.contains_key(name)
                        && tables.table(name).is_none_or(|(own, _)| own != name),
                    table,
                    effect: *effect,
                    by_annotations: effects.len() > 1,
                    ..plain(kind)
                };
                all.extend(effects.iter().map(own));
            }
        }
        all.push(plain(Kind::Resource));
        all.retain(|own| {
            wanted.kind.is_none_or(|kind| kind == own.kind)
                && (wanted.name.is_none() || own.name.is_some())
                && wanted.action.is_none_or(|action| action == own.action())
                && (!own.disclose || own.may_be_task())
        });
        all
    }

    pub(super) fn may_be_task(&self) -> bool {
        self.kind == Kind::Tool && !self.table.is_barred()
    }

    pub(super) fn action(&self) -> Action {
        match self.effect {
            _ if self.disclose => Action::Disclose,
            _ if self.kind == Kind::Link => Action::Read,
            Effect::Read => Action::Read,
            Effect::Write => Action::Write,
            Effect::Publish => Action::Publish,
        }
    }

    /// Whether it may move the folder that it is given.
    pub(super) fn moves(&self) -> bool {
        self.table.moves && self.effect != Effect::Read
    }

    /// Whether it has a source and a destination, so that a single file can move too.
    pub(super) fn renames(&self) -> bool {
        self.moves() && self.table.resources.iter().filter(|own| own.resolve.is_some()).count() > 1
    }

    pub(super) fn touches(&self, class: &str) -> bool {
        (self.kind == Kind::Resource && class == Resource::URI)
            || self.table.resources.iter().any(|own| own.class == class)
    }

    /// The question about it, before it has any resource.
    pub(super) fn probe(&self, only_resources: bool) -> Probe {
        let mut name = self.name.as_deref().unwrap_or_default().to_owned();
        if self.is_pattern {
            name = name.replace(['*', '?'], &OPEN.to_string());
        }
        let target = match self.kind {
            Kind::Upstream => Target::Upstream,
            Kind::Tool | Kind::Method | Kind::Link => Target::Tool(name),
            Kind::Prompt => Target::Prompt(name),
            Kind::Resource => Target::Resource(name),
        };
        let (effect, facts) = (self.effect, Probe::facts_of(self.table));
        let access = Access { effect, facts, ..Access::read(&self.upstream.name, target) };
        let only_resources = only_resources && self.kind != Kind::Resource;
        Probe { access, disclose: self.disclose, only_resources }
    }
}

/// Each name or pattern that `tables` let through, with whether it is a pattern and its table.
fn entries<'a: 'n, 'n>(
    tables: &'a Tools,
    known: impl Iterator<Item = &'n str>,
    only: Option<&'n str>,
) -> Vec<(&'n str, bool, &'a ToolRule)> {
    let is_pattern = |name: &str| name.contains(['*', '?']);
    let written = tables.rules().map(|(name, _)| name.as_str());
    let mut names = BTreeSet::from_iter(written.chain(tables.is_empty().then_some("*")));
    let patterns = Vec::from_iter(names.iter().copied().filter(|name| is_pattern(name)));
    names.extend(known);
    if let Some(only) = only {
        names = [only].into();
    }
    let entry = |name: &'n str| Some((name, patterns.contains(&name), tables.rule(name)?));
    names.into_iter().filter_map(entry).collect()
}

/// `read_only` is what the servers have said of the tool.
fn effects(
    upstream: &Upstream,
    kind: Kind,
    table: &ToolRule,
    read_only: Option<&BTreeSet<bool>>,
) -> Vec<Effect> {
    let effect = |read_only: &bool| if *read_only { Effect::Read } else { Effect::Write };
    match (table.effect, kind) {
        (Some(effect), _) => vec![effect],
        (None, Kind::Prompt) => vec![Effect::Read],
        (None, Kind::Tool) if upstream.settings.trust_annotations => read_only
            .map_or(vec![Effect::Read, Effect::Write], |said| said.iter().map(effect).collect()),
        (None, _) => vec![Effect::Write],
    }
}

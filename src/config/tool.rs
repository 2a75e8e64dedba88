//! `[upstreams.NAME.tools.TOOL]`: what a tool does, and which of its arguments policy sees.

use std::{collections::BTreeMap, fmt};

use schemars::JsonSchema;
use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, Visitor, value::MapAccessDeserializer},
};
use wildmatch::WildMatch;

use super::{
    Bounds, Optional, Projection, Rate, Redact, Secrets, Template, content::RedactKind,
    destination::Root, form, shares, value,
};
use crate::lease::{Effect, Fact, Identity, Work};

/// The tool tables of one upstream.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(from = "BTreeMap<String, ToolRule>")]
#[schemars(with = "BTreeMap<String, ToolRule>")]
pub(crate) struct Tools {
    rules: BTreeMap<String, ToolRule>,
    /// The most specific first.
    globs: Vec<Glob>,
}

#[derive(Clone)]
struct Glob {
    text: String,
    literals: usize,
    exact: WildMatch,
    any_case: WildMatch,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ToolRule {
    /// What the tool does. A read may reuse a lease; the others are decided on every call. The
    /// default is "write", unless `trust_annotations` is set.
    #[serde(deserialize_with = "value::optional_word")]
    pub(crate) effect: Option<Effect>,
    /// Whether the tool's task is cancelled when its permission ends.
    #[serde(deserialize_with = "value::word")]
    pub(crate) work: Work,
    /// The arguments that name what the tool touches. Policy is asked about each resource.
    #[schemars(with = "Vec<ResourceTable>")]
    pub(crate) resources: Vec<ResourceRule>,
    /// Other arguments that policy sees, by the name under which it sees them.
    pub(crate) facts: BTreeMap<Identifier, FactRule>,
    /// Whether a write may move the folder that it is given, so that everything in the folder is
    /// checked.
    pub(crate) moves: bool,
    /// Whether the tool may run as a task.
    pub(crate) background: bool,
    /// Decide every call without a lease, even a read.
    pub(crate) fresh: bool,
    /// OAuth scopes that a caller needs, all of them.
    #[serde(deserialize_with = "value::scopes")]
    #[schemars(with = "form::Strings")]
    pub(crate) scopes: Vec<String>,
    /// Ids in the tool's result that only the same caller may use later.
    pub(crate) issues: Vec<Issues>,
    /// Arguments that take back an id which a tool `issues`.
    pub(crate) takes: Vec<Takes>,
    /// The most calls by each tenant per second, minute, hour or day.
    #[schemars(with = "Option<form::Rate>")]
    pub(crate) rate: Option<Rate>,
    /// The most calls at once by each tenant.
    #[serde(deserialize_with = "shares::count")]
    #[schemars(with = "Option<form::Count<1_000_000>>")]
    pub(crate) concurrency: Option<usize>,
    /// Make each call wait until a person approves it.
    pub(crate) approval: bool,
    /// Keep showing a sealed task's result after the caller has lost access to its resources.
    pub(crate) sealed_copy: bool,
    /// What happens to a secret in a call or a result. The default is the upstream's setting.
    #[serde(deserialize_with = "value::optional_word")]
    pub(crate) secrets: Option<Secrets>,
    /// What to remove from results besides secrets. The default is the upstream's setting.
    #[schemars(with = "Option<Vec<RedactKind>>")]
    pub(crate) redact: Option<Redact>,
    /// Ask the classifier, if there is one. The default is the upstream's setting.
    pub(crate) classify: Option<bool>,
    /// Limits on the arguments of a call.
    #[serde(rename = "arguments")]
    pub(crate) bounds: Option<Bounds>,
    /// The parts of a result that the caller sees.
    #[serde(rename = "result")]
    pub(crate) projection: Option<Projection>,
    /// Return an empty result when this read is slow or something is down.
    pub(crate) optional: Option<Optional>,
}

/// Where a result holds a handle of the tool's own.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Issues {
    /// A name for this kind of id, which `takes` refers to.
    pub(crate) kind: Identifier,
    /// A JSON pointer to the id in the result.
    pub(crate) at: Pointer,
    /// A JSON pointer to a string in the result that holds JSON. `at` then applies to that JSON.
    pub(crate) inside: Option<Pointer>,
}

/// An argument that takes such a handle back.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Takes {
    /// The kind of id, as named under `issues`.
    pub(crate) kind: Identifier,
    /// A JSON pointer to the id in the arguments.
    pub(crate) at: Pointer,
    /// Allow a call that leaves the argument out.
    #[serde(default)]
    pub(crate) optional: bool,
}

#[derive(Clone)]
pub(crate) struct ResourceRule {
    pub(crate) class: String,
    pub(crate) source: Source,
    pub(crate) lower: bool,
    pub(crate) optional: bool,
    /// How a path or a URL is resolved. A plain id has none.
    pub(crate) resolve: Option<Resolve>,
}

/// How a path or a URL is brought to its one form.
#[derive(Clone)]
pub(crate) struct Resolve {
    pub(crate) is_url: bool,
    /// What a relative path starts from.
    pub(crate) base: Option<Template>,
    /// Whether the server sees the gateway's files. By default only a program does.
    pub(crate) local: Option<bool>,
    /// The call reaches every folder below the path too.
    pub(crate) deep: bool,
}

#[derive(Clone)]
pub(crate) enum Source {
    At(Pointer),
    Template(Vec<Piece>),
    /// No argument narrows it.
    WholeClass,
}

#[derive(Clone)]
pub(crate) enum Piece {
    Text(String),
    Argument(Pointer),
}

/// A JSON pointer into a call's arguments, in which `*` stands for every item or member.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", example = &"/id")]
pub(crate) struct Pointer(pub(crate) Vec<String>);

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct FactRule {
    /// A JSON pointer to the argument.
    pub(crate) at: Pointer,
    /// The type that policy sees.
    #[serde(rename = "type", deserialize_with = "value::word")]
    pub(crate) kind: FactType,
    /// Allow a call that leaves the argument out.
    #[serde(default)]
    pub(crate) optional: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum FactType {
    Long,
    Decimal,
    String,
    Bool,
    Strings,
}

impl FactType {
    /// Whether `fact` can be one of this type.
    pub(crate) fn admits(self, fact: &Fact) -> bool {
        matches!(
            (self, fact),
            (Self::Long, Fact::Long(_))
                | (Self::Decimal, Fact::Decimal(_))
                | (Self::String, Fact::String(_))
                | (Self::Bool, Fact::Bool(_))
                | (Self::Strings, Fact::Strings(_))
                | (_, Fact::Unknown)
        )
    }
}

/// The name of a fact, a class or a kind of handle.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub(crate) struct Identifier(pub(crate) String);

/// A resource that a call names.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ResourceTable {
    /// The kind of resource, such as "document".
    class: Identifier,
    /// A JSON pointer to the id, or ids, in the arguments. `*` stands for every item or member.
    at: Option<Pointer>,
    /// An id made from several arguments, such as "{/owner}/{/repo}". Give either this or `at`.
    id: Option<String>,
    /// Convert the id to lower case before policy sees it.
    #[serde(default, deserialize_with = "value::optional_word")]
    case: Option<Case>,
    /// Allow a call that leaves the argument out. It then counts as a call on the whole class.
    #[serde(default)]
    optional: bool,
    /// Resolve the argument as a path or a URL before policy sees it.
    #[serde(default, rename = "type", deserialize_with = "value::optional_word")]
    form: Option<Form>,
    /// The folder from which a relative path starts.
    base: Option<Root>,
    /// Whether the server sees the gateway's files, so that links can be resolved. By default only
    /// a stdio server does.
    local: Option<bool>,
    /// Whether the call also reaches everything below the path.
    #[serde(default)]
    deep: bool,
}

#[derive(PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Form {
    Path,
    Url,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Case {
    Lower,
}

static UNLISTED: ToolRule = ToolRule::DEFAULT;

impl Tools {
    /// The table for a tool. `None` means that the tool is hidden and refused.
    pub(crate) fn rule(&self, name: &str) -> Option<&ToolRule> {
        if self.rules.is_empty() { Some(&UNLISTED) } else { self.table(name).map(|table| table.1) }
    }

    /// The table that was written for `name`, with its own name or glob.
    pub(crate) fn table(&self, name: &str) -> Option<(&String, &ToolRule)> {
        if let Some(table) = self.rules.get_key_value(name) {
            return Some(table);
        }
        // A server that ignores letter case would run the listed tool under a glob's rule.
        if self.rules.keys().any(|listed| listed.eq_ignore_ascii_case(name)) {
            return None;
        }
        let best = self.globs.iter().find(|glob| glob.exact.matches(name))?;
        let mut rivals = self.globs.iter().take_while(|glob| glob.literals >= best.literals);
        if let Some(rival) = rivals.find(|g| g.text != best.text && g.any_case.matches(name)) {
            let (best, rival) = (&best.text, &rival.text);
            tracing::warn!("a tool fits both `{best}` and `{rival}`; list it by name to allow it");
            return None;
        }
        self.rules.get_key_value(&best.text)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    pub(crate) fn rules(&self) -> impl Iterator<Item = (&String, &ToolRule)> {
        self.rules.iter()
    }
}

impl From<BTreeMap<String, ToolRule>> for Tools {
    fn from(rules: BTreeMap<String, ToolRule>) -> Self {
        let glob = |text: &String| Glob {
            text: text.clone(),
            literals: text.chars().filter(|c| !['*', '?'].contains(c)).count(),
            exact: WildMatch::new(text),
            any_case: WildMatch::new_case_insensitive(text),
        };
        let mut globs: Vec<_> =
            rules.keys().filter(|name| name.contains(['*', '?'])).map(glob).collect();
        globs.sort_by_key(|glob| std::cmp::Reverse(glob.literals));
        Self { rules, globs }
    }
}

impl ToolRule {
    const DEFAULT: Self = Self {
        effect: None,
        work: Work::Live,
        resources: Vec::new(),
        facts: BTreeMap::new(),
        moves: true,
        background: true,
        fresh: false,
        scopes: Vec::new(),
        issues: Vec::new(),
        takes: Vec::new(),
        rate: None,
        concurrency: None,
        approval: false,
        sealed_copy: false,
        secrets: None,
        redact: None,
        classify: None,
        bounds: None,
        projection: None,
        optional: None,
    };

    /// From running as a task, which no deadline or cache would cover.
    pub(crate) fn is_barred(&self) -> bool {
        !self.background || self.optional.is_some()
    }

    /// Whether the gateway may change its arguments, other than for a secret in them.
    pub(crate) fn rewrites(&self) -> bool {
        self.bounds.is_some() || self.resources.iter().any(|resource| resource.resolve.is_some())
    }

    pub(super) fn check(
        &self,
        upstream: &super::Upstream,
        is_tool: bool,
    ) -> Result<(), &'static str> {
        let drops = self.bounds.as_ref().is_some_and(|bounds| bounds.allow.is_some());
        let caches = self.optional.as_ref().is_some_and(|own| own.cache.is_some());
        Err(if self.sealed_copy && self.work != Work::Sealed {
            r#"`sealed_copy` needs `work = "sealed"`"#
        } else if self.optional.is_some() && (self.effect != Some(Effect::Read) || self.approval) {
            r#"`optional` needs `effect = "read"`, and no `approval`"#
        } else if caches && (upstream.permits || !self.issues.is_empty()) {
            "`cache` cannot go with `permits` or `issues`; remove one"
        } else if upstream.public && (self.approval || caches || self.projection.is_some()) {
            "a public upstream keeps no records, so it takes no `approval`, `cache` or `result`; remove `public`"
        } else if !is_tool && (drops || self.projection.is_some() || self.optional.is_some()) {
            "`allow`, `result` and `optional` are for tools; remove them from a method"
        } else {
            return Ok(());
        })
    }

    pub(super) fn check_for_prompt(&self) -> Result<(), &'static str> {
        let shapes = self.projection.is_some() || self.optional.is_some();
        let drops = self.bounds.as_ref().is_some_and(|bounds| bounds.allow.is_some());
        if shapes || drops || self.work == Work::Sealed {
            Err("`allow`, `result`, `optional` and `work` are for tools; remove them")
        } else if self.facts.values().any(|fact| fact.kind != FactType::String) {
            Err(r#"each fact needs `type = "string"`, since a prompt's arguments are text"#)
        } else {
            Ok(())
        }
    }

    /// Whether a decision rests on any of its arguments.
    pub(crate) fn reads_arguments(&self) -> bool {
        let is_named = |own: &ResourceRule| !matches!(own.source, Source::WholeClass);
        !self.facts.is_empty() || !self.takes.is_empty() || self.resources.iter().any(is_named)
    }

    /// The names of the arguments that policy is shown.
    pub(crate) fn arguments(&self) -> impl Iterator<Item = &String> {
        let mut pointers: Vec<_> = self.facts.values().map(|fact| &fact.at).collect();
        for resource in &self.resources {
            match &resource.source {
                Source::At(pointer) => pointers.push(pointer),
                Source::Template(pieces) => {
                    pointers.extend(pieces.iter().filter_map(|piece| match piece {
                        Piece::Argument(pointer) => Some(pointer),
                        Piece::Text(_) => None,
                    }))
                }
                Source::WholeClass => {}
            }
        }
        pointers.into_iter().filter_map(|pointer| pointer.0.first()).filter(|name| *name != "*")
    }
}

impl Resolve {
    pub(crate) fn has_relative_base(&self) -> bool {
        let anyone =
            Identity { tenant: Some("t".into()), principal: "p".into(), ..Identity::default() };
        self.base
            .as_ref()
            .and_then(|base| base.fill(&anyone))
            .is_some_and(|base| !base.starts_with('/'))
    }
}

impl Default for ToolRule {
    fn default() -> Self {
        Self::DEFAULT
    }
}

/// Checks within the visitor, so that an error has the resource's line and not its list's.
impl<'de> Deserialize<'de> for ResourceRule {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Checked;
        impl<'de> Visitor<'de> for Checked {
            type Value = ResourceRule;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a table")
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<ResourceRule, A::Error> {
                let table = ResourceTable::deserialize(MapAccessDeserializer::new(table))?;
                table.try_into().map_err(A::Error::custom)
            }
        }
        from.deserialize_map(Checked)
    }
}

impl TryFrom<ResourceTable> for ResourceRule {
    type Error = &'static str;

    fn try_from(table: ResourceTable) -> Result<Self, Self::Error> {
        let source = match (table.at, table.id) {
            (Some(pointer), None) => Source::At(pointer),
            (None, Some(template)) => Source::Template(pieces(&template)?),
            (None, None) => Source::WholeClass,
            _ => return Err(r#"give a resource either `at = "/argument"` or `id = "{/a}/{/b}"`"#),
        };
        let ResourceTable { form, base, local, deep, .. } = table;
        let resolve = match form {
            Some(_) if !matches!(source, Source::At(_)) => {
                return Err(r#"`type` goes with `at = "/argument"`"#);
            }
            Some(Form::Url) | None if base.is_some() || deep => {
                return Err(r#"`base` and `deep` go with `type = "path"`"#);
            }
            None if local.is_some() => return Err(r#"`local` goes with `type = "path"` or "url""#),
            form => form.map(|form| Resolve {
                is_url: form == Form::Url,
                base: base.map(|base| base.0),
                local,
                deep,
            }),
        };
        Ok(Self {
            resolve,
            class: table.class.0,
            source,
            lower: table.case.is_some(),
            optional: table.optional,
        })
    }
}

fn pieces(mut template: &str) -> Result<Vec<Piece>, &'static str> {
    let mut pieces = Vec::new();
    while let Some((text, rest)) = template.split_once('{') {
        let (pointer, rest) = rest.split_once('}').ok_or("close each `{` in `id` with `}`")?;
        let pointer = Pointer::try_from(pointer.to_owned())?;
        if pointer.0.iter().any(|step| step == "*") {
            return Err("`*` works in `at`, not in `id`");
        }
        if text.is_empty() && !pieces.is_empty() {
            return Err("put a separator such as `/` between two arguments in `id`");
        }
        pieces.extend([Piece::Text(text.to_owned()), Piece::Argument(pointer)]);
        template = rest;
    }
    pieces.push(Piece::Text(template.to_owned()));
    Ok(pieces)
}

impl TryFrom<String> for Pointer {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let steps = text.strip_prefix('/').ok_or(r#"begin a pointer with `/`, as in "/doc""#)?;
        Ok(Self(steps.split('/').map(|step| step.replace("~1", "/").replace("~0", "~")).collect()))
    }
}

impl Identifier {
    pub(crate) fn is_valid(name: &str) -> bool {
        !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_' || c == '-')
    }
}

impl TryFrom<String> for Identifier {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        if Self::is_valid(&name) {
            Ok(Self(name))
        } else {
            Err("name a class, a fact or a kind with letters, digits, `_` and `-`")
        }
    }
}

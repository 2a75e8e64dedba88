//! The resources that a policy set names, which a call on their class or folder reaches too.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::Bound,
    path::Path,
};

use cedar_policy::{Entities, Entity, EntityUid};
use percent_encoding::percent_decode_str;
use serde_json::Value;
use uuid::Uuid;

use super::{
    syntax,
    vocabulary::{Classes, Form, IdKind},
};
use crate::{
    lease::{Resource, normalized},
    target::{ANY, NamedPaths, Pattern, PatternRule, inside, respelled},
};

#[derive(Default)]
pub(super) struct Names {
    /// The ids that rules name as `Resource::"CLASS:ID"`, by class.
    entities: BTreeMap<String, BTreeSet<String>>,
    /// The other resources of the entities file, by class.
    filed: BTreeMap<String, Filed>,
    /// What `resource.id` is compared with, whatever the class.
    pub(super) ids: BTreeSet<String>,
    /// Those from a rule that says which class, tool or upstream it means.
    scoped: BTreeSet<String>,
    patterns: BTreeMap<String, Pattern>,
    rules: Vec<PatternRule>,
    /// The URIs among all these, by what they decode to.
    uris: BTreeMap<String, BTreeSet<String>>,
    /// The ids that are UUIDs, by their value.
    uuids: BTreeMap<Uuid, BTreeSet<String>>,
    /// By class, the URLs that a rule which restricts has after `in`.
    sites: BTreeMap<String, BTreeSet<String>>,
    /// An example of each tool that a rule on some resources is kept to. `None` stands for the
    /// tool of the call, in a rule that is kept to an effect.
    pub(super) tools: BTreeSet<Option<String>>,
    /// The type and id of each entity in a rule.
    mentioned: BTreeSet<(String, String)>,
    reads_tags: bool,
    /// A rule compares `resource.id` with something that only a call has.
    pub(super) reads_any_id: bool,
    classes: Classes,
}

/// Resources in groups whose members no rule can tell apart, so that one answers for the rest.
#[derive(Default)]
struct Filed {
    groups: BTreeMap<String, usize>,
    one_of_each: BTreeSet<String>,
}

impl Names {
    pub(super) fn new(classes: Classes) -> Self {
        Self { classes, ..Self::default() }
    }

    fn add_uri(&mut self, uri: &str) {
        self.uris.entry(respelled(&decoded(uri))).or_default().insert(uri.into());
    }

    /// The other spellings of `uri` that policy names. SDKs decode a URI before they match it
    /// with a template, turn its parts into numbers and UUIDs, and may ignore its query and fragment.
    pub(super) fn aliases(&self, uri: &str) -> BTreeSet<String> {
        let mut found = BTreeSet::new();
        if self.uris.is_empty() && self.patterns.is_empty() {
            return found;
        }
        let cut = |marks: &[char]| uri.split(marks).next().unwrap_or(uri);
        let is_new =
            |key: &String| self.patterns.values().any(|own| own.matches(key) && !own.matches(uri));
        for plain in BTreeSet::from([uri, cut(&['#']), cut(&['#', '?'])]).into_iter().map(decoded) {
            let usual = respelled(&plain);
            found.extend(self.uris.get(&usual).into_iter().flatten().cloned());
            found.extend([plain, usual].into_iter().filter(is_new));
        }
        found.remove(uri);
        found
    }

    pub(super) fn add_policy(&mut self, policy: &Value) {
        let is_id = |node: &Value| syntax::path(node).is_some_and(|own| own == ["resource", "id"]);
        let (mut rule, mut ids, mut is_scoped) = (PatternRule::default(), Vec::new(), false);
        let (mut uses, mut plain_uses) = (0, 0);
        for node in syntax::nodes(policy) {
            if let Some((kind, id)) = syntax::entity(node) {
                self.mentioned.insert((kind.into(), id.into()));
                is_scoped |= matches!(kind, "Class" | "Upstream");
                rule.reads_parents |= matches!(kind, "Collection" | "Tenant");
                if kind == "Resource"
                    && let Some((class, id)) = id.split_once(':')
                {
                    self.entities.entry(class.into()).or_default().insert(id.into());
                    rule.names.insert(id.trim_end_matches('/').into());
                    if class == Resource::URI {
                        self.add_uri(id);
                    }
                }
            }
            self.reads_tags |= node.get("hasTag").or(node.get("getTag")).is_some();
            is_scoped |= matches!(
                syntax::path(node).as_deref(),
                Some(["resource", "class"] | ["context", "tool" | "upstream"])
            );
            uses += usize::from(is_id(node));
            let sides = || ["left", "right"].into_iter().filter_map(|side| node.get(side));
            if !sides().any(is_id) {
                continue;
            }
            plain_uses += usize::from(syntax::comparison(node).is_some());
            for text in sides().flat_map(syntax::nodes).filter_map(|own| own.get("Value")?.as_str())
            {
                ids.push(text.to_owned());
                rule.names.insert(text.into());
                if text.contains(':') {
                    self.add_uri(text);
                }
            }
            if let Some(pattern) = syntax::pattern(node) {
                ids.push(pattern.clone());
                self.patterns.insert(pattern.clone(), Pattern::new(&pattern));
                rule.patterns.push(pattern);
            }
        }
        self.add_sites(policy);
        rule.names.iter().for_each(|id| self.add_uuid(id));
        let reads_tags = syntax::nodes(policy).any(|node| node.get("hasTag").is_some());
        if !ids.is_empty() || !rule.names.is_empty() || rule.reads_parents || reads_tags {
            for test in syntax::nodes(policy).filter_map(syntax::comparison) {
                match *test.attribute {
                    ["context", "tool"] => self.tools.extend(test.texts.into_iter().map(Some)),
                    ["context", "effect"] => self.tools.extend([None]),
                    _ => {}
                }
            }
        }
        self.reads_any_id |= uses > plain_uses;
        if is_scoped {
            self.scoped.extend(ids.iter().cloned());
        }
        self.ids.extend(ids);
        self.rules.extend(Some(rule).filter(|rule| !rule.patterns.is_empty()));
    }

    fn add_uuid(&mut self, id: &str) {
        if let Ok(uuid) = Uuid::try_parse(id) {
            self.uuids.entry(uuid).or_default().insert(id.into());
        }
    }

    fn add_sites(&mut self, policy: &Value) {
        let is = |node: &Value, key, word| node.get(key).is_some_and(|own| own == word);
        let restricts = |node: &&Value| {
            is(node, "effect", "forbid")
                || is(node, "kind", "unless")
                || node.get("!").or(node.pointer("/annotations/approval")).is_some()
        };
        let tests = syntax::nodes(policy).filter(restricts).flat_map(syntax::nodes);
        let tests =
            tests.filter_map(|node| if is(node, "op", "in") { Some(node) } else { node.get("in") });
        for (kind, name) in tests.flat_map(syntax::nodes).filter_map(syntax::entity) {
            if let Some((class, id)) =
                name.split_once(':').filter(|own| kind == "Resource" && own.1.contains("://"))
            {
                self.sites.entry(class.into()).or_default().insert(id.into());
            }
        }
    }

    /// The named ids whose restrictions hold for `id` too: the same UUID, and URLs that it is below.
    /// Each comes after an id beside it that no rule singles out.
    pub(super) fn kin(&self, class: &str, id: &str) -> Vec<(String, String)> {
        let is_above = |site: &&String| {
            id.strip_prefix(site.trim_end_matches('/'))
                .is_some_and(|rest| rest.starts_with(['/', '?']))
        };
        let beside = |site: &str| format!("{}{ANY}", site.trim_end_matches('/'));
        let sites = self.sites.get(class).into_iter().flatten().filter(is_above);
        let same =
            Uuid::try_parse(id).ok().and_then(|own| self.uuids.get(&own)).into_iter().flatten();
        sites.chain(same).filter(|own| *own != id).map(|own| (beside(own), own.clone())).collect()
    }

    /// Adds the resources of the entities file. Call this after the policies are added.
    pub(super) fn add_file(&mut self, entities: &Entities) {
        let is_resource = |own: &&Entity| own.uid().type_name().basename() == "Resource";
        let resources = entities.iter().filter(is_resource);
        let resources =
            BTreeMap::from_iter(resources.map(|own| (own.uid().id().unescaped().to_owned(), own)));
        let mut groups = HashMap::new();
        for (name, entity) in &resources {
            let Some((class, id)) = name.split_once(':') else { continue };
            if class == Resource::URI {
                self.add_uri(id);
            }
            self.add_uuid(id);
            if self.reads_any_id || self.is_in_rule(class, id) {
                self.entities.entry(class.into()).or_default().insert(id.into());
                continue;
            }
            let ancestors = self.is_path(class, id).then(|| Path::new(id).ancestors());
            let folders = ancestors.into_iter().flatten().flat_map(Path::to_str);
            let above = folders
                .clone()
                .flat_map(|own| [format!("{class}:{own}"), format!("{class}:{own}/")]);
            let line = above.filter_map(|own| resources.get(&own)).chain([entity]);
            let parents = line.flat_map(|own| entities.ancestors(&own.uid())).flatten();
            let parts = |uid: &EntityUid| {
                (uid.type_name().basename().to_owned(), uid.id().unescaped().to_owned())
            };
            let tags = self.reads_tags.then(|| entity.tags()).into_iter().flatten();
            let traits = (
                class,
                BTreeSet::from_iter(parents.map(parts).filter(|own| self.mentioned.contains(own))),
                folders.clone().find(|own| self.is_in_rule(class, own)),
                BTreeMap::from_iter(
                    tags.map(|(key, value)| (key, value.ok().map(|own| own.to_string()))),
                ),
                Vec::from_iter(self.patterns.values().map(|own| own.matches(id))),
            );
            let (count, filed) = (groups.len(), self.filed.entry(class.into()).or_default());
            let group = *groups.entry(traits).or_insert(count);
            filed.groups.insert(id.into(), group);
            filed.one_of_each.extend((group == count).then(|| id.into()));
        }
    }

    /// Returns the named paths, by which to find what a call reaches on the disk.
    pub(super) fn paths(&self) -> NamedPaths {
        let filed = self.filed.values().flat_map(|own| own.groups.keys());
        let entities = self.entities.values().flatten().chain(filed);
        let is_local = self.classes.values().flatten().any(|form| form.local);
        NamedPaths::new(self.rules.clone(), entities, self.ids.iter(), is_local)
    }

    /// Whether a rule names `id`, with or without a final slash.
    fn is_in_rule(&self, class: &str, id: &str) -> bool {
        let named = self.entities.get(class).into_iter().chain([&self.ids]);
        named.into_iter().any(|all| all.contains(id) || all.contains(&format!("{id}/")))
    }

    fn is_named(&self, class: &str, path: &str) -> bool {
        let is_filed = |own: &Filed| {
            own.groups.contains_key(path) || own.groups.contains_key(&format!("{path}/"))
        };
        self.is_in_rule(class, path) || self.filed.get(class).is_some_and(is_filed)
    }

    /// Whether policy says something of `alias` that it does not say of the `real` path.
    pub(super) fn tell_apart(&self, class: &str, alias: &str, real: &str) -> bool {
        let own = Path::new(alias).ancestors().take_while(|own| !Path::new(real).starts_with(own));
        own.flat_map(Path::to_str).any(|path| self.is_named(class, path))
            || self.patterns.values().any(|own| own.matches(alias) && !own.matches(real))
    }

    /// An id that no rule singles out, in each folder around `path` that policy names.
    pub(super) fn around(&self, class: &str, path: &str) -> Vec<String> {
        let folders = Path::new(path).ancestors().flat_map(Path::to_str);
        let is_named = |(folder, id): &(&str, String)| {
            *folder == "/" || self.is_named(class, folder) || self.ids.contains(id)
        };
        folders
            .map(|own| (own, inside(own, &ANY.to_string())))
            .filter(is_named)
            .map(|(_, id)| id)
            .collect()
    }

    /// An id that no rule singles out. `None` if the class has no ids.
    pub(super) fn unnamed(&self, class: &str) -> Option<String> {
        self.classes.get(class).filter(|forms| !forms.is_empty()).map(|_| ANY.into())
    }

    pub(super) fn members(&self, class: &str) -> impl Iterator<Item = &String> {
        let forms = self.classes.get(class).into_iter().flatten();
        // A rule that names no class is taken to mean the one whose type its id has, if there is one.
        let fits = move |id: &&String| {
            let is_typed = |form: &Form| match form.kind {
                IdKind::Plain => false,
                IdKind::Url => {
                    ["http://", "https://", "file://", "/"].iter().any(|own| id.starts_with(own))
                }
                IdKind::Path | IdKind::RelativePath => id.starts_with('/'),
            };
            let is_others = self.classes.values().flatten().any(is_typed);
            self.scoped.contains(*id) || forms.clone().any(|form| !is_others || is_typed(form))
        };
        let filed = self.filed.get(class).into_iter().flat_map(|own| &own.one_of_each);
        self.entities
            .get(class)
            .into_iter()
            .flatten()
            .chain(filed)
            .chain(self.ids.iter().filter(fits))
    }

    /// The ids of `class` that only the entities file names, each with the number of its group.
    pub(super) fn groups(&self, class: &str) -> Option<&BTreeMap<String, usize>> {
        self.filed.get(class).map(|own| &own.groups)
    }

    pub(super) fn is_path(&self, class: &str, id: &str) -> bool {
        self.classes.get(class).into_iter().flatten().any(|form| form.is_path(id))
    }

    /// Leaves out the `searched` patterns, whose matches are known.
    pub(super) fn below(&self, class: &str, folder: &str, searched: &[String]) -> BTreeSet<String> {
        let prefix = inside(folder, "");
        let after = (Bound::Excluded(&*prefix), Bound::Unbounded);
        let is_below = |name: &&String| !prefix.is_empty() || !name.starts_with('/');
        let is_open = |name: &&String| !name.contains(ANY) || !searched.contains(name);
        let mut found = BTreeSet::new();
        for names in self.entities.get(class).into_iter().chain([&self.ids]) {
            let within = names.range::<str, _>(after).take_while(|name| name.starts_with(&prefix));
            found.extend(within.filter(is_below).filter(is_open).cloned());
        }
        let mut groups = BTreeSet::new();
        let filed =
            self.filed.get(class).into_iter().flat_map(|own| own.groups.range::<str, _>(after));
        let within = filed.take_while(|(name, _)| name.starts_with(&prefix));
        let firsts = within.filter(|(name, group)| is_below(name) && groups.insert(*group));
        found.extend(firsts.map(|(name, _)| name.clone()));
        // `*/hr/*` names what is in any folder `hr`, but `*/.env` names no folder.
        for pattern in self.patterns.keys().filter(is_open) {
            for (at, _) in pattern.match_indices('/') {
                if let Some((head, rest)) = pattern.split_at_checked(at)
                    && !head.ends_with(ANY)
                    && Pattern::new(head).matches(folder)
                {
                    found.insert(format!("{folder}{rest}"));
                }
            }
        }
        found
    }
}

fn decoded(uri: &str) -> String {
    percent_decode_str(normalized(uri).as_deref().unwrap_or(uri)).decode_utf8_lossy().into()
}

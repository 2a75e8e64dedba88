//! What the config lets a policy speak of: classes and the forms of their ids, tools and issuers.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::config::{FactType, Issuer, Settings, Source, Tools};

#[derive(Clone)]
pub(super) struct Vocabulary {
    pub(super) facts: BTreeMap<String, FactType>,
    pub(super) classes: Classes,
    /// Each upstream's tables: those of its tools, and those of its plain methods.
    pub(super) tables: BTreeMap<String, [Tools; 2]>,
    pub(super) issuers: Vec<Issuer>,
}

/// The forms that the ids of each class take. A class that no argument narrows has none.
pub(super) type Classes = BTreeMap<String, BTreeSet<Form>>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Form {
    pub(super) kind: IdKind,
    pub(super) lower: bool,
    /// The server sees the gateway's files.
    pub(super) local: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum IdKind {
    Plain,
    Path,
    /// A remote path that stays relative, as its `base` is.
    RelativePath,
    Url,
}

impl Vocabulary {
    pub(super) fn of(settings: &Settings) -> Self {
        let (mut classes, mut tables) = (Classes::new(), BTreeMap::new());
        for (name, upstream) in &settings.upstreams {
            tables.insert(name.clone(), [upstream.tools.clone(), upstream.methods.clone()]);
            for rule in upstream.rules().flat_map(|(_, rule)| &rule.resources) {
                let resolve = rule.resolve.as_ref();
                let local =
                    resolve.is_some_and(|own| own.local.unwrap_or(upstream.processes.is_some()));
                let kind = match resolve {
                    None => IdKind::Plain,
                    Some(own) if own.is_url => IdKind::Url,
                    Some(own) if !local && own.has_relative_base() => IdKind::RelativePath,
                    Some(_) => IdKind::Path,
                };
                let forms = classes.entry(rule.class.clone()).or_default();
                if !matches!(rule.source, Source::WholeClass) {
                    forms.insert(Form { kind, lower: rule.lower, local });
                }
            }
        }
        Self { facts: settings.facts(), classes, tables, issuers: settings.issuers.clone() }
    }
}

impl Form {
    /// Whether a resource with this `id` is in each folder above it.
    pub(super) fn is_path(self, id: &str) -> bool {
        match self.kind {
            IdKind::Plain => false,
            IdKind::RelativePath => true,
            IdKind::Path | IdKind::Url => id.starts_with('/'),
        }
    }
}

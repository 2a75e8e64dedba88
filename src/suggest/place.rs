//! A resource, or all the resources in a folder or a class, and how many of them become few.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use serde::{Deserialize, Serialize};

use crate::lease::{Access, Resource, Target};

/// Up to this many resources, or values of a fact, are named one by one.
pub(super) const FEW: usize = 8;
/// Folders below this depth are not told apart.
const MAX_DEPTH: usize = 32;

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Place {
    pub(super) class: String,
    /// A folder is a path, a URL that ends in a slash, or the empty text for the whole class.
    pub(super) id: String,
    pub(super) is_path: bool,
    pub(super) span: Span,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Span {
    /// The folder and everything in it.
    Below,
    /// More of what is directly in the folder than was kept apart.
    Children,
    Exact,
    /// A call on the class that names no member.
    Class,
}

impl Place {
    pub(super) fn whole(class: &str) -> Self {
        Self { class: class.into(), id: String::new(), is_path: false, span: Span::Below }
    }

    pub(super) fn uri(uri: &str) -> Self {
        Self { id: uri.into(), span: Span::Exact, ..Self::whole(Resource::URI) }
    }

    pub(super) fn of(resource: &Resource) -> Self {
        let whole = Self::whole(&resource.class);
        match &resource.id {
            None => Self { span: Span::Class, ..whole },
            // No relative path is `in` this folder, though a deep call reaches them all.
            Some(id) if resource.deep && id == "." => whole,
            Some(id) => {
                let span = if resource.deep && resource.path { Span::Below } else { Span::Exact };
                Self { id: id.clone(), is_path: resource.path, span, ..whole }
            }
        }
    }

    /// What a question needs to be allowed, without what one of its deep paths covers.
    pub(super) fn all_of(access: &Access) -> Vec<Self> {
        let named = access.resources.iter().filter(|own| own.alias.is_none()).map(Self::of);
        let all = BTreeSet::from_iter(named.chain(uris_of(access).map(Self::uri)));
        let is_covered = |own: &&Self| {
            own.span != Span::Class
                && own.folders().iter().any(|folder| folder != *own && all.contains(folder))
        };
        all.iter().filter(|own| !is_covered(own)).cloned().collect()
    }

    pub(super) fn with(&self, span: Span) -> Self {
        Self { span, ..self.clone() }
    }

    pub(super) fn is_whole(&self) -> bool {
        self.id.is_empty() && self.span != Span::Exact
    }

    pub(super) fn contains(&self, other: &Self) -> bool {
        if self.span != Span::Below || self.class != other.class {
            return self == other;
        }
        if self.is_whole() {
            return true;
        }
        let is_inside = if self.is_path {
            Path::new(&other.id).starts_with(&self.id)
        } else {
            other.id.starts_with(&self.id)
        };
        is_inside && self.is_path == other.is_path
    }

    /// The folders that contain it, beginning with its class. A path counts as a folder itself.
    pub(super) fn folders(&self) -> Vec<Self> {
        let ids = if self.is_path {
            let mut above = Vec::from_iter(Path::new(&self.id).ancestors().flat_map(Path::to_str));
            above.retain(|id| !id.is_empty());
            above.reverse();
            above
        } else {
            url_folders(&self.id)
        };
        let folder =
            |id: &str| Self { id: id.into(), is_path: self.is_path, ..Self::whole(&self.class) };
        let folders = ids.into_iter().take(MAX_DEPTH).map(folder);
        [Self::whole(&self.class)].into_iter().chain(folders).collect()
    }

    /// The last part of its id.
    pub(super) fn name(&self) -> &str {
        self.id.trim_end_matches('/').rsplit('/').next().unwrap_or_default()
    }
}

/// The MCP resources that a question reads.
pub(super) fn uris_of(access: &Access) -> impl Iterator<Item = &str> {
    let target = if let Target::Resource(uri) = &access.target { Some(uri) } else { None };
    target.into_iter().chain(&access.links).map(String::as_str)
}

/// Each one ends in a slash, so that no other host or name begins with it.
fn url_folders(id: &str) -> Vec<&str> {
    let is_scheme = |text: &str| {
        !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
    };
    let Some((scheme, _)) = id.split_once("://").filter(|(scheme, _)| is_scheme(scheme)) else {
        return Vec::new();
    };
    let path = id.split(['?', '#']).next().unwrap_or(id);
    let slashes = path.match_indices('/').filter(|(at, _)| *at >= scheme.len() + "://".len());
    slashes.take(MAX_DEPTH).filter_map(|(at, _)| id.get(..=at)).collect()
}

/// Whether `places` are too many to name one by one.
pub(super) fn are_many(places: &BTreeSet<&Place>) -> bool {
    places.len() > FEW || places.iter().any(|own| own.span == Span::Children)
}

/// Returns at most [`FEW`] places that contain all of `places`, which are of one class. A deep path
/// counts as its folder alone. The fullest folders are taken whole first.
pub(super) fn fold(places: &BTreeSet<&Place>) -> Vec<Place> {
    fold_all(places).map(|(_, places)| places).unwrap_or_default()
}

/// The innermost folder that contains all of `places`.
pub(super) fn common_folder(places: &BTreeSet<&Place>) -> Option<Place> {
    fold_all(places).map(|(folder, _)| folder)
}

fn fold_all(places: &BTreeSet<&Place>) -> Option<(Place, Vec<Place>)> {
    let shallow =
        |own: &&Place| own.with(if own.span == Span::Below { Span::Exact } else { own.span });
    let leaves = BTreeSet::from_iter(places.iter().map(shallow));
    let leaves = Vec::from_iter(leaves.into_iter().map(|own| (own.folders(), own)));
    fold_at(leaves.iter().collect(), 0)
}

/// All `leaves` have the same folder at `depth`. Returns their innermost common folder, and the
/// places that stand for them.
fn fold_at(leaves: Vec<&(Vec<Place>, Place)>, depth: usize) -> Option<(Place, Vec<Place>)> {
    let folder = leaves.first().copied()?.0.get(depth)?;
    let (mut own, mut children) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for leaf in leaves {
        match leaf.0.get(depth + 1) {
            Some(child) => children.entry(child).or_default().push(leaf),
            None => own.push(leaf.1.clone()),
        }
    }
    if own.len() + children.len() > FEW || own.iter().any(|own| own.span == Span::Children) {
        return Some((folder.clone(), vec![folder.clone()]));
    }
    let mut parts = Vec::from_iter(children.into_values().flat_map(|own| fold_at(own, depth + 1)));
    if own.is_empty() && parts.len() == 1 {
        return parts.pop();
    }
    while own.len() + parts.iter().map(|part| part.1.len()).sum::<usize>() > FEW {
        let (common, places) = parts.iter_mut().max_by_key(|part| part.1.len())?;
        *places = vec![common.clone()];
    }
    own.extend(parts.into_iter().flat_map(|(_, places)| places));
    Some((folder.clone(), own))
}

//! `allow_paths`: the files and folders whose secrets are samples.

use std::path::{Path, PathBuf};

use super::{
    pointer,
    targets::{Site, resolve},
};
use crate::{
    config::{Settings, Source, Template, ToolRule},
    gateway::fault::Fault,
    lease::{Effect, Identity, Resource},
    mcp::Value,
    target::tidy,
};

const CROSSES: Fault = Fault::InvalidParams(
    "this could move a file into a folder where secrets are not redacted, so it is refused; read \
     the file, and write it there",
);

pub(crate) struct AllowedPaths {
    /// It is the config's, with its links resolved. No link below it is followed, or whoever can make
    /// one could widen the allowance.
    folder: PathBuf,
    paths: Vec<Template>,
}

impl AllowedPaths {
    pub(crate) fn new(settings: &Settings) -> Option<Self> {
        let folder = &settings.upstreams.values().next()?.folder;
        let paths = Vec::from_iter(settings.content.allow_paths.iter().map(|path| path.0.clone()));
        (!paths.is_empty())
            .then(|| Self { folder: folder.canonicalize().unwrap_or(folder.clone()), paths })
    }

    /// Whether a call that has `resources` reaches allowed files alone.
    pub(crate) fn cover(&self, resources: &[Resource], caller: &Identity) -> bool {
        let allowed = self.of(caller);
        let is_allowed = |own: &Resource| {
            own.path && own.id.as_ref().is_some_and(|path| is_within(&allowed, path))
        };
        !resources.is_empty() && resources.iter().all(is_allowed)
    }

    fn of(&self, caller: &Identity) -> Vec<PathBuf> {
        let paths = self.paths.iter().filter_map(|path| path.fill(caller));
        paths.map(|path| tidy(&self.folder.join(path))).collect()
    }

    /// Whether the call names allowed files alone. One that could move another among them fails.
    pub(crate) async fn cover_arguments(
        &self,
        rule: &ToolRule,
        given: Option<Value<'_>>,
        site @ (_, _, caller, _): Site<'_>,
    ) -> Result<bool, Fault> {
        let (allowed, mut paths) = (self.of(caller), Vec::new());
        let (mut has_others, mut targets) = (false, Vec::new());
        for resource in &rule.resources {
            let (Source::At(at), Some(_)) = (&resource.source, &resource.resolve) else {
                has_others = true;
                continue;
            };
            let found = pointer::find(at, given).unwrap_or_default();
            let values = found.into_iter().flatten().flat_map(pointer::spread);
            let texts = values.filter_map(|value| Some(value.as_str()?.into_owned()));
            let texts = texts.filter(|text| !text.is_empty()).collect();
            // A path that has no one form is refused further on.
            let Ok(resolved) = resolve(false, resource, site, Some(texts)).await else {
                return Ok(false);
            };
            for path in resolved.into_iter().flat_map(|own| own.also.into_iter().chain([own.form]))
            {
                targets.extend((!is_source(&at.0)).then(|| path.clone()));
                paths.push(path);
            }
        }
        let touches = |path: &String| {
            is_within(&allowed, path) || allowed.iter().any(|own| own.starts_with(path))
        };
        let all_within = paths.iter().all(|path| is_within(&allowed, path));
        let moves = rule.moves && rule.effect != Some(Effect::Read) && paths.len() > 1;
        // Without a target, a list of sources may hold one.
        let targets = if targets.is_empty() { &paths } else { &targets };
        if moves && !all_within && targets.iter().any(touches) {
            return Err(CROSSES);
        }
        Ok(all_within && !paths.is_empty() && !has_others)
    }
}

/// Whether the argument's name says that files only leave the place that it names.
fn is_source(pointer: &[String]) -> bool {
    let name = pointer.iter().rfind(|step| *step != "*").map(|name| name.to_lowercase());
    name.is_some_and(|name| {
        ["source", "src", "from", "old"].iter().any(|own| name.starts_with(own))
    })
}

fn is_within(allowed: &[PathBuf], path: &str) -> bool {
    allowed.iter().any(|own| Path::new(path).starts_with(own))
}

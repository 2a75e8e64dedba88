//! The folders that a gateway serves, held against files that turn up while it runs.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::{
    FileError, OwnFiles, PolicyFiles, Settings, Upstream,
    exposure::{ANYONE, served_by},
};

/// A served folder, with its links resolved. Any name may stand where it has [`ANYONE`]. This is a
/// stored format.
#[derive(Serialize, Deserialize)]
pub(crate) struct Served(pub(super) PathBuf);

/// Policy is read again without the config, so a new link must not lead it into a served folder.
pub(crate) struct PolicyLinks {
    files: Option<PolicyFiles>,
    /// These were looked at with the config.
    known: OwnFiles,
    upstreams: Vec<(String, Upstream)>,
}

impl Served {
    pub(crate) fn into_path(self) -> PathBuf {
        self.0
    }

    pub(crate) fn depends_on_caller(&self) -> bool {
        has_anyone(&self.0)
    }

    /// One of `own` that it is or lies above.
    pub(crate) fn shows<'a>(&self, own: &'a OwnFiles) -> Option<&'a Path> {
        own.paths().find(|file| self.holds(file))
    }

    fn holds(&self, file: &Path) -> bool {
        let mut names = file.iter().map(|name| name.to_string_lossy());
        self.0.iter().map(|own| own.to_string_lossy()).all(|own| {
            let around = own.split_once(ANYONE).zip(own.rsplit_once(ANYONE));
            names.next().is_some_and(|name| match around {
                Some(((head, _), (_, tail))) => name.starts_with(head) && name.ends_with(tail),
                None => name == own,
            })
        })
    }

    /// Returns only what is evidently a folder, since a mere word may be a secret. This blocks.
    pub(crate) fn all(settings: &Settings) -> Vec<Self> {
        let of = |upstream: &Upstream| {
            let start = upstream.working_folder().canonicalize().unwrap_or_default();
            served_by(upstream).into_iter().filter(move |folder| {
                let mut fixed = folder.0.ancestors().filter(|path| !has_anyone(path));
                let is_within = |fixed: &Path| !folder.depends_on_caller() || fixed != start;
                fixed.next().is_some_and(|fixed| fixed.is_dir() && is_within(fixed))
            })
        };
        settings.upstreams.values().flat_map(of).collect()
    }
}

impl fmt::Display for Served {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.to_string_lossy().replace(ANYONE, "*"))
    }
}

impl PolicyLinks {
    pub(crate) fn of(settings: &Settings) -> Self {
        let files = settings.policy.files.clone();
        let upstreams = settings.upstreams.clone().into_iter().collect();
        Self { known: OwnFiles::of_policy(files.as_ref()), files, upstreams }
    }

    /// This blocks.
    pub(crate) fn check(&self) -> Result<(), FileError> {
        let Some(files) = &self.files else { return Ok(()) };
        let now = OwnFiles::of_policy(Some(files));
        let is_new = |file: &&Path| !self.known.paths().any(|known| known == *file);
        let new: Vec<_> = now.paths().filter(is_new).collect();
        if new.is_empty() {
            return Ok(());
        }
        for (name, upstream) in &self.upstreams {
            let holds_one = |folder: &Served| new.iter().any(|file| folder.holds(file));
            if let Some(folder) = served_by(upstream).into_iter().find(holds_one) {
                let problem = format!(
                    "a link in this folder leads into {folder}, which upstream {name} serves, so a \
                     caller could edit the policy; put a copy in place of the link"
                );
                return Err(FileError::new(&files.dir, problem));
            }
        }
        Ok(())
    }
}

fn has_anyone(path: &Path) -> bool {
    path.to_string_lossy().contains(ANYONE)
}

//! The text of one policy set, as it is read from disk and as it is archived.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};
use walkdir::{DirEntry, WalkDir};

use super::vocabulary::{Classes, Vocabulary};
use crate::config::{FactType, FileError, PolicyFiles, Settings, read_text};

const SCHEMA: &str = include_str!("../../policies/schema.cedarschema");
const NO_FACTS: &str = "type Facts = {};";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Sources {
    pub(super) schema: String,
    /// The policies' texts, by file name within the policy folder.
    pub(super) policies: BTreeMap<String, String>,
    pub(super) entities: Option<String>,
    /// This is `None` in a set that the first release archived. It asked only about the resources
    /// that a call named, and its receipts replay that way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) classes: Option<Classes>,
}

pub(super) enum Unloaded {
    /// Only an edit can mend it.
    Invalid(FileError),
    /// The same files may load at the next try.
    Disk(FileError),
}

/// Changes whenever one of the files does.
pub(super) type Stamp = Result<Vec<(PathBuf, Option<[i128; 6]>)>, String>;

impl Sources {
    /// Without `files`, any authenticated caller is allowed.
    pub(crate) fn of(settings: &Settings, files: Option<&PolicyFiles>) -> Result<Self, FileError> {
        Ok(Self::try_read(files, &Vocabulary::of(settings))?)
    }

    /// Returns a set with other texts, for the same config.
    pub(crate) fn with_texts(
        &self,
        policies: BTreeMap<String, String>,
        entities: Option<String>,
    ) -> Self {
        Self { schema: self.schema.clone(), policies, entities, classes: self.classes.clone() }
    }

    /// The policies' texts by file name, and the text of the entities file.
    pub(crate) fn texts(&self) -> (&BTreeMap<String, String>, Option<&String>) {
        (&self.policies, self.entities.as_ref())
    }

    #[cfg(test)]
    pub(crate) fn read(
        files: Option<&PolicyFiles>,
        facts: &BTreeMap<String, FactType>,
    ) -> Result<Self, FileError> {
        let (classes, tables, issuers) = Default::default();
        Ok(Self::try_read(files, &Vocabulary { facts: facts.clone(), classes, tables, issuers })?)
    }

    pub(super) fn try_read(
        files: Option<&PolicyFiles>,
        vocabulary: &Vocabulary,
    ) -> Result<Self, Unloaded> {
        let (schema, classes) = (schema(&vocabulary.facts), Some(vocabulary.classes.clone()));
        let Some(files) = files else {
            let allow = ("default.cedar".into(), "permit (principal, action, resource);".into());
            return Ok(Self { schema, policies: [allow].into(), entities: None, classes });
        };
        let read =
            |file: &Path| read_text(file).map_err(|error| Unloaded::of(file, &error, &error));
        let mut policies = BTreeMap::new();
        for file in policy_files(&files.dir)? {
            let name = file.strip_prefix(&files.dir).unwrap_or(&file);
            policies.insert(name.display().to_string(), read(&file)?);
        }
        let file = entities_file(files);
        // A link to nowhere, or a disk that fails, is not the same as no file.
        let is_absent =
            fs::symlink_metadata(&file).is_err_and(|own| own.kind() == io::ErrorKind::NotFound);
        let entities = (files.entities.is_some() || !is_absent).then(|| read(&file));
        Ok(Self { schema, policies, entities: entities.transpose()?, classes })
    }

    /// The text of each file that has anything in it, by name. The entities file's name is empty.
    pub(super) fn filled(&self) -> BTreeMap<String, String> {
        let has_rule = |text: &str| {
            text.lines().map(str::trim).any(|line| !line.is_empty() && !line.starts_with("//"))
        };
        let policies = self.policies.iter().filter(|(_, text)| has_rule(text));
        let entities = self.entities.iter().map(|text| (String::new(), text.clone()));
        policies.map(|(name, text)| (name.clone(), text.clone())).chain(entities).collect()
    }

    /// Whether a policy file has been emptied within `time`.
    pub(super) fn has_empty_file(files: &PolicyFiles, time: Duration) -> bool {
        let is_recent = |file: &fs::Metadata| {
            file.modified().is_ok_and(|at| at.elapsed().is_ok_and(|age| age < time))
        };
        let mut found = policy_files(&files.dir).into_iter().flatten().flat_map(fs::metadata);
        found.any(|file| file.len() == 0 && is_recent(&file))
    }

    pub(super) fn stamp(files: &PolicyFiles) -> Stamp {
        let paths = policy_files(&files.dir).map_err(|error| FileError::from(error).to_string())?;
        let stamp = |path: PathBuf| {
            let stamp = fs::symlink_metadata(&path).ok().map(|m| {
                let [modified, changed] =
                    [(m.mtime(), m.mtime_nsec()), (m.ctime(), m.ctime_nsec())];
                [
                    m.ino().into(),
                    m.len().into(),
                    modified.0.into(),
                    modified.1.into(),
                    changed.0.into(),
                    changed.1.into(),
                ]
            });
            (path, stamp)
        };
        Ok(with_links(paths.into_iter().chain([entities_file(files)]))
            .into_iter()
            .map(stamp)
            .collect())
    }

    /// The time since the newest change of the files, their folders or the links to them.
    pub(super) fn still_for(files: &PolicyFiles) -> Duration {
        let Ok(paths) = policy_files(&files.dir) else { return Duration::ZERO };
        let walk = WalkDir::new(&files.dir).follow_links(true).into_iter();
        let folders = walk.filter_entry(|own| own.file_type().is_dir() && is_visible(own));
        let folders = folders.flatten().map(DirEntry::into_path);
        let all = with_links(paths.into_iter().chain(folders).chain([entities_file(files)]));
        let age = |found: fs::Metadata| {
            // Some file systems keep whole seconds.
            let nanos = if found.ctime_nsec() == 0 { 999_999_999 } else { found.ctime_nsec() };
            let changed = Duration::new(found.ctime().try_into().ok()?, nanos.try_into().ok()?);
            UNIX_EPOCH.checked_add(changed)?.elapsed().ok()
        };
        let ages = all.iter().flat_map(fs::symlink_metadata).map(age);
        ages.min().flatten().unwrap_or_default()
    }
}

/// `paths`, the links on the way to them, and what they lead to.
fn with_links(paths: impl Iterator<Item = PathBuf>) -> BTreeSet<PathBuf> {
    let mut found = BTreeSet::from_iter(paths);
    let (mut seen, mut ahead) = (BTreeSet::new(), Vec::from_iter(found.clone()));
    found.extend(ahead.iter().filter(|own| own.is_symlink()).flat_map(fs::canonicalize));
    while let Some(path) = ahead.pop() {
        for step in path.ancestors().take_while(|own| seen.insert(own.to_path_buf())) {
            // From its real folder, a circle of links comes back to a name that has been seen.
            if let Ok(target) = fs::read_link(step) {
                found.insert(step.into());
                ahead.extend(
                    step.parent()
                        .and_then(|own| own.canonicalize().ok())
                        .map(|own| own.join(target)),
                );
            }
        }
    }
    found
}

fn is_visible(entry: &DirEntry) -> bool {
    entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
}

impl Unloaded {
    fn of(file: &Path, cause: &io::Error, problem: impl std::fmt::Display) -> Self {
        use io::ErrorKind::{IsADirectory, NotADirectory, NotFound, PermissionDenied};
        let is_edit = cause.raw_os_error().is_none()
            || matches!(cause.kind(), NotFound | PermissionDenied | IsADirectory | NotADirectory);
        let error = FileError::new(file, problem);
        if is_edit { Self::Invalid(error) } else { Self::Disk(error) }
    }
}

impl From<Unloaded> for FileError {
    fn from((Unloaded::Invalid(error) | Unloaded::Disk(error)): Unloaded) -> Self {
        error
    }
}

pub(super) fn entities_file(files: &PolicyFiles) -> PathBuf {
    files.entities.clone().unwrap_or_else(|| files.dir.join("entities.json"))
}

/// Hidden names are skipped: editors keep their copies there, and Kubernetes its old versions.
fn policy_files(dir: &Path) -> Result<Vec<PathBuf>, Unloaded> {
    if !dir.is_dir() {
        let remedy = "no such folder; create it, or correct `dir` under [policy]";
        return Err(Unloaded::Invalid(FileError::new(dir, remedy)));
    }
    let visible = |name: &std::ffi::OsStr| !name.as_encoded_bytes().starts_with(b".");
    let walk = WalkDir::new(dir).follow_links(true).sort_by_file_name().into_iter();
    let mut files = Vec::new();
    for entry in walk.filter_entry(is_visible) {
        match entry {
            Ok(entry) if is_policy(entry.path()) && entry.file_type().is_file() => {
                files.push(entry.into_path());
            }
            // An editor's lock is a hidden link to nowhere, which fails before it is filtered.
            Err(error) if error.path().and_then(Path::file_name).is_none_or(visible) => {
                return Err(match error.io_error() {
                    Some(cause) => Unloaded::of(dir, cause, &error),
                    None => Unloaded::Invalid(FileError::new(dir, error)),
                });
            }
            _ => {}
        }
    }
    Ok(files)
}

fn is_policy(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("cedar"))
}

fn schema(facts: &BTreeMap<String, FactType>) -> String {
    let attribute = |(name, kind): (&String, &FactType)| {
        let kind = match kind {
            FactType::Long => "Long",
            FactType::Decimal => "decimal",
            FactType::String => "String",
            FactType::Bool => "Bool",
            FactType::Strings => "Set<String>",
        };
        format!("\"{name}\"?: {kind}, ")
    };
    let attributes: String = facts.iter().map(attribute).collect();
    SCHEMA.replace(NO_FACTS, &format!("type Facts = {{ {attributes}}};"))
}

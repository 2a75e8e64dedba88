//! Paths: dot segments and, for a local server, symbolic links.

use std::{
    ffi::{OsStr, OsString},
    fs, io,
    path::{Component, Path, PathBuf},
};

use percent_encoding::percent_decode_str;
use unicode_normalization::UnicodeNormalization;
use walkdir::WalkDir;

use super::{Entry, Resolved, Resolver};
use crate::lease::MAX_PARENTS;

/// Linux's own limits.
pub(super) const MAX_PATH_BYTES: usize = 4096;
pub(super) const MAX_NAME_BYTES: usize = 255;
const MAX_LINKS: usize = 40;
/// Files and folders that one argument may have the gateway look at.
pub(super) const MAX_ENTRIES: usize = 1_000_000;
/// Cedar is asked about what it names below a folder, so these only stand for what it does not.
const SOME_FOLDERS: usize = 100;

pub(super) fn resolve(resolver: &Resolver, text: &str) -> Option<Resolved> {
    // Some servers decode a path or split it at `\`, and others do not.
    let lenient = percent_decode_str(text).decode_utf8_lossy().replace('\\', "/");
    let mut resolved = one_reading(resolver, text)?;
    if !resolver.local && lenient != text {
        return None;
    }
    let lenient = percent_decode_str(&resolved.form).decode_utf8_lossy().replace('\\', "/");
    if lenient != resolved.form {
        let Resolved { form, also, .. } = one_reading(resolver, &lenient)?;
        resolved.also.extend(also.into_iter().chain([form]));
    }
    Some(resolved)
}

fn one_reading(resolver: &Resolver, text: &str) -> Option<Resolved> {
    let base = resolver.base.as_deref().unwrap_or(Path::new(""));
    let mut path = tidy(&base.join(Some(text).filter(|text| text.len() <= MAX_PATH_BYTES)?));
    // One file must not have both an absolute name and a relative one.
    let in_relative_base = resolver.base.is_some() && base.is_relative();
    if path.is_relative() != in_relative_base || path.starts_with("..") {
        return None;
    }
    let (mut also, mut entry, mut sent) = (Vec::new(), Entry::Unseen, None);
    if resolver.local {
        let real = real_path(resolver, &path)?;
        if path != real {
            sent = path.to_str().map(String::from);
        }
        path = real;
        let is_inside =
            |root: &PathBuf| real_path(resolver, root).is_some_and(|root| path.starts_with(root));
        if !resolver.roots.is_empty() && !resolver.roots.iter().any(is_inside) {
            return None;
        }
        entry = match path.metadata() {
            Ok(found) if found.is_dir() => Entry::Folder,
            Ok(_) => Entry::File,
            Err(_) => Entry::Missing,
        };
        if resolver.deep && entry == Entry::Folder {
            also = folders_below(resolver, &path)?;
        }
    }
    let form = path.into_os_string().into_string().ok().filter(|form| form.trim() == form)?;
    // A server may take it for a home folder.
    if text.starts_with('~') || form.starts_with('~') {
        return None;
    }
    Some(Resolved { form: if form.is_empty() { ".".into() } else { form }, also, entry, sent })
}

/// `None` once too many have been looked at.
fn count_entry(resolver: &Resolver) -> Option<()> {
    (resolver.entries.replace(resolver.entries.get() + 1) < MAX_ENTRIES).then_some(())
}

/// Where `path` leads, though its end or a link's target be missing: a write would create that.
pub(super) fn real_path(resolver: &Resolver, path: &Path) -> Option<PathBuf> {
    let parts = |path: &Path| -> Vec<OsString> { path.iter().rev().map(OsStr::to_owned).collect() };
    let (mut real, mut ahead, mut links) = (PathBuf::new(), parts(path), 0);
    while let Some(name) = ahead.pop() {
        count_entry(resolver)?;
        let mut next = tidy(&real.join(&name));
        // Links there lead elsewhere for each process.
        if next.starts_with("/proc") {
            return None;
        }
        match fs::symlink_metadata(&next) {
            Ok(entry) if entry.is_symlink() => {
                links = Some(links + 1).filter(|links| *links <= MAX_LINKS)?;
                ahead.extend(parts(&fs::read_link(&next).ok()?));
                continue;
            }
            // A file system that ignores case gives the name as it is stored.
            Ok(_) if cfg!(target_os = "macos") => next = next.canonicalize().ok()?,
            Ok(_) => {}
            // Nothing is below a file, and the server will say so.
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => {}
            Err(error) if error.kind() != io::ErrorKind::NotFound => return None,
            Err(_) => match &*namesakes(resolver, &real, &name)? {
                [] => {}
                [stored] if *stored != name => {
                    ahead.push(stored.clone());
                    continue;
                }
                _ => return None,
            },
        }
        real = next;
    }
    Some(real)
}

/// The entries that Unicode counts as `name`. The reference filesystem server opens those too.
fn namesakes(resolver: &Resolver, folder: &Path, name: &OsStr) -> Option<Vec<OsString>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Some(Vec::new()),
        entries => entries.ok()?,
    };
    let name: String = name.to_str()?.nfc().collect();
    let is_same = |other: &OsString| other.to_string_lossy().nfc().eq(name.chars());
    let names = entries.flatten().map(|entry| count_entry(resolver).map(|()| entry.file_name()));
    names.filter(|name| name.as_ref().is_none_or(is_same)).collect()
}

/// Links are not followed.
fn folders_below(resolver: &Resolver, path: &Path) -> Option<Vec<String>> {
    let mut folders = Vec::new();
    for entry in WalkDir::new(path).min_depth(1) {
        if !resolver.lists_all && folders.len() == SOME_FOLDERS {
            break;
        } else if folders.len() == MAX_PARENTS {
            resolver.entries.set(MAX_ENTRIES);
        }
        let entry = count_entry(resolver).and(entry.ok())?;
        if entry.file_type().is_dir() {
            folders.push(entry.path().to_string_lossy().into_owned());
        }
    }
    Some(folders)
}

/// Removes `.`, `..` and repeated slashes. No file is looked at.
pub(crate) fn tidy(path: &Path) -> PathBuf {
    let mut tidy = PathBuf::new();
    for part in path.components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir if tidy.file_name().is_some() => _ = tidy.pop(),
            Component::ParentDir if tidy.has_root() => {}
            other => tidy.push(other),
        }
    }
    tidy
}

//! Where a gateway without a config keeps its state: in the user's state folder, since its server
//! may well serve the working folder.

use std::{
    collections::VecDeque,
    env,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use redb::{Database, DatabaseError};
use walkdir::WalkDir;

use super::{BESIDE_CONFIG, STORE, create_folder, is_made, is_open, registry};
use crate::{
    config::{FileError, read_text},
    secret::sha256,
};

/// How much of the served folders is searched for state that is on no record, nearest first.
const MAX_ENTRIES: usize = 100_000;
const SEARCH_TIME: Duration = Duration::from_secs(1);

/// Holds the state of all the user's gateways that have no config.
pub(crate) fn all() -> PathBuf {
    users_folder("XDG_STATE_HOME", ".local/state")
}

/// The working folder's state. One that is yet to be moved is used where it lies.
pub(crate) fn current() -> PathBuf {
    unmoved().unwrap_or_else(own)
}

/// For a config that cannot lie in the working folder.
pub(crate) fn for_config() -> PathBuf {
    users_folder("XDG_CONFIG_HOME", ".config").join(working_folders_name())
}

/// Whether a gateway without a config runs in the working folder.
pub(crate) fn is_in_use() -> bool {
    is_open(&own())
}

/// The configs and state of other gateways: in the working folder, on record, or below `served`.
pub(crate) fn neighbours(served: Vec<PathBuf>) -> Vec<PathBuf> {
    let state = Some(working_folder().join(BESIDE_CONFIG)).filter(|state| state.exists());
    let known = configs().chain(state).chain([all()]).chain(registry::others(&own()));
    known.chain(state_below(served)).collect()
}

/// Whether the state in the working folder is one that a start without a config would move.
pub(crate) fn is_unmoved() -> bool {
    unmoved().is_some_and(|old| is_made(&old))
}

/// Makes the working folder's state, or moves it there from the folder itself.
pub(crate) fn prepare() -> Result<(), FileError> {
    let home = own();
    create_folder(&all()).map_err(|error| {
        FileError::new(
            &all(),
            format!("{error}; set XDG_STATE_HOME to a folder that you can write"),
        )
    })?;
    let Some(old) = unmoved() else { return account_for_state_left(&home) };
    // The lock is held until the store has moved.
    let store = Database::open(old.join(STORE));
    if matches!(store, Err(DatabaseError::DatabaseAlreadyOpen)) {
        return Err(FileError::new(
            &old,
            "another gateway is using this state folder; stop that gateway first",
        ));
    }
    move_folder(&old, &home).map_err(|error| {
        FileError::new(&old, format!("{error}; move it to {} yourself", home.display()))
    })?;
    tracing::info!("the state in {} has moved to {}", old.display(), home.display());
    Ok(())
}

/// The first release kept its state in the working folder, with a config or without.
fn account_for_state_left(home: &Path) -> Result<(), FileError> {
    let old = working_folder().join(BESIDE_CONFIG);
    if !old.join(STORE).exists() {
        return Ok(());
    }
    let (theirs, home) = (old.display(), home.display());
    if !is_a_configs(&old) {
        let problem = format!(
            "there are two state folders, this one and {home}, and neither has the other's keys \
             and revocations; move away the one that you do not want, and repeat the revocations \
             that you need from it"
        );
        return Err(FileError::new(&old, problem));
    }
    tracing::warn!(
        "{theirs} is treated as the state of a config file, so its keys and revocations do not \
         apply to this gateway; to use them, start with that config, or stop this gateway and \
         replace {home} with that folder"
    );
    Ok(())
}

/// An earlier release, or a gateway with another `XDG_STATE_HOME`, has left no record.
fn state_below(served: Vec<PathBuf>) -> Option<PathBuf> {
    let (mut folders, mut count, began) = (VecDeque::from(served), 0, Instant::now());
    while let Some(folder) = folders.pop_front() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            count += 1;
            if count > MAX_ENTRIES || began.elapsed() > SEARCH_TIME {
                return None;
            }
            let (name, path) = (entry.file_name(), entry.path());
            if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                continue;
            } else if name == BESIDE_CONFIG && is_made(&path) {
                return Some(path);
            } else if name != ".git" && name != "node_modules" && !is_cache(&path) {
                folders.push_back(path);
            }
        }
    }
    None
}

/// Cargo, among others, marks its output so.
fn is_cache(folder: &Path) -> bool {
    folder.join("CACHEDIR.TAG").exists()
}

fn is_a_configs(state: &Path) -> bool {
    configs().next().is_some() || registry::has_config(state)
}

fn own() -> PathBuf {
    all().join(working_folders_name())
}

/// State in the working folder that is no config's.
fn unmoved() -> Option<PathBuf> {
    let old = working_folder().join(BESIDE_CONFIG);
    (old.is_dir() && !own().exists() && !is_a_configs(&old)).then_some(old)
}

/// A config may have any name, and need not load.
fn configs() -> impl Iterator<Item = PathBuf> {
    let files = fs::read_dir(working_folder()).into_iter().flatten().flatten();
    files.map(|entry| entry.path()).filter(|file| {
        let has_upstreams = |text: String| match text.parse::<toml::Table>() {
            Ok(table) => table.contains_key("upstreams"),
            Err(_) => text.contains("upstreams"),
        };
        let is_toml = file.extension().is_some_and(|end| end.eq_ignore_ascii_case("toml"));
        is_toml
            && file.is_file()
            && (file.ends_with("leasegate.toml") || read_text(file).is_ok_and(has_upstreams))
    })
}

/// The XDG specification has a relative path in the variable ignored.
fn users_folder(variable: &str, within_home: &str) -> PathBuf {
    let named = env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    let home = || env::home_dir().filter(|home| home.is_absolute()).unwrap_or_else(|| "/".into());
    named.unwrap_or_else(|| home().join(within_home)).join("leasegate")
}

fn working_folder() -> PathBuf {
    env::current_dir().unwrap_or_default()
}

/// Its name for a person to know it by, and a hash of its path.
fn working_folders_name() -> String {
    let folder = working_folder();
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let name: String = name.chars().filter(char::is_ascii_alphanumeric).take(32).collect();
    let hash = sha256(folder.as_os_str().as_encoded_bytes());
    format!("{name}-{}", hex::encode(hash.first_chunk::<8>().unwrap_or(&[0; 8])))
}

/// `to` appears whole or not at all, and `from` goes last.
fn move_folder(from: &Path, to: &Path) -> io::Result<()> {
    let sync_parent = || to.parent().map_or(Ok(()), |parent| File::open(parent)?.sync_all());
    if from.is_symlink() {
        std::os::unix::fs::symlink(from.canonicalize()?, to)?;
        return sync_parent().and_then(|()| fs::remove_file(from));
    }
    match fs::rename(from, to) {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {}
        renamed => return renamed.and_then(|()| sync_parent()),
    }
    let draft = to.with_extension("moving");
    _ = fs::remove_dir_all(&draft);
    for entry in WalkDir::new(from).follow_links(true).contents_first(true) {
        let entry = entry?;
        let copy = draft.join(entry.path().strip_prefix(from).map_err(io::Error::other)?);
        if entry.file_type().is_dir() {
            create_folder(&copy)?;
        } else {
            copy.parent().map(create_folder).transpose()?;
            fs::copy(entry.path(), &copy)?;
        }
        File::open(&copy)?.sync_all()?;
    }
    fs::rename(draft, to)?;
    sync_parent()?;
    fs::remove_dir_all(from)
}

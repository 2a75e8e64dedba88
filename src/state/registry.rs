//! What a user's gateways know of each other: where each keeps its files, and which folders each
//! that runs serves. A gateway that cannot write to the user's state folder goes without.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tempfile::NamedTempFile;

use super::{PRIVATE_NAMES, create_folder, home, is_made, is_running, write_private};
use crate::{
    config::{FileError, OwnFiles, Served, Settings, own_files, spellings},
    secret::sha256,
};

const VERSION: u32 = 1;
const MAX_RECORDS: usize = 10_000;
const MAX_RECORD_BYTES: u64 = 16 << 20;
const KNOWN: &str = "known";
const RUNNING: &str = "running";

/// It counts for as long as its state is there. The names of its fields are a stored format.
#[derive(Serialize, Deserialize)]
struct Known {
    v: u32,
    state: PathBuf,
    config: Option<PathBuf>,
    files: Vec<PathBuf>,
}

/// It counts for as long as its file is locked. The names of its fields are a stored format.
#[derive(Serialize, Deserialize)]
struct Running {
    v: u32,
    process: u32,
    state: PathBuf,
    folders: Vec<Served>,
}

/// Tells others of the folders that this gateway serves, until it is dropped.
pub(crate) struct Notice {
    _locked: Option<NamedTempFile>,
}

/// The files of the gateways whose state is not in `state`.
pub(crate) fn others(state: &Path) -> Vec<PathBuf> {
    let own = real(state);
    let files = known().filter(|known| known.state != own).flat_map(|known| {
        let private = PRIVATE_NAMES.map(|name| known.state.join(name));
        private.into_iter().chain(known.files)
    });
    files.filter(|file| file.symlink_metadata().is_ok()).collect()
}

/// Whether a config that is still there keeps its state in `state`.
pub(crate) fn has_config(state: &Path) -> bool {
    let record = File::open(record_of(state)).ok().and_then(|file| read::<Known>(&file));
    record.and_then(|known| known.config).is_some_and(|config| config.exists())
}

/// The state folder of the gateway that runs from `config`, if exactly one does.
pub(crate) fn state_in_use_by(config: &Path) -> Option<PathBuf> {
    let config = real(&std::path::absolute(config).ok()?);
    let of_config =
        known().filter(|known| known.config.as_deref().is_some_and(|own| real(own) == config));
    let mut in_use = of_config.map(|known| known.state).filter(|state| is_running(state));
    in_use.next().filter(|_| in_use.next().is_none())
}

/// The config of each of the user's running gateways, or `None` for one that has no config.
pub(crate) fn running_configs() -> impl Iterator<Item = Option<PathBuf>> {
    known().filter(|known| is_running(&known.state)).map(|known| known.config)
}

/// A command reads only part of the config, so it leaves a record that is there alone.
pub(super) fn introduce(settings: &Settings) {
    if !record_of(&settings.state_dir).exists() {
        register(settings);
    }
}

/// Puts all of a running gateway's files and folders on record.
pub(crate) fn announce(settings: &Settings) -> Notice {
    register(settings);
    let (process, state) = (std::process::id(), real(&settings.state_dir));
    let running = Running { v: VERSION, process, state, folders: Served::all(settings) };
    let post = || -> io::Result<_> {
        let folder = home::all().join(RUNNING);
        create_folder(&folder)?;
        // An empty file is left alone by whoever finds it before it is locked.
        let mut file = tempfile::Builder::new().suffix(".json").tempfile_in(folder)?;
        file.as_file().lock()?;
        file.write_all(&serde_json::to_vec(&running)?)?;
        Ok(file)
    };
    Notice { _locked: (!running.folders.is_empty()).then(post).and_then(told) }
}

/// Fails if a running gateway other than that of `state` would serve one of `own`. A folder that
/// depends on the caller counts only for new files: it is looked at again when its process starts.
pub(crate) fn refuse_served(own: &OwnFiles, state: &Path, is_new: bool) -> Result<(), FileError> {
    let state = real(state);
    for Running { process, folders, .. } in running().filter(|other| other.state != state) {
        let mut folders = folders.iter().filter(|folder| is_new || !folder.depends_on_caller());
        if let Some((folder, file)) = folders.find_map(|folder| Some((folder, folder.shows(own)?)))
        {
            let problem = format!(
                "a running gateway (process {process}) serves {folder}, so its clients could reach \
                 this path; stop that gateway first, or use --config to keep the new gateway's \
                 files in another folder"
            );
            return Err(FileError::new(file, problem));
        }
    }
    Ok(())
}

fn register(settings: &Settings) {
    let mut files = own_files(settings);
    files.retain(|file| *file != settings.state_dir);
    let (state, config) = (real(&settings.state_dir), settings.files.first().cloned());
    let write = || {
        create_folder(&home::all().join(KNOWN))?;
        let text = serde_json::to_string(&Known { v: VERSION, state, config, files })?;
        write_private(&record_of(&settings.state_dir), &text)
    };
    told(write());
}

fn known() -> impl Iterator<Item = Known> {
    records(KNOWN).filter_map(|(path, file)| {
        let known = read::<Known>(&file).filter(|known| known.v == VERSION)?;
        if known.state.try_exists().is_ok_and(|exists| !exists) {
            _ = fs::remove_file(path);
        }
        is_made(&known.state).then_some(known)
    })
}

fn running() -> impl Iterator<Item = Running> {
    records(RUNNING).filter_map(|(path, file)| {
        let running = read::<Running>(&file).filter(|running| running.v == VERSION)?;
        match file.try_lock_shared() {
            Err(TryLockError::WouldBlock) => Some(running),
            _ => {
                _ = fs::remove_file(path);
                None
            }
        }
    })
}

fn records(kind: &str) -> impl Iterator<Item = (PathBuf, File)> {
    let entries = fs::read_dir(home::all().join(kind)).into_iter().flatten().flatten();
    let paths = entries.take(MAX_RECORDS).map(|entry| entry.path());
    paths
        .filter(|path| path.extension().is_some_and(|end| end == "json") && path.is_file())
        .filter_map(|path| File::open(&path).ok().map(|file| (path, file)))
}

fn read<T: DeserializeOwned>(file: &File) -> Option<T> {
    serde_json::from_reader(io::BufReader::new(file.take(MAX_RECORD_BYTES))).ok()
}

fn record_of(state: &Path) -> PathBuf {
    let hash = sha256(real(state).as_os_str().as_encoded_bytes());
    home::all().join(KNOWN).join(hex::encode(hash) + ".json")
}

fn real(state: &Path) -> PathBuf {
    spellings(state).last().unwrap_or_else(|| state.into())
}

fn told<T>(outcome: io::Result<T>) -> Option<T> {
    outcome
        .inspect_err(|error| {
            tracing::debug!(
                "this gateway's files could not be registered for other gateways to avoid: {error}"
            )
        })
        .ok()
}

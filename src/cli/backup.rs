//! `leasegate backup` and `restore`.

use std::{fs, io, path::Path};

use super::{Outcome, arguments::Restore, operator::Api, terminal::say};
use crate::{
    app::{losses::Losses, open},
    clock,
    config::{FileError, Settings},
    lease::Loss,
    state::{self, StateDir},
    store::Backup,
};

pub(super) async fn backup(api: &Api, file: &Path) -> Outcome {
    let earlier = match fs::read(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        read => read.map_err(|error| FileError::new(file, error))?,
    };
    if !earlier.is_empty() && Backup::format_of(&earlier).is_none() {
        return Err(FileError::new(
            file,
            "this file exists and is not a backup; name another file",
        )
        .into());
    }
    let backup = api.get("/v1/backup").await?.to_string();
    let written = std::path::absolute(file).and_then(|file| state::write_private(&file, &backup));
    written.map_err(|error| FileError::new(file, error))?;
    say(format_args!(
        "Wrote {}. Restoring it needs the gateway's secret, which is not in the backup.",
        file.display()
    ));
    Ok(())
}

pub(super) async fn restore(settings: &Settings, arguments: Restore) -> Outcome {
    let fault = |problem: &dyn std::fmt::Display| FileError::new(&arguments.file, problem);
    if settings.store.is_some() {
        return Err("the store is Redis; restore it with Redis's own tools".into());
    }
    let bytes = fs::read(&arguments.file).map_err(|error| fault(&error))?;
    let secret = open::secret(settings)?;
    let backup = Backup::read(&bytes, &secret.first_id()).map_err(|problem| fault(&problem))?;
    let running = || {
        FileError::new(
            &StateDir(settings).store(),
            "a gateway is using this store; stop that gateway first",
        )
    };
    let store = open::embedded(settings, &secret)?.ok_or_else(running)?;
    let taken = clock::rfc3339(backup.taken_at);
    let knows_later = store.went_on_from(&backup)?;
    if !knows_later && !arguments.accept_lost_revocations {
        return Err(fault(&format_args!(
            "the store that this backup was taken from is not in `state_dir`, so revocations, \
             changes of keys and cancels made after {taken} are unknown; to restore anyway, add \
             --accept-lost-revocations and then repeat them"
        ))
        .into());
    }
    let kept = store.restore(backup)?;
    if !knows_later {
        Loss::declare(&store).await?;
    }
    if arguments.accept_lost_revocations {
        Losses::find(settings, &secret, &store).await?;
        Losses::refuse_unless(true, settings, &store).await?;
    }
    say(format_args!(
        "Restored the backup of {taken}, and kept {kept} later entries of the revocation log."
    ));
    if !knows_later {
        say(
            "Repeat any other revocations, and any rotations and updates of keys, that were made since then.",
        );
    }
    Ok(())
}

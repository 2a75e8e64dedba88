//! Lines in a file, or on standard output. These block, on the sink's own thread.

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
};

use crate::state;

/// It is opened for each batch, so that it may be rotated at any time.
pub(crate) struct File(pub(super) PathBuf);

#[derive(Default)]
pub(crate) struct Stdout {
    /// A write failed, perhaps in the middle of a line.
    is_torn: bool,
}

impl File {
    /// Returns once the messages are on disk, under the file's name.
    pub(super) fn append(&self, messages: &[&str]) -> io::Result<()> {
        let folder = self.0.parent().unwrap_or(Path::new("."));
        state::create_folder(folder)?;
        let mut file = self.open(true)?;
        let (before, mut last) = (file.metadata()?, *b"\n");
        if let Some(at) = before.len().checked_sub(1) {
            file.read_exact_at(&mut last, at)?;
        }
        let text = lines(last != *b"\n", messages);
        if let Err(error) = file.write_all(text.as_bytes()).and_then(|()| file.sync_data()) {
            // A full disk takes part of a batch. A rotation may have emptied the file since.
            if file.metadata().is_ok_and(|now| now.len() > before.len()) {
                _ = file.set_len(before.len());
            }
            return Err(error);
        }
        if before.len() == 0 {
            fs::File::open(folder)?.sync_all()?;
        }
        match fs::metadata(&self.0) {
            Ok(now)
                if now.ino() == before.ino() && now.len() >= before.len() + text.len() as u64 =>
            {
                Ok(())
            }
            _ => Err(io::Error::other("the file was rotated during a write")),
        }
    }

    /// Creates nothing.
    pub(super) fn try_out(&self) -> io::Result<()> {
        match self.0.ancestors().find(|path| path.exists()) {
            Some(folder) if folder != self.0 => tempfile::tempfile_in(folder).map(drop),
            _ => self.open(false).map(drop),
        }
    }

    fn open(&self, creates: bool) -> io::Result<fs::File> {
        if fs::metadata(&self.0).is_ok_and(|own| !own.is_file()) {
            return Err(io::Error::other("this is not a regular file; name one, or use `stdout`"));
        }
        state::private().read(true).append(true).create(creates).open(&self.0)
    }
}

impl Stdout {
    pub(super) fn write(&mut self, messages: &[&str]) -> io::Result<()> {
        let (text, mut out) = (lines(self.is_torn, messages), io::stdout().lock());
        let written = out.write_all(text.as_bytes()).and_then(|()| out.flush());
        self.is_torn = written.is_err();
        written
    }
}

/// Part of a line that was left before them gets its end first, so that it spoils no record.
fn lines(is_torn: bool, messages: &[&str]) -> String {
    let lines = messages.iter().flat_map(|own| [*own, "\n"]);
    is_torn.then_some("\n").into_iter().chain(lines).collect()
}

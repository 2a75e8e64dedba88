//! A program's own log. It is always read, so that a reload can turn `show_stderr` on or off for a
//! process that already runs.

use std::{
    io::Write,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::{io::AsyncReadExt, process::ChildStderr, task::spawn_blocking, time::timeout};
use tokio_util::task::AbortOnDropHandle;

const PIECE_BYTES: usize = 8 << 10;
/// A process that has left its group may keep the pipe open for good.
const LAST_WORDS: Duration = Duration::from_millis(200);

pub(super) struct Stderr {
    reader: AbortOnDropHandle<()>,
    is_shown: Arc<AtomicBool>,
}

impl Stderr {
    pub(super) fn read(mut pipe: ChildStderr, is_shown: Arc<AtomicBool>) -> Self {
        let shows = is_shown.clone();
        let reader = tokio::spawn(async move {
            let mut piece = vec![0; PIECE_BYTES];
            while let Ok(length @ 1..) = pipe.read(&mut piece).await {
                if shows.load(SeqCst) {
                    // The program waits for a slow log, and the gateway's own threads do not.
                    let text = piece.get(..length).unwrap_or_default().to_vec();
                    _ = spawn_blocking(move || std::io::stderr().write_all(&text)).await;
                }
            }
        });
        Self { reader: AbortOnDropHandle::new(reader), is_shown }
    }

    /// Passes on what a program wrote just before it ended, which often says why it did.
    pub(super) async fn finish(self) {
        if self.is_shown.load(SeqCst) {
            _ = timeout(LAST_WORDS, self.reader).await;
        }
    }
}

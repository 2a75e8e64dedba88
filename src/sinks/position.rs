//! How far a sink has come. It is a file beside the receipts, so that the two are kept or lost together.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    clock::UnixMs,
    config::{Sink, SinkStart},
    receipts::Head,
    state,
};

const VERSION: u32 = 1;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Position {
    v: u32,
    replica: String,
    /// Everything up to this line has been delivered, or reported as a gap.
    pub(super) seq: u64,
    /// Lines in the gaps that were reported, and records that the receiver said it had dropped.
    pub(super) lost: u64,
    /// Lines after `seq` that are gone, whose gap is yet to be reported.
    pub(super) overtaken: u64,
    /// Records that were delivered only in part.
    pub(super) cut: u64,
    pub(super) delivered_at: Option<UnixMs>,
    /// The time of the oldest record that is not delivered.
    pub(crate) waiting_since: Option<UnixMs>,
    /// Since when deliveries fail, and why the last one did.
    pub(crate) failure: Option<(UnixMs, String)>,
}

impl Position {
    pub(crate) fn stored(receipts: &Path, sink: &Sink) -> io::Result<Option<Self>> {
        let text = match fs::read(path(receipts, sink)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            text => text?,
        };
        let position = serde_json::from_slice(&text).ok().filter(|own: &Self| own.v == VERSION);
        position.map(Some).ok_or_else(|| io::Error::other("it is damaged, or from a later release"))
    }

    /// When in doubt, a sink begins at the oldest line, since a repeat does less harm than a loss.
    pub(super) fn open(receipts: &Path, sink: &Sink, replica: &str, head: Head) -> Self {
        let at = |seq| Self { v: VERSION, replica: replica.into(), seq, ..Self::default() };
        let doubt = match (Self::stored(receipts, sink), sink.start) {
            (Ok(None), SinkStart::Oldest) => return at(head.last_removed()),
            (Ok(None), SinkStart::Now) => return at(head.last_line()),
            (Ok(Some(own)), _) if own.replica != replica => {
                format!("it is in the chain of replica {}, whose rest is not sent", own.replica)
            }
            (Ok(Some(own)), _) if own.seq > head.last_line() => "it is past the last line".into(),
            (Ok(Some(own)), _) => return own,
            (Err(error), _) => error.to_string(),
        };
        tracing::warn!(
            "sink {} begins again at the oldest receipt, since its position cannot be used: {doubt}",
            sink.name()
        );
        at(head.last_removed())
    }

    pub(super) fn save(&self, receipts: &Path, sink: &Sink) -> io::Result<()> {
        let path = path(receipts, sink);
        path.parent().map_or(Ok(()), state::create_folder)?;
        state::write_private(&path, &serde_json::to_string(self)?)
    }

    pub(crate) fn lost_lines(&self) -> u64 {
        self.lost.saturating_add(self.overtaken)
    }
}

fn path(receipts: &Path, sink: &Sink) -> PathBuf {
    receipts.join("sinks").join(format!("{}.json", sink.name()))
}

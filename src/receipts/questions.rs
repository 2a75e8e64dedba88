//! Opening a segment's questions, in memory that does not grow with their size.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read, Seek, SeekFrom},
};

use serde::de::DeserializeOwned;

use super::{
    format::{Asked, Body, DETAIL_CONTEXT, Line, Stored},
    segment::{MAX_LINE_BYTES, Segment},
};
use crate::secret::{Cipher, Secret};

pub(super) struct Questions {
    key: Cipher,
    first: u64,
    file: BufReader<File>,
    /// Where each line starts, as far as any was looked for.
    starts: Vec<u64>,
}

impl Questions {
    /// `None` once the segment's key is gone.
    pub(super) fn of(segment: &Segment, secret: &Secret) -> Option<Self> {
        let file = BufReader::new(File::open(&segment.path).ok()?);
        Some(Self { key: segment.key(secret)?, first: segment.first, file, starts: vec![0] })
    }

    pub(super) fn open<T: DeserializeOwned>(&self, encrypted: &str) -> Option<T> {
        self.key.decrypt(DETAIL_CONTEXT, encrypted)
    }

    pub(super) fn asked(&mut self, stored: &Stored) -> Option<Asked<'static>> {
        match stored {
            Stored::Encrypted(encrypted) => self.open(encrypted),
            Stored::At(wanted) => match serde_json::from_slice(&self.line(*wanted)?).ok()? {
                Line {
                    seq,
                    body: Body::Decision { question: Stored::Encrypted(encrypted), .. },
                    ..
                } if seq == *wanted => self.open(&encrypted),
                _ => None,
            },
        }
    }

    fn line(&mut self, seq: u64) -> Option<Vec<u8>> {
        let index = usize::try_from(seq.checked_sub(self.first)?).ok()?;
        let mut at = *self.starts.get(index).or(self.starts.last())?;
        self.file.seek(SeekFrom::Start(at)).ok()?;
        while self.starts.len() <= index {
            at += self.file.skip_until(b'\n').ok().filter(|length| *length > 0)? as u64;
            self.starts.push(at);
        }
        let mut line = Vec::new();
        (&mut self.file).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).ok().map(|_| line)
    }
}

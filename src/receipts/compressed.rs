//! A segment in zstd's seekable format: frames that each decompress alone, and then a table of their
//! sizes in a frame that `zstd -d` skips.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write},
    ops::Range,
    os::unix::fs::FileExt,
};

use zstd::{bulk, stream::read::Decoder, zstd_safe::CParameter};

use super::index::BLOCK_BYTES;

/// A frame holds one block of the index, unless a long line takes that past this size.
const FRAME_BYTES: u64 = 2 << 20;
/// The first line has a frame of its own, since every search reads it.
const FIRST_LINE_BYTES: u64 = 4096;
/// Short matches among random hex digits cost more than they save. A frame is one window.
const PARAMETERS: [CParameter; 5] = [
    CParameter::CompressionLevel(2),
    CParameter::MinMatch(7),
    CParameter::WindowLog(21),
    CParameter::HashLog(19),
    CParameter::ChecksumFlag(true),
];
const TABLE_MAGIC: u32 = 0x184D_2A5E;
const FOOTER_MAGIC: u32 = 0x8F92_EAB1;
const FOOTER_BYTES: u64 = 9;
const MAX_FRAMES: u32 = 4096;

/// Reads the text of a compressed segment from any place.
pub(super) struct Reader {
    file: File,
    frames: Vec<Frame>,
    position: u64,
    /// The frame that was read last, and where its text starts.
    loaded: (u64, Vec<u8>),
    /// Making one takes as long as using it.
    decompressor: Option<bulk::Decompressor<'static>>,
}

struct Frame {
    text: Range<u64>,
    /// A file that someone else has compressed has no table, and is read from its start each time.
    stored: Option<Range<u64>>,
}

/// Fails when `goes_on` says no, which is asked before each frame.
pub(super) fn compress(from: File, to: &mut File, goes_on: impl Fn() -> bool) -> io::Result<()> {
    let (mut from, mut compressor) = (BufReader::new(from), bulk::Compressor::default());
    PARAMETERS.into_iter().try_for_each(|own| compressor.set_parameter(own))?;
    let (mut text, mut sizes) = (Vec::with_capacity(FRAME_BYTES as usize), Vec::new());
    (&mut from).take(FIRST_LINE_BYTES).read_until(b'\n', &mut text)?;
    while !text.is_empty() {
        if !goes_on() {
            return Err(io::ErrorKind::Interrupted.into());
        }
        let frame = compressor.compress(&text)?;
        to.write_all(&frame)?;
        sizes.push([frame.len() as u32, text.len() as u32]);
        text.clear();
        (&mut from).take(BLOCK_BYTES - 1).read_to_end(&mut text)?;
        (&mut from).take(FRAME_BYTES - BLOCK_BYTES).read_until(b'\n', &mut text)?;
    }
    to.write_all(&table(&sizes))
}

impl Reader {
    pub(super) fn new(file: File) -> io::Result<Self> {
        let frames = match listed_frames(&file) {
            Some(frames) => frames,
            None => {
                let length = io::copy(&mut Decoder::new(&file)?, &mut io::sink())?;
                let frame = |at| Frame { text: at..length.min(at + FRAME_BYTES), stored: None };
                (0..length).step_by(FRAME_BYTES as usize).map(frame).collect()
            }
        };
        Ok(Self { file, frames, position: 0, loaded: (0, Vec::new()), decompressor: None })
    }

    fn load(&mut self) -> io::Result<()> {
        let at = self.frames.partition_point(|frame| frame.text.end <= self.position);
        let Some(Frame { text, stored }) = self.frames.get(at) else { return Ok(()) };
        let length = (text.end - text.start) as usize;
        let loaded = if let Some(stored) = stored {
            let mut frame = vec![0; (stored.end - stored.start) as usize];
            self.file.read_exact_at(&mut frame, stored.start)?;
            let mut loaded = std::mem::take(&mut self.loaded.1);
            loaded.clear();
            loaded.reserve(length);
            self.decompressor.get_or_insert_default().decompress_to_buffer(&frame, &mut loaded)?;
            loaded
        } else {
            self.file.rewind()?;
            let (mut all, mut loaded) = (Decoder::new(&self.file)?, Vec::new());
            io::copy(&mut (&mut all).take(text.start), &mut io::sink())?;
            all.take(length as u64).read_to_end(&mut loaded)?;
            loaded
        };
        if loaded.len() != length {
            return Err(io::Error::other("a compressed segment is damaged"));
        }
        self.loaded = (text.start, loaded);
        Ok(())
    }

    fn rest(&self) -> &[u8] {
        let (start, text) = &self.loaded;
        let at = self.position.checked_sub(*start).and_then(|at| usize::try_from(at).ok());
        at.and_then(|at| text.get(at..)).unwrap_or_default()
    }
}

impl BufRead for Reader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.rest().is_empty() {
            self.load()?;
        }
        Ok(self.rest())
    }

    fn consume(&mut self, bytes: usize) {
        self.position += bytes as u64;
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.fill_buf()?.read(buffer)?;
        self.consume(bytes);
        Ok(bytes)
    }
}

impl Seek for Reader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let end = self.frames.last().map_or(0, |frame| frame.text.end);
        self.position = match to {
            SeekFrom::Start(at) => at,
            SeekFrom::End(by) => end.saturating_add_signed(by),
            SeekFrom::Current(by) => self.position.saturating_add_signed(by),
        };
        Ok(self.position)
    }
}

/// `sizes` are those of each frame and of its text.
fn table(sizes: &[[u32; 2]]) -> Vec<u8> {
    let count = sizes.len() as u32;
    let head = [TABLE_MAGIC, 8 * count + FOOTER_BYTES as u32];
    let words = head.iter().chain(sizes.as_flattened()).chain([&count]);
    // The zero says that the entries have no checksums.
    words.flat_map(|word| word.to_le_bytes()).chain([0]).chain(FOOTER_MAGIC.to_le_bytes()).collect()
}

/// A table counts only if it covers the whole file, so that a search reads what `verify` does.
fn listed_frames(file: &File) -> Option<Vec<Frame>> {
    let (length, mut count) = (file.metadata().ok()?.len(), [0; 4]);
    file.read_exact_at(&mut count, length.checked_sub(FOOTER_BYTES)?).ok()?;
    let count = Some(u32::from_le_bytes(count)).filter(|count| *count <= MAX_FRAMES)? as usize;
    let mut found = vec![0; 8 + 8 * count + FOOTER_BYTES as usize];
    let table_start = length.checked_sub(found.len() as u64)?;
    file.read_exact_at(&mut found, table_start).ok()?;
    let words = found.as_chunks().0.iter().skip(2).take(2 * count).copied();
    let words = Vec::from_iter(words.map(u32::from_le_bytes));
    let sizes = words.as_chunks().0;
    let (mut frames, mut stored_end, mut text_end) = (Vec::new(), 0, 0);
    for [stored, text] in sizes.iter().map(|own| own.map(u64::from)) {
        if stored > 2 * FRAME_BYTES || !(1..=FRAME_BYTES).contains(&text) {
            return None;
        }
        let (stored, text) = (stored_end..stored_end + stored, text_end..text_end + text);
        (stored_end, text_end) = (stored.end, text.end);
        frames.push(Frame { text, stored: Some(stored) });
    }
    (stored_end == table_start && table(sizes) == found).then_some(frames)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn file_of(bytes: &[u8]) -> File {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(bytes, 0).unwrap();
        file
    }

    fn compressed(text: &[u8]) -> Vec<u8> {
        let (mut file, mut bytes) = (file_of(b""), Vec::new());
        compress(file_of(text), &mut file, || true).unwrap();
        file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
        bytes
    }

    #[test]
    fn any_place_reads_the_same_with_a_table_and_without() {
        let lines = (0..50_000).map(|number| format!("{number:099}\n"));
        let text = String::from_iter(lines).into_bytes();
        let (ours, theirs) = (compressed(&text), bulk::compress(&text, 1).unwrap());
        assert!(zstd::decode_all(&*ours).unwrap() == text);
        assert_eq!(listed_frames(&file_of(&ours)).unwrap().len(), 21);
        for stored in [ours, theirs] {
            let mut reader = Reader::new(file_of(&stored)).unwrap();
            assert_eq!(reader.seek(SeekFrom::End(0)).unwrap(), text.len() as u64);
            for at in [4_999_000, 0, FRAME_BYTES as usize - 300, 99, 2 * FRAME_BYTES as usize] {
                let mut part = [0; 1000];
                reader.seek(SeekFrom::Start(at as u64)).unwrap();
                reader.read_exact(&mut part).unwrap();
                assert_eq!(part, text[at..at + 1000]);
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_damaged_file_gives_its_text_or_an_error(at: prop::sample::Index, byte: u8) {
            let text = b"the first line\nand the second, and the second, and the second\n";
            let (mut stored, mut read) = (compressed(text), Vec::new());
            *at.get_mut(&mut stored) = byte;
            if Reader::new(file_of(&stored)).and_then(|mut own| own.read_to_end(&mut read)).is_ok() {
                prop_assert_eq!(read, text);
            }
        }
    }
}

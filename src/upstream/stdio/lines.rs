//! Lines of bounded length. Unlike `LinesCodec`, it keeps enough of a longer one to fail its call.

use std::mem::take;

use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};

/// SDKs put an answer's id at its start or at its end.
const EDGE_BYTES: usize = 128;

pub(super) struct Lines<R> {
    reader: BufReader<R>,
    limit: usize,
    text: Vec<u8>,
    /// The line is this long so far, though `text` may have lost its middle.
    length: usize,
}

pub(super) struct Line {
    /// The line's text, or `None` if it is over the limit.
    pub(super) text: Option<Vec<u8>>,
    pub(super) edges: Vec<u8>,
}

impl<R: AsyncRead + Unpin> Lines<R> {
    pub(super) fn new(reader: R, limit: usize) -> Self {
        let reader = BufReader::with_capacity(64 << 10, reader);
        Self { reader, limit, text: Vec::new(), length: 0 }
    }

    /// How much it has of an unfinished line.
    pub(super) fn held(&self) -> usize {
        self.text.len()
    }

    /// Reads once, which may finish a line. Returns `None` at the end.
    pub(super) async fn read_more(&mut self) -> Option<Option<Line>> {
        let Self { reader, limit, text, length } = self;
        let chunk = reader.fill_buf().await.ok().filter(|chunk| !chunk.is_empty())?;
        let end = memchr::memchr(b'\n', chunk);
        let (part, _) = chunk.split_at(end.unwrap_or(chunk.len()));
        text.extend_from_slice(part);
        *length += part.len();
        let used = part.len() + usize::from(end.is_some());
        reader.consume(used);
        let first = EDGE_BYTES.min(text.len());
        let (first, last) =
            (text.get(..first)?, text.get(text.len().saturating_sub(EDGE_BYTES).max(first)..)?);
        if end.is_some() {
            let (edges, fits) = ([first, last].concat(), take(length) <= *limit);
            return Some(Some(Line { text: Some(take(text)).filter(|_| fits), edges }));
        }
        if length > limit {
            *text = [first, last].concat();
        }
        Some(None)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_long_line_loses_its_middle_and_spoils_no_other(
            texts in prop::collection::vec("[a-z]{0,700}", 0..5),
            chunk in 1..300usize,
        ) {
            let input: String = texts.iter().map(|text| format!("{text}\n")).collect();
            let mut lines = Lines { reader: BufReader::with_capacity(chunk, input.as_bytes()), ..Lines::new(&b""[..], 400) };
            let mut next = || std::iter::from_fn(|| lines.read_more().now_or_never().unwrap()).flatten().next();
            for text in texts.iter().map(String::as_bytes) {
                let line = next().unwrap();
                prop_assert_eq!(line.text.as_deref(), (text.len() <= 400).then_some(text));
                let edge = text.len().min(EDGE_BYTES);
                prop_assert!(line.edges.starts_with(&text[..edge]));
                prop_assert!(line.edges.ends_with(&text[text.len() - edge..]));
            }
            prop_assert!(next().is_none());
        }
    }
}

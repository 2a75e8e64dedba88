//! Lines of bounded length. Unlike `LinesCodec`, it keeps enough of a longer one to fail its call.

use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};

/// SDKs put an answer's id at its start or at its end.
const EDGE_BYTES: usize = 128;

pub(super) struct Lines<R> {
    reader: BufReader<R>,
    limit: usize,
}

pub(super) struct Line {
    /// The line's text, or `None` if it is over the limit.
    pub(super) text: Option<Vec<u8>>,
    pub(super) edges: Vec<u8>,
}

impl<R: AsyncRead + Unpin> Lines<R> {
    pub(super) fn new(reader: R, limit: usize) -> Self {
        Self { reader: BufReader::with_capacity(64 << 10, reader), limit }
    }

    pub(super) async fn next(&mut self) -> Option<Line> {
        let (mut text, mut length) = (Vec::new(), 0);
        loop {
            let chunk = self.reader.fill_buf().await.ok().filter(|chunk| !chunk.is_empty())?;
            let end = memchr::memchr(b'\n', chunk);
            let (part, _) = chunk.split_at(end.unwrap_or(chunk.len()));
            text.extend_from_slice(part);
            length += part.len();
            let used = part.len() + usize::from(end.is_some());
            self.reader.consume(used);
            let middle = EDGE_BYTES.min(text.len())
                ..text.len().saturating_sub(EDGE_BYTES).max(EDGE_BYTES.min(text.len()));
            if end.is_some() {
                let edges = [text.get(..middle.start)?, text.get(middle.end..)?].concat();
                return Some(Line { text: (length <= self.limit).then_some(text), edges });
            }
            if length > self.limit {
                text.drain(middle);
            }
        }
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
            let mut lines = Lines { reader: BufReader::with_capacity(chunk, input.as_bytes()), limit: 400 };
            for text in texts.iter().map(String::as_bytes) {
                let line = lines.next().now_or_never().flatten().unwrap();
                prop_assert_eq!(line.text.as_deref(), (text.len() <= 400).then_some(text));
                let edge = text.len().min(EDGE_BYTES);
                prop_assert!(line.edges.starts_with(&text[..edge]));
                prop_assert!(line.edges.ends_with(&text[text.len() - edge..]));
            }
            prop_assert!(lines.next().now_or_never().unwrap().is_none());
        }
    }
}

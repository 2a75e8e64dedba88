//! Checking a JSON text, and making its index.

use std::{
    borrow::Cow,
    collections::HashSet,
    hash::{BuildHasher, RandomState},
};

use super::{
    json::{JsonError, Node, unquote},
    span,
};

/// Objects with more keys than this find repeats by hashing.
const FEW_KEYS: usize = 8;
/// Past this many nodes, a short value has nodes only if they take an eighth of its size at most.
const FEW_NODES: usize = 2048;
const SHORT_BYTES: usize = 8 << 10;
/// A value without nodes is read again for each of its levels, so one with more keeps its nodes.
const FEW_LEVELS: usize = 12;
/// Only such values can take the index past this and half the size of its text.
const MANY_NODES: usize = 1 << 16;
const BYTES_PER_NODE: usize = 8 * size_of::<Node>();

pub(super) struct Parser<'a> {
    text: &'a str,
    at: usize,
    pub(super) nodes: Vec<Node>,
    max_depth: usize,
    /// The greatest depth within the array or object that is being read.
    deepest: usize,
    pub(super) plain_keys: bool,
    pub(super) is_sparse: bool,
    lenient: bool,
    pub(super) needs_mending: bool,
}

/// The hash and the start of each key past the first few, which is less than a set would take.
#[derive(Default)]
struct ManyKeys(RandomState, Vec<(u32, u32)>);

impl ManyKeys {
    /// Returns where a key is repeated.
    fn repeat(mut self, text: &str) -> Option<usize> {
        self.1.sort_unstable();
        let key = |start| unquote(text.get(start..span::end_of_value(text.as_bytes(), start))?);
        self.1.chunk_by(|a, b| a.0 == b.0).filter(|alike| alike.len() > 1).find_map(|alike| {
            let mut seen = HashSet::new();
            alike.iter().map(|own| own.1 as usize).find(|start| !seen.insert(key(*start)))
        })
    }
}

impl<'a> Parser<'a> {
    pub(super) fn run(text: &'a str, max_depth: usize, lenient: bool) -> Result<Self, JsonError> {
        let mut parser = Self {
            text,
            // RFC 8259 lets a parser ignore a byte-order mark. It is not passed on.
            at: if text.starts_with('\u{feff}') { 3 } else { 0 },
            nodes: Vec::with_capacity(48),
            max_depth,
            deepest: 0,
            plain_keys: true,
            is_sparse: false,
            lenient,
            needs_mending: false,
        };
        parser.value(0)?;
        if parser.peek().is_some() {
            parser.syntax()?;
        }
        Ok(parser)
    }

    fn value(&mut self, depth: usize) -> Result<(), JsonError> {
        let first = self.peek();
        let (index, start, mut levels) = (self.nodes.len(), self.at as u32, 0);
        self.nodes.push(Node { start, end: start, next: 0 });
        match first {
            Some(b'{' | b'[') if depth >= self.max_depth => {
                return Err(JsonError::TooDeep(self.max_depth));
            }
            Some(open @ (b'{' | b'[')) => {
                let outer = std::mem::replace(&mut self.deepest, depth);
                match open {
                    b'{' => self.object(depth + 1)?,
                    _ => self.sequence(b']', |parser| parser.value(depth + 1))?,
                }
                (levels, self.deepest) = (self.deepest - depth, self.deepest.max(outer));
            }
            Some(b'"') => self.string()?,
            Some(b't') => self.word("true")?,
            Some(b'f') => self.word("false")?,
            Some(b'n') => self.word("null")?,
            Some(b'N' | b'I') if self.lenient => self.not_finite()?,
            Some(b'-') if self.lenient && self.rest().starts_with(b"-I") => self.not_finite()?,
            _ => self.number()?,
        }
        let (end, next) = (self.at as u32, self.nodes.len() as u32);
        if let Some(node) = self.nodes.get_mut(index) {
            *node = Node { start, end, next };
        }
        if index > FEW_NODES {
            self.thin_out(index, (end - start) as usize, levels)
        } else {
            Ok(())
        }
    }

    /// Drops the nodes from `index` on, if their value is quick to read again.
    #[inline(never)]
    fn thin_out(&mut self, index: usize, length: usize, levels: usize) -> Result<(), JsonError> {
        let count = self.nodes.len();
        if levels < FEW_LEVELS && length < SHORT_BYTES.min((count - index) * BYTES_PER_NODE) {
            self.nodes.truncate(index);
            self.is_sparse = true;
        } else if count > MANY_NODES + self.text.len() / (2 * size_of::<Node>()) {
            return Err(JsonError::TooIntricate);
        }
        Ok(())
    }

    fn object(&mut self, depth: usize) -> Result<(), JsonError> {
        let text = self.text;
        let mut few = [const { None }; FEW_KEYS];
        let mut many = None::<ManyKeys>;
        self.sequence(b'}', |parser| {
            if parser.peek() != Some(b'"') {
                return parser.syntax();
            }
            let start = parser.at;
            parser.value(depth)?;
            let key = text.get(start..parser.at).and_then(unquote);
            parser.plain_keys &= matches!(&key, Some(Cow::Borrowed(key)) if key.is_ascii());
            let fresh = key.is_some_and(|key| {
                match few.iter_mut().find(|seen| seen.as_ref().is_none_or(|seen| *seen == key)) {
                    Some(slot) => slot.replace(key).is_none(),
                    None => {
                        let ManyKeys(hasher, keys) = many.get_or_insert_default();
                        keys.push((hasher.hash_one(key) as u32, start as u32));
                        true
                    }
                }
            });
            if !fresh {
                parser.repeated(start, depth)?;
            }
            if parser.peek() != Some(b':') {
                return parser.syntax();
            }
            parser.at += 1;
            parser.value(depth)
        })?;
        many.and_then(|keys| keys.repeat(text)).map_or(Ok(()), |at| self.repeated(at, depth))
    }

    fn repeated(&mut self, at: usize, depth: usize) -> Result<(), JsonError> {
        self.needs_mending = true;
        if self.lenient && depth > 1 { Ok(()) } else { Err(JsonError::RepeatedKey(at)) }
    }

    fn sequence(
        &mut self,
        close: u8,
        mut element: impl FnMut(&mut Self) -> Result<(), JsonError>,
    ) -> Result<(), JsonError> {
        self.at += 1;
        if self.peek() != Some(close) {
            element(self)?;
            while self.peek() == Some(b',') {
                self.at += 1;
                element(self)?;
            }
        }
        if self.eat(&[close]) { Ok(()) } else { self.syntax() }
    }

    fn string(&mut self) -> Result<(), JsonError> {
        self.at += 1;
        loop {
            let rest = self.rest();
            let Some(length) = memchr::memchr2(b'"', b'\\', rest) else { return self.syntax() };
            // A fold, unlike `any`, is vectorized.
            if rest.iter().take(length).fold(false, |control, byte| control | (*byte < 0x20)) {
                return self.syntax();
            }
            self.at += length;
            self.at += match self.rest() {
                [b'"', ..] => break,
                [_, b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 2,
                [_, b'u', a, b, c, d, ..] if [a, b, c, d].iter().all(|x| x.is_ascii_hexdigit()) => {
                    6
                }
                _ => return self.syntax(),
            };
        }
        self.at += 1;
        Ok(())
    }

    fn number(&mut self) -> Result<(), JsonError> {
        self.eat(b"-");
        if !self.eat(b"0") {
            self.digits()?;
        }
        if self.eat(b".") {
            self.digits()?;
        }
        if self.eat(b"eE") {
            self.eat(b"+-");
            self.digits()?;
        }
        Ok(())
    }

    /// Python writes these, which JSON does not have.
    fn not_finite(&mut self) -> Result<(), JsonError> {
        self.needs_mending = true;
        self.eat(b"-");
        self.word("NaN").or_else(|_| self.word("Infinity"))
    }

    fn digits(&mut self) -> Result<(), JsonError> {
        let count = self.rest().iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.at += count;
        if count == 0 { self.syntax() } else { Ok(()) }
    }

    fn word(&mut self, word: &str) -> Result<(), JsonError> {
        if !self.rest().starts_with(word.as_bytes()) {
            return self.syntax();
        }
        self.at += word.len();
        Ok(())
    }

    /// Skips white space and shows the next byte.
    fn peek(&mut self) -> Option<u8> {
        while self.eat(b" \t\r\n") {}
        self.rest().first().copied()
    }

    fn eat(&mut self, any_of: &[u8]) -> bool {
        let found = self.rest().first().is_some_and(|byte| any_of.iter().any(|one| one == byte));
        self.at += usize::from(found);
        found
    }

    fn rest(&self) -> &[u8] {
        self.text.as_bytes().get(self.at..).unwrap_or_default()
    }

    fn syntax(&self) -> Result<(), JsonError> {
        Err(JsonError::Syntax(self.at))
    }
}

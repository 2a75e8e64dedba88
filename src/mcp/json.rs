//! JSON that is parsed once into an index of spans over its original text.
//!
//! A tree of values would not do: it rounds numbers, keeps only the last of two equal keys, and
//! forgets where things stood. Here the text stays as it came, and a repeated key is an error.
//!
//! A large text of tiny values would have an index several times its size. So most of its short
//! values have no node, and are read again where they are needed.

use std::{borrow::Cow, ops::Range};

use super::{parser::Parser, span};

/// A valid JSON text without repeated keys.
pub(crate) struct Json {
    text: String,
    nodes: Vec<Node>,
    /// Every key has a node, is ASCII without an escape, and so is compared as it stands.
    plain_keys: bool,
    /// Some values have no node.
    is_sparse: bool,
}

/// One value inside a [`Json`].
#[derive(Clone, Copy)]
pub(crate) struct Value<'a> {
    json: &'a Json,
    start: u32,
    /// The first node that does not begin before it.
    index: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(crate) enum JsonError {
    #[error("the message is not UTF-8")]
    Encoding,
    #[error("the message is not valid JSON (at byte {0})")]
    Syntax(usize),
    #[error("a key is repeated or is not valid text (at byte {0})")]
    RepeatedKey(usize),
    #[error("the message is nested more than {0} levels deep")]
    TooDeep(usize),
    #[error("the message has too many deeply nested values")]
    TooIntricate,
}

/// A key that a server which ignores letter case would take for another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("a key differs from an expected one only in letter case")]
pub(crate) struct Ambiguous;

/// Values in document order. An object is followed by its keys and values in turn.
#[derive(Clone, Copy)]
pub(super) struct Node {
    pub(super) start: u32,
    pub(super) end: u32,
    /// The first node that is not inside this one.
    pub(super) next: u32,
}

const NOWHERE: Node = Node { start: 0, end: 0, next: 0 };

impl Json {
    pub(crate) fn parse(bytes: Vec<u8>, max_depth: usize) -> Result<Self, JsonError> {
        let text = String::from_utf8(bytes).map_err(|_| JsonError::Encoding)?;
        Self::index(text, max_depth, false).map(|(json, _)| json)
    }

    /// With `lenient`, keys may repeat below the top level, and numbers need not be finite. Also
    /// returns whether that is so, and such an index is good only for writing the text anew.
    pub(super) fn index(
        text: String,
        max_depth: usize,
        lenient: bool,
    ) -> Result<(Self, bool), JsonError> {
        u32::try_from(text.len()).map_err(|_| JsonError::Syntax(0))?;
        let Parser { nodes, plain_keys, is_sparse, needs_mending, .. } =
            Parser::run(&text, max_depth, lenient)?;
        Ok((Self { text, nodes, plain_keys: plain_keys && !is_sparse, is_sparse }, needs_mending))
    }

    pub(super) fn into_text(self) -> String {
        self.text
    }

    pub(crate) fn root(&self) -> Value<'_> {
        Value { json: self, start: self.nodes.first().map_or(0, |root| root.start), index: 0 }
    }

    /// The next value from the byte `at` on, where `index` is the next node. After the last one in
    /// an array or an object, it begins at the closing bracket.
    #[cold]
    fn value_from(&self, at: u32, index: u32) -> Value<'_> {
        let start = span::after_separators(self.text.as_bytes(), at as usize) as u32;
        Value { json: self, start, index }
    }

    /// The memory that it takes.
    pub(super) fn bytes(&self) -> usize {
        self.text.len() + size_of_val(&*self.nodes)
    }
}

impl<'a> Value<'a> {
    /// The value's text, as it came.
    pub(crate) fn raw(self) -> &'a str {
        self.source(self.span())
    }

    pub(crate) fn is_object(self) -> bool {
        self.first() == b'{'
    }

    pub(crate) fn is_array(self) -> bool {
        self.first() == b'['
    }

    pub(crate) fn is_string(self) -> bool {
        self.first() == b'"'
    }

    pub(crate) fn is_number(self) -> bool {
        matches!(self.first(), b'-' | b'0'..=b'9')
    }

    pub(crate) fn is_null(self) -> bool {
        self.first() == b'n'
    }

    /// `None` also for a string with half a surrogate pair, which has no one meaning.
    pub(crate) fn as_str(self) -> Option<Cow<'a, str>> {
        unquote(self.raw())
    }

    pub(crate) fn as_bool(self) -> Option<bool> {
        self.raw().parse().ok()
    }

    /// Only an integer written as one: `1.0` and `1e2` are not.
    pub(crate) fn as_i64(self) -> Option<i64> {
        self.raw().parse().ok()
    }

    /// Also an integer written as `1.0` or `1e2`, if every parser reads the same from it.
    pub(crate) fn as_whole(self) -> Option<i64> {
        let exact = || {
            let (mantissa, exponent) =
                self.raw().split_once(['e', 'E']).unwrap_or((self.raw(), ""));
            let digits = mantissa.trim_end_matches(['0', '.']).bytes().filter(u8::is_ascii_digit);
            let number =
                self.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < 1e15)?;
            (digits.count() <= 15 && !exponent.starts_with('-')).then_some(number as i64)
        };
        self.as_i64().or_else(exact)
    }

    pub(crate) fn as_f64(self) -> Option<f64> {
        self.raw().parse().ok()
    }

    pub(crate) fn get(self, key: &str) -> Option<Self> {
        if self.json.plain_keys {
            return self.as_long_as(key).find(|(name, _)| *name == key.as_bytes()).map(|own| own.1);
        }
        self.members().find(|(name, _)| name == key).map(|(_, value)| value)
    }

    pub(crate) fn at(self, path: &[&str]) -> Option<Self> {
        path.iter().try_fold(self, |value, key| value.get(key))
    }

    pub(crate) fn text(self, key: &str) -> Option<Cow<'a, str>> {
        self.get(key)?.as_str()
    }

    /// Like [`Self::get`], for a member that a decision rests on. Go's decoder, for one, would
    /// read `Name` as `name`, and so act on a value that was never checked.
    pub(crate) fn only(self, key: &str) -> Result<Option<Self>, Ambiguous> {
        let mut found = None;
        if self.json.plain_keys && key.is_ascii() {
            for (name, value) in self.as_long_as(key) {
                if name == key.as_bytes() {
                    found = Some(value);
                } else if name.eq_ignore_ascii_case(key.as_bytes()) {
                    return Err(Ambiguous);
                }
            }
            return Ok(found);
        }
        for (name, value) in self.members() {
            if name == key {
                found = Some(value);
            } else if same_but_for_case(&name, key) {
                return Err(Ambiguous);
            }
        }
        Ok(found)
    }

    /// [`Self::only`] at each step of a path.
    pub(crate) fn only_at(self, path: &[&str]) -> Result<Option<Self>, Ambiguous> {
        path.iter().try_fold(Some(self), |value, key| value.map_or(Ok(None), |v| v.only(key)))
    }

    /// An object's members; none for any other value.
    pub(crate) fn members(self) -> impl Iterator<Item = (Cow<'a, str>, Self)> {
        self.pairs().filter_map(|(key, value)| Some((key.as_str()?, value)))
    }

    /// An array's items; none for any other value.
    pub(crate) fn items(self) -> impl Iterator<Item = Self> {
        self.children(self.is_array())
    }

    /// Feeds `write` one spelling of this value: keys sorted, strings unescaped, numbers as
    /// written, so that two different numbers never look alike.
    pub(crate) fn canonical(self, write: &mut impl FnMut(&[u8])) {
        if self.is_object() {
            write(b"{");
            for key in self.sorted_keys(Self::as_str) {
                write(b":");
                write(key.as_str().unwrap_or_default().as_bytes());
                key.following().canonical(write);
            }
            write(b"}");
        } else if self.is_array() {
            write(b"[");
            self.items().for_each(|item| item.canonical(write));
            write(b"]");
        } else if let Some(text) = self.as_str() {
            write(b"\"");
            write(text.as_bytes());
        } else {
            write(self.raw().as_bytes());
        }
    }

    /// An object's keys in the order of their `name`, and else in their own.
    pub(super) fn sorted_keys(
        self,
        name: fn(Self) -> Option<Cow<'a, str>>,
    ) -> impl Iterator<Item = Self> {
        let key = move |(start, index)| Self { json: self.json, start, index };
        let mut keys = Vec::from_iter(self.pairs().map(|(key, _)| (key.start, key.index)));
        keys.sort_unstable_by_key(|own| (name(key(*own)), own.0));
        keys.into_iter().map(key)
    }

    pub(super) fn span(self) -> Range<usize> {
        let node = self.node();
        node.start as usize..node.end as usize
    }

    pub(super) fn source(self, span: Range<usize>) -> &'a str {
        self.json.text.get(span).unwrap_or_default()
    }

    pub(crate) fn pairs(self) -> impl Iterator<Item = (Self, Self)> {
        let mut children = self.children(self.is_object());
        std::iter::from_fn(move || children.next().zip(children.next()))
    }

    /// The members whose keys, as they are written, have the length of `key`. This needs every node.
    fn as_long_as(self, key: &str) -> impl Iterator<Item = (&'a [u8], Self)> {
        let (json, quoted) = (self.json, key.len() + 2);
        let end = if self.is_object() { self.node().next } else { 0 };
        let mut at = self.index + 1;
        std::iter::from_fn(move || {
            while at < end {
                let (index, [name, value]) =
                    (at + 1, json.nodes.get(at as usize..)?.first_chunk()?);
                at = value.next;
                if (name.end - name.start) as usize == quoted {
                    let name =
                        json.text.as_bytes().get(name.start as usize + 1..name.end as usize - 1)?;
                    return Some((name, Self { json, start: value.start, index }));
                }
            }
            None
        })
    }

    fn first(self) -> u8 {
        self.json.text.as_bytes().get(self.start as usize).copied().unwrap_or_default()
    }

    fn children(self, wanted: bool) -> impl Iterator<Item = Self> {
        let (json, own) = (self.json, if wanted { self.node() } else { NOWHERE });
        // A value without a node has none inside it.
        let (mut at, mut index) = (own.start + 1, own.next.min(self.index + 1));
        std::iter::from_fn(move || {
            if !json.is_sparse {
                let node = json.nodes.get(index as usize).filter(|_| index < own.next)?;
                let index = std::mem::replace(&mut index, node.next);
                return Some(Self { json, start: node.start, index });
            }
            let child = (at < own.end).then(|| json.value_from(at, index))?;
            (child.start + 1 < own.end).then(|| {
                Node { end: at, next: index, .. } = child.node();
                child
            })
        })
    }

    /// The value of a key.
    fn following(self) -> Self {
        let key = self.node();
        self.json.value_from(key.end, key.next)
    }

    fn node(self) -> Node {
        match self.json.nodes.get(self.index as usize) {
            Some(node) if node.start == self.start => *node,
            _ => {
                let end = span::end_of_value(self.json.text.as_bytes(), self.start as usize);
                Node { start: self.start, end: end as u32, next: self.index }
            }
        }
    }
}

pub(super) fn unquote(raw: &str) -> Option<Cow<'_, str>> {
    let inner = raw.strip_prefix('"')?.strip_suffix('"')?;
    if inner.as_bytes().contains(&b'\\') {
        serde_json::from_str(raw).ok().map(Cow::Owned)
    } else {
        Some(Cow::Borrowed(inner))
    }
}

/// Upper case first, so that the long s and the Kelvin sign fold to `s` and `k`.
fn same_but_for_case(a: &str, b: &str) -> bool {
    if a.is_ascii() && b.is_ascii() {
        return a.eq_ignore_ascii_case(b);
    }
    let fold = |c: char| c.to_uppercase().flat_map(char::to_lowercase);
    a.chars().flat_map(fold).eq(b.chars().flat_map(fold))
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;
    use serde_json::Value as Tree;

    use super::*;
    use crate::seeded;

    pub(crate) fn parse(text: &str) -> Result<Json, JsonError> {
        Json::parse(text.into(), 16)
    }

    pub(crate) fn trees() -> impl Strategy<Value = Tree> {
        let leaf = prop_oneof![
            Just(Tree::Null),
            any::<bool>().prop_map(Tree::from),
            any::<i64>().prop_map(Tree::from),
            (-999..999).prop_map(|n| Tree::from(f64::from(n) / 8.0)),
            "[a-c\"\\\\\n\u{e9}\u{1f600}]{0,5}".prop_map(Tree::from),
        ];
        leaf.prop_recursive(4, 40, 12, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Tree::from),
                prop::collection::btree_map("[a-c\"\u{e9}]{0,2}", inner, 0..12)
                    .prop_map(|map| map.into_iter().collect()),
            ]
        })
    }

    fn rebuild(value: Value<'_>) -> Tree {
        if value.is_object() {
            value.members().map(|(key, value)| (key, rebuild(value))).collect()
        } else if value.is_array() {
            value.items().map(rebuild).collect()
        } else {
            value.as_str().map_or_else(|| value.raw().parse().unwrap(), Tree::from)
        }
    }

    fn canonical(text: &str) -> Vec<Vec<u8>> {
        let mut parts = Vec::new();
        parse(text).unwrap().root().canonical(&mut |part| parts.push(part.to_vec()));
        parts
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn reads_what_serde_writes(tree in trees(), pretty: bool) {
            let text = if pretty { format!("{tree:#}") } else { tree.to_string() };
            prop_assert_eq!(rebuild(parse(&text).unwrap().root()), tree);
        }

        #[test]
        fn a_value_reads_the_same_without_its_nodes(tree in trees(), pretty: bool, long in 0..200usize) {
            let tree = serde_json::json!([tree, { "long": "x".repeat(long), "tree": tree }]);
            let text = if pretty { format!("{tree:#}") } else { tree.to_string() };
            let json = parse(&format!("[[{}0],{text} ]", "0,".repeat(2100))).unwrap();
            let value = json.root().items().nth(1).unwrap();
            prop_assert!(json.is_sparse && json.root().items().count() == 2);
            prop_assert_eq!((value.raw(), rebuild(value)), (&*text, tree));
            let mut parts = Vec::new();
            value.canonical(&mut |part| parts.push(part.to_vec()));
            prop_assert_eq!(parts, canonical(&text));
        }

        #[test]
        fn agrees_with_serde_on_damaged_text(tree in trees(), at: usize, damage in "[ -~\n]{0,2}") {
            let mut bytes = tree.to_string().into_bytes();
            let at = at % bytes.len();
            bytes.splice(at..=at, damage.bytes());
            let theirs = str::from_utf8(&bytes)
                .is_ok_and(|text| serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok());
            match Json::parse(bytes, 16) {
                Err(JsonError::RepeatedKey(_)) => {}
                ours => prop_assert_eq!(ours.is_ok(), theirs),
            }
        }

        #[test]
        fn a_member_is_found_however_its_key_is_written(
            keys in prop::collection::btree_set("[abAB]{1,2}", 0..5),
            key in "[ab]{1,2}",
        ) {
            let plain = keys.iter().map(|key| (key, Tree::from(&**key))).collect::<Tree>().to_string();
            let twin = keys.iter().any(|own| *own != key && own.eq_ignore_ascii_case(&key));
            for text in [plain.replace('a', r"\u0061"), plain] {
                let json = parse(&text).unwrap();
                let (found, only) = (json.root().text(&key), json.root().only(&key));
                prop_assert_eq!(found.as_deref(), keys.get(&key).map(|own| &**own));
                prop_assert_eq!(only.ok().map(|own| own.is_some()), (!twin).then_some(found.is_some()));
            }
        }

        #[test]
        fn only_equal_values_share_a_canonical_form(a in trees(), b in trees()) {
            prop_assert_eq!(canonical(&a.to_string()), canonical(&format!("{a:#}")));
            prop_assert_eq!(canonical(&a.to_string()) == canonical(&b.to_string()), a == b);
        }
    }

    #[test]
    fn repeated_keys_are_refused_at_any_depth_and_in_any_spelling() {
        let many: String = (0..20).map(|n| format!(r#""k{n}":0,"#)).collect();
        for text in [
            r#"{"a":1,"a":2}"#.to_owned(),
            r#"[{"x":{"a":1,"\u0061":2}}]"#.to_owned(),
            format!(r#"{{{many}"k3":1}}"#),
            format!(r#"{{{many}"k19":1}}"#),
        ] {
            assert!(matches!(parse(&text), Err(JsonError::RepeatedKey(_))), "{text}");
        }
        assert!(parse(&format!(r#"{{{many}"a":{{"a":1}}}}"#)).is_ok());
    }

    #[test]
    fn a_whole_number_may_have_a_point_or_an_exponent_but_no_hidden_fraction() {
        let whole = |text| parse(text).unwrap().root().as_whole();
        assert_eq!(
            ["30", "30.0", "3e1", "0.3E+2", "30.000000000000000000"].map(whole),
            [Some(30); 5]
        );
        assert_eq!(
            ["30.5", "30.0000000000000001", "1e-400", "1e18", "\"30\""].map(whole),
            [None; 5]
        );
    }

    #[test]
    fn the_index_of_tiny_values_is_a_small_part_of_their_text() {
        let members: String = (0..50_000).map(|n| format!(r#""{n}":0,"#)).collect();
        let lists = ["0,", "[],", "[[[[{}]]]],", r#"{"a":""},"#].map(|own| own.repeat(200_000));
        for text in
            lists.map(|own| format!("[{own}0]")).iter().chain([&format!("{{{members}\"\":0}}")])
        {
            assert!(parse(text).unwrap().bytes() < text.len() + text.len() / 8);
        }
    }

    #[test]
    fn a_value_without_a_node_is_read_without_reading_the_rest_again() {
        // This takes minutes if each value's search for items skips all the white space.
        let text = format!("[{}{}0]", " ".repeat(1 << 20), "0,".repeat(100_000));
        let json = parse(&text).unwrap();
        assert_eq!(json.root().items().map(|own| own.items().count() + 1).sum::<usize>(), 100_001);

        let chain = format!("{}{},", "[".repeat(200), "]".repeat(200));
        let chains = |count| Json::parse(format!("[{}0]", chain.repeat(count)).into(), 256);
        assert!(chains(100).unwrap().nodes.len() > 100 * 180);
        assert_eq!(chains(1000).err(), Some(JsonError::TooIntricate));
    }

    #[test]
    fn nesting_is_limited() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(parse(&nested(16)).is_ok());
        assert_eq!(parse(&nested(1_000_000)).err(), Some(JsonError::TooDeep(16)));
    }

    #[test]
    fn keys_that_fold_to_an_expected_one_are_ambiguous() {
        for twin in ["Task", "ta\u{17f}k", "tas\u{212a}"] {
            let json = parse(&format!(r#"{{"{twin}":1}}"#)).unwrap();
            assert!(json.root().only("task").is_err(), "{twin}");
        }
        assert!(parse(r#"{"task":1,"tasks":2}"#).unwrap().root().only("task").unwrap().is_some());
    }

    #[test]
    fn canonical_form_ignores_key_order_and_escapes_but_not_digits() {
        assert_eq!(canonical(r#"{"b":"\u0078","a":1}"#), canonical(r#"{"a":1,"b":"x"}"#));
        assert_ne!(canonical("18446744073709551616"), canonical("18446744073709551617"));
    }
}

//! Changes to a few spans of a message. Every other byte comes through as it was.

use std::ops::Range;

use bytes::Bytes;

use super::{Message, Value};

/// Replacements within one document. Of two that overlap, the outer one wins.
#[derive(Default)]
pub(crate) struct Edits(Vec<(Range<usize>, String)>);

/// Each edit in place moves all the text after it.
const FEW_EDITS: usize = 8;

/// `text` as a JSON string.
pub(crate) fn quote(text: &str) -> String {
    serde_json::to_string(text).unwrap_or_default()
}

impl Edits {
    /// Puts the JSON text `with` in place of `value`.
    pub(crate) fn replace(&mut self, value: Value<'_>, with: impl Into<String>) {
        self.0.push((value.span(), with.into()));
    }

    /// Sets a member. Once for an empty object, which needs no comma.
    pub(crate) fn set(&mut self, object: Value<'_>, key: &str, with: &str) {
        match object.get(key) {
            Some(value) => self.replace(value, with),
            None => {
                let inside = object.span().start + 1;
                let comma = if object.pairs().next().is_some() { "," } else { "" };
                self.0.push((inside..inside, format!("{}:{with}{comma}", quote(key))));
            }
        }
    }

    /// Removes a member and its comma. Once for each object: two removals may share a comma.
    pub(crate) fn remove(&mut self, object: Value<'_>, key: &str) {
        let mut previous_end = None;
        let mut pairs = object.pairs();
        while let Some((name, value)) = pairs.next() {
            if name.as_str().is_some_and(|name| name == key) {
                let span = match pairs.next() {
                    Some((following, _)) => name.span().start..following.span().start,
                    None => previous_end.unwrap_or(name.span().start)..value.span().end,
                };
                self.0.push((span, String::new()));
                return;
            }
            previous_end = Some(value.span().end);
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The text of `value` with the edits made.
    pub(crate) fn render(mut self, value: Value<'_>) -> String {
        let whole = value.span();
        self.put_in_order(whole.start);
        let added: usize = self.0.iter().map(|(_, with)| with.len()).sum();
        let mut text = String::with_capacity(whole.len() + added);
        let mut at = whole.start;
        for (span, with) in &self.0 {
            text.push_str(value.source(at..span.start));
            text.push_str(with);
            at = span.end;
        }
        text.push_str(value.source(at..whole.end));
        text
    }

    pub(crate) fn apply(self, value: Value<'_>) -> Bytes {
        self.render(value).into()
    }

    /// Most messages need only another id, and a long one is then not held twice.
    pub(crate) fn apply_to(mut self, message: Message) -> Bytes {
        let whole = message.root().span();
        let shrinks = matches!(&*self.0, [(span, with)] if with.len() <= span.len());
        if !(shrinks || (self.0.len() <= FEW_EDITS && message.long().is_some())) {
            return self.apply(message.root());
        }
        self.put_in_order(whole.start);
        let mut text = message.into_text();
        text.truncate(whole.end);
        for (span, with) in self.0.into_iter().rev() {
            text.replace_range(span, &with);
        }
        Bytes::from(text).split_off(whole.start)
    }

    /// Also drops those that lie within another.
    fn put_in_order(&mut self, mut at: usize) {
        self.0.sort_unstable_by_key(|(span, _)| (span.start, !span.is_empty(), !span.end));
        self.0.retain(|(span, _)| (span.start >= at).then(|| at = span.end).is_some());
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value as Tree;

    use super::*;
    use crate::mcp::json::tests::{parse, trees};

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn edits_match_those_of_a_tree(
            mut tree in prop::collection::btree_map("[a-d]", trees(), 1..4)
                .prop_map(|map| map.into_iter().collect::<Tree>()),
            key in "[a-d]",
            remove: bool,
        ) {
            let json = parse(&format!("{tree:#}")).unwrap();
            let mut edits = Edits::default();
            if remove {
                // An edit inside what is removed must not come back.
                json.root().get(&key).into_iter().for_each(|value| edits.replace(value, "1"));
                edits.remove(json.root(), &key);
                tree.as_object_mut().unwrap().remove(&key);
            } else {
                edits.set(json.root(), &key, "7");
                tree[&key] = 7.into();
            }
            prop_assert_eq!(edits.render(json.root()).parse::<Tree>().unwrap(), tree);
        }
    }

    #[test]
    fn an_edit_in_place_gives_what_a_copy_would() {
        for (before, id, length) in [("", "7", 1), ("", "7777", 1), ("\u{feff} ", "7777", 40_000)] {
            let text = "é".repeat(length);
            let answer = |id| format!(r#"{{"jsonrpc":"2.0","id":{id},"result":"{text}"}}"#);
            let message = Message::parse(format!("{before}{}\n", answer("123")).into(), 2).unwrap();
            let mut edits = Edits::default();
            edits.set(message.root(), "id", id);
            assert_eq!(edits.apply_to(message), answer(id));
        }
    }

    #[test]
    fn untouched_text_keeps_its_spelling() {
        let json = parse(r#"{"id":1,"n":[1e2,123456789012345678901234567890,"\ud83d"]}"#).unwrap();
        let mut edits = Edits::default();
        edits.set(json.root(), "id", "2");
        assert_eq!(
            edits.render(json.root()),
            r#"{"id":2,"n":[1e2,123456789012345678901234567890,"\ud83d"]}"#
        );
    }
}

//! Writing a value again with fewer fields, or shorter. What stays keeps its text, numbers too.

use std::cell::Cell;

use crate::{
    config::Pointer,
    mcp::{Value, quote},
};

/// At this cap a value is as small as it gets.
const SMALLEST_CAP: usize = 16;
/// A list keeps one item for each so many characters of the cap.
const CHARACTERS_PER_ITEM: usize = 16;

type Paths<'a> = Vec<&'a [String]>;

#[derive(Default)]
pub(crate) struct Shape<'a> {
    /// The paths to keep. `None` keeps all.
    keep: Option<Paths<'a>>,
    drop: Paths<'a>,
    /// A list, and the items that it is left with.
    pub(super) list: Option<(Value<'a>, Vec<Value<'a>>)>,
    /// The longest string, in characters.
    cap: Option<usize>,
    pub(crate) has_dropped: Cell<bool>,
    pub(crate) has_cut: Cell<bool>,
}

impl<'a> Shape<'a> {
    pub(crate) fn new(keep: Option<&'a Vec<Pointer>>, drop: &'a [Pointer]) -> Self {
        let paths = |pointers: &'a [Pointer]| pointers.iter().map(|pointer| &*pointer.0).collect();
        Self { keep: keep.map(|keep| paths(keep)), drop: paths(drop), ..Self::default() }
    }

    /// `None` if a pointer leads through something that has no fields.
    pub(crate) fn write(&self, value: Value<'_>) -> Option<String> {
        let mut text = String::new();
        self.put(value, self.keep.as_ref(), &self.drop, &mut text).map(|()| text)
    }

    /// Writes `value` in at most `bytes`, with long strings and lists cut short. Strings say so.
    pub(crate) fn write_within(&mut self, value: Value<'_>, bytes: usize) -> Option<String> {
        let mut cap = bytes;
        loop {
            let text = self.write(value)?;
            if text.len() <= bytes {
                return Some(text);
            }
            self.cap = Some(Some(cap).filter(|cap| *cap >= SMALLEST_CAP)?);
            cap = cap * 3 / 4;
        }
    }

    fn put(
        &self,
        value: Value<'_>,
        keep: Option<&Paths<'_>>,
        drop: &Paths<'_>,
        text: &mut String,
    ) -> Option<()> {
        if !value.is_object() && !value.is_array() {
            let cut = self.cap.zip(value.as_str()).and_then(|(cap, own)| {
                let (kept, rest) = own.split_at(own.char_indices().nth(cap)?.0);
                Some(quote(&format!("{kept}[cut: {} more characters]", rest.chars().count())))
            });
            self.has_cut.set(self.has_cut.get() || cut.is_some());
            *text += cut.as_deref().unwrap_or(value.raw());
            return (value.is_null() || (keep.is_none() && drop.is_empty())).then_some(());
        }
        let chosen = self.list.as_ref().filter(|(list, _)| std::ptr::eq(list.raw(), value.raw()));
        let mut items = chosen.map_or_else(|| value.items().collect(), |(_, items)| items.clone());
        let most = self.cap.map_or(usize::MAX, |cap| cap / CHARACTERS_PER_ITEM);
        let left_out = items.len().saturating_sub(most);
        self.has_cut.set(self.has_cut.get() || left_out > 0);
        items.truncate(most);
        let items = items.into_iter().enumerate().map(|(at, item)| (at.to_string().into(), item));
        // A list where an object was expected would keep the field that is to go.
        let is_index = |path: &&[String]| {
            path.first().is_some_and(|step| step == "*" || step.parse::<usize>().is_ok())
        };
        if value.is_array() && !drop.iter().all(is_index) {
            return None;
        }
        text.push(if value.is_object() { '{' } else { '[' });
        let mut separator = "";
        for (name, member) in value.members().chain(items) {
            let (keep, drop) =
                (keep.map(|keep| below(keep, &name, false)), below(drop, &name, true));
            if drop.iter().any(|rest| rest.is_empty()) || keep.as_ref().is_some_and(Vec::is_empty) {
                self.has_dropped.set(true);
                continue;
            }
            *text += std::mem::replace(&mut separator, ",");
            if value.is_object() {
                text.extend([&quote(&name), ":"]);
            }
            let keep = keep.filter(|keep| !keep.iter().any(|rest| rest.is_empty()));
            self.put(member, keep.as_ref(), &drop, text)?;
        }
        text.push(if value.is_object() { '}' } else { ']' });
        Some(())
    }
}

/// What is left of the paths that lead through `name`.
fn below<'a>(paths: &Paths<'a>, name: &str, any_case: bool) -> Paths<'a> {
    let fits = |step: &String| {
        step == "*" || step == name || (any_case && step.eq_ignore_ascii_case(name))
    };
    paths
        .iter()
        .filter_map(|path| path.split_first().filter(|(step, _)| fits(step)))
        .map(|own| own.1)
        .collect()
}

/// Whether any list in `value` has more than `items`, or any string more than `characters`.
pub(crate) fn exceeds(value: Value<'_>, items: usize, characters: usize) -> bool {
    let is_long = |text: &str| text.chars().nth(characters).is_some();
    value.items().nth(items).is_some()
        || (value.is_string() && is_long(value.as_str().as_deref().unwrap_or(value.raw())))
        || value
            .members()
            .any(|(name, member)| is_long(&name) || exceeds(member, items, characters))
        || value.items().any(|item| exceeds(item, items, characters))
}

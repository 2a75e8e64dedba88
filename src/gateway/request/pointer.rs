//! Following one of the config's JSON pointers into a call's arguments.

use crate::{
    config::Pointer,
    mcp::{Ambiguous, Value},
};

/// No resource id or text of a fact is longer. A URL or a path fits many times over.
pub(super) const MAX_VALUE_BYTES: usize = 64 << 10;

#[derive(Debug, PartialEq)]
pub(crate) enum Unreadable {
    Ambiguous,
    /// It is missing, mistyped, too long or too many, or has a reading that cannot be decided on.
    Bad,
}

impl From<Ambiguous> for Unreadable {
    fn from(_: Ambiguous) -> Self {
        Self::Ambiguous
    }
}

/// The ids at `pointer`, and whether it found nothing somewhere. A server may read an empty list
/// as "all", so that is absent too.
pub(crate) fn ids(
    pointer: &Pointer,
    arguments: Option<Value<'_>>,
) -> Result<(Vec<String>, bool), Unreadable> {
    let (mut ids, mut some_absent) = (Vec::new(), false);
    for value in find(pointer, arguments)? {
        let before = ids.len();
        for item in value.into_iter().flat_map(spread) {
            ids.push(id(item)?);
        }
        some_absent |= ids.len() == before;
    }
    Ok((ids, some_absent))
}

/// What `pointer` reaches, with `None` for each way that ends early or in null.
pub(crate) fn find<'a>(
    pointer: &Pointer,
    arguments: Option<Value<'a>>,
) -> Result<Vec<Option<Value<'a>>>, Unreadable> {
    let mut found = vec![arguments];
    for step in &pointer.0 {
        let mut next = Vec::new();
        for value in found {
            let before = next.len();
            match value.filter(|value| !value.is_null()) {
                None => {}
                Some(value) if !value.is_object() && !value.is_array() => {
                    return Err(Unreadable::Bad);
                }
                Some(value) if step == "*" => {
                    next.extend(value.items().chain(value.members().map(|m| m.1)).map(Some))
                }
                Some(value) if value.is_object() => next.push(value.only(step)?),
                Some(value) => {
                    next.push(value.items().nth(step.parse().map_err(|_| Unreadable::Bad)?))
                }
            }
            next.extend((next.len() == before).then_some(None));
        }
        found = next;
    }
    Ok(found.into_iter().map(|value| value.filter(|value| !value.is_null())).collect())
}

pub(crate) fn spread(value: Value<'_>) -> impl Iterator<Item = Value<'_>> {
    value.items().chain((!value.is_array()).then_some(value))
}

fn id(value: Value<'_>) -> Result<String, Unreadable> {
    text(value).or_else(|| value.as_i64().map(|number| number.to_string())).ok_or(Unreadable::Bad)
}

pub(super) fn text(value: Value<'_>) -> Option<String> {
    value.as_str().filter(|text| text.len() <= MAX_VALUE_BYTES).map(Into::into)
}

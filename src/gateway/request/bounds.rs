//! A tool's `bounds`: how large its arguments may be, and which fields they may have.

use super::changes::Changes;
use crate::{
    config::Bounds,
    content::{Shape, exceeds},
    gateway::fault::Fault,
    mcp::{Edits, Value},
};

/// What is too large is refused and not cut, so that nothing is lost.
pub(crate) fn enforce(
    arguments: Value<'_>,
    bounds: &Bounds,
    changes: &mut Changes,
) -> Result<Option<Edits>, Fault> {
    let or_any = |limit: Option<usize>| limit.unwrap_or(usize::MAX);
    let past = |what: &str, limit: Option<usize>, unit: &str| {
        Err(Fault::Unfit(format!(
            "this tool takes {what} of at most {} {unit}; send less at a time",
            or_any(limit)
        )))
    };
    if arguments.raw().len() > or_any(bounds.max_size) {
        return past("arguments", bounds.max_size, "bytes");
    } else if exceeds(arguments, or_any(bounds.max_items), usize::MAX) {
        return past("lists", bounds.max_items, "items");
    } else if exceeds(arguments, usize::MAX, or_any(bounds.max_text)) {
        return past("texts", bounds.max_text, "characters");
    }
    let shape = Shape::new(bounds.allow.as_ref(), &[]);
    let allowed = shape
        .write(arguments)
        .ok_or(Fault::InvalidParams("an argument does not have the shape that this tool takes"))?;
    changes.changed.dropped = shape.has_dropped.get();
    let mut edits = Edits::default();
    edits.replace(arguments, allowed);
    Ok(shape.has_dropped.get().then_some(edits))
}

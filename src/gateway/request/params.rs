//! A message's `params`, read so that a key which a server could read in two ways is refused.

use std::borrow::Cow;

use crate::{
    gateway::fault::Fault,
    lease::MAX_PARENTS,
    mcp::{Method, Touches, Value},
};

/// It is read only through [`Value::only`].
#[derive(Clone, Copy)]
pub(crate) struct Params<'a>(pub(crate) Option<Value<'a>>);

impl<'a> Params<'a> {
    /// Null counts as absent.
    pub(crate) fn at(self, path: &[&str]) -> Result<Option<Value<'a>>, Fault> {
        let value = self.0.map(|params| params.only_at(path)).transpose()?;
        Ok(value.flatten().filter(|value| !value.is_null()))
    }

    pub(crate) fn text(self, path: &[&str]) -> Result<Cow<'a, str>, Fault> {
        let missing =
            Fault::InvalidParams("the name, uri or taskId that this method needs is not a string");
        self.at(path)?.and_then(Value::as_str).ok_or(missing)
    }

    pub(crate) fn arguments(self, method: &Method) -> Result<Option<Value<'a>>, Fault> {
        if method.touches == Touches::Plain { self.at(&[]) } else { self.at(&["arguments"]) }
    }

    /// What a call holds besides its name, its arguments and the protocol's own members, by name.
    pub(crate) fn others(self, method: &Method) -> Vec<(Cow<'a, str>, Value<'a>)> {
        const OWN: [&str; 5] = ["arguments", "_meta", "task", "requestState", "inputResponses"];
        if method.touches == Touches::Plain {
            return Vec::new();
        }
        let members = self.0.into_iter().flat_map(Value::members);
        let mut others = Vec::from_iter(members.filter(|(key, value)| {
            !value.is_null() && !OWN.contains(&&**key) && method.name_key() != Some(&**key)
        }));
        others.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        others
    }
}

/// The items of a list of strings, each with its text.
pub(crate) fn strings(list: Option<Value<'_>>) -> Result<Vec<(Value<'_>, Cow<'_, str>)>, Fault> {
    let Some(list) = list else { return Ok(Vec::new()) };
    let items: Option<Vec<_>> = list.items().map(|item| Some((item, item.as_str()?))).collect();
    let items = items.filter(|items| list.is_array() && items.len() <= MAX_PARENTS);
    items.ok_or(Fault::InvalidParams(
        "a subscription's list must hold only strings, and at most 10000",
    ))
}

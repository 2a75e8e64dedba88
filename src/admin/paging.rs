//! Pages of a list.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Id, Problem, Time};

pub(super) const MAX_LENGTH: usize = 1000;

#[derive(Deserialize, JsonSchema)]
pub(super) struct Paging {
    /// Which items come first. The default is `oldest`.
    pub(super) order: Option<Order>,
    /// The most items in one page. Without a limit, one page has the whole list.
    #[schemars(range(min = 1, max = MAX_LENGTH))]
    pub(super) limit: Option<usize>,
    /// The `next` of the previous page.
    pub(super) after: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Order {
    Oldest,
    Newest,
}

/// An item of a list, which is ordered by its time of creation and then by its id.
pub(super) trait Listed {
    fn position(&self) -> (Option<Time>, Id);

    fn cursor(&self) -> String {
        let (created_at, Id(id)) = self.position();
        format!("{}~{id}", created_at.map(|time| time.to_string()).unwrap_or_default())
    }
}

impl Paging {
    /// Returns the page and its `next`.
    pub(super) fn page<T: Listed>(
        self,
        items: impl Iterator<Item = T>,
    ) -> Result<(Vec<T>, Option<String>), Problem> {
        let is_backwards = self.order == Some(Order::Newest);
        let follows = |item: &T| match &self.after {
            None => true,
            Some(after) if is_backwards => item.cursor() < *after,
            Some(after) => item.cursor() > *after,
        };
        let mut items = Vec::from_iter(items.filter(follows));
        items.sort_by_cached_key(T::cursor);
        if is_backwards {
            items.reverse();
        }
        let limit = length(self.limit, usize::MAX)?;
        let next = items.get(limit).and(items.get(limit - 1)).map(T::cursor);
        items.truncate(limit);
        Ok((items, next))
    }
}

pub(super) fn length(limit: Option<usize>, default: usize) -> Result<usize, Problem> {
    match limit {
        None => Ok(default),
        Some(limit @ 1..=MAX_LENGTH) => Ok(limit),
        Some(_) => Err(Problem::bad(format!("`limit` must be from 1 to {MAX_LENGTH}"))),
    }
}

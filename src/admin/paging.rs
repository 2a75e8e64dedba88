//! Pages of a list.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Id, Problem, Time};

pub(super) const MAX_LENGTH: usize = 1000;

#[derive(Deserialize, JsonSchema)]
pub(super) struct Paging {
    /// The most items in one page. Without a limit, one page has the whole list.
    #[schemars(range(min = 1, max = MAX_LENGTH))]
    pub(super) limit: Option<usize>,
    /// The `next` of the previous page.
    pub(super) after: Option<String>,
}

/// An item of a list, which is ordered by its time of creation and then by its id.
pub(super) trait Listed {
    fn position(&self) -> (Option<Time>, Id);
}

impl Paging {
    /// Returns the page, oldest first, and its `next`.
    pub(super) fn page<T: Listed>(
        self,
        items: impl Iterator<Item = T>,
    ) -> Result<(Vec<T>, Option<String>), Problem> {
        let mut items: Vec<_> = items
            .filter(|item| self.after.as_ref().is_none_or(|after| cursor(item) > *after))
            .collect();
        items.sort_by_cached_key(cursor);
        let limit = length(self.limit, usize::MAX)?;
        let next = items.get(limit).and(items.get(limit - 1)).map(cursor);
        items.truncate(limit);
        Ok((items, next))
    }
}

fn cursor(item: &impl Listed) -> String {
    let (created_at, Id(id)) = item.position();
    format!("{}~{id}", created_at.map(|time| time.to_string()).unwrap_or_default())
}

pub(super) fn length(limit: Option<usize>, default: usize) -> Result<usize, Problem> {
    match limit {
        None => Ok(default),
        Some(limit @ 1..=MAX_LENGTH) => Ok(limit),
        Some(_) => Err(Problem::bad(format!("`limit` must be from 1 to {MAX_LENGTH}"))),
    }
}

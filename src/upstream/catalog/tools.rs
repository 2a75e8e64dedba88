//! The listed tools of each catalog, within one budget of bytes for the whole gateway.
//!
//! A call that needs a tool which has been dropped has the server list its tools again.

use std::{
    cmp::Reverse,
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use super::Listed;

/// The call that a list was fetched for needs it this long. Such lists may take twice the budget.
const NEEDED_TIME: Duration = Duration::from_secs(2);

static BUDGET: Budget = Budget::new(8 << 20);

struct Budget {
    max_bytes: usize,
    bytes: AtomicUsize,
    /// The catalogs that have any tool.
    holders: Mutex<Vec<Weak<Tools>>>,
}

pub(super) struct Tools {
    budget: &'static Budget,
    state: RwLock<State>,
}

#[derive(Default)]
struct State {
    listed: HashMap<Box<str>, Arc<Listed>>,
    bytes: usize,
    /// This is `None` while the budget does not know of the catalog.
    learned: Option<Instant>,
    /// When a catalog that is full last dropped its stale tools.
    tidied: Option<Instant>,
}

impl Tools {
    pub(super) fn get(&self, name: &str) -> Option<Arc<Listed>> {
        self.state.read().listed.get(name).cloned()
    }

    pub(super) fn all(&self) -> HashMap<Box<str>, Arc<Listed>> {
        self.state.read().listed.clone()
    }

    /// A tool that would take one catalog past the whole budget counts as never listed, which
    /// allows less.
    pub(super) fn insert(self: &Arc<Self>, name: &str, listed: Arc<Listed>) {
        let (budget, mut state) = (self.budget, self.state.write());
        let (before, bytes) = (state.bytes, listed.bytes(name));
        state.bytes -= state.listed.remove(name).map_or(0, |old| old.bytes(name));
        if state.bytes + bytes > budget.max_bytes
            && state.tidied.is_none_or(|at| at.elapsed() > NEEDED_TIME)
        {
            let stale = state.listed.extract_if(|_, own| !own.is_fresh());
            state.bytes -= stale.map(|(name, own)| own.bytes(&name)).sum::<usize>();
            state.tidied = Some(Instant::now());
        }
        if state.bytes + bytes <= budget.max_bytes {
            state.listed.insert(name.into(), listed);
            state.bytes += bytes;
        }
        budget.bytes.fetch_add(state.bytes, Relaxed);
        budget.bytes.fetch_sub(before, Relaxed);
        let is_new = state.learned.replace(Instant::now()).is_none();
        drop(state);
        if is_new {
            budget.join(self);
        }
        // Past the budget, one look for each sixteenth more is enough.
        let (total, step) = (budget.bytes.load(Relaxed), budget.max_bytes / 16);
        if total > budget.max_bytes && total / step != total.saturating_sub(bytes) / step {
            budget.trim();
        }
    }

    pub(super) fn clear(&self) {
        self.budget.bytes.fetch_sub(std::mem::take(&mut *self.state.write()).bytes, Relaxed);
    }
}

impl Default for Tools {
    fn default() -> Self {
        Self { budget: &BUDGET, state: RwLock::default() }
    }
}

impl Drop for Tools {
    fn drop(&mut self) {
        self.clear();
    }
}

impl Budget {
    const fn new(max_bytes: usize) -> Self {
        Self { max_bytes, bytes: AtomicUsize::new(0), holders: Mutex::new(Vec::new()) }
    }

    fn join(&self, tools: &Arc<Tools>) {
        let mut holders = self.holders.lock();
        if holders.len() == holders.capacity() {
            holders.retain(|holder| holder.strong_count() > 0);
        }
        holders.push(Arc::downgrade(tools));
    }

    /// Empties the catalogs that were listed longest ago, and of the newest only the largest.
    fn trim(&self) {
        let mut holders = self.holders.lock();
        let mut all = Vec::from_iter(holders.drain(..).filter_map(|holder| holder.upgrade()));
        let age = |own: &Tools| own.state.read().learned?.elapsed().checked_sub(NEEDED_TIME);
        all.sort_by_cached_key(|own| Reverse((age(own), own.state.read().bytes)));
        for tools in all {
            let most =
                if age(&tools).is_some() { self.max_bytes / 8 * 7 } else { 2 * self.max_bytes };
            if self.bytes.load(Relaxed) > most {
                tools.clear();
            } else {
                holders.push(Arc::downgrade(&tools));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;
    use crate::mcp::Json;

    #[tokio::test(start_paused = true)]
    async fn catalogs_stay_within_the_budget_and_a_flood_spares_a_list_that_is_needed() {
        static SMALL: Budget = Budget::new(100_000);
        let tool = Json::parse(r#"{"inputSchema":{"properties":{"a":{}}}}"#.into(), 16).unwrap();
        let listed = |count: usize| {
            let tools = Arc::new(Tools { budget: &SMALL, state: RwLock::default() });
            (0..count).for_each(|n| tools.insert(&n.to_string(), Listed::new(tool.root()).into()));
            tools
        };
        let old = listed(10);
        sleep(2 * NEEDED_TIME).await;
        let (needed, flood) = (listed(10), [1000; 10].map(listed));
        assert!(old.get("0").is_none() && needed.get("0").is_some());
        assert!(SMALL.bytes.load(Relaxed) <= 2 * SMALL.max_bytes + SMALL.max_bytes / 16);
        drop(flood);
        assert_eq!(SMALL.bytes.load(Relaxed), needed.state.read().bytes);

        let full = listed(1000);
        assert!(full.get("0").is_some() && full.get("999").is_none());
        sleep(2 * super::super::FRESH_TIME).await;
        full.insert("999", Listed::new(tool.root()).into());
        assert!(full.get("0").is_none() && full.get("999").is_some());
    }
}

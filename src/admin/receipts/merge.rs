//! Making one page, in order of time, from a page of each replica's receipts.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use base64::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    admin::Problem,
    receipts::{Hit, Page},
};

/// Where a search goes on.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Cursor {
    /// The last line of each chain that has been covered.
    pub(super) after: BTreeMap<String, u64>,
    /// The replicas that an earlier page lacked. Every later one names them too.
    pub(super) missing: BTreeSet<String>,
}

/// How far a search has come.
#[derive(Default, Serialize, JsonSchema)]
pub(super) struct Progress {
    /// The lines of receipts that have been searched.
    done: u64,
    /// About how many lines the whole search covers.
    total: u64,
}

pub(super) struct Merged<T> {
    pub(super) hits: Vec<Hit<T>>,
    pub(super) is_last: bool,
    pub(super) progress: Progress,
}

impl Cursor {
    pub(super) fn parse(text: &str) -> Result<Self, Problem> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(text).ok();
        let parsed = bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok());
        parsed.ok_or_else(|| Problem::bad("give `after` as the last page's `next`"))
    }

    pub(super) fn text(&self) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(self).unwrap_or_default())
    }

    /// Takes at most `limit` hits, and moves past them. With `back`, the newest come first.
    pub(super) fn merge<T>(
        &mut self,
        pages: BTreeMap<String, Page<T>>,
        limit: usize,
        back: bool,
    ) -> Merged<T> {
        let queue =
            |(name, Page { hits, reached, lines })| (name, VecDeque::from(hits), reached, lines);
        let (mut chains, mut hits) = (Vec::from_iter(pages.into_iter().map(queue)), Vec::new());
        while hits.len() < limit {
            // A chain that has been searched only so far may have the next hit right there.
            let fronts = chains.iter_mut().filter_map(|(name, hits, reached, _)| {
                let time = hits.front().map(|hit| hit.place).or(*reached)?.time;
                Some(((if back { !time } else { time }, hits.is_empty()), name, hits))
            });
            let Some((_, name, queue)) = fronts.min_by_key(|front| front.0) else { break };
            let Some(hit) = queue.pop_front() else { break };
            self.after.insert(name.clone(), hit.place.seq);
            hits.push(hit);
        }
        let (mut is_last, mut progress) = (true, Progress::default());
        for (name, left, reached, (first, last)) in chains {
            is_last &= left.is_empty() && reached.is_none();
            let (start, end) = if back { (u64::MAX, 0) } else { (0, u64::MAX) };
            if left.is_empty() {
                self.after.insert(name.clone(), reached.map_or(end, |place| place.seq));
            }
            let at = self.after.get(&name).copied().unwrap_or(start).min(last).max(first);
            progress.done += if back { last.saturating_sub(at) } else { at - first };
            progress.total += last.saturating_sub(first);
        }
        Merged { hits, is_last, progress }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::receipts::Place;

    /// A page of a chain whose lines are the pauses between them and whether each matches.
    fn page(chain: &[(u64, bool)], after: Option<u64>, back: bool, reads: usize) -> Page<()> {
        let timed = chain.iter().scan(0, |time, line| Some((*time += line.0, *time, line.1)));
        let mut lines =
            Vec::from_iter((1..).zip(timed).map(|(seq, (_, time, is))| (Place { time, seq }, is)));
        lines.retain(|(own, _)| {
            after.is_none_or(|at| if back { own.seq < at } else { own.seq > at })
        });
        if back {
            lines.reverse();
        }
        let reached = lines.get(reads).and(lines.get(reads - 1)).map(|line| line.0);
        let matches = lines.into_iter().take(reads).filter(|line| line.1);
        let hit = |(place, _)| Hit { receipt: (), place, call: None, opens_call: false };
        Page { hits: matches.map(hit).collect(), reached, lines: (1, chain.len() as u64 + 1) }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_pages_have_every_match_once_and_in_order_of_time(
            chains in prop::collection::vec(prop::collection::vec((0..4u64, any::<bool>()), 0..30), 1..4),
            (limit, reads, back) in (1..9usize, 1..9usize, any::<bool>()),
        ) {
            let pages = |cursor: &Cursor, reads| -> BTreeMap<_, _> {
                let named = chains.iter().enumerate().map(|(at, chain)| (at.to_string(), chain));
                named.map(|(name, own)| (name.clone(), page(own, cursor.after.get(&name).copied(), back, reads))).collect()
            };
            let all = pages(&Cursor::default(), 99).into_values().flat_map(|page| page.hits);
            let mut expected = Vec::from_iter(all.map(|hit| (hit.place.time, hit.place.seq)));
            let (mut cursor, mut found) = (Cursor::default(), Vec::new());
            for count in 0.. {
                prop_assert!(count < 200);
                let merged = cursor.merge(pages(&cursor, reads), limit, back);
                prop_assert!(merged.hits.len() <= limit && merged.progress.done <= merged.progress.total);
                found.extend(merged.hits.iter().map(|hit| (hit.place.time, hit.place.seq)));
                cursor = Cursor::parse(&cursor.text()).ok().unwrap();
                if merged.is_last {
                    break;
                }
            }
            let in_order = found.is_sorted_by_key(|(time, _)| if back { !time } else { *time });
            found.sort();
            expected.sort();
            prop_assert!(in_order && found == expected);
        }
    }
}

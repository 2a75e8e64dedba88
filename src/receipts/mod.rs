//! Receipts: a hash chain of JSON lines with signed checkpoints. `docs/reference/receipts.md` has the format.

mod brief;
pub(crate) mod bundle;
mod capacity;
mod chain;
mod closed;
mod compressed;
mod decisions;
mod encoder;
mod explain;
mod feed;
mod filter;
mod format;
mod index;
mod journal;
mod known;
mod outcomes;
mod questions;
mod queue;
mod repeats;
mod replay;
mod reveal;
mod rules;
mod search;
mod searcher;
mod segment;
mod sequel;
mod shares;
mod tail;
mod tally;
mod totals;
mod usage;
mod verify;
mod writer;

pub(crate) use capacity::Capacity;
pub(crate) use decisions::{Decided, Sorter};
pub(crate) use explain::{explanation, grounds};
pub(crate) use feed::{Entry, Feed, Record};
pub(crate) use filter::Filter;
pub(crate) use format::{Head, Line, operator_digest, resource_digest};
pub(crate) use journal::Journal;
pub(crate) use replay::{Changed, Rival, replay};
pub(crate) use reveal::Revealer;
pub(crate) use rules::RuleFinder;
pub(crate) use search::{Found, Hit, Page, Place, Search};
pub(crate) use searcher::{Searcher, Segments};
pub(crate) use sequel::{Folded, Sequel, Wanted};
pub(crate) use tail::Tail;
pub(crate) use tally::{Counts, Group};
pub(crate) use totals::{By, Total};
pub(crate) use verify::{Report, verify, verify_copy};

#[cfg(test)]
mod tests;

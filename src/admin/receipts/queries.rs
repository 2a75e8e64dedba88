//! What a search asks of each chain of receipts.

use std::{
    collections::{BTreeMap, HashMap},
    io,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};
use uuid::Uuid;

use super::lookup::Query;
use crate::{
    clock::UnixMs,
    gateway::Core,
    receipts::{
        Found, Hit, Page, Revealer, RuleFinder, Search, Segments, Sequel, Wanted, explanation,
        grounds,
    },
};

/// What to show of each receipt.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct View {
    pub(super) reveals: bool,
    /// It is the only receipt asked for, so it is shown whole and with its explanation.
    pub(super) explains: bool,
    pub(super) quotes_rules: bool,
}

/// A receipt, as it leaves the replica that has it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Shown {
    pub(super) line: Map<String, Value>,
    /// `None` if the names were not asked for, or are erased.
    pub(super) names: Option<Map<String, Value>>,
    pub(super) explanation: Vec<String>,
    pub(super) rules: Vec<Value>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct PageQuery {
    pub(super) search: Search,
    /// The last line of each chain that earlier pages covered.
    pub(super) after: BTreeMap<String, u64>,
    pub(super) view: View,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct SequelQuery {
    wanted: Wanted,
    view: View,
    #[serde(skip)]
    running: (String, Vec<Uuid>),
}

impl View {
    fn shower<'a>(self, segments: &'a Segments<'_>) -> impl FnMut(Found) -> Shown + 'a {
        let (mut revealer, mut finder) =
            (Revealer::new(segments.secret()), RuleFinder::new(segments));
        move |found| {
            let mut names = self.reveals.then(|| revealer.shown(&found, !self.explains)).flatten();
            if let Some(names) = &mut names {
                names.extend(
                    finder.of(&found, &mut revealer).map(|own| ("rules".into(), own.into())),
                );
            }
            let mut words = if self.explains { explanation(&found) } else { Vec::new() };
            let grounds =
                self.quotes_rules.then(|| grounds(&found, segments.folder(), segments.secret()));
            let (rules, remark) =
                grounds.flatten().map(|own| (own.rules, own.remark)).unwrap_or_default();

            words.extend(remark);
            let rules = rules.iter().map(|rule| json!(rule)).collect();
            Shown { line: found.row(), names, explanation: words, rules }
        }
    }
}

impl Shown {
    pub(super) fn member<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        T::deserialize(self.line.get(name)?).ok()
    }
}

impl Query for PageQuery {
    const PATH: &str = "/peer/1/receipts";
    /// The page comes with the chain's `complete_since`.
    type Answer = (Page<Shown>, Option<UnixMs>);

    fn run(&self, replica: &str, segments: &Segments<'_>) -> io::Result<Self::Answer> {
        let Page { hits, reached, lines } =
            self.search.page(segments, self.after.get(replica).copied())?;
        let mut show = self.view.shower(segments);
        let shown = |Hit { receipt, place, call, opens_call }| Hit {
            receipt: show(receipt),
            place,
            call,
            opens_call,
        };
        let page = Page { hits: hits.into_iter().map(shown).collect(), reached, lines };
        Ok((page, segments.complete_since(&self.search.filter)))
    }
}

impl SequelQuery {
    pub(super) fn new(wanted: Wanted, reveals: bool) -> Self {
        Self { wanted, view: View { reveals, ..View::default() }, running: Default::default() }
    }
}

impl Query for SequelQuery {
    const PATH: &str = "/peer/1/sequels";
    type Answer = HashMap<Uuid, Sequel<Shown>>;

    fn prepare(&mut self, core: &Core) {
        let running =
            core.authority.executions.of_anyone(|call| self.wanted.calls.contains(&call.id));
        self.running =
            (core.journal.replica().into(), running.iter().map(|call| call.id).collect());
    }

    fn run(&self, replica: &str, segments: &Segments<'_>) -> io::Result<Self::Answer> {
        let (mut sequels, mut show) = (self.wanted.look_up(segments)?, self.view.shower(segments));
        for id in self.running.1.iter().filter(|_| self.running.0 == replica) {
            sequels.entry(*id).or_default().course.is_running = true;
        }
        // Receipts are shown in their order, so that each segment is opened about once.
        let mut sequels = Vec::from_iter(sequels);
        sequels.sort_by_key(|(id, _)| *id);
        Ok(sequels.into_iter().map(|(id, sequel)| (id, sequel.map(&mut show))).collect())
    }
}

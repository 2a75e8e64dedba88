//! One replica's usage in a period, by person, tenant, agent, upstream, tool or day.

use std::{collections::HashMap, io};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Filter, Segments, Wanted,
    questions::Questions,
    searcher::Indexed,
    segment::Segment,
    tally::{Counts, Group, Row, Tally},
};
use crate::lease::Verdict;

/// A caller can make up names of tools. Past this much, further groups are counted as one.
const MAX_BYTES: usize = 48 << 20;
const GROUP_BYTES: usize = 400;

/// What usage is grouped by.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub(crate) enum By {
    Principal,
    Tenant,
    Agent,
    Upstream,
    Tool,
    Day,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Total {
    /// `None` stands for all the groups that there was no room for.
    pub(crate) group: Option<Group>,
    pub(crate) counts: Counts,
    /// The tenant, principal and agent behind the group's hashes, unless they are erased.
    pub(crate) names: Option<[Option<String>; 3]>,
}

impl By {
    fn group(self, all: Group) -> Group {
        let (Group { day, tenant, principal, agent, upstream, tool }, none) =
            (all, Group::default());
        match self {
            Self::Principal => Group { tenant, principal, ..none },
            Self::Tenant => Group { tenant, ..none },
            Self::Agent => Group { tenant, agent, ..none },
            Self::Upstream => Group { upstream, ..none },
            Self::Tool => Group { upstream, tool, ..none },
            Self::Day => Group { day, ..none },
        }
    }

    /// `filter` may name a period, a tenant, a principal, an agent, an upstream, a tool and a resource.
    pub(crate) fn totals(self, receipts: &Segments<'_>, filter: &Filter) -> io::Result<Vec<Total>> {
        let (mut totals, mut bytes) = (HashMap::<_, Total>::new(), 0);
        for segment in receipts.between(filter.since, filter.until) {
            let Some(mut indexed) = receipts.open(segment)? else { continue };
            let mut tally = tally(&mut indexed, filter)?;
            let refusals = std::mem::take(&mut tally.refusals);
            if !refusals.is_empty() {
                let ids = refusals.iter().map(|own| own.0).collect();
                let sequels = Wanted { refusals: ids, ..Wanted::default() }.look_up(receipts)?;
                tally.add_repeats(refusals, |id| Some(sequels.get(&id)?.course.repeats));
            }
            let mut questions = None;
            for Row(group, counts, seq) in tally.rows {
                if !is_in(&group, filter) {
                    continue;
                }
                let mut group = Some(self.group(group));
                if !totals.contains_key(&group) {
                    let tool = group.as_ref().and_then(|own| own.tool.as_ref());
                    bytes += GROUP_BYTES + 2 * tool.map_or(0, String::len);
                    group.take_if(|_| bytes > MAX_BYTES);
                }
                let total = totals.entry(group).or_insert_with_key(|group| Total {
                    group: group.clone(),
                    counts: Counts::none_at(counts.first),
                    names: None,
                });
                total.counts.add(counts, 1);
                if let (Some(group), None) = (&total.group, &total.names) {
                    total.names = names(group, (receipts, segment, seq), &mut questions);
                }
            }
        }
        Ok(totals.into_values().collect())
    }
}

/// A stored tally serves if the whole segment is in the period. Otherwise its lines are read.
fn tally(indexed: &mut Indexed, filter: &Filter) -> io::Result<Tally> {
    let is_within = indexed.index.blocks().iter().all(|block| {
        filter.since.is_none_or(|since| since <= block.earliest)
            && filter.until.is_none_or(|until| block.latest < until)
    });
    let (blocks, matcher) = (filter.blocks(&mut indexed.index), filter.matcher());
    // A few blocks are read sooner than the tally of a whole segment.
    let is_wide = 8 * blocks.len() > indexed.index.blocks().len();
    if is_within
        && is_wide
        && filter.resource.is_none()
        && let Some(stored) = indexed.index.tally()
    {
        return Ok(stored);
    }
    let mut tally = Tally::default();
    for block in blocks {
        for (seq, text) in indexed.lines(block)? {
            let Some(line) = matcher.read(text) else { continue };
            tally.add(seq, &line);
            let is_item = line.method.is_some_and(|method| method.ends_with("/list"));
            if filter.resource.is_some() && line.verdict == Some(Verdict::Allow) && !is_item {
                tally.add_caller(seq, &line);
            }
        }
    }
    Ok(tally)
}

fn is_in(group: &Group, filter: &Filter) -> bool {
    let Group { tenant, principal, agent, upstream, tool, .. } = group;
    let wanted = [&filter.tenant, &filter.principal, &filter.agent, &filter.upstream, &filter.tool];
    let own = [tenant, principal, agent, upstream, tool];
    wanted.into_iter().zip(own).all(|(wanted, own)| wanted.is_none() || wanted == own)
}

/// Opens only those names that `group` has.
fn names(
    group: &Group,
    (receipts, segment, seq): (&Segments<'_>, &Segment, u64),
    questions: &mut Option<Option<Questions>>,
) -> Option<[Option<String>; 3]> {
    let Group { tenant, principal, agent, .. } = group;
    if [tenant, principal, agent].iter().all(|hash| hash.is_none()) {
        return Some(Default::default());
    }
    let questions = questions.get_or_insert_with(|| Questions::of(segment, receipts.secret()));
    let caller = questions.as_mut()?.caller_at(seq)?;
    Some([
        tenant.as_ref().and(caller.tenant),
        principal.as_ref().and(Some(caller.principal)),
        agent.as_ref().and(caller.agent),
    ])
}

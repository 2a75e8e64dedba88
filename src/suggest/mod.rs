//! From observing to enforcing: a policy drafted from the receipts, and the would-be refusals.
//!
//! Each replica reads its receipts into [`Observed`]. One of them then screens the observations
//! against the present policy, plans grants, writes them as Cedar, and asks that Cedar each question.

mod bounds;
mod case;
mod cases;
mod cedar;
mod grant;
mod notes;
mod observed;
mod outcomes;
mod place;
mod plan;
mod reach;
mod refusals;
mod roster;
mod screen;
mod text;
mod unseen;
mod zones;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use schemars::JsonSchema;
use serde::Serialize;
use tokio::runtime::Handle;

use self::{
    cases::Cases,
    cedar::{Rule, Writer},
    grant::Grant,
    outcomes::{Check, NotAllowed, Outcomes},
    plan::Planner,
    roster::{Member, Realm, Roster},
    screen::{Screened, Use},
    unseen::Unseen,
};
pub(crate) use self::{
    grant::Kind,
    observed::Observed,
    refusals::{Refusals, Refused},
    text::counted,
};
use crate::{
    client::BoxError,
    clock::{self, UnixMs},
    config::Settings,
    lease::Identity,
    policy::{Covered, Present},
    upstream::Upstreams,
};

/// Together these stay within the 120 s for which a command waits.
const READ_TIME: Duration = Duration::from_secs(45);
const SCREEN_TIME: Duration = Duration::from_secs(20);
const CHECK_TIME: Duration = Duration::from_secs(25);
const CASES_TIME: Duration = Duration::from_secs(10);
/// Nobody reviews more, and each one takes time to load.
const MAX_RULES: usize = 5000;
/// Each round may name another spelling of a URI.
const MAX_ROUNDS: usize = 4;
/// The name of a person, a resource or a value in a case that is to be denied.
const NOT_OBSERVED: &str = "not-observed";
const KEPT_HEADER: &str =
    "// The rules that stay from the policy which suggested.cedar replaces.\n";

pub(crate) struct Request<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) servers: &'a Upstreams,
    pub(crate) upstreams: &'a [String],
    pub(crate) tenant: Option<&'a String>,
    /// The percentage of a group that must have done something for the group to get the rule.
    pub(crate) min_share: Option<u8>,
    /// The present rules may name anyone's users and resources, so a tenant's operator gets none.
    pub(crate) sees_policy: bool,
    /// What the caller knows the receipts to lack.
    pub(crate) gaps: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Draft {
    /// The upstreams that it covers.
    upstreams: Vec<String>,
    /// The observed calls that it has rules for, with connecting and listing.
    calls: u64,
    /// How many people made them.
    people: usize,
    /// The new permits, for the file `suggested.cedar`.
    policy: String,
    /// What stays of the present rules, for `kept.cedar`. Null if nothing does, or if you are
    /// limited to one tenant.
    kept: Option<String>,
    /// The present policy folder's `entities.json`. Null likewise.
    entities: Option<String>,
    /// Cases for `leasegate policy test`, for `cases.toml`.
    cases: String,
    rules: Vec<Rule>,
    check: Check,
    /// The observed calls that the draft denies or holds for approval.
    not_allowed: Vec<NotAllowed>,
    /// What becomes of the present rules, in sentences.
    present: Vec<String>,
    /// The tools and prompts of which policy could see more.
    unseen: Vec<Unseen>,
    /// What the draft or its check lacks, in sentences.
    gaps: Vec<String>,
}

pub(crate) enum Undrafted {
    /// The policy's files do not load.
    Present(BoxError),
    Other(String),
}

/// The rules for one realm at one upstream.
struct Section<'a> {
    upstream: &'a str,
    realm: &'a Realm,
    roster: &'a Roster<'a>,
    uses: Vec<&'a Use<'a>>,
    grants: Vec<Grant<'a>>,
}

impl Request<'_> {
    /// `holders` have credentials, whether or not they called. This blocks.
    pub(crate) fn draft(
        &self,
        mut observed: Observed,
        holders: Vec<Identity>,
        runtime: &Handle,
    ) -> Result<Draft, Undrafted> {
        let present = Present::load(self.settings, &self.covered()).map_err(Undrafted::Present)?;
        let everyone = std::mem::take(&mut observed.callers).into_iter().chain(holders);
        let members = Vec::from_iter(everyone.map(|own| Member::new(own, &present)));
        let (mut outcomes, rosters) = (Outcomes::default(), Roster::of_each_realm(&members));
        let (observations, deadline) =
            (std::mem::take(&mut observed.observations), Instant::now() + SCREEN_TIME);
        let screened = Screened::of(
            observations,
            &members,
            (self.settings, &present),
            deadline,
            &mut outcomes,
        );
        let mut sections = self.sections(&screened.uses, &rosters)?;

        let mut unseen = unseen::find(&screened.uses, &observed.unlisted, self.settings);
        let mut gaps = [self.gaps.clone(), notes::gaps(self, &observed, &screened)].concat();
        let relation = notes::present(self, &present);
        let header =
            notes::header(&cedar::evidence(screened.uses.iter()), &relation, &unseen, &gaps);
        let kept = format!("{KEPT_HEADER}{}", present.kept);
        let mut rounds = 0;
        let (policy, rules, draft) = loop {
            let Writer { text, rules, .. } = Writer::write(&sections, &present);
            let policy = format!("{header}{text}");
            let draft = present.load_draft(&policy, &kept);
            let draft = draft
                .map_err(|error| Undrafted::Other(format!("the draft does not load: {error}")))?;
            rounds += 1;
            let mut is_changed = false;
            for section in sections.iter_mut().filter(|_| rounds < MAX_ROUNDS) {
                if reach::add_spellings(&mut section.grants, &section.uses, &draft) {
                    section.grants = grant::joined(std::mem::take(&mut section.grants));
                    is_changed = true;
                }
            }
            if !is_changed {
                break (policy, rules, draft);
            }
        };
        outcomes.ask(&draft, &screened.uses, self.settings, Instant::now() + CHECK_TIME);

        let mut cases = Cases::new(&draft.compiled, self.servers, Instant::now() + CASES_TIME);
        runtime.block_on(async {
            let mut ids = rules.iter().map(|rule| rule.id.as_str());
            for section in &sections {
                cases.add_section(section, &mut ids).await;
            }
            cases.add_forbidden(&screened.forbidden).await;
        });
        gaps.extend(notes::of_check(&outcomes, &cases, unseen.len()));
        unseen.truncate(unseen::MAX_ROWS);
        let (check, not_allowed) = outcomes.finish();
        let people = screened.uses.iter().map(|own| (own.member.realm(), own.member.name()));
        let is_in_folder =
            self.settings.policy.files.as_ref().is_some_and(|own| own.entities.is_none());
        Ok(Draft {
            upstreams: self.upstreams.to_vec(),
            calls: screened.uses.iter().map(|own| own.seen.calls).sum(),
            people: BTreeSet::from_iter(people).len(),
            policy,
            kept: (self.sees_policy && !present.kept.is_empty()).then_some(kept),
            entities: present.entities().filter(|_| self.sees_policy && is_in_folder).cloned(),
            cases: cases.text,
            rules,
            check,
            not_allowed,
            present: relation,
            unseen,
            gaps,
        })
    }

    fn covered(&self) -> Covered<'_> {
        let mut protected = self.settings.upstreams.iter().filter(|(_, own)| !own.public);
        let is_all = protected.all(|(name, _)| self.upstreams.contains(name));
        let names = Vec::from_iter(self.upstreams.iter().map(|name| text::quoted(name))).join(", ");
        let upstreams = (!is_all).then(|| format!("[{names}].contains(context.upstream)"));
        let tests = upstreams.into_iter().chain(self.tenant.map(|own| cedar::of_tenant(own)));
        let condition = tests.reduce(|both, test| format!("{both} && {test}"));
        Covered { condition, whole: if self.tenant.is_none() { self.upstreams } else { &[] } }
    }

    fn sections<'a>(
        &self,
        uses: &'a [Use<'a>],
        rosters: &'a BTreeMap<Realm, Roster<'a>>,
    ) -> Result<Vec<Section<'a>>, Undrafted> {
        let mut parts = BTreeMap::<_, Vec<_>>::new();
        for own in uses {
            parts.entry((&*own.seen.example.upstream, own.member.realm())).or_default().push(own);
        }
        let (mut sections, mut count) = (Vec::new(), 0);
        for ((upstream, realm), uses) in parts {
            let Some((realm, roster)) = rosters.get_key_value(&realm) else { continue };
            let mut grants = grant::joined(Planner::plan(&uses, roster, self.min_share));
            count += grants.len();
            if count > MAX_RULES {
                return Err(Undrafted::Other(format!(
                    "the draft would have more than {MAX_RULES} rules; name an upstream or a tenant, \
                     or lower the share of a group that must have made a call"
                )));
            }
            reach::add_reached(&mut grants, &uses);
            sections.push(Section { upstream, realm, roster, uses, grants: grant::joined(grants) });
        }
        Ok(sections)
    }
}

fn unread(until: UnixMs) -> String {
    format!(
        "A replica read its newest receipts for {} s, and did not get to those up to {}. Name an \
         upstream, a tenant or a shorter period.",
        READ_TIME.as_secs(),
        clock::rfc3339(until)
    )
}

#[cfg(test)]
mod tests;

//! `POST /v1/access/changes`.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use axum::{Json, extract::State};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    Holder,
    running::{self, Fate, Stopped, Work},
    setting::{Setting, blocking},
};
use crate::{
    admin::{
        AUDIT, AllTenants, Answer, Body, Fleet, May, Problem, Replicas, Shared,
        receipts::record_look,
    },
    config::PolicyFiles,
    lease::Happening,
    policy::Analysis,
    review::{self, Change, Direction, People, Wanted, Whom},
};

/// Room for an entities file with 200,000 entries.
const MAX_BODY_MIB: usize = 32;
const MAX_TIME: Duration = Duration::from_secs(90);
/// The most changes, and the most stopped work, that an answer lists.
const MAX_LISTED: usize = 10_000;
/// The most credentials that all the changes name between them.
const MAX_NAMED: usize = 1_000_000;

/// A policy that is not in force.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ProposedPolicy {
    /// The text of each Cedar file, by its name within the policy folder.
    files: BTreeMap<String, String>,
    /// The text of the entities file. Without it there is none, unless the config has `entities`
    /// under `[policy]`, whose present file then stays.
    entities: Option<String>,
    /// What error messages call the folder.
    #[serde(default)]
    folder: String,
    /// Only the changes at this upstream.
    upstream: Option<String>,
    /// Only the changes for this tenant's people.
    tenant: Option<String>,
}

/// What a policy would change.
#[derive(Serialize, JsonSchema)]
pub(super) struct AccessChanges {
    /// The changes, gains first. At most 10,000 are listed.
    changes: Vec<AccessChange>,
    /// The credentials that the changes name.
    people: Vec<Holder>,
    /// How many credentials gain something, or may.
    gaining: usize,
    /// How many credentials lose something, or may.
    losing: usize,
    /// The running work that would be stopped. At most 10,000 items are listed.
    stopped: Vec<Stopped>,
    /// How much running work would be stopped, not counting that at upstreams in observe mode.
    stopped_count: usize,
    /// What is valid in the policy, and probably not what was meant.
    warnings: Vec<String>,
    /// Sentences that say what was compared.
    notes: Vec<String>,
    /// One sentence for each thing, besides a missing replica's calls, that the answer may lack.
    gaps: Vec<String>,
    replicas: Replicas,
}

/// One change, and whom it concerns.
#[derive(Serialize, JsonSchema)]
struct AccessChange {
    #[serde(flatten)]
    change: Change,
    /// Indexes into the answer's `people`.
    people: Vec<usize>,
}

pub(super) async fn compare(
    operator: May<AUDIT>,
    _: AllTenants,
    State(shared): State<Shared>,
    fleet: Fleet,
    Body(proposed): Body<ProposedPolicy, MAX_BODY_MIB>,
) -> Answer<AccessChanges> {
    let ProposedPolicy { files, mut entities, folder, upstream, tenant } = proposed;
    let core = (shared.live.core)();
    let hash = core
        .authority
        .secret
        .digest("proposed policy", &[json!([files, entities]).to_string().as_bytes()]);
    let asked = json!({ "policy": hash, "upstream": upstream, "tenant": tenant });
    record_look(&shared, &operator, Happening::AccessReviewed, &asked).await?;
    let setting = Setting::of(&shared, &operator).await?;
    setting.check_upstream(upstream.as_ref(), None)?;

    let (present, mut notes) = (&setting.policy.sources, Vec::new());
    if entities.is_none() && core.settings.policy.files.iter().any(|own| own.entities.is_some()) {
        entities = present.texts().1.cloned();
        notes.push("No entities file was given, so the present one counts.".into());
    }
    let sources = present.with_texts(files, entities);
    if sources == *present {
        notes.push("This is the policy that is in force.".into());
    }
    let (place, own) = (PolicyFiles { dir: folder.into(), entities: None }, core.clone());
    let new =
        blocking(move || Analysis::new(sources, Some(&place), &own.settings).map_err(Problem::bad))
            .await?;

    let whom = Whom { tenant, ..Whom::default() };
    let people = People::gather(&core, &[&setting.policy, &new], &whom).await?;
    let (mut work, replicas) = running::all(&core, &fleet).await?;
    work.retain(|own| own.is_within(upstream.as_deref(), whom.tenant.as_ref()));
    let wanted = Wanted { upstream, ..Wanted::default() };
    let mut answer =
        blocking(move || answer(&setting, &new, &wanted, people, &work, replicas)).await?;
    answer.notes.extend(notes);
    Ok(Json(answer))
}

fn answer(
    setting: &Setting,
    new: &Analysis,
    wanted: &Wanted,
    People { all, notes, mut gaps }: People,
    work: &[Work],
    replicas: Replicas,
) -> Result<AccessChanges, Problem> {
    let (policies, deadline) = ([&*setting.policy, new], Instant::now() + MAX_TIME);
    let servers = (&setting.upstreams, &setting.catalogs);
    let mut changes = review::changes(&policies, servers, wanted, &all, deadline)?;
    let concerned = |changes: &[(Change, Vec<usize>)], unless: Option<Direction>| {
        let own = changes.iter().filter(|(own, _)| Some(own.change) != unless);
        BTreeSet::from_iter(own.flat_map(|(_, people)| people.iter().copied()))
    };
    let [gaining, losing] =
        [Direction::Loss, Direction::Gain].map(|own| concerned(&changes, Some(own)).len());

    let (count, mut named) = (changes.len(), 0);
    changes.truncate(MAX_LISTED);
    changes.retain(|(_, people)| {
        named += people.len();
        named <= MAX_NAMED
    });
    if changes.len() < count {
        let listed = changes.len();
        gaps.push(format!(
            "Only {listed} of {count} changes are listed. Ask about one upstream or one tenant."
        ));
    }
    let listed = Vec::from_iter(concerned(&changes, None));
    let place = |at: &usize| listed.binary_search(at).ok();
    let changes = changes.into_iter().map(|(change, own)| AccessChange {
        change,
        people: own.iter().filter_map(place).collect(),
    });

    let mut stopped =
        running::stopped(work, &setting.upstreams, policies.map(|own| &own.exact), deadline)?;
    let stopped_count =
        stopped.iter().filter(|own| own.would_be != Fate::RefusedIfEnforced).count();
    stopped.truncate(MAX_LISTED);
    if setting.core.settings.policy.authzen.is_some() {
        gaps.push("The outside engine was not asked, and may refuse what Cedar allows.".into());
    }
    Ok(AccessChanges {
        changes: changes.collect(),
        people: listed.iter().filter_map(|at| all.get(*at)).map(Holder::from).collect(),
        gaining,
        losing,
        stopped,
        stopped_count,
        warnings: new.exact.warnings.iter().map(ToString::to_string).collect(),
        notes,
        gaps,
        replicas,
    })
}

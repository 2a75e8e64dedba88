//! `/v1/bundles`.

use std::{collections::VecDeque, sync::Arc};

use axum::{
    Json,
    extract::State,
    http::{Method, StatusCode},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::{
    AUDIT, Answer, Body, Fleet, Id, MAX_NAME, May, Operator, Problem, Replicas, Route, Words,
    check_name,
};
use crate::{
    clock,
    gateway::Core,
    lease::{Event, Field, Happening},
    receipts::{
        Journal,
        bundle::{self, Order, Part, Piece, Walk},
    },
    state::StateDir,
};

const PATH: &str = "/v1/bundles";
/// It has the cursor's version, so that one from another release does not open.
const CURSOR_CONTEXT: &[u8] = b"bundle cursor 1";
const MAX_LINES: usize = 100_000;
/// Pages that read files at once. Cancels need the same threads.
static TURNS: Semaphore = Semaphore::const_new(2);

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::post(
            PATH,
            export,
            Words {
                id: "exportBundle",
                summary: "Export a bundle of receipts",
                description: "Returns a page of a bundle: the receipts of a period, from every \
                    replica, which `leasegate receipts verify` checks with the public key alone. \
                    Append each of `files` to the file of that name in a new folder, and send \
                    `next` as `after` until it is null. The first page leaves a receipt.",
            },
        )
        .fails(StatusCode::FORBIDDEN, "You named a tenant that you may not see."),
    ]
}

/// What to export, or where to go on.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct BundleRequest {
    /// The start of the period. The default is the oldest receipt.
    #[schemars(extend("format" = "date-time"))]
    since: Option<String>,
    /// The first moment after the period. The default is the time of the export.
    #[schemars(extend("format" = "date-time"))]
    until: Option<String>,
    /// Only this tenant's receipts. An operator of one tenant always gets that one's.
    #[schemars(length(min = 1, max = MAX_NAME))]
    tenant: Option<String>,
    /// The `next` of the previous page, which has the period and the tenant.
    after: Option<String>,
    /// The most lines to read for this page. A page also ends at about 4 MiB, or after a second.
    #[schemars(range(min = 1, max = MAX_LINES), extend("default" = MAX_LINES))]
    limit: Option<usize>,
}

/// A page of a bundle.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
struct BundlePage {
    files: Vec<Piece>,
    /// Files of earlier pages to delete, because their replica has stopped answering.
    discard: Vec<String>,
    /// The `after` for the next page, or null on the last page.
    next: Option<String>,
    progress: BundleProgress,
    replicas: Replicas,
    /// Null until the last page.
    bundle: Option<BundleSummary>,
}

/// How far an export has come.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
struct BundleProgress {
    /// The bytes of receipts that have been checked.
    done: u64,
    /// The bytes of receipts that the whole export checks.
    total: u64,
}

/// What a finished bundle holds and lacks.
#[derive(Serialize, Deserialize, JsonSchema)]
struct BundleSummary {
    id: Id,
    /// How many decisions and events of the period it holds.
    receipts: u64,
    /// The damage that replicas found in their chains. A bundle with any does not verify.
    problems: Vec<String>,
    /// What the bundle cannot show, as its manifest says it.
    limits: Vec<String>,
}

/// An export between two pages. It travels encrypted, since the gateway signs what it says.
#[derive(Serialize, Deserialize)]
struct Export {
    operator: Arc<str>,
    order: Order,
    walks: VecDeque<Walk>,
    parts: Vec<Part>,
    replicas: Replicas,
    former: Vec<String>,
    /// The bytes of the chains that are no longer in `walks`.
    done: u64,
}

/// What one replica asks of another, as `after`: a page of `walk`, or without one its plan. The
/// answer's `next` has the walks that come of that.
#[derive(Serialize, Deserialize)]
struct Share {
    order: Order,
    walk: Option<Walk>,
}

async fn export(
    operator: May<AUDIT>,
    State(core): State<Arc<Core>>,
    fleet: Fleet,
    Body(request): Body<BundleRequest>,
) -> Answer<BundlePage> {
    let limit =
        Some(request.limit.unwrap_or(MAX_LINES)).filter(|own| (1..=MAX_LINES).contains(own));
    let limit = limit.ok_or_else(|| Problem::bad(format!("give `limit` from 1 to {MAX_LINES}")))?;
    let cipher = &core.authority.secret.handles;
    let mut export = match &request.after {
        Some(share) if fleet.is_peer() => {
            let share = serde_json::from_str(share).map_err(Problem::bad)?;
            let (files, walks) = serve(&core, share, limit).await?;
            return Ok(Json(BundlePage {
                files,
                next: Some(json!(walks).to_string()),
                ..Default::default()
            }));
        }
        Some(after) => {
            let is_own = |own: &Export| {
                own.operator == operator.name && operator.sees(own.order.tenant.as_ref())
            };
            let export = cipher.decrypt(CURSOR_CONTEXT, after).filter(is_own);
            export.ok_or_else(|| Problem::bad("give `after` as the `next` of your last page"))?
        }
        None => Export::begin(request.order(&operator)?, &operator, &core, &fleet).await?,
    };
    let mut page = export.advance(&core, &fleet, limit).await?;
    if export.walks.is_empty() {
        export.finish(&core, &mut page)?;
    } else {
        page.next = Some(cipher.encrypt(CURSOR_CONTEXT, &export).map_err(Problem::retry)?);
    }
    let sum = |bytes: fn(&Walk) -> u64| export.done + export.walks.iter().map(bytes).sum::<u64>();
    let progress = BundleProgress { done: sum(|walk| walk.done), total: sum(|walk| walk.total) };
    Ok(Json(BundlePage { progress, replicas: export.replicas, ..page }))
}

impl BundleRequest {
    fn order(mut self, operator: &Operator) -> Result<Order, Problem> {
        self.tenant.iter().try_for_each(|name| check_name("tenant", name))?;
        operator.confine(&mut self.tenant)?;
        let remedy = "`since` and `until` must be RFC 3339 times, such as 2026-03-03T00:00:00Z";
        let time = |text: Option<String>| {
            text.map(|text| clock::parse(&text).ok_or_else(|| Problem::bad(remedy))).transpose()
        };
        let (since, until) = (time(self.since)?, time(self.until)?);
        if since.zip(until).is_some_and(|(since, until)| since >= until) {
            return Err(Problem::bad("`since` must be earlier than `until`"));
        }
        Ok(Order {
            id: clock::new_id(),
            created_at: clock::now(),
            since,
            until,
            tenant: self.tenant,
        })
    }
}

impl Export {
    async fn begin(
        order: Order,
        operator: &Operator,
        core: &Arc<Core>,
        fleet: &Fleet,
    ) -> Result<Self, Problem> {
        let tenant = order.tenant.iter().map(|name| (Field::Tenant, name.as_str()));
        let [since, until] = [order.since, order.until].map(|time| time.map(clock::rfc3339));
        let event = Event::new(Happening::Exported, order.id, None, tenant);
        core.authority
            .record(event.with_details(json!({ "since": since, "until": until })))
            .await?;

        let share = || Share { order: order.clone(), walk: None };
        let body = share().body(MAX_LINES);
        let (own, (others, mut replicas)) = tokio::join!(
            serve(core, share(), MAX_LINES),
            fleet.others::<BundlePage>(Method::POST, PATH, &body),
        );
        let mut walks = own?.1;
        walks.extend(others.iter().flat_map(|(_, page)| page.walks()));
        let silent =
            replicas.searched.extract_if(.., |name| !walks.iter().any(|own| own.holder == *name));
        replicas.missing.extend(Vec::from_iter(silent));
        // Of several copies of a chain, its writer's counts, and otherwise the longest.
        walks.sort_by_key(|own| (own.replica.clone(), own.replica != own.holder, !own.total));
        walks.dedup_by(|later, earlier| later.replica == earlier.replica);

        // The fleet's list is remembered through an outage of the store, and this is only a supplement.
        let heads = Journal::stored_heads(&*core.authority.store).await.unwrap_or_default();
        let mut former = Vec::from_iter(heads.into_keys().filter(|name| {
            !replicas.missing.contains(name) && !walks.iter().any(|walk| walk.replica == *name)
        }));
        former.sort();
        let (operator, walks) = (operator.name.clone(), walks.into());
        Ok(Self { operator, order, walks, parts: Vec::new(), replicas, former, done: 0 })
    }

    /// Gets the next page of the first chain that is left.
    async fn advance(
        &mut self,
        core: &Arc<Core>,
        fleet: &Fleet,
        limit: usize,
    ) -> Result<BundlePage, Problem> {
        let mut page = BundlePage::default();
        let Some(walk) = self.walks.pop_front() else { return Ok(page) };
        let (replica, holder, total) = (walk.replica.clone(), walk.holder.clone(), walk.total);
        let share = Share { order: self.order.clone(), walk: Some(walk) };
        let (files, mut walks) = if holder == fleet.name() {
            serve(core, share, limit).await?
        } else {
            let body = share.body(limit);
            let ask = || fleet.one::<BundlePage>(&holder, Method::POST, PATH, &body);
            // A page changes nothing, so it can be asked for again.
            let answer =
                if let Ok(page) = ask().await { page } else { ask().await.unwrap_or_default() };
            let walks = answer.walks();
            (answer.files, walks)
        };
        match walks.pop() {
            Some(Walk { part: Some(part), .. }) => {
                self.parts.push(part);
                self.done += total;
            }
            Some(walk) => self.walks.push_front(walk),
            None => {
                page.discard.push(bundle::lines_file(&replica));
                self.replicas.searched.retain(|name| *name != replica);
                self.replicas.missing.retain(|name| *name != replica);
                self.replicas.missing.push(replica);
                self.done += total;
            }
        }
        Ok(BundlePage { files, ..page })
    }

    fn finish(&self, core: &Core, page: &mut BundlePage) -> Result<(), Problem> {
        let Self { order, parts, replicas, former, .. } = self;
        let (files, limits) =
            bundle::manifest(order, parts, &replicas.missing, former, &core.authority.secret)
                .map_err(Problem::retry)?;
        let problems = parts.iter().flat_map(|Part { replica, problems, .. }| {
            problems.iter().map(move |problem| format!("replica {replica}: {problem}"))
        });
        page.files.extend(files);
        page.bundle = Some(BundleSummary {
            id: Id(order.id),
            receipts: parts.iter().map(|part| part.receipts).sum(),
            problems: problems.collect(),
            limits,
        });
        Ok(())
    }
}

impl Share {
    fn body(&self, limit: usize) -> Value {
        json!({ "after": json!(self).to_string(), "limit": limit })
    }
}

impl BundlePage {
    fn walks(&self) -> Vec<Walk> {
        self.next.as_ref().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }
}

/// Does this replica's share of an export.
async fn serve(
    core: &Arc<Core>,
    Share { order, walk }: Share,
    limit: usize,
) -> Result<(Vec<Piece>, Vec<Walk>), Problem> {
    let (own, is_plan) = (core.clone(), walk.is_none());
    let read = move || {
        let folder = StateDir(&own.settings).receipts();
        match walk {
            Some(mut walk) => {
                Ok((walk.page(&folder, &order, &own.authority.secret, limit)?, vec![walk]))
            }
            None => Walk::plan(&folder, own.journal.replica(), &order).map(|all| (Vec::new(), all)),
        }
    };
    let turn = TURNS.acquire().await.map_err(Problem::retry)?;
    let read = tokio::task::spawn_blocking(move || (read(), drop(turn)).0).await;
    let (files, mut walks) = (read.map_err(Problem::retry)?)
        .map_err(|error| Problem::retry(format!("the receipts cannot be read: {error}")))?;
    if is_plan {
        let head = core.journal.signed_head().await;
        walks.iter_mut().for_each(|walk| walk.end_at(head));
    }
    Ok((files, walks))
}

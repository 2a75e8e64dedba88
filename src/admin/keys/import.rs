//! `POST /v1/keys/import`.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use axum::{Json, extract::State, http::StatusCode};
use base64::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::Mutex;

use super::{
    create::BEYOND_LIMITS,
    dates::DateOrder,
    delegation::{self, Delegation},
    questions::{self, Question},
    sheet::{Fault, Kind, Row, Sheet},
};
use crate::{
    admin::{Answer, Body, Id, MANAGE, May, Operator, Problem, Route, Time, Words, need_receipts},
    client::BoxError,
    gateway::Core,
    identity::{Key, Unmade},
    lease::Identity,
    spreadsheet,
};

const MAX_ERRORS: usize = 1000;
const COLUMNS: [&str; 9] =
    ["principal", "tenant", "agent", "purpose", "groups", "scopes", "expires_at", "id", "key"];

pub(super) fn route() -> Route {
    Route::post(
        "/v1/keys/import",
        import,
        Words {
            id: "importKeys",
            summary: "Create keys from a CSV file",
            description: "Creates a key for each row of the file, or none at all. Its columns are \
                `principal`, and any of `tenant`, `agent`, `purpose`, `groups`, `scopes` and \
                `expires`. It can have 1 MiB and 5,000 rows. Only this answer shows the keys.",
        },
    )
    .fails(StatusCode::FORBIDDEN, BEYOND_LIMITS)
    .fails(StatusCode::CONFLICT, delegation::NO_ROOM)
    .fails(
        StatusCode::CONFLICT,
        "Some names are probably mistyped and you did not `confirm`, or another import has just \
         made these keys.",
    )
}

/// A file of keys to make. Give either `csv` or `csv_base64`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Import {
    /// The file's text.
    #[schemars(example = &"principal,groups\nalice,writers\n")]
    csv: Option<String>,
    /// The file's bytes, in base64.
    csv_base64: Option<String>,
    /// Check the file, and make no key. The answer then has status 200 even with `errors`.
    #[serde(default)]
    dry_run: bool,
    /// Make the keys although there are `questions`.
    #[serde(default)]
    confirm: bool,
    existing: Option<Existing>,
    /// The headings of columns that are not to be read.
    #[serde(default)]
    ignore_columns: Vec<String>,
    date_order: Option<DateOrder>,
}

/// What to do with a row whose principal, tenant, agent and purpose already have a key that has
/// not ended. The default is `refuse`.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "ExistingKeys")]
enum Existing {
    Refuse,
    Skip,
    Add,
}

/// What an import has made or, in a dry run, would make.
#[derive(Default, Serialize, JsonSchema)]
struct Imported {
    dry_run: bool,
    /// Empty if there are errors.
    keys: Vec<ImportedKey>,
    /// The rows that were left out, since they already have a key.
    skipped: Vec<usize>,
    /// What keeps the file from being imported. Past 1,000, the last says how many more there are.
    errors: Vec<Fault>,
    questions: Vec<Question>,
    warnings: Vec<String>,
    /// The keys as a CSV file whose cells a spreadsheet does not run. Null in a dry run.
    csv: Option<String>,
}

/// The key for one row.
#[derive(Serialize, JsonSchema)]
struct ImportedKey {
    /// The row's number in a spreadsheet.
    row: usize,
    /// Null in a dry run.
    id: Option<Id>,
    /// The bearer token for the client, which is never shown again. Null in a dry run.
    key: Option<String>,
    principal: String,
    tenant: Option<String>,
    agent: Option<String>,
    purpose: Option<String>,
    groups: Vec<String>,
    scopes: Vec<String>,
    expires_at: Option<Time>,
}

/// What tells one person's key from another's.
type Holder<'a> = (&'a str, [Option<&'a str>; 3]);

async fn import(
    operator: May<MANAGE>,
    State(core): State<Arc<Core>>,
    Body(request): Body<Import>,
) -> Answer<Imported> {
    need_receipts(&core)?;
    let Import { csv, csv_base64, dry_run, confirm, existing, ignore_columns, date_order } =
        request;
    let bytes = match (csv, csv_base64) {
        (Some(text), None) => text.into_bytes(),
        (None, Some(encoded)) => BASE64_STANDARD
            .decode(encoded)
            .map_err(|_| Problem::bad("`csv_base64` is not base64"))?,
        _ => return Err(Problem::bad("give the file as either `csv` or `csv_base64`")),
    };
    let (own, delegation) = (Operator::clone(&operator), Delegation::of(&core, &operator).await?);
    let read = tokio::task::spawn_blocking(move || {
        let mut sheet = Sheet::read(&bytes, &ignore_columns, date_order);
        confine(&mut sheet, &own, delegation.as_ref());
        sheet
    });
    let Sheet { rows, faults, warnings } = read.await.map_err(Problem::retry)?;
    // Of two imports at one gateway, the second then finds the keys of the first.
    static IMPORTING: Mutex<()> = Mutex::const_new(());
    let _turn = if dry_run { None } else { Some(IMPORTING.lock().await) };
    let mut answer = Imported { dry_run, errors: faults, warnings, ..Imported::default() };
    let keys = core.identities.keys.list().await?;
    let (rows, earlier) = answer.sift(&core, &rows, &keys, existing.unwrap_or(Existing::Refuse));
    let asked = Vec::from_iter(rows.iter().map(|row| (Some(row.number), &row.identity)));
    answer.questions = questions::about(&core, &operator, &asked).await?;
    answer.limit_errors();
    if dry_run {
        if answer.errors.is_empty() {
            answer.keys = rows.iter().map(|row| ImportedKey::new(row)).collect();
        }
        return Ok(Json(answer));
    }
    answer.need_clean(confirm)?;
    delegation::need_room(&core, &operator, rows.len()).await?;
    let identities = rows.iter().map(|row| row.identity.clone()).collect();
    let made = core.identities.create_keys(identities, &earlier).await?;
    for (row, (key, text)) in rows.iter().zip(made) {
        answer.keys.push(ImportedKey {
            id: Some(Id(key.id)),
            key: Some(text),
            ..ImportedKey::new(row)
        });
    }
    answer.csv = Some(as_csv(&answer.keys).map_err(Problem::retry)?);
    Ok(Json(answer))
}

/// Keeps the rows that `operator` may make, and finds fault with the others.
fn confine(sheet: &mut Sheet, operator: &Operator, delegation: Option<&Delegation>) {
    let Some(delegation) = delegation else { return };
    sheet.rows.retain_mut(|Row { number, identity }| {
        let excesses = match operator.confine(&mut identity.tenant) {
            Ok(()) => delegation.excesses(identity),
            Err(_) => vec![("tenant", "you may make keys only for your own tenant".into())],
        };
        let fault = |(column, problem): &(&str, String)| {
            Fault::new(*number, Some(column), Kind::Forbidden, problem)
        };
        sheet.faults.extend(excesses.iter().map(fault));
        excesses.is_empty()
    });
}

impl Imported {
    /// Returns the rows that get a key, and the ids of all the keys that their holders ever had.
    fn sift<'a>(
        &mut self,
        core: &Core,
        rows: &'a [Row],
        keys: &[Key],
        existing: Existing,
    ) -> (Vec<&'a Row>, BTreeSet<uuid::Uuid>) {
        let mut held = HashMap::<Holder<'_>, Vec<&Key>>::new();
        keys.iter().for_each(|key| held.entry(holder(&key.identity)).or_default().push(key));
        let (mut wanted, mut earlier, mut first_rows) =
            (Vec::new(), BTreeSet::new(), HashMap::new());
        for row @ Row { number, identity } in rows {
            let own = held.get(&holder(identity)).map_or(&[][..], Vec::as_slice);
            let first = *first_rows.entry(holder(identity)).or_insert(*number);
            let name = &identity.principal;
            let mut refuse = |kind, problem: String| {
                self.errors.push(Fault::new(*number, Some("principal"), kind, problem))
            };
            match (existing, own.iter().rfind(|key| !super::has_ended(core, key))) {
                (Existing::Refuse | Existing::Skip, _) if first != *number => refuse(
                    Kind::Invalid,
                    format!(
                        "{name:?} is also in row {first}; keep one row, with all the groups in one cell"
                    ),
                ),
                (Existing::Refuse, Some(key)) => refuse(
                    Kind::Exists,
                    format!(
                        "{name:?} already has the key {}; leave such rows out with `--existing skip`, or make second keys with `--existing add` (`existing`)",
                        key.id
                    ),
                ),
                (Existing::Skip, Some(key)) => {
                    self.skipped.push(*number);
                    let terms = |own: &Identity| {
                        [&own.groups, &own.scopes].map(|list| BTreeSet::from_iter(list.clone()))
                    };
                    if terms(&key.identity) != terms(identity) {
                        self.warnings.push(format!(
                            "row {number} is skipped, and the key {} keeps its other groups or scopes; `leasegate keys update` changes them", key.id
                        ));
                    }
                }
                _ => {
                    let issuer = Identity::KEY_ISSUER.into();
                    let new = Identity {
                        issuer,
                        issued_at: Some(crate::clock::now()),
                        ..identity.clone()
                    };
                    if core.authority.revocations.standing(&new).revoked {
                        self.warnings.push(format!("row {number}: this key will be refused, because a revocation matches it"));
                    }
                    earlier.extend(own.iter().map(|key| key.id));
                    wanted.push(row);
                }
            }
        }
        (wanted, earlier)
    }

    fn limit_errors(&mut self) {
        self.errors.sort_by_key(|fault| fault.row);
        let more = self.errors.len().saturating_sub(MAX_ERRORS);
        self.errors.truncate(MAX_ERRORS);
        self.errors.extend((more > 0).then(|| Fault::of_file(format!("and {more} more errors"))));
    }

    fn need_clean(&self, is_confirmed: bool) -> Result<(), Problem> {
        let errors = Vec::from_iter(self.errors.iter().map(|own| &*own.message));
        let questions = Vec::from_iter(self.questions.iter().map(|own| &*own.message));
        let (status, why, lines) = if self.errors.iter().any(|own| own.kind == Kind::Forbidden) {
            (StatusCode::FORBIDDEN, "the file has more than you may give", errors)
        } else if !errors.is_empty() {
            (StatusCode::BAD_REQUEST, "the file has errors", errors)
        } else if !questions.is_empty() && !is_confirmed {
            (
                StatusCode::CONFLICT,
                "these names may be mistyped; correct them, or set `confirm` (`--yes`)",
                questions,
            )
        } else {
            return Ok(());
        };
        Err(Problem(status, format!("no key was made, because {why}:\n{}", lines.join("\n"))))
    }
}

impl ImportedKey {
    fn new(row: &Row) -> Self {
        let Identity { principal, tenant, agent, purpose, groups, scopes, expires_at, .. } =
            row.identity.clone();
        let (row, expires_at) = (row.number, expires_at.map(Time));
        Self {
            row,
            id: None,
            key: None,
            principal,
            tenant,
            agent,
            purpose,
            groups,
            scopes,
            expires_at,
        }
    }
}

impl From<Unmade> for Problem {
    fn from(why: Unmade) -> Self {
        match why {
            Unmade::Unrecorded(error) => Self::retry(format!(
                "no key was made, because {error}; see the gateway's log for the cause, then try again"
            )),
            Unmade::Unstored(error) => Self::retry(format!(
                "no key was handed out, because {error}; try again and, should the store then have these keys after all, add `--existing add`, since nobody has their text"
            )),
            Unmade::Overtaken => Self(
                StatusCode::CONFLICT,
                "no key was made, because another import has just made keys for the same rows"
                    .into(),
            ),
        }
    }
}

fn holder(identity: &Identity) -> Holder<'_> {
    let Identity { principal, tenant, agent, purpose, .. } = identity;
    (principal, [tenant, agent, purpose].map(Option::as_deref))
}

fn as_csv(keys: &[ImportedKey]) -> Result<String, BoxError> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(COLUMNS)?;
    for key in keys {
        let mut row = json!(key);
        for (name, list) in [("/groups", &key.groups), ("/scopes", &key.scopes)] {
            row.pointer_mut(name).into_iter().for_each(|cell| *cell = list.join(";").into());
        }
        writer.write_record(spreadsheet::record(&row, &COLUMNS))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

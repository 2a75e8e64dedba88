//! Names for a new key that are probably mistyped.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::Serialize;
use unicode_normalization::UnicodeNormalization;

use super::in_force;
use crate::{
    admin::{Operator, Problem, names},
    config::{Login, Settings},
    gateway::Core,
    lease::{Field, Identity},
};

/// Looking for a near name takes long, so it is done for this many names of this length at most.
const MAX_SUGGESTIONS: usize = 100;
const MAX_NEAR_BYTES: usize = 128;

/// A name that is probably mistyped.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "NameQuestion")]
pub(super) struct Question {
    /// What the name is, such as `tenant` or `group`.
    field: &'static str,
    name: String,
    /// The nearest name that is known, if one is near.
    suggestion: Option<String>,
    /// The question for a person, with the suggestion.
    pub(super) message: String,
    /// In an import, the rows that have the name.
    rows: Vec<usize>,
}

/// The callers of new keys, each with its row if it comes from a file.
pub(super) type Asked<'a> = [(Option<usize>, &'a Identity)];

/// The names of one kind that are asked for, with their rows.
type Uses<'a> = BTreeMap<&'a str, Vec<usize>>;

#[derive(Default)]
struct Known {
    tenants: BTreeSet<String>,
    groups: BTreeSet<String>,
}

pub(super) fn named(identity: &Identity) -> [(&'static str, &[String]); 6] {
    [
        ("principal", std::slice::from_ref(&identity.principal)),
        ("tenant", identity.tenant.as_slice()),
        ("agent", identity.agent.as_slice()),
        ("purpose", identity.purpose.as_slice()),
        ("group", &identity.groups),
        ("scope", &identity.scopes),
    ]
}

pub(super) async fn about(
    core: &Core,
    operator: &Operator,
    asked: &Asked<'_>,
) -> Result<Vec<Question>, Problem> {
    let mut questions = Vec::new();
    for (field, _) in named(&Identity::default()) {
        for (name, rows) in uses(asked, field).into_iter().filter(|own| names::has_hidden(own.0)) {
            let suggestion = Some(names::visible(name)).filter(|own| !own.is_empty());
            questions.push(Question::new(
                field,
                name,
                suggestion,
                names::remark(field, name),
                rows,
            ));
        }
    }
    questions.extend(unknown(core, operator, asked).await?);
    Ok(questions)
}

/// Returns a warning for each of `groups` that nothing knows.
pub(super) async fn about_groups(
    core: &Core,
    operator: &Operator,
    groups: Vec<String>,
) -> Result<Vec<String>, Problem> {
    let questions =
        unknown(core, operator, &[(None, &Identity { groups, ..Identity::default() })]).await?;
    Ok(questions.into_iter().map(|own| own.message).collect())
}

/// The name among `known` that `name` is probably a slip for.
pub(super) fn nearest<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    if name.len() > MAX_NEAR_BYTES {
        return None;
    }
    let name = String::from_iter(name.nfkc()).to_lowercase();
    let length = name.chars().count();
    let most = (length / 3).min(3);
    let alike = known.filter(|own| own.chars().count().abs_diff(length) <= most);
    let distances = alike.map(|own| (strsim::osa_distance(&name, &own.to_lowercase()), own));
    distances.filter(|(distance, _)| *distance <= most).min().map(|(_, own)| own)
}

async fn unknown(
    core: &Core,
    operator: &Operator,
    asked: &Asked<'_>,
) -> Result<Vec<Question>, Problem> {
    // A tenant's admin can give only what they were given, and is told of no other names.
    if operator.tenant.is_some() {
        return Ok(Vec::new());
    }
    let [mut tenants, mut groups] = ["tenant", "group"].map(|field| uses(asked, field));
    let mut known = Known::of_config(&core.settings);
    let is_open =
        |name: &str, known: &BTreeSet<String>| !known.contains(name) && !names::has_hidden(name);
    tenants.retain(|name, _| is_open(name, &known.tenants));
    groups.retain(|name, _| is_open(name, &known.groups));
    for name in Vec::from_iter(tenants.keys().copied()) {
        if core.identities.seen.has(None, Field::Tenant, name).await? {
            tenants.remove(name);
            known.tenants.insert(name.into());
        }
    }
    if tenants.is_empty() && groups.is_empty() {
        return Ok(Vec::new());
    }
    let people = in_force::people(core).await.ok();
    if let Some(people) = &people {
        tenants.retain(|name, _| !people.names_tenant(name));
        groups.retain(|name, _| !people.groups.contains(*name));
        known.tenants.extend(people.tenants.iter().cloned());
        known.groups.extend(people.groups.iter().cloned());
    }
    if tenants.is_empty() && groups.is_empty() {
        return Ok(Vec::new());
    }
    // A slip that was revoked is questioned again.
    let keys = core.identities.keys.list().await?;
    for key in keys.into_iter().filter(|key| !super::has_ended(core, key)) {
        known.tenants.extend(key.identity.tenant);
        known.groups.extend(key.identity.groups);
    }
    let sources = match people {
        Some(_) => "no policy, config or key names",
        None => "the policy does not load, and no config or key names",
    };
    // Some tenant must be the first, and groups mean nothing yet where there is no policy.
    let expects_tenants = !known.tenants.is_empty() || !core.settings.issuers.is_empty();
    let policy = &core.settings.policy;
    let expects_groups =
        policy.files.is_some() || (policy.authzen.is_some() && !known.groups.is_empty());
    let mut questions = ask("tenant", &tenants, &known.tenants, expects_tenants, sources);
    questions.extend(ask("group", &groups, &known.groups, expects_groups, sources));
    Ok(questions)
}

/// Unless every name `is_expected` to be known, only one that is near another is questioned.
fn ask(
    field: &'static str,
    uses: &Uses<'_>,
    known: &BTreeSet<String>,
    is_expected: bool,
    sources: &str,
) -> Vec<Question> {
    let mut new = Vec::from_iter(uses.iter().filter(|(name, _)| !known.contains(**name)));
    // Of two spellings in a file, the rarer one is the slip.
    new.sort_by_key(|(_, rows)| (std::cmp::Reverse(rows.len()), rows.first()));
    let question = |(at, (name, rows)): (usize, &(&&str, &Vec<usize>))| {
        let near = || {
            let commoner = new.iter().take(at).map(|(own, _)| **own);
            nearest(name, known.iter().map(String::as_str)).or_else(|| nearest(name, commoner))
        };
        let suggestion = (new.len() - at <= MAX_SUGGESTIONS).then(near).flatten();
        let hint = suggestion.map(|own| format!("; did you mean {own:?}?")).unwrap_or_default();
        let words = format!("{sources} the {field} {name:?}{hint}");
        (is_expected || suggestion.is_some())
            .then(|| Question::new(field, name, suggestion.map(Into::into), words, rows.to_vec()))
    };
    new.iter().enumerate().filter_map(question).collect()
}

fn uses<'a>(asked: &Asked<'a>, field: &str) -> Uses<'a> {
    let mut uses = Uses::new();
    for &(row, identity) in asked {
        let own = named(identity).into_iter().filter(|own| own.0 == field).flat_map(|own| own.1);
        own.for_each(|name| uses.entry(name).or_default().extend(row));
    }
    uses
}

impl Question {
    fn new(
        field: &'static str,
        name: &str,
        suggestion: Option<String>,
        words: String,
        rows: Vec<usize>,
    ) -> Self {
        let message = match *rows {
            [] => words,
            [row] => format!("row {row}: {words}"),
            [row, ..] => format!("row {row} and {} more: {words}", rows.len() - 1),
        };
        Self { field, name: name.into(), suggestion, message, rows }
    }
}

impl Known {
    fn of_config(settings: &Settings) -> Self {
        let mut known = Self::default();
        for upstream in settings.upstreams.values() {
            known.tenants.extend(upstream.destinations.keys().flatten().cloned());
        }
        for issuer in &settings.issuers {
            known.tenants.extend(issuer.tenants.iter().chain(&issuer.tenant).cloned());
        }
        for operator in &settings.operators {
            known.tenants.extend(operator.tenant.clone());
            known.groups.extend(operator.key_limits.groups.iter().flatten().cloned());
            if let Login::Token { group, .. } = &operator.login {
                known.groups.extend(group.clone());
            }
        }
        known
    }
}

//! What keeps an upstream's callers apart, and which of its credentials a tenant inherits.

use std::{collections::BTreeMap, path::Path};

use http::HeaderName;
use url::{Origin, Url};

use super::{
    Auth, AuthKind, Destination, Settings, Slot, Template, Transport, Upstream, destination::Keys,
    names_credential,
};
use crate::{lease::Identity, target::tidy};

const ROOTS_ALONE: &str = "only `roots` tells callers apart, and a server can ignore its roots; put \
    the same `{tenant}` or `{principal}` in `command` or `env`, or in `url` or `headers`";

/// A flag, variable or header with one of these in its name tells the server whose user calls.
const TENANT_WORDS: [&str; 9] = [
    "tenant",
    "org",
    "organization",
    "organisation",
    "account",
    "workspace",
    "team",
    "realm",
    "customer",
];

/// A header's value of this length, with a digit and no slot, is taken for a credential.
const TOKEN_LENGTH: usize = 16;

/// The first upstream whose `{principal}` cannot serve the issuers' callers, and the problem.
pub(super) fn namesakes(settings: &Settings) -> Option<(&str, String)> {
    settings.upstreams.iter().find_map(|(name, upstream)| {
        let wanted = upstream.issuer.as_ref();
        let issuers: Vec<_> = settings
            .issuers
            .iter()
            .filter(|own| wanted.is_none_or(|url| own.is_named(url)))
            .collect();
        let mut tenants = issuers.iter().flat_map(|own| own.tenants.iter().chain(&own.tenant));
        let has_several = tenants.next().is_some_and(|first| tenants.any(|next| next != first));
        let problem = if issuers.is_empty() && wanted.is_some_and(|w| w != Identity::KEY_ISSUER) {
            r#"set `issuer` to the `url` of one of the [[issuers]], or to "leasegate" for keys"#
        } else if has_several && mixes_tenants(upstream) {
            "with `{principal}` alone, users of the same name in two tenants would share their \
             data; add `{tenant}` to each value that has `{principal}`, or list this upstream's \
             one tenant under `tenants`, or set `keeps_tenants_apart = true` if the server \
             separates tenants by another value"
        } else {
            return None;
        };
        Some((name.as_str(), format!("upstream {name}: {problem}")))
    })
}

/// Whether it lists no tenants, and would give namesakes in two of them one place.
pub(crate) fn mixes_tenants(upstream: &Upstream) -> bool {
    upstream.destinations.get(&None).is_some_and(|any| {
        let [one, other] = ["a", "b"].map(|tenant| places(upstream, any, &member(tenant)));
        one.iter().any(|place| other.contains(place))
    })
}

/// Whether a key of `tenant` would be known to the server by a name that is not that tenant's alone.
pub(crate) fn shares_names(upstream: &Upstream, tenant: &str) -> bool {
    let destinations = &upstream.destinations;
    let own = destinations.get(&None).or_else(|| destinations.get(&Some(tenant.into())));
    // An assertion's `sub` has no tenant.
    let is_asserted = own.is_some_and(|own| {
        let is_shared = destinations.keys().any(|other| other.as_deref() != Some(tenant));
        is_shared
            && !own.has(Slot::Tenant)
            && own.auth().is_some_and(|auth| auth.kind == AuthKind::Assertion)
    });
    upstream.issuer.as_ref().is_none_or(|own| own == Identity::KEY_ISSUER)
        && (is_asserted || mixes_tenants(upstream))
}

/// What each value with `{principal}` leads `caller` to.
fn places(
    upstream: &Upstream,
    destination: &Destination,
    caller: &Identity,
) -> Vec<Vec<Option<String>>> {
    if !destination.trusts_names() {
        Vec::new()
    } else if upstream.keeps_tenants_apart {
        vec![as_seen(destination, caller)]
    } else {
        personal_places(destination, caller)
    }
}

pub(super) fn check_tenants(upstream: &Upstream) -> Result<(), String> {
    let (mut servers, mut users) = (BTreeMap::new(), BTreeMap::new());
    for (tenant, destination) in &upstream.destinations {
        let in_roots_alone =
            |slot| destination.roots.iter().any(|root| root.has(slot)) && !destination.tells(slot);
        let is_listed = tenant.is_some();
        if in_roots_alone(Slot::Principal) || (!is_listed && in_roots_alone(Slot::Tenant)) {
            return Err(ROOTS_ALONE.into());
        }
        let Some(tenant) = tenant else { continue };
        if destination.knows_callers() {
            continue;
        }
        let caller = member(tenant);
        for place in places(upstream, destination, &caller) {
            if let Some(other) = users.insert(place, tenant).filter(|other| *other != tenant) {
                return Err(format!(
                    "users of the same name in `{other}` and `{tenant}` would share their data; \
                     add `{{tenant}}` to each value that has `{{principal}}`, or set \
                     `keeps_tenants_apart = true` if the server separates tenants by another value"
                ));
            }
        }
        let roots: Vec<_> = destination.roots.iter().map(|root| root.fill(&caller)).collect();
        let seen = as_seen(destination, &caller);
        let Some((other, theirs)) = servers.insert(seen, (tenant, roots.clone())) else {
            continue;
        };
        if theirs != roots {
            return Err(format!(
                "only `roots` tells `{other}` from `{tenant}`, and a server can ignore its \
                 roots; give each its own `command` or `env`, or `url` or `headers`"
            ));
        }
    }
    Ok(())
}

/// A path stands for itself. A user's name counts within what names the server or the tenant.
fn personal_places(destination: &Destination, caller: &Identity) -> Vec<Vec<Option<String>>> {
    let (values, is_program) = (values(destination, caller), destination.program().is_some());
    let names_tenant = |name: &str| {
        let name = name.to_lowercase();
        let mut words = name.split(['-', '_', '.']).map(|word| word.trim_end_matches("id"));
        words.any(|word| TENANT_WORDS.contains(&word))
    };
    let scope = values.iter().filter(|(name, text, _)| {
        let is_host = name.eq_ignore_ascii_case("host");
        names_tenant(name) || names_credential(name) || is_host || text.contains("://")
    });
    let scope: Vec<_> = scope.map(|own| Some(own.1.clone())).chain(client(destination)).collect();
    let personal = values.iter().filter(|(.., is_personal)| *is_personal);
    let place = |(name, text, _): &(String, String, bool)| {
        if is_program && (name.is_empty() || *text != caller.principal) {
            return vec![Some(tidy(Path::new(text)).display().to_string())];
        }
        scope.iter().cloned().chain([Some(text.clone())]).collect()
    };
    personal.map(place).collect()
}

/// Each under its flag, variable or header, with whether it has `{principal}`.
fn values(destination: &Destination, caller: &Identity) -> Vec<(String, String, bool)> {
    let value = |name: &str, own: &Template| {
        (name.to_owned(), own.fill(caller).unwrap_or_default(), own.has(Slot::Principal))
    };
    let program = match &destination.transport {
        Transport::Http(web) => {
            let headers = web.headers.iter().map(|(name, own)| value(name.as_str(), own));
            return headers.chain([value("", &web.url)]).collect();
        }
        Transport::Stdio(program) => program,
    };
    let mut flag = String::new();
    let words = program.command.iter().map(|word| {
        let (before, text, is_personal) = value(&std::mem::take(&mut flag), word);
        let is_name = |name: &str| name.starts_with('-') || matches!(&*before, "-e" | "--env");
        match text.split_once('=') {
            Some((name, own)) if is_name(name) => (name.into(), own.into(), is_personal),
            _ if text.starts_with('-') && !is_personal => {
                flag = text;
                Default::default()
            }
            _ => (before, text, is_personal),
        }
    });
    let folders = program.readable.iter().chain(&program.writable).map(|own| value("", own));
    words.chain(program.env.iter().map(|(name, own)| value(name, own))).chain(folders).collect()
}

/// All by which the server could tell that it serves `caller`.
fn as_seen(destination: &Destination, caller: &Identity) -> Vec<Option<String>> {
    destination
        .templates()
        .map(|template| template.fill(caller))
        .chain(client(destination))
        .collect()
}

/// Returns the OAuth client and the certificate with which the gateway signs in.
fn client(destination: &Destination) -> [Option<String>; 2] {
    let client = destination.auth().map(|auth| {
        let Auth { issuer, token_url, scopes, resource, audience, .. } = auth;
        let id = auth.client.as_ref().map(|client| &client.id);
        format!("{:?}", (id, issuer, token_url, scopes, resource, audience))
    });
    let cert = destination.web().and_then(|web| Some(web.tls.cert.as_ref()?.display().to_string()));
    [client, cert]
}

/// Returns each tenant's keys, completed from `base`. A credential stays with the origin that it is
/// for.
pub(super) fn complete(
    base: &Keys,
    tenants: BTreeMap<String, Keys>,
) -> Result<Vec<(String, Keys)>, String> {
    let mut without_credentials = base.clone();
    without_credentials.headers.0.retain(|(name, value)| !is_credential(name, value));
    without_credentials.auth.take_if(|auth| !suits_any_server(auth));
    let count = |keys: &Keys| keys.headers.0.len() + usize::from(keys.auth.is_some());

    let (mut completed, mut first_heir) = (Vec::new(), None);
    for (tenant, keys) in tenants {
        let (theirs, shared) = (origin(&keys, &tenant), origin(base, &tenant));
        let (all, safe) = (keys.clone().over(base), keys.clone().over(&without_credentials));
        if base.url.is_none() && count(&all) > count(&safe) {
            let (first, place) = first_heir.get_or_insert_with(|| (tenant.clone(), theirs.clone()));
            if *place != theirs {
                return Err(format!(
                    "`{first}` and `{tenant}` would send one credential to two servers; write it \
                     in the table of each tenant that is to have it"
                ));
            }
        }
        let is_elsewhere =
            base.url.is_some() && keys.url.is_some() && (theirs.is_none() || theirs != shared);
        completed.push((tenant, if is_elsewhere { safe } else { all }));
    }
    Ok(completed)
}

fn origin(keys: &Keys, tenant: &str) -> Option<Origin> {
    Some(Url::parse(&keys.url.as_ref()?.0.fill(&member(tenant))?).ok()?.origin())
}

fn is_credential(name: &HeaderName, value: &Template) -> bool {
    let is_token =
        |text: String| text.len() >= TOKEN_LENGTH && text.contains(|c: char| c.is_ascii_digit());
    names_credential(name.as_str())
        || (name != http::header::HOST && value.fill(&Identity::default()).is_some_and(is_token))
}

/// Whether what it yields is made for each server, and of no use at another.
fn suits_any_server(auth: &Auth) -> bool {
    let is_fixed = auth.audience.is_some() || auth.resource.is_some() || auth.issuer.is_some();
    matches!(auth.kind, AuthKind::Assertion | AuthKind::Oauth) && !is_fixed
}

fn member(tenant: &str) -> Identity {
    Identity { tenant: Some(tenant.into()), principal: "x".into(), ..Identity::default() }
}

//! Who is calling, and how a client without a credential finds out where to get one (RFC 9728).

use std::sync::Arc;

use http::{HeaderMap, StatusCode, header::AUTHORIZATION};
use percent_encoding::percent_decode_str;
use serde_json::json;
use url::{Position, Url};

use super::{Core, Visit, fault::Fault};
use crate::{
    config::{Issuer, Provider},
    identity::{REVOKED, Rejected},
    lease::{
        Access, Ask, Caller, CanonicalRequest, Checkpoint, Execution, Flaw, Identity, Origin,
        Target,
    },
    upstream::{Forwarded, Upstream},
};

pub(super) const METADATA_PATH: &str = "/.well-known/oauth-protected-resource";

/// The URL that a client calls.
pub(super) struct Endpoint<'a> {
    pub(super) core: &'a Core,
    pub(super) upstream: &'a Arc<Upstream>,
    pub(super) url: String,
    /// The one in the path, if any.
    pub(super) tenant: Option<String>,
}

impl<'a> Endpoint<'a> {
    /// `path` is `/NAME/mcp` or `/t/TENANT/NAME/mcp`.
    pub(super) fn at(core: &'a Core, base: &str, path: &str) -> Option<Self> {
        let inner = path.strip_prefix('/')?.trim_end_matches('/').strip_suffix("/mcp")?;
        let (tenant, name) = match inner.strip_prefix("t/") {
            Some(rest) => {
                let (tenant, name) = rest.split_once('/')?;
                (Some(percent_decode_str(tenant).decode_utf8().ok()?.into_owned()), name)
            }
            None => (None, inner),
        };
        Some(Self { core, upstream: core.upstreams.get(name)?, url: [base, path].concat(), tenant })
    }

    pub(super) async fn authenticate(&self, headers: &HeaderMap) -> Result<Arc<Caller>, Fault> {
        let (authority, public) = (&self.core.authority, self.upstream.settings.public);
        let anonymous = || authority.caller(Identity::default());
        let invalid = |reason| {
            self.core.journal.metrics.authentication_failures.inc();
            self.challenge(StatusCode::UNAUTHORIZED, Some("invalid_token"), reason)
        };
        let mut given = headers.get_all(AUTHORIZATION).iter();
        let token = match (given.next(), given.next()) {
            (None, _) if public => return Ok(anonymous()),
            (Some(_), Some(_)) => {
                let reason = "send one Authorization header";
                return Err(self.challenge(
                    StatusCode::BAD_REQUEST,
                    Some("invalid_request"),
                    reason,
                ));
            }
            (header, _) => header.and_then(|header| bearer(header.to_str().ok()?)),
        };
        let missing = "send a key or an access token as `Authorization: Bearer …`";
        let token = token.ok_or_else(|| self.challenge(StatusCode::UNAUTHORIZED, None, missing))?;
        let caller =
            match self.core.identities.authenticate(token, &self.url, self.tenant.as_deref()).await
            {
                Ok(caller) => caller,
                Err(Rejected::Invalid(reason)) => return Err(invalid(reason)),
                Err(Rejected::Unavailable) if public => return Ok(anonymous()),
                Err(Rejected::Unavailable) => return Err(Fault::retry(Forwarded::No)),
            };
        if self.tenant.is_some() && self.tenant != caller.identity.tenant {
            return Err(invalid("the credential is for another tenant than the URL"));
        }
        match authority.revocations.standing(&caller.identity).revoked {
            true => Err(invalid(REVOKED)),
            false => Ok(caller),
        }
    }

    /// A caller for whom the upstream has no destination is denied, and leaves a receipt.
    pub(super) async fn unserved(&self, caller: &Arc<Caller>) -> Fault {
        let authority = &self.core.authority;
        let question =
            authority.question(caller, Access::read(&self.upstream.name, Target::Upstream));
        let request = CanonicalRequest::plain("(unserved)", question);
        let execution = Execution::new(request, Origin::default(), authority.revocations.number());
        let ask = Ask::call(&execution, Checkpoint::ProtectedRead).flawed(Some(Flaw::Unserved));
        Fault::refused(authority.refuse(ask).await, Forwarded::No)
    }

    pub(super) fn metadata(&self) -> serde_json::Value {
        let name = |issuer: &Issuer| match &self.tenant {
            Some(tenant) => issuer.name_for(tenant),
            None => issuer.url.clone(),
        };
        let issuers: Vec<_> = self.issuers().map(name).collect();
        let mut metadata = json!({ "resource": self.url, "bearer_methods_supported": ["header"] });
        let lists = [("authorization_servers", &*issuers), ("scopes_supported", self.scopes())];
        if let Some(object) = metadata.as_object_mut() {
            let given = lists.into_iter().filter(|(_, list)| !list.is_empty());
            object.extend(given.map(|(key, list)| (key.to_owned(), json!(list))));
        }
        metadata
    }

    fn challenge(&self, status: StatusCode, error: Option<&str>, reason: &'static str) -> Fault {
        challenge(&self.url, status, error, reason, self.scopes())
    }

    fn issuers(&self) -> impl Iterator<Item = &Issuer> {
        let tenant = self.tenant.as_deref();
        self.core.settings.issuers.iter().filter(move |i| tenant.is_none() || i.speaks_for(tenant))
    }

    /// Clients log in at the first issuer, which may refuse another's scopes.
    fn scopes(&self) -> &[String] {
        self.issuers().next().map_or(&[], |issuer| &issuer.scopes)
    }
}

impl Visit {
    /// For a token that its issuer turned out to have withdrawn after it was let in.
    pub(super) fn revoked_challenge(&self) -> Fault {
        let issuer = Issuer::named(&self.core.settings.issuers, &self.caller.identity.issuer);
        let scopes = issuer.map_or(&[][..], |issuer| &issuer.scopes);
        challenge(&self.url, StatusCode::UNAUTHORIZED, Some("invalid_token"), REVOKED, scopes)
    }

    /// Sends the client to log in again for `needed`. `None` for a key, where that cannot help.
    pub(super) fn scope_challenge(&self, needed: &[String]) -> Option<Fault> {
        let issuer = Issuer::named(&self.core.settings.issuers, &self.caller.identity.issuer)?;
        // Entra is asked for `API/SCOPE`, and writes only `SCOPE` in the token.
        let api = issuer.scopes.iter().find_map(|scope| scope.rsplit_once('/'));
        let api = api.filter(|_| issuer.provider == Some(Provider::Entra));
        let full = |scope: &String| api.map_or(scope.clone(), |(api, _)| format!("{api}/{scope}"));
        // With the advertised ones, since some clients ask for these alone.
        let mut scopes = issuer.scopes.clone();
        scopes.extend(needed.iter().map(full).filter(|scope| !issuer.scopes.contains(scope)));
        let reason = "the token lacks a scope that this needs";
        Some(challenge(
            &self.url,
            StatusCode::FORBIDDEN,
            Some("insufficient_scope"),
            reason,
            &scopes,
        ))
    }
}

fn challenge(
    url: &str,
    status: StatusCode,
    error: Option<&str>,
    reason: &'static str,
    scopes: &[String],
) -> Fault {
    // The well-known part goes between host and path.
    let metadata = Url::parse(url)
        .map(|url| format!("{}{METADATA_PATH}{}", &url[..Position::BeforePath], url.path()));
    let mut header = format!(r#"Bearer resource_metadata="{}""#, metadata.unwrap_or_default());
    header.extend(error.map(|error| format!(r#", error="{error}", error_description="{reason}""#)));
    if !scopes.is_empty() {
        header += &format!(r#", scope="{}""#, scopes.join(" "));
    }
    Fault::Challenge { status, header, reason }
}

pub(crate) fn bearer(header: &str) -> Option<&str> {
    let (scheme, token) = header.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

//! `WWW-Authenticate`, which tells a client where to get a credential (RFC 9728).

use http::StatusCode;
use url::{Position, Url};

use crate::{
    config::{Issuer, Provider},
    gateway::{context::RequestContext, fault::Fault},
    identity::REVOKED,
};

pub(crate) const METADATA_PATH: &str = "/.well-known/oauth-protected-resource";

/// Why a client is challenged.
#[derive(Clone, Copy)]
pub(crate) enum Problem {
    NoCredential,
    TwoCredentials,
    /// The reason is safe to tell the caller.
    Invalid(&'static str),
    LacksScope,
}

/// `url` is the one that the client called, and `scopes` are those that it should ask for.
pub(crate) fn new(url: &str, problem: Problem, scopes: &[String]) -> Fault {
    let (status, error, reason) = match problem {
        Problem::NoCredential => (
            StatusCode::UNAUTHORIZED,
            None,
            "send a key or an access token as `Authorization: Bearer …`",
        ),
        Problem::TwoCredentials => {
            (StatusCode::BAD_REQUEST, Some("invalid_request"), "send one Authorization header")
        }
        Problem::Invalid(reason) => (StatusCode::UNAUTHORIZED, Some("invalid_token"), reason),
        Problem::LacksScope => (
            StatusCode::FORBIDDEN,
            Some("insufficient_scope"),
            "the token is missing a scope that this request needs",
        ),
    };
    // The well-known part goes between host and path.
    let metadata = Url::parse(url)
        .map(|url| format!("{}{METADATA_PATH}{}", &url[..Position::BeforePath], url.path()));
    let mut header = format!(r#"Bearer resource_metadata="{}""#, metadata.unwrap_or_default());
    if let Some(error) = error {
        header += &format!(r#", error="{error}", error_description="{reason}""#);
    }
    if !scopes.is_empty() {
        header += &format!(r#", scope="{}""#, scopes.join(" "));
    }
    Fault::Challenge { status, header, reason }
}

/// The answer to a token that its issuer turned out to have withdrawn after it was let in.
pub(crate) fn revoked(context: &RequestContext) -> Fault {
    let scopes = issuer(context).map_or(&[][..], |issuer| &issuer.scopes);
    new(&context.url, Problem::Invalid(REVOKED), scopes)
}

/// Sends the client to log in again for `needed`. Returns `None` for a key, where that cannot help.
pub(crate) fn for_scopes(context: &RequestContext, needed: &[String]) -> Option<Fault> {
    let issuer = issuer(context)?;
    // Entra is asked for `API/SCOPE`, and writes only `SCOPE` in the token.
    let api = match issuer.provider {
        Some(Provider::Entra) => issuer.scopes.iter().find_map(|scope| scope.rsplit_once('/')),
        _ => None,
    };
    let full = |scope: &String| api.map_or(scope.clone(), |(api, _)| format!("{api}/{scope}"));
    // The advertised scopes stay, since some clients ask for nothing but those in the challenge.
    let mut scopes = issuer.scopes.clone();
    scopes.extend(needed.iter().map(full).filter(|scope| !issuer.scopes.contains(scope)));
    Some(new(&context.url, Problem::LacksScope, &scopes))
}

fn issuer(context: &RequestContext) -> Option<&Issuer> {
    Issuer::named(&context.services.settings.issuers, &context.caller.identity.issuer)
}

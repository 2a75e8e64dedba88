//! An endpoint is the URL that a client calls, and so the audience of its token.

use std::sync::Arc;

use percent_encoding::percent_decode_str;

use crate::{
    config::Issuer,
    upstream::{Upstream, Upstreams},
};

pub(crate) struct Endpoint {
    pub(crate) upstream: Arc<Upstream>,
    pub(crate) url: String,
    /// The path names it, if it begins with `/t/`.
    pub(crate) tenant: Option<String>,
}

impl Endpoint {
    /// `path` is `/NAME/mcp` or `/t/TENANT/NAME/mcp`.
    pub(crate) fn at(upstreams: &Upstreams, base: &str, path: &str) -> Option<Self> {
        let inner = path.strip_prefix('/')?.trim_end_matches('/').strip_suffix("/mcp")?;
        let (tenant, name) = match inner.strip_prefix("t/") {
            Some(rest) => {
                let (tenant, name) = rest.split_once('/')?;
                (Some(percent_decode_str(tenant).decode_utf8().ok()?.into_owned()), name)
            }
            None => (None, inner),
        };
        Some(Self { upstream: upstreams.get(name)?.clone(), url: [base, path].concat(), tenant })
    }

    /// Whether a caller of `tenant` may use this URL.
    pub(crate) fn admits(&self, tenant: Option<&str>) -> bool {
        self.tenant.is_none() || self.tenant.as_deref() == tenant
    }

    /// Those of `all` at which its clients can log in.
    pub(crate) fn issuers<'a>(&'a self, all: &'a [Issuer]) -> impl Iterator<Item = &'a Issuer> {
        let tenant = self.tenant.as_deref();
        all.iter().filter(move |issuer| tenant.is_none() || issuer.speaks_for(tenant))
    }

    /// Clients log in at the first issuer, which may refuse another's scopes.
    pub(crate) fn scopes<'a>(&'a self, all: &'a [Issuer]) -> &'a [String] {
        self.issuers(all).next().map_or(&[], |issuer| &issuer.scopes)
    }
}

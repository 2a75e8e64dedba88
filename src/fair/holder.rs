//! Whom a share is counted for.

use crate::secret::{Digest, Secret};

/// Shares go to tenants first, so a tenant gains nothing by having many principals.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Holder {
    pub(crate) tenant: Digest,
    pub(crate) principal: Digest,
}

impl Holder {
    /// For work that is no caller's.
    pub(crate) const GATEWAY: Self = Self { tenant: Digest([0; 16]), principal: Digest([0; 16]) };

    /// All callers without a tenant count as one, and those without an issuer as another.
    pub(crate) fn new(
        issuer: &str,
        tenant: Option<&str>,
        principal: &str,
        secret: &Secret,
    ) -> Self {
        let mut hasher = secret.hasher("holder");
        hasher.optional(issuer.is_empty().then_some("stranger")).optional(tenant);
        let tenant = hasher.finish();
        let names = [&tenant.0[..], issuer.as_bytes(), principal.as_bytes()];
        Self { tenant, principal: secret.digest("holder", &names) }
    }

    #[cfg(test)]
    pub(crate) fn numbered(tenant: u8, principal: u8) -> Self {
        let mut own = [tenant; 16];
        own[0] = principal;
        Self { tenant: Digest([tenant; 16]), principal: Digest(own) }
    }
}

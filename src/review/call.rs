//! A call that nobody has made, read as the gateway would read it.

use serde_json::Value;

use crate::{
    config::ToolRule,
    gateway::{
        arguments,
        targets::{Rules, Site, Targets},
    },
    lease::{Access, Approval},
    mcp::Json,
    policy::Compiled,
};

const MAX_NESTING: usize = 256;

/// Completes `access`, which has the target and the effect. Returns `None` if an argument that
/// policy needs is missing, mistyped or leads outside its folder.
pub(crate) async fn read_call(
    access: Access,
    table: &ToolRule,
    given: &Value,
    site: Site<'_>,
    policy: &Compiled,
) -> Option<Access> {
    let json = Json::parse(given.to_string().into(), MAX_NESTING).ok()?;
    let given = Some(json.root()).filter(|own| !own.is_null());
    let rules = Rules { named: Vec::from_iter(policy.named_paths()), has_engine: false };
    let targets = Targets::of(table, access.effect, site, given, &rules).await.ok()?;
    let resolved = targets.edits.unwrap_or_default().render(json.root());
    let json = Json::parse(resolved.into(), MAX_NESTING).ok()?;
    let given = Some(json.root()).filter(|own| !own.is_null());
    let mut resources = arguments::resources(table, given, None).ok()?;
    resources.extend(targets.resources);
    let (facts, other_facts) = arguments::facts(table, given, None).ok()?;
    let (scopes, approval) = (table.scopes.clone(), table.approval.then_some(Approval::Needed));
    Some(Access { resources, facts, other_facts, scopes, approval, ..access })
}

//! A call that nobody has made, read as the gateway would read it.

use serde_json::Value;

use crate::{
    config::ToolRule,
    fair::Holder,
    gateway::{
        arguments,
        targets::{Rules, Site, Targets},
    },
    lease::{Access, Approval, Effect, Identity, Target},
    mcp::Json,
    policy::Compiled,
    upstream::Upstream,
};

const MAX_NESTING: usize = 256;

pub(crate) struct SupposedCall<'a> {
    pub(crate) upstream: &'a Upstream,
    pub(crate) caller: &'a Identity,
    pub(crate) target: Target,
    pub(crate) arguments: &'a Value,
    pub(crate) recently_read: &'a [String],
}

impl SupposedCall<'_> {
    /// An error is why the gateway would deny the call without asking policy.
    pub(crate) async fn access(self, policy: &Compiled) -> Result<Access, &'static str> {
        let Self { upstream, caller, target, arguments, recently_read } = self;
        let (name, settings) = (&upstream.name, &upstream.settings);
        let destination =
            upstream.destination(caller).ok_or("the upstream does not serve this caller")?;
        let (table, usual_effect) = match &target {
            Target::Tool(tool) => {
                (settings.tools.rule(tool).ok_or("no tool table matches it")?, Effect::default())
            }
            Target::Prompt(own) => {
                (settings.prompts.rule(own).ok_or("no prompt table matches it")?, Effect::Read)
            }
            Target::Resource(uri) => return Ok(Access::of_resource(name, uri)),
            Target::Upstream => return Ok(Access::read(name, target)),
        };
        let effect = table.effect.unwrap_or(usual_effect);
        let recently_read =
            if effect == Effect::Publish { recently_read.to_vec() } else { Vec::new() };
        let access = Access { effect, recently_read, ..Access::read(name, target) };
        let site = (upstream, &*destination, caller, Holder::GATEWAY);
        match read_call(access, table, arguments, site, policy).await {
            None => Err(
                "an argument that policy needs is missing, mistyped or leads outside its folder",
            ),
            Some(own) if own.needs_more_than(&caller.scopes) => {
                Err("the caller is missing a scope that the tool requires")
            }
            Some(own) => Ok(own),
        }
    }
}

/// Completes `access`, which has the target and the effect. Returns `None` if an argument that
/// policy needs is missing, mistyped or leads outside its folder.
pub(super) async fn read_call(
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

//! Whom an upstream serves, and how it reads the resource that was asked about for each of them.

use std::collections::HashMap;

use serde_json::json;
use tokio::runtime::Handle;

use super::{
    call::read_call,
    judge::Readings,
    operations::{Kind, Operation},
};
use crate::{
    config::{Pointer, ResourceRule, Slot, Source, ToolRule},
    fair::Holder,
    lease::{Access, Identity, Resource, Target},
    policy::Compiled,
    upstream::{Destination, Upstream},
};

/// The callers with one of these have the same server, with the same folders.
pub(super) type SiteName<'a> = (&'a str, Option<&'a str>, Option<&'a str>);

/// Whether each principal has a server or folders of their own at `upstream`.
pub(super) fn is_personal(upstream: &Upstream) -> bool {
    let settings = &upstream.settings;
    let resolved =
        settings.rules().flat_map(|(_, own)| &own.resources).flat_map(|own| &own.resolve);
    settings.destinations.values().any(|own| own.has(Slot::Principal))
        || resolved.flat_map(|own| &own.base).any(|base| base.has(Slot::Principal))
}

pub(super) fn site_name(caller: &Identity, is_personal: bool) -> SiteName<'_> {
    (&caller.issuer, caller.tenant.as_deref(), is_personal.then_some(&caller.principal))
}

/// Reads one resource as each argument of each operation at one site.
pub(super) struct Reader<'a> {
    pub(super) id: &'a str,
    pub(super) class: &'a str,
    pub(super) destination: &'a Destination,
    pub(super) caller: &'a Identity,
    pub(super) policy: &'a Compiled,
    /// What each form of argument came to, since a path is looked up on the disk.
    pub(super) read: HashMap<String, Option<Vec<Resource>>>,
}

impl Reader<'_> {
    /// This blocks.
    pub(super) fn readings(&mut self, operation: &Operation<'_>) -> Readings {
        if operation.kind == Kind::Resource {
            return vec![Some(vec![Resource::new(self.class, Some(self.id.into()))])];
        }
        let (class, rules) = (self.class, operation.table.resources.iter());
        rules.map(|rule| (rule.class == class).then(|| self.reading(operation, rule))?).collect()
    }

    fn reading(&mut self, operation: &Operation<'_>, rule: &ResourceRule) -> Option<Vec<Resource>> {
        if let Source::WholeClass = rule.source {
            return Some(vec![Resource::new(self.class, None)]);
        }
        let (&Operation { upstream, effect, .. }, mut rule) = (operation, rule.clone());
        // What a move does to the files in a folder depends on its other path, which is open.
        let moves = operation.moves() && !operation.renames();
        rule.resolve.iter_mut().for_each(|own| own.deep &= !operation.renames());
        let resolve = rule.resolve.as_ref().map(|own| {
            (own.is_url, own.base.as_ref().map(ToString::to_string), own.local, own.deep)
        });
        let read = || {
            let source = Source::At(Pointer(vec!["id".into()]));
            let resources = vec![ResourceRule { source, optional: false, ..rule.clone() }];
            let (table, given) =
                (ToolRule { resources, moves, ..ToolRule::default() }, json!({ "id": self.id }));
            let access = Access { effect, ..Access::read(&upstream.name, Target::Upstream) };
            let site = (upstream, self.destination, self.caller, Holder::GATEWAY);
            let access =
                Handle::current().block_on(read_call(access, &table, &given, site, self.policy));
            Some(access?.resources)
        };
        let form = json!([effect, moves, rule.lower, resolve]).to_string();
        self.read.entry(form).or_insert_with(read).clone()
    }
}

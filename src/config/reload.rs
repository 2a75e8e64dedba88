//! What differs between the running settings and those that a reload has read.

use super::{Settings, Tools, Upstream};

impl Settings {
    /// A key that a reload cannot change, and that `next` has changed.
    pub(crate) fn takes_restart(&self, next: &Self) -> Option<String> {
        const RELOADED: [&str; 11] = [
            "operators",
            "content",
            "approvals",
            "sinks",
            "allowed_hosts",
            "allowed_origins",
            "tls",
            "issuers",
            "policy",
            "upstreams",
            "limits",
        ];
        let changed = |table: &str, reloaded: &[&str]| {
            let [old, new] = [self, next].map(|settings| settings.written.pointer(table));
            let mut keys =
                old.into_iter().chain(new).filter_map(|t| t.as_object()).flat_map(|t| t.keys());
            let differs = |key| old.and_then(|t| t.get(key)) != new.and_then(|t| t.get(key));
            keys.find(|key| !reloaded.contains(&key.as_str()) && differs(*key)).cloned()
        };
        let limit =
            || changed("/limits", &["tenant", "principal"]).map(|key| format!("limits.{key}"));
        let tls = (self.tls.is_some() != next.tls.is_some()).then(|| "tls".to_owned());
        changed("", &RELOADED).or_else(limit).or(tls)
    }

    /// What holds callers back here, and is gone from `next` as it would be from half a file.
    pub(crate) fn is_dropped_by(&self, next: &Self) -> Option<String> {
        let lacks =
            |at: &str| self.written.pointer(at).is_some() && next.written.pointer(at).is_none();
        let policy =
            ["dir", "authzen", "entities"].into_iter().find(|key| lacks(&format!("/policy/{key}")));
        let tables = next.upstreams.iter().find_map(|(name, now)| {
            let kinds = |own: &Upstream| [&own.tools, &own.prompts].map(Tools::is_empty);
            match (kinds(self.upstreams.get(name)?), kinds(now)) {
                ([false, _], [true, _]) => Some(format!("every tool table of upstreams.{name}")),
                ([_, false], [_, true]) => Some(format!("every prompt table of upstreams.{name}")),
                _ => None,
            }
        });
        policy.map(|key| format!("`{key}` under [policy]")).or(tables)
    }

    /// Whether the upstream `name` leads where it does in `other`.
    pub(crate) fn has_same_server(&self, other: &Self, name: &str) -> bool {
        ["url", "command", "cwd", "tenants"].iter().all(|key| {
            let [own, theirs] =
                [self, other].map(|all| all.written.pointer(&format!("/upstreams/{name}/{key}")));
            own == theirs
        })
    }

    pub(crate) fn has_same_issuers(&self, other: &Self) -> bool {
        self.written.get("issuers") == other.written.get("issuers")
    }
}

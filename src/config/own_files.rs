//! The gateway's own files, by every name under which a server could come upon them.

use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::{Destination, PolicyFiles, Settings, Sink};
use crate::state::{BESIDE_CONFIG, StateDir};

/// How much of the policy folder is searched for links.
const MAX_POLICY_ENTRIES: usize = 100_000;
/// Linux follows this many links in a row.
const MAX_LINKS_IN_A_ROW: usize = 40;

/// The gateway's own files. The methods take paths whose links are resolved.
#[derive(Default)]
pub(crate) struct OwnFiles {
    /// Each of these paths is the gateway's, with all that lies below it.
    whole: Vec<PathBuf>,
    /// The files directly in it are the gateway's. Another folder in it may be a server's.
    state: Vec<PathBuf>,
    /// Links on the way to any of them, and trusted certificates. Only replacing these does harm.
    trusted: Vec<PathBuf>,
    /// Other gateways' files, each with all that lies below it.
    others: Vec<PathBuf>,
}

/// The gateway's state, settings, policy, keys and sinks' files. This looks at the policy folder.
pub(crate) fn own_files(settings: &Settings) -> Vec<PathBuf> {
    let keys = client_tls(settings).flat_map(|tls| &tls.key);
    let all = settings.files.iter().chain([&settings.state_dir]).chain(keys);
    let all = all.chain(settings.sinks.iter().filter_map(Sink::file));
    let all = all.chain(settings.tls.iter().map(|tls| &tls.key)).cloned();
    all.chain(settings.policy.files.iter().flat_map(policy_paths)).collect()
}

fn client_tls(settings: &Settings) -> impl Iterator<Item = &super::ClientTls> {
    let destinations = settings.upstreams.values().flat_map(|u| u.destinations.values());
    (destinations.filter_map(Destination::web).map(|web| &web.tls))
        .chain(settings.store.iter().map(|store| &store.tls))
        .chain(settings.policy.authzen.iter().map(|own| &own.tls))
        .chain(settings.content.classifier.iter().map(|own| &own.tls))
        .chain(settings.approvals.webhook.iter().map(|own| &own.tls))
        .chain(settings.telemetry.iter().map(|own| &own.tls))
        .chain(settings.sinks.iter().map(|own| &own.tls))
}

impl OwnFiles {
    /// This blocks.
    pub(crate) fn of(settings: &Settings) -> Self {
        let mut named = own_files(settings);
        if let Some(at) = named.iter().position(|own| *own == settings.state_dir) {
            named.remove(at);
        }
        named.push(StateDir(settings).receipts());
        let authorities: Vec<_> = (client_tls(settings).flat_map(|tls| &tls.ca))
            .chain(settings.issuers.iter().flat_map(|issuer| &issuer.ca))
            .collect();
        let mut others: Vec<_> = settings.others.iter().flat_map(|own| spellings(own)).collect();
        others.dedup();
        let state = spellings(&settings.state_dir).collect();
        Self { state, others, ..Self::named(&named, &authorities) }
    }

    pub(super) fn of_policy(files: Option<&PolicyFiles>) -> Self {
        Self::named(&files.map(policy_paths).unwrap_or_default(), &[])
    }

    fn named(named: &[PathBuf], authorities: &[&PathBuf]) -> Self {
        let links = named.iter().chain(authorities.iter().copied()).flat_map(|own| links_to(own));
        Self {
            trusted: links.chain(authorities.iter().flat_map(|own| spellings(own))).collect(),
            whole: named.iter().flat_map(|own| spellings(own)).collect(),
            ..Self::default()
        }
    }

    /// For a config that is yet to be written, with all else beside it.
    pub(crate) fn at(config: &Path) -> Self {
        let beside = [BESIDE_CONFIG, "policies", "secrets"].map(|name| config.with_file_name(name));
        let whole = beside.iter().flat_map(|own| spellings(own)).chain(spellings(config)).collect();
        Self { whole, ..Self::default() }
    }

    /// Returns this gateway's paths, without those of other gateways.
    pub(super) fn paths(&self) -> impl Iterator<Item = &Path> {
        self.state.iter().chain(&self.whole).chain(&self.trusted).map(PathBuf::as_path)
    }

    /// Whether `path` is one of them.
    pub(crate) fn holds(&self, path: &Path) -> bool {
        self.around(path).is_some()
    }

    /// One that `path` is, lies in or lies above.
    pub(crate) fn overlap(&self, path: &Path) -> Option<&Path> {
        self.below(path).or_else(|| self.around(path))
    }

    /// One that `folder` is or lies above.
    pub(super) fn below(&self, folder: &Path) -> Option<&Path> {
        let all = self.state.iter().chain(&self.whole).chain(&self.others).map(PathBuf::as_path);
        let links = self.trusted.iter().map(PathBuf::as_path).filter(|own| *own != folder);
        all.chain(links).find(|own| own.starts_with(folder))
    }

    fn around(&self, path: &Path) -> Option<&Path> {
        let is_state = |state: &&PathBuf| {
            path == *state || (path.parent() == Some(state.as_path()) && !path.is_dir())
        };
        let whole = self.whole.iter().chain(&self.others).find(|own| path.starts_with(own));
        whole.or_else(|| self.state.iter().find(is_state)).map(PathBuf::as_path)
    }
}

/// Returns where the name is, and where it leads. Either may not exist yet.
pub(crate) fn spellings(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    where_named(path).into_iter().chain(path.canonicalize().ok())
}

fn where_named(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    let within =
        |folder: &Path| Some(folder.canonicalize().ok()?.join(path.strip_prefix(folder).ok()?));
    path.ancestors().skip(1).find_map(within).map(|named| crate::target::tidy(&named))
}

/// Each link that is followed on the way to `path`.
fn links_to(path: &Path) -> Vec<PathBuf> {
    let (mut links, mut ways) = (Vec::new(), vec![path.to_owned()]);
    while let Some(way) = ways.pop() {
        for link in way.ancestors().filter(|own| own.is_symlink()).filter_map(where_named) {
            if links.len() < MAX_LINKS_IN_A_ROW && !links.contains(&link) {
                ways.extend(link.read_link().ok().zip(link.parent()).map(|(to, at)| at.join(to)));
                links.push(link);
            }
        }
    }
    links
}

fn policy_paths(files: &PolicyFiles) -> Vec<PathBuf> {
    files.entities.iter().chain([&files.dir]).cloned().chain(links_in(&files.dir)).collect()
}

/// Returns the links that lead out of the folder `policies`. Hidden names are skipped, as they are
/// when policies are read.
fn links_in(policies: &Path) -> Vec<PathBuf> {
    let real = policies.canonicalize().unwrap_or_else(|_| policies.into());
    let walk = WalkDir::new(policies).min_depth(1).follow_links(true).sort_by_file_name();
    let visible = |name: &std::ffi::OsStr| !name.as_encoded_bytes().starts_with(b".");
    let entries = walk.into_iter().filter_entry(|entry| visible(entry.file_name()));
    let links = entries.take(MAX_POLICY_ENTRIES).flatten().filter(|entry| entry.path_is_symlink());
    let leads_out = |link: &PathBuf| link.canonicalize().is_ok_and(|end| !end.starts_with(&real));
    links.map(walkdir::DirEntry::into_path).filter(leads_out).collect()
}

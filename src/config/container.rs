//! The limit on memory that a container, a systemd unit or `ulimit` sets for this process.

use std::{fs, path::Path};

use rustix::process::{Resource, getrlimit};

/// Version 1 writes a number near 2^63 for no limit.
const NO_LIMIT: u64 = 1 << 60;

pub(super) fn memory_limit() -> Option<usize> {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = [Resource::Data, Resource::As].map(|resource| getrlimit(resource).current);
    own.into_iter()
        .chain([lowest(&groups, Path::new("/sys/fs/cgroup"))])
        .flatten()
        .min()?
        .try_into()
        .ok()
}

/// The limit of any group above the process's own applies to it too.
fn lowest(groups: &str, root: &Path) -> Option<u64> {
    let files = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (mount, file) = match controllers {
            "" => (root.to_owned(), "memory.max"),
            "memory" => (root.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let above = Path::new(group.trim_start_matches('/')).ancestors();
        Some(above.map(move |group| mount.join(group).join(file)))
    });
    let limits =
        files.flatten().filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok());
    limits.filter(|limit: &u64| *limit < NO_LIMIT).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_above_the_process_counts_in_either_version() {
        let root = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("pod/memory.max", "1000\n"),
            ("pod/own/memory.max", "max\n"),
            ("other/memory.max", "5\n"),
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/job/memory.limit_in_bytes", "2000\n"),
        ] {
            let file = root.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, limit).unwrap();
        }
        let limit = |groups| lowest(groups, root.path());
        assert_eq!(limit("0::/pod/own\n"), Some(1000));
        assert_eq!(limit("5:cpu:/other\n4:memory:/job\n0::/\n"), Some(2000));
        assert_eq!(limit("4:memory:/\n0::/\n"), None);
    }
}

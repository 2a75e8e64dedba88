//! The cap on the receipts, and how long it will last.

use std::{
    io,
    path::Path,
    time::{Duration, SystemTime},
};

use super::{closed::OnDisk, segment::Segment};
use crate::{clock, config::Receipts};

/// The default cap leaves a fifth of the room to others, up to this much.
const MAX_RESERVE_BYTES: u64 = 10 << 30;
/// This is the default cap on a file system that does not tell its size.
const FALLBACK_BYTES: u64 = 10 << 30;
const HOUR: f64 = 3600.0;
const DAY: f64 = 24.0 * HOUR;
/// A plain segment is expected to shrink by this much.
const SHRINKS_BY: u64 = 4;

#[derive(Clone, Copy, Default)]
pub(crate) struct Capacity {
    pub(crate) bytes: u64,
    pub(crate) max_bytes: u64,
    /// Until the receipts are nearly full, at the last day's rate or the last week's if that is higher.
    pub(crate) days_left: f64,
}

impl Capacity {
    /// `days_left` is this if it is longer, or if retention makes room fast enough.
    pub(crate) const MAX_DAYS: f64 = 3650.0;
    /// With fewer days left, operators are warned.
    pub(crate) const FEW_DAYS: f64 = 14.0;

    /// Looks at the files alone, so it needs no gateway.
    pub(crate) fn of(folder: &Path, settings: &Receipts) -> io::Result<Self> {
        let chains = if folder.exists() { Segment::list(folder)? } else { Default::default() };
        let since = chains.values().filter_map(|chain| chain.first()?.began()).min();
        let mut files = Vec::from_iter(chains.values().flatten().flat_map(OnDisk::of));
        files.sort_by_key(|file| file.written);
        Ok(Self::new(folder, settings, &files, since))
    }

    /// `files` are oldest first, and the first of them began at `since`.
    pub(super) fn new(
        folder: &Path,
        settings: &Receipts,
        files: &[OnDisk],
        since: Option<clock::UnixMs>,
    ) -> Self {
        let bytes = files.iter().map(|file| file.bytes).sum();
        let max_bytes = settings.max_size.unwrap_or_else(|| default_cap(bytes, free_bytes(folder)));
        let age = clock::now().saturating_sub(since.unwrap_or(u64::MAX)) as f64 / 1000.0;
        let room = nearly_full_at(max_bytes).saturating_sub(bytes) as f64;
        let seconds = seconds_left(files, age, room, settings.retention);
        Self { bytes, max_bytes, days_left: (seconds / DAY).min(Self::MAX_DAYS) }
    }

    pub(super) fn is_nearly_full(&self) -> bool {
        self.bytes > nearly_full_at(self.max_bytes)
    }
}

fn nearly_full_at(max_bytes: u64) -> u64 {
    max_bytes / 5 * 4
}

fn default_cap(bytes: u64, free_bytes: Option<u64>) -> u64 {
    let room = free_bytes.map(|free| free.saturating_add(bytes));
    room.map_or(FALLBACK_BYTES, |room| room - MAX_RESERVE_BYTES.min(room / 5))
}

fn free_bytes(folder: &Path) -> Option<u64> {
    let disk = folder.ancestors().find_map(|own| rustix::fs::statvfs(own).ok())?;
    (disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// `age` is the seconds since the first file began.
fn seconds_left(files: &[OnDisk], age: f64, mut room: f64, retention: Duration) -> f64 {
    if room == 0.0 {
        return 0.0;
    }
    let now = SystemTime::now();
    let age_of = |file: &OnDisk| now.duration_since(file.written).unwrap_or_default().as_secs_f64();
    let rate_in = |window: f64| {
        let (mut began, mut bytes) = (age, 0.0);
        for file in files {
            let (ended, shrink) = (age_of(file), if file.is_compressed { 1 } else { SHRINKS_BY });
            let within = ((window - ended) / (began - ended).max(1.0)).clamp(0.0, 1.0);
            (began, bytes) = (ended, bytes + within * (file.bytes / shrink) as f64);
        }
        // A few minutes say little about a day.
        bytes / age.clamp(HOUR, window)
    };
    let (rate, retention) = (rate_in(DAY).max(rate_in(7.0 * DAY)), retention.as_secs_f64());
    for file in files {
        if room < rate * (retention - age_of(file)) {
            return room / rate;
        }
        room += file.bytes as f64;
    }
    if room < rate * retention { room / rate } else { f64::INFINITY }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn the_default_cap_follows_the_disk_and_leaves_room_for_the_store() {
        for (used, free, cap) in [(0, 5, 4), (3, 2, 4), (5, 0, 4), (100, 900, 990)] {
            assert_eq!(default_cap(used * GIB, Some(free * GIB)), cap * GIB);
        }
    }

    #[test]
    fn the_days_left_follow_the_rate_and_what_retention_frees() {
        // Each case has the GiB of each of the last days, oldest first, and room for 30 more.
        let cases: [(&[u64], u64, f64); 5] = [
            (&[1; 10], 90, 30.0),
            (&[1, 1, 1, 1, 1, 1, 1, 1, 1, 6], 90, 5.0),
            (&[1; 10], 20, f64::INFINITY),
            (&[1, 1, 1, 1, 1, 1, 1, 1, 1, 5], 11, 7.0),
            (&[], 90, f64::INFINITY),
        ];
        for (days, retention, expected) in cases {
            let file = |(ago, size): (usize, &u64)| OnDisk {
                bytes: size * GIB,
                written: SystemTime::now() - Duration::from_secs_f64(ago as f64 * DAY),
                is_compressed: true,
            };
            let files = Vec::from_iter(days.iter().rev().enumerate().map(file).rev());
            let retention = Duration::from_secs(retention * DAY as u64);
            let left = seconds_left(&files, days.len() as f64 * DAY, 30.1 * GIB as f64, retention);
            assert_eq!((left / DAY).floor(), expected, "{days:?}");
        }
    }
}

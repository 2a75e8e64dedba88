//! `[receipts]`: how the record of decisions is written and kept.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use super::{
    form,
    value::{self, DAY},
};

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Receipts {
    /// When receipts are synced to disk.
    #[serde(deserialize_with = "value::word")]
    pub(crate) sync: Sync,
    /// How long receipts are kept.
    #[serde(deserialize_with = "value::duration")]
    #[schemars(with = "form::Time")]
    pub(crate) retention: Duration,
    /// How long the encrypted names and facts in receipts stay readable. The default is
    /// `retention`.
    #[serde(deserialize_with = "value::optional_duration")]
    #[schemars(with = "Option<form::Time>")]
    pub(crate) question_retention: Option<Duration>,
    /// The most disk space that receipts may take. By default, that is all the space that they have
    /// or that is free, less a fifth of it or 10 GiB, whichever is smaller.
    #[serde(deserialize_with = "some_size")]
    #[schemars(with = "Option<form::Size>")]
    pub(crate) max_size: Option<u64>,
    /// What happens at `max_size`.
    #[serde(deserialize_with = "value::word")]
    pub(crate) when_full: WhenFull,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Sync {
    /// Once a second. A power failure can lose the last second.
    Second,
    /// Before each side effect or disclosure goes ahead.
    Always,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum WhenFull {
    /// Refuse calls until there is room.
    Refuse,
    /// Delete the oldest receipts.
    DropOldest,
}

impl Default for Receipts {
    fn default() -> Self {
        Self {
            sync: Sync::Always,
            retention: 90 * DAY,
            question_retention: None,
            max_size: None,
            when_full: WhenFull::Refuse,
        }
    }
}

fn some_size<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    value::size(from).map(Some)
}

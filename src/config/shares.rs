//! `[limits.tenant]` and `[limits.principal]`: how much of one replica each may use.

use std::{num::NonZeroU32, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de::Error};

use super::{form, value};

const MOST: usize = 1_000_000;

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Share {
    /// The most requests per second, minute, hour or day. That many may arrive at once.
    #[schemars(with = "Option<form::Rate>")]
    pub(crate) rate: Option<Rate>,
    /// The most calls at once.
    #[serde(deserialize_with = "count")]
    #[schemars(with = "Option<form::Count<1_000_000>>")]
    pub(crate) concurrency: Option<usize>,
    /// The most live tasks that this replica watches.
    #[serde(deserialize_with = "count")]
    #[schemars(with = "Option<form::Count<1_000_000>>")]
    pub(crate) tasks: Option<usize>,
}

/// So many requests in so much time, which may all come at once.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Rate {
    pub(crate) count: NonZeroU32,
    pub(crate) per: Duration,
}

impl<'de> Deserialize<'de> for Rate {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let read = |text: String| {
            let (count, unit) = text.split_once('/')?;
            let seconds = match &*unit.trim().to_lowercase() {
                "s" | "sec" | "second" => 1,
                "m" | "min" | "minute" => 60,
                "h" | "hour" => 3600,
                "d" | "day" => 24 * 3600,
                _ => return None,
            };
            let count = count.trim().parse().ok().filter(|n: &NonZeroU32| n.get() as usize <= MOST);
            Some(Self { count: count?, per: Duration::from_secs(seconds) })
        };
        String::deserialize(from).ok().and_then(read).ok_or_else(|| {
            D::Error::custom(format!(
                r#"write 1 to {MOST} requests for each s, min, h or d, such as "100/s""#
            ))
        })
    }
}

pub(super) fn count<'de, D: Deserializer<'de>>(from: D) -> Result<Option<usize>, D::Error> {
    value::optional_count::<_, MOST>(from)
}

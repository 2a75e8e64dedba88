//! Who made a decision on a request or a withheld result, and when.
//!
//! This is a list of its own, because a replica of release 0.1.0 rewrites the other lists without
//! the fields that it does not know.

use std::{collections::HashMap, sync::Arc};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    clock::{self, UnixMs},
    lease::{ListItem, Lists, OPERATOR, StoreError, Table},
    secret::Digest,
};

/// Past this many for one principal, the oldest is dropped. Its receipt still has the same facts.
const MAX_KEPT: usize = 1024;

#[derive(Serialize, Deserialize)]
pub(crate) struct Attribution {
    pub(crate) by: Arc<str>,
    pub(crate) at: UnixMs,
    about: Uuid,
    /// A hash of what was decided, so that a decision that lost a race names nobody.
    decision: Digest,
    until: UnixMs,
}

/// The latest attribution of each decision.
#[derive(Default)]
pub(crate) struct Attributions(HashMap<(Uuid, Digest), Attribution>);

impl ListItem for Attribution {
    const TABLE: Table = Table::Attributions;

    fn kept_until(&self) -> UnixMs {
        self.until
    }
}

impl Attributions {
    /// Reads those in the same list as `id`, or all.
    pub(crate) async fn load(lists: &Lists, id: Option<Uuid>) -> Result<Self, StoreError> {
        let all: Vec<Attribution> = match id {
            Some(id) => lists.get(id).await?,
            None => lists.all().await?,
        };
        Ok(Self(all.into_iter().map(|own| ((own.about, own.decision), own)).collect()))
    }

    /// Names the operator who acts. This comes before the decision, so that no crash leaves one
    /// without its operator.
    pub(crate) async fn record(
        lists: &Lists,
        about: Uuid,
        decision: Digest,
        until: UnixMs,
    ) -> Result<(), StoreError> {
        let (Ok(by), at) = (OPERATOR.try_get(), clock::now()) else { return Ok(()) };
        let add = |list: &mut Vec<Attribution>| {
            list.push(Attribution { by: by.clone(), at, about, decision, until });
            list.drain(..list.len().saturating_sub(MAX_KEPT));
        };
        lists.update(about, add).await
    }

    pub(crate) fn of(&self, about: Uuid, decision: Option<Digest>) -> Option<&Attribution> {
        self.0.get(&(about, decision?))
    }
}

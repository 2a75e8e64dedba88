//! Requests for a person's approval, and the grants that they become.

use std::{sync::Arc, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::{
    clock::{self, UnixMs},
    lease::{
        Attributions, Effect, Event, Happening, Identity, ListItem, Lists, Receipts, Room, Store,
        StoreError, Table, Target, revocation::revocations::Revocations,
    },
    secret::Digest,
};

pub(crate) const MAX_USES: u8 = 3;
pub(crate) const MAX_GRANT_TIME: Duration = Duration::from_secs(3600);

/// How long one that is over stays on record, and how many of one principal's do.
const AFTERLIFE: Duration = Duration::from_secs(24 * 3600);
const MAX_OVER: usize = 200;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Request {
    pub(crate) id: Uuid,
    /// The hash of the canonical request, which covers its owner, and of any answers that came with
    /// it.
    pub(crate) hash: Digest,
    pub(crate) caller: Identity,
    pub(crate) upstream: Arc<str>,
    pub(crate) target: Target,
    pub(crate) effect: Effect,
    /// It goes when the request is over.
    pub(crate) view: Option<View>,
    /// The revocation log's number when it was made.
    pub(crate) since: u64,
    pub(crate) created_at: UnixMs,
    /// When the request expires or, once it is approved, when its grant does.
    pub(crate) expires_at: UnixMs,
    pub(crate) status: RequestStatus,
    pub(crate) uses_left: u8,
    pub(crate) reason: Option<String>,
}

/// What the operator sees of the arguments.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ArgumentsView")]
pub(crate) struct View {
    /// The arguments as JSON text, since a parser could round a number that is being approved.
    pub(crate) arguments: String,
    /// The call's other `params`, as the JSON text of an object.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) other_params: Option<String>,
    /// The size of the arguments as they were sent.
    pub(crate) bytes: usize,
    /// Whether part of the arguments is missing. Only a request that release 0.1.0 stored can be cut.
    pub(crate) cut: bool,
    /// Whether a secret was taken out of this view.
    pub(crate) redacted: bool,
    /// For a call that publishes, the classes of the resources that its owner has recently read.
    pub(crate) recently_read: Vec<String>,
}

/// The status of a request for approval.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "ApprovalStatus")]
pub(crate) enum RequestStatus {
    Pending,
    Approved,
    Denied,
    Used,
    Expired,
    Revoked,
}

/// What asking came to.
pub(crate) enum Asked {
    /// One use of the grant is spent.
    Granted {
        id: Uuid,
        until: UnixMs,
        uses_left: u8,
    },
    Pending {
        id: Uuid,
        until: UnixMs,
    },
    Denied {
        id: Uuid,
    },
    TooMany,
}

pub(crate) enum Ruling {
    Approve { uses: u8, time: Duration },
    Deny,
}

impl ListItem for Request {
    const TABLE: Table = Table::Approvals;

    fn kept_until(&self) -> UnixMs {
        self.expires_at.saturating_add(clock::millis(AFTERLIFE))
    }

    fn gives_access(&self) -> bool {
        self.is_open()
    }

    /// A grant may have been spent since, and a request denied.
    fn assume_the_worst(&mut self, at: UnixMs) {
        match self.status {
            _ if self.created_at > at => {}
            RequestStatus::Approved => (self.status, self.uses_left) = (RequestStatus::Used, 0),
            RequestStatus::Pending => self.status = RequestStatus::Expired,
            _ => {}
        }
    }
}

impl Request {
    pub(crate) fn event(&self, what: Happening) -> Event {
        self.event_with(what, json!({}))
    }

    /// Its details name what was asked for, beside the members of `more`.
    pub(crate) fn event_with(&self, what: Happening, mut more: Value) -> Event {
        let (kind, name) = match &self.target {
            Target::Tool(name) => ("tool", Some(name)),
            Target::Prompt(name) => ("prompt", Some(name)),
            Target::Resource(uri) => ("resource", Some(uri)),
            Target::Upstream => ("tool", None),
        };
        more.as_object_mut().into_iter().for_each(|own| _ = own.insert(kind.into(), json!(name)));
        Event::new(what, self.id, Some(&self.upstream), self.caller.names()).with_details(more)
    }

    /// Whether an operator approved or denied it, whatever has become of it since.
    pub(crate) fn was_approved(&self) -> Option<bool> {
        self.reason.as_ref().map(|_| self.status != RequestStatus::Denied)
    }

    /// Stands for that ruling among the [`Attributions`].
    pub(crate) fn ruling(&self) -> Option<Digest> {
        Some(ruling_digest(self.was_approved()?, self.reason.as_ref()?))
    }

    fn is_open(&self) -> bool {
        matches!(self.status, RequestStatus::Pending | RequestStatus::Approved)
    }
}

/// Files requests for approval, takes rulings on them, and spends their grants.
pub(crate) struct Approvals {
    lists: Lists,
    store: Arc<dyn Store>,
    room: Arc<Room>,
    revocations: Arc<Revocations>,
    receipts: Arc<dyn Receipts>,
}

impl Approvals {
    pub(in crate::lease) fn new(
        lists: Lists,
        store: Arc<dyn Store>,
        room: Arc<Room>,
        revocations: Arc<Revocations>,
        receipts: Arc<dyn Receipts>,
    ) -> Self {
        Self { lists, store, room, revocations, receipts }
    }

    /// Spends a grant for the same canonical request, or joins its pending request, or files `new`.
    /// It comes after a fresh decision, so the log is current.
    pub(crate) async fn ask(&self, new: &Request, max_pending: usize) -> Result<Asked, StoreError> {
        let holder = self.room.holder(&new.caller);
        let has_room = self.room.admits(holder).await?;
        let ask = |list: &mut Vec<Request>| {
            self.age(list);
            let stands = |own: &&mut Request| {
                own.is_open()
                    || (own.status == RequestStatus::Denied && own.expires_at > clock::now())
            };
            let Some(own) = list.iter_mut().filter(|own| own.hash == new.hash).find(stands) else {
                if !has_room || list.iter().filter(|own| own.is_open()).count() >= max_pending {
                    return Asked::TooMany;
                }
                list.push(new.clone());
                return Asked::Pending { id: new.id, until: new.expires_at };
            };
            let (id, until) = (own.id, own.expires_at);
            match own.status {
                RequestStatus::Approved => {
                    own.uses_left = own.uses_left.saturating_sub(1);
                    own.status = if own.uses_left == 0 { RequestStatus::Used } else { own.status };
                    Asked::Granted { id, until, uses_left: own.uses_left }
                }
                RequestStatus::Pending => Asked::Pending { id, until },
                _ => Asked::Denied { id },
            }
        };
        let asked = self.lists.update(new.id, ask).await?;
        match asked {
            Asked::Granted { id, uses_left, .. } => {
                let used =
                    new.event_with(Happening::ApprovalUsed, json!({ "uses_left": uses_left }));
                _ = self.receipts.note(Event { about: id, ..used })
            }
            Asked::Pending { id, .. } if id == new.id => {
                // Encryption adds a third.
                let bytes = serde_json::to_vec(new).map_or(0, |json| json.len() / 3 * 4);
                self.room.charge(holder, id.as_bytes(), bytes, new.kept_until());
                _ = self.receipts.note(new.event(Happening::ApprovalRequested))
            }
            _ => {}
        }
        Ok(asked)
    }

    /// Returns the request as it now stands, and whether it was still pending. `None` if unknown.
    pub(crate) async fn rule_on(
        &self,
        request: &Request,
        ruling: &Ruling,
        reason: &str,
    ) -> Result<Option<(Request, bool)>, StoreError> {
        let id = request.id;
        if request.status == RequestStatus::Pending {
            let digest = ruling_digest(matches!(ruling, Ruling::Approve { .. }), reason);
            let until = request.kept_until().saturating_add(clock::millis(MAX_GRANT_TIME));
            Attributions::record(&self.lists, id, digest, until).await?;
        }
        self.revocations.catch_up().await?;
        let rule = |list: &mut Vec<Request>| {
            self.age(list);
            let own = list.iter_mut().find(|own| own.id == id)?;
            let in_time = own.status == RequestStatus::Pending;
            if in_time {
                own.reason = Some(reason.into());
                match *ruling {
                    Ruling::Approve { uses, time } => {
                        (own.status, own.uses_left) = (RequestStatus::Approved, uses.min(MAX_USES));
                        own.expires_at = clock::after(time.min(MAX_GRANT_TIME));
                    }
                    Ruling::Deny => (own.status, own.view) = (RequestStatus::Denied, None),
                }
            }
            Some((own.clone(), in_time))
        };
        let note = |ruled: &Option<(Request, bool)>| {
            let Some((request, in_time)) = ruled else { return };
            let what = match ruling {
                _ if !in_time => Happening::ApprovalTooLate,
                // An approval is put on record before it is given.
                Ruling::Approve { .. } => return,
                Ruling::Deny => Happening::ApprovalDenied,
            };
            self.receipts
                .note(Event { reason: in_time.then(|| reason.into()), ..request.event(what) });
        };
        self.lists.update_and(id, rule, note).await
    }

    /// Returns the requests as they now stand: those in the same list as `id`, or all.
    pub(crate) async fn list(&self, id: Option<Uuid>) -> Result<Vec<Request>, StoreError> {
        let mut list = match id {
            Some(id) => self.lists.get(id).await?,
            None => self.lists.all().await?,
        };
        list.iter_mut().for_each(|own| self.settle(own));
        Ok(list)
    }

    /// Whether the round of the execution `id`, which can be continued `until` then, is unanswered.
    /// It no longer is.
    pub(crate) async fn take_round(&self, id: Uuid, until: UnixMs) -> Result<bool, StoreError> {
        // Longer than that, since another replica's clock may be behind.
        let until = until.saturating_add(clock::millis(MAX_GRANT_TIME));
        let taken =
            self.store.swap(Table::Rounds, &id.to_string(), None, "taken".into(), until).await?;
        self.revocations.replicated().await.map(|()| taken)
    }

    fn age(&self, list: &mut Vec<Request>) {
        list.iter_mut().for_each(|own| self.settle(own));
        let extra = list.iter().filter(|own| !own.is_open()).count().saturating_sub(MAX_OVER);
        list.extract_if(.., |own| !own.is_open()).take(extra).for_each(drop);
    }

    fn settle(&self, own: &mut Request) {
        // Nobody approves what they cannot see. Its caller's repeat makes a whole request.
        let is_partial = own.view.as_ref().is_some_and(|view| view.cut);
        if own.is_open() && self.revocations.hit_since(&own.caller, own.since) {
            own.status = RequestStatus::Revoked;
        } else if own.is_open() && (own.expires_at <= clock::now() || is_partial) {
            own.status = RequestStatus::Expired;
        }
        if !own.is_open() {
            own.view = None;
        }
    }
}

fn ruling_digest(is_approved: bool, reason: &str) -> Digest {
    Digest::unkeyed(&serde_json::json!([is_approved, reason]))
}

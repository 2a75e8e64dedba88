//! Putting each change of the policy or the config on record.
//!
//! A file beside the receipts holds what was last recorded, so that a start finds what was edited
//! while the gateway was stopped. It is written after the event, so a crash can only repeat one.

use std::{collections::VecDeque, fs, path::PathBuf, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::{sync::Notify, task::spawn_blocking, time::sleep};

use crate::{
    clock::{self, UnixMs},
    config::{SettingValues, Settings},
    gateway::Core,
    lease::{Authority, Event, Happening},
    policy::{Edit, Engine, Loaded, PolicyTexts},
    state::{self, StateDir},
};

/// Changes wait while receipts cannot be written. Past this many the oldest goes, and what it
/// changed is told with the next one.
const MAX_WAITING: usize = 32;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// It names the version of the file's format.
const CONTEXT: &[u8] = b"in force 1";

pub(super) struct Changes {
    authority: Arc<Authority>,
    file: PathBuf,
    waiting: Mutex<VecDeque<Arc<Change>>>,
    has_news: Notify,
    /// Held while changes are recorded, so that each is compared with the one before it.
    recording: tokio::sync::Mutex<()>,
}

/// How a change reached the gateway.
#[derive(Clone)]
pub(super) enum Via {
    Start,
    Edit,
    /// It has the name of the operator who asked for it. A signal has none.
    Reload(Option<Arc<str>>),
}

struct Change {
    what: What,
    via: Via,
    at: UnixMs,
}

enum What {
    Policy(Loaded),
    Config(SettingValues),
    Refused(Happening, String),
}

/// What the last events told. The names of its fields are a stored format.
#[derive(Default, Deserialize)]
struct Recorded {
    policy: Option<PolicyTexts>,
    config: Option<SettingValues>,
}

/// A [`Recorded`] as it is written.
#[derive(Serialize)]
struct InForce<'a> {
    policy: Option<&'a PolicyTexts>,
    config: Option<&'a SettingValues>,
}

impl Changes {
    /// Records what differs from the last run, and follows the edits of `policy`.
    pub(super) async fn at_start(core: &Core, policy: &Engine) -> Arc<Self> {
        let changes = Arc::new(Self {
            authority: core.authority.clone(),
            file: StateDir(&core.settings).receipts().join("in-force"),
            waiting: Mutex::default(),
            has_news: Notify::new(),
            recording: Default::default(),
        });
        changes.config(&core.settings, Via::Start);
        // These hold the authority, which holds the engine.
        let follower = Arc::downgrade(&changes);
        policy.watch(
            |loaded| changes.policy(Edit::Taken(loaded), Via::Start),
            move |edit| _ = follower.upgrade().map(|own| own.policy(edit, Via::Edit)),
        );
        changes.record_waiting().await;
        changes
    }

    pub(super) fn policy(&self, edit: Edit, via: Via) {
        match edit {
            Edit::Taken(loaded) => self.push(What::Policy(loaded), via),
            Edit::Refused(why) => self.push(What::Refused(Happening::PolicyRefused, why), via),
        }
    }

    pub(super) fn config(&self, settings: &Settings, via: Via) {
        self.push(What::Config(SettingValues::of(settings, &self.authority.secret)), via);
    }

    pub(super) fn config_refused(&self, why: String, via: Via) {
        self.push(What::Refused(Happening::ConfigRefused, why), via);
    }

    /// Records changes as they come. Never returns.
    pub(super) async fn follow(self: Arc<Self>) {
        loop {
            if self.record_waiting().await {
                self.has_news.notified().await;
            } else {
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    /// Returns whether all are on record.
    pub(super) async fn record_waiting(self: &Arc<Self>) -> bool {
        let _turn = self.recording.lock().await;
        let first = || self.waiting.lock().front().cloned();
        while let Some(change) = first() {
            if self.record(change.clone()).await.is_none() {
                return false;
            }
            self.waiting.lock().retain(|other| !Arc::ptr_eq(other, &change));
        }
        true
    }

    fn push(&self, what: What, via: Via) {
        let mut waiting = self.waiting.lock();
        if waiting.len() == MAX_WAITING {
            waiting.pop_front();
        }
        waiting.push_back(Change { what, via, at: clock::now() }.into());
        self.has_news.notify_one();
    }

    async fn record(self: &Arc<Self>, change: Arc<Change>) -> Option<()> {
        let (this, file) = (self.clone(), self.file.clone());
        let Some((event, text)) = spawn_blocking(move || this.compare(&change)).await.ok()? else {
            return Some(());
        };
        self.authority.record(event).await.ok()?;
        if let Some(text) = text
            && let Err(error) =
                spawn_blocking(move || state::write_private(&file, &text)).await.ok()?
        {
            let file = self.file.display();
            tracing::warn!("{file}: {error}; the next change's event will repeat this change");
        }
        Some(())
    }

    /// Returns the event and the file's next text, or `None` if nothing has changed.
    fn compare(&self, change: &Change) -> Option<(Event, Option<String>)> {
        let cipher = &self.authority.secret.cipher;
        let text = fs::read_to_string(&self.file).unwrap_or_default();
        let recorded: Recorded = cipher.decrypt(CONTEXT, &text).unwrap_or_default();
        let (policy, config) = (recorded.policy.as_ref(), recorded.config.as_ref());
        let next = |in_force: InForce<'_>| cipher.encrypt(CONTEXT, &in_force).ok();
        match &change.what {
            What::Policy(loaded) => {
                let texts = loaded.texts();
                let difference = json!(texts.difference_from(policy)?);
                let text = next(InForce { policy: Some(&texts), config });
                Some((change.event(Happening::PolicyChanged, difference), text))
            }
            What::Config(values) => {
                let settings = Some(values.changes_from(config)).filter(|own| !own.is_empty())?;
                let first = config.is_none().then_some(true);
                let details = json!({ "first": first, "settings_count": settings.len(), "settings": settings });
                let text = next(InForce { policy, config: Some(values) });
                Some((change.event(Happening::ConfigChanged, details), text))
            }
            What::Refused(what, why) => {
                Some((change.event(*what, json!({ "problem": why })), None))
            }
        }
    }
}

impl Change {
    fn event(&self, what: Happening, mut details: Value) -> Event {
        let (via, operator) = match &self.via {
            Via::Start => ("start", None),
            Via::Edit => ("edit", None),
            Via::Reload(operator) => ("reload", operator.clone()),
        };
        let event = Event::new(what, clock::new_id(), None, std::iter::empty());
        let is_late = event.time > self.at + clock::millis(RETRY_PAUSE);
        if let Some(details) = details.as_object_mut() {
            details.insert("via".into(), via.into());
            details.insert("at".into(), json!(is_late.then(|| clock::rfc3339(self.at))));
        }
        Event { operator, ..event.with_details(details) }
    }
}

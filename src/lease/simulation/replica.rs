//! One simulated gateway. Each operation takes the steps that `enforce` and `gateway` take.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{task::JoinSet, time::sleep};
use uuid::Uuid;

use super::{
    model::{Fact, LEASE},
    world::{Link, World},
};
use crate::{
    clock,
    lease::{
        About, Access, Ask, Authority, Bind, CanonicalRequest, Cause, Checkpoint, Effect,
        Execution, Holder, Identity, Impact, Observed, Origin, Parts, Signal, Status, Subject,
        Target, Task, TaskRecord, WorkerAction,
    },
    secret::Secret,
};

const DAY: Duration = Duration::from_secs(24 * 3600);

/// The ids that clients know, each with its user.
type Handles = Arc<Mutex<Vec<(usize, Uuid)>>>;

pub(super) struct Replica {
    pub(super) node: Arc<Node>,
    running: JoinSet<()>,
}

pub(super) struct Node {
    pub(super) link: Arc<Link>,
    pub(super) skew: Arc<Mutex<u64>>,
    authority: Authority,
    world: Arc<World>,
    handles: Handles,
}

impl Replica {
    pub(super) async fn start(world: &Arc<World>, handles: &Handles, number: usize) -> Self {
        Self::on(world.clone(), handles.clone(), Link::new(world, number.to_string())).await
    }

    /// All that it runs ends where it is, and its memory is lost.
    pub(super) async fn crash(&mut self) {
        self.running.shutdown().await;
        let Node { world, handles, link, .. } = &*self.node;
        *self = Self::on(world.clone(), handles.clone(), link.clone()).await;
    }

    pub(super) fn spawn(&mut self, work: impl Future<Output = ()> + Send + 'static) {
        let (began, skew) = (self.node.world.began, self.node.skew.clone());
        let now = move || 1_800_000_000_000 + clock::millis(began.elapsed()) + *skew.lock();
        self.running.spawn(clock::SIMULATED.scope(Arc::new(now), work));
    }

    async fn on(world: Arc<World>, handles: Handles, link: Arc<Link>) -> Self {
        let parts = Parts {
            secret: Arc::new(Secret::new("secret").unwrap()),
            store: link.clone(),
            policy: world.clone(),
            engine: None,
            receipts: world.clone(),
            bind: Bind { session: false, connection: false },
            lease: LEASE,
            retry_budget: Duration::from_secs(2),
            max_unattended: DAY,
            max_task_ttl: DAY,
            max_tasks: 1000,
        };
        let authority = Authority::new(parts).await.unwrap();
        let node = Arc::new(Node { link, skew: Arc::default(), authority, world, handles });
        let mut replica = Self { node: node.clone(), running: JoinSet::new() };
        replica.spawn(async move {
            let sweep = async {
                loop {
                    _ = node.authority.revocations.save().await;
                    sleep(Duration::from_millis(500)).await;
                }
            };
            futures_util::future::join(node.authority.revocations.follow(), sweep).await;
        });
        replica
    }
}

impl Node {
    pub(super) fn some_task(&self, user: usize) -> Option<Uuid> {
        let own: Vec<_> = self.handles.lock().iter().filter(|h| h.0 == user).map(|h| h.1).collect();
        own.get(self.world.below(own.len().max(1))).copied()
    }

    /// A wait for a result reads its task long before it discloses.
    pub(super) async fn decide(
        &self,
        user: usize,
        checkpoint: Checkpoint,
        id: Option<Uuid>,
    ) -> bool {
        let task = self.task(id).await;
        if task.is_some() {
            sleep(Duration::from_millis(self.world.below(3000) as u64)).await;
        }
        let (execution, began) = (self.execution(user), self.world.now());
        let allowed = self
            .authority
            .decide(Ask::call(&execution, checkpoint).on(task.as_ref()))
            .await
            .is_ok();
        let (task, fresh) = (task.map(|task| task.id), checkpoint != Checkpoint::ProtectedRead);
        allowed.then(|| self.world.note(Fact::Allowed { user, task, fresh, began })).is_some()
    }

    pub(super) async fn start_task(&self, user: usize) {
        let execution = self.execution(user);
        let record = TaskRecord {
            owner: execution.caller().owner,
            caller: execution.caller().identity.clone(),
            access: execution.request.question.access.clone(),
            work: Default::default(),
            sealed_copy: false,
            changed: Default::default(),
            permit: true,
            request: None,
            policy: None,
            basis: Default::default(),
            lease_issued_at: 0,
            lease_valid_until: 0,
            origin: Origin::default(),
            route: Default::default(),
            replica: None,
            server_id: execution.id.to_string(),
            pin: None,
            created_at: clock::now(),
            poll_ms: None,
        };
        if self
            .authority
            .tasks
            .insert(execution.id, record, &seen(Status::Working), None)
            .await
            .is_ok()
        {
            self.handles.lock().push((user, execution.id));
        }
    }

    /// A plain call with a permit, which its owner cancels after a while.
    pub(super) async fn call_and_cancel(&self, user: usize) -> Option<()> {
        let call = self.authority.executions.register(self.execution(user));
        self.authority.permits.open(&call).await.ok()?;
        self.handles.lock().push((user, call.id));
        sleep(Duration::from_millis(self.world.below(4000) as u64)).await;
        let cancel = Some((Cause::Owner, clock::after(DAY)));
        self.authority.permits.close(&call, cancel).await.ok()?;
        self.world.note(Fact::Cancelled(call.id));
        Some(())
    }

    /// A worker's record is read long before it is decided on. The model counts from the decision.
    pub(super) async fn commit(&self, user: usize, id: Option<Uuid>) -> Option<()> {
        let worker =
            Holder::find(&self.authority, id?).await.ok()??.into_worker(&self.authority, id?);
        sleep(Duration::from_millis(self.world.below(3000) as u64)).await;
        let (action, began) = (
            WorkerAction::Commit { action: Effect::Read, resources: Vec::new() },
            self.world.now(),
        );
        worker.decide(&self.authority, action).await.ok()?.permitted.fencing_number.unwrap();
        self.world.note(Fact::Allowed { user, task: id, fresh: true, began });
        self.world.note(Fact::Committed);
        Some(())
    }

    pub(super) async fn cancel(&self, id: Option<Uuid>) -> Option<()> {
        let mut task = self.task(id).await?;
        self.authority.tasks.cancel(&mut task, Cause::Owner).await.ok()?;
        task.is_cancelled().then(|| self.world.note(Fact::Cancelled(task.id)))
    }

    pub(super) async fn hear_of_cancel(&self, id: Option<Uuid>) -> Option<()> {
        let mut task = self.task(id).await?;
        self.authority.tasks.observe(&mut task, &seen(Status::Cancelled)).await.ok()?;
        self.world.has_raised(task.id).then(|| self.world.note(Fact::EpochRaised(task.id)))
    }

    pub(super) async fn revoke(&self, user: usize) {
        let revocations = &self.authority.revocations;
        let id = revocations.block(subject(user), false, None).id;
        if revocations.save().await.is_ok() && revocations.replicated().await.is_ok() {
            self.world.note(Fact::Revoked { user, id });
        }
    }

    pub(super) async fn lift(&self) {
        let in_force = self.authority.revocations.in_force();
        // Not by id, which has random bits.
        let oldest =
            in_force.iter().min_by_key(|own| (own.created_at, own.subject.principal.clone()));
        if let Some(revocation) = oldest {
            self.world.note(Fact::LiftBegan(revocation.id));
            _ = self.authority.revocations.lift(revocation.id).await;
        }
    }

    pub(super) async fn invalidate(&self, user: usize) {
        let (start, revocations) = (self.world.now().0, &self.authority.revocations);
        let signal = Signal {
            id: clock::new_id(),
            impact: Impact::Recheck,
            about: About { subject: subject(user), members: Vec::new() },
            at: clock::now(),
            until: Some(clock::after(Duration::from_secs(600))),
            resource: None,
            min_revision: None,
        };
        let saved =
            revocations.hear(&signal).is_ok() && revocations.save_signal(&signal).await.is_ok();
        let restored = self.world.history.lock()[start..]
            .iter()
            .any(|(_, fact)| *fact == Fact::Restored(user));
        if saved && !restored && self.world.withdrawn.lock().contains(&user) {
            self.world.note(Fact::Invalidated(user));
        }
    }

    async fn task(&self, id: Option<Uuid>) -> Option<Task> {
        self.authority.tasks.get(id?).await.ok()?
    }

    fn execution(&self, user: usize) -> Execution {
        let identity =
            Identity { issuer: "idp".into(), principal: user.to_string(), ..Identity::default() };
        let access = Access::read(&"docs".into(), Target::Tool("report".into()));
        let question = self.authority.question(&self.authority.caller(identity), access);
        let request = CanonicalRequest::plain("tools/call", question);
        Execution::new(request, Origin::default(), self.authority.revocations.number())
    }
}

fn subject(user: usize) -> Subject {
    Subject { principal: Some(user.to_string()), ..Subject::default() }
}

fn seen(status: Status) -> Observed {
    Observed { created_at: None, status, ttl: None, poll_ms: None }
}

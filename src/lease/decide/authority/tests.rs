mod gate;

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};

use async_trait::async_trait;
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout_at},
};

use self::gate::Gate;
use super::*;
use crate::{
    clock::UnixMs,
    lease::{
        CanonicalRequest, Cause, Change, Confirmation, Observed, Origin, PolicyRevision, Request,
        RequestStatus, Status, Stop, StoredTask, Subject, Table, Target, TaskRecord, TaskState,
        Unwritten, View,
    },
    secret::Digest,
    store::Embedded,
};

use Checkpoint::{Disclosure, ProtectedRead, SideEffect};
use Verdict::{Allow, Cancel, Deny, Quarantine, Retry};

const CHECKPOINTS: [Checkpoint; 3] = [ProtectedRead, SideEffect, Disclosure];
/// Longer than any test.
const LONG: Duration = Duration::from_secs(600);
const SHORT: Duration = Duration::from_millis(200);

#[tokio::test]
async fn a_lease_answers_one_question_and_every_call_leaves_a_receipt() {
    let gate = Gate::new(LONG, LONG).await;
    let first = gate.execution(ann());
    assert_eq!(gate.decide(Ask::call(&first, ProtectedRead)).await, Allow);
    gate.world.answer(Answer::Deny);
    assert_eq!(gate.call(ann(), ProtectedRead).await, Allow);
    assert_eq!(gate.decide(Ask::message(&first)).await, Allow);
    let leased: Vec<_> = gate.world.receipts.lock().iter().map(|(facts, _)| facts.leased).collect();
    assert_eq!((gate.world.asked(), leased), (1, vec![false, true]));

    let other = || Some("other".to_owned());
    for changed in [
        Identity { issuer: "other".into(), ..ann() },
        Identity { principal: "other".into(), ..ann() },
        Identity { tenant: other(), ..ann() },
        Identity { agent: other(), ..ann() },
        Identity { purpose: other(), ..ann() },
        Identity { session: other(), ..ann() },
        Identity { groups: vec!["other".into()], ..ann() },
        Identity { scopes: vec!["other".into()], ..ann() },
    ] {
        assert_eq!(gate.call(changed.clone(), ProtectedRead).await, Deny, "{changed:?}");
    }
    for changed in [
        Access { upstream: "other".into(), ..report() },
        Access { target: Target::Prompt("report".into()), ..report() },
        Access { links: vec!["other".into()], ..report() },
    ] {
        let question = gate.authority.question(first.caller(), changed);
        assert_eq!(gate.decide(Ask::message(&first).about(&question)).await, Deny);
    }
}

#[tokio::test]
async fn a_lease_in_constant_use_ends_at_its_time_or_the_credentials() {
    for (length, credential) in [(SHORT, LONG), (LONG, SHORT)] {
        let gate = Gate::new(length, LONG).await;
        let (began, expires_at) = (Instant::now(), Some(clock::after(credential)));
        let execution = gate.execution(Identity { expires_at, ..ann() });
        assert_eq!(gate.decide(Ask::message(&execution)).await, Allow);
        gate.world.answer(Answer::Deny);
        while gate.decide(Ask::message(&execution)).await == Allow {
            assert!(began.elapsed() < Duration::from_secs(30), "the lease never ended");
            sleep(Duration::from_millis(5)).await;
        }
        // The wall clock is read in whole milliseconds.
        assert!(began.elapsed() >= SHORT - Duration::from_millis(2));
        gate.world.answer(Answer::Allow);
        assert_eq!(gate.decide(Ask::message(&execution)).await, Allow, "a call in flight goes on");
    }
}

#[tokio::test]
async fn a_revocation_ends_only_the_leases_and_calls_of_its_subject() {
    let gate = Gate::new(LONG, LONG).await;
    let (running, revocations) = (gate.execution(ann()), &gate.authority.revocations);
    assert_eq!(gate.decide(Ask::message(&running)).await, Allow);
    revocations.block(principal("bob"), false, None);
    revocations.save().await.unwrap();
    assert_eq!((gate.decide(Ask::message(&running)).await, gate.world.asked()), (Allow, 1));

    let revocation = revocations.block(principal("ann"), false, None);
    assert_eq!(gate.call(ann(), ProtectedRead).await, Deny, "in force before it is stored");
    assert_eq!(gate.decide(Ask::message(&running).result(true)).await, Quarantine);
    revocations.lift(revocation.id).await.unwrap();
    assert_eq!(gate.decide(Ask::message(&running)).await, Cancel);
    assert_eq!((gate.call(ann(), ProtectedRead).await, gate.world.asked()), (Allow, 2));
}

#[tokio::test]
async fn a_reload_ends_every_lease() {
    let gate = Gate::new(LONG, LONG).await;
    assert_eq!(gate.call(ann(), ProtectedRead).await, Allow);
    gate.world.answer(Answer::Deny);
    assert_eq!(gate.call(ann(), ProtectedRead).await, Allow);
    gate.world.generation.fetch_add(1, SeqCst);
    assert_eq!(gate.call(ann(), ProtectedRead).await, Deny);
}

#[tokio::test]
async fn a_decision_that_began_before_an_invalidation_does_not_outlive_it() {
    for (meanwhile, expected) in [
        ("nothing", Allow),
        ("reload", Deny),
        ("revoke", Deny),
        ("revoke on another gateway", Deny),
        ("revoke and lift", Cancel),
    ] {
        let gate = Gate::new(LONG, LONG).await;
        let (other, execution) = (gate.world.authority(LONG, LONG).await, gate.execution(ann()));
        let invalidate = gate.world.thinking.during(async {
            gate.world.answer(Answer::Deny);
            let revocations = &gate.authority.revocations;
            match meanwhile {
                "reload" => _ = gate.world.generation.fetch_add(1, SeqCst),
                "revoke" => _ = revocations.block(principal("ann"), false, None),
                "revoke on another gateway" => {
                    other.revocations.block(principal("ann"), false, None);
                    other.revocations.save().await.unwrap();
                }
                "revoke and lift" => {
                    revocations
                        .lift(revocations.block(principal("ann"), false, None).id)
                        .await
                        .unwrap();
                }
                _ => {}
            }
        });
        let (verdict, ()) = tokio::join!(gate.decide(Ask::message(&execution)), invalidate);
        assert_eq!(verdict, expected, "{meanwhile}");
        let leased = gate.authority.lease(&execution.request.question).is_some();
        assert_eq!(leased, expected == Allow, "{meanwhile}");
    }
}

#[tokio::test]
async fn a_task_outlives_a_lifted_revocation_but_the_lease_that_raced_it_does_not() {
    for revoke in [false, true] {
        let gate = Gate::new(LONG, LONG).await;
        let (execution, revocations) = (gate.execution(ann()), &gate.authority.revocations);
        let task = gate.task(&execution, clock::now()).await;
        let name = if revoke { "ann" } else { "bob" };
        let race = gate.world.thinking.during(async {
            revocations.lift(revocations.block(principal(name), false, None).id).await.unwrap();
        });
        let decision = gate.decide(Ask::message(&execution).on(Some(&task)));
        assert_eq!(tokio::join!(decision, race).0, Allow);
        assert_eq!(gate.authority.lease(&execution.request.question).is_none(), revoke);
    }
}

#[tokio::test]
async fn what_is_acknowledged_while_the_receipt_is_written_still_blocks() {
    let cases = [("nothing", Allow), ("revoke", Deny), ("cancel", Cancel)];
    let waits = [(SideEffect, 1), (ProtectedRead, LAGGING_BYTES)];
    for ((meanwhile, expected), (checkpoint, bytes)) in
        cases.into_iter().flat_map(|case| waits.map(|wait| (case, wait)))
    {
        let gate = Gate::new(LONG, LONG).await;
        let execution = gate.execution(ann());
        let access = Access { links: vec!["x".repeat(bytes)], ..report() };
        let question = gate.authority.question(execution.caller(), access);
        let race = gate.world.writing.during(async {
            match meanwhile {
                "revoke" => _ = gate.authority.revocations.block(principal("ann"), false, None),
                "cancel" => _ = execution.stop(Stop::Cancelled(Cause::Owner)),
                _ => {}
            }
        });
        let (verdict, ()) =
            tokio::join!(gate.decide(Ask::call(&execution, checkpoint).about(&question)), race);
        let last = gate.world.receipts.lock().last().unwrap().0;
        assert_eq!((verdict, last.verdict()), (expected, expected), "{meanwhile}");
    }
}

#[tokio::test]
async fn an_old_decision_holds_only_under_a_lease() {
    let gate = Gate::new(LONG, LONG).await;
    let (execution, mut proofs) = (gate.execution(ann()), Vec::new());
    for checkpoint in CHECKPOINTS {
        let decided = gate.authority.decide(Ask::call(&execution, checkpoint)).await;
        proofs.push(decided.ok().unwrap().proof);
    }
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(2)).await;
    let holds = proofs.iter().map(|proof| gate.authority.still_holds(&execution, proof));
    assert_eq!(Vec::from_iter(holds), [true, false, false]);
}

#[tokio::test]
async fn a_stored_request_that_shows_only_part_of_its_call_is_over() {
    for (cut, expected) in [(false, RequestStatus::Pending), (true, RequestStatus::Expired)] {
        let gate = Gate::new(LONG, LONG).await;
        let id = gate.authority.lists.new_id(&ann());
        let view = View {
            arguments: "{}".into(),
            other_params: None,
            bytes: 2,
            cut,
            redacted: false,
            recently_read: Vec::new(),
        };
        let Access { upstream, target, effect, .. } = report();
        let request = Request {
            id,
            hash: Digest([1; 16]),
            caller: ann(),
            upstream,
            target,
            effect,
            view: Some(view),
            since: 0,
            created_at: clock::now(),
            expires_at: clock::after(LONG),
            status: RequestStatus::Pending,
            uses_left: 0,
            reason: None,
        };
        gate.authority.approvals.ask(&request, 9).await.unwrap();
        assert_eq!(gate.authority.approvals.list(Some(id)).await.unwrap()[0].status, expected);
    }
}

#[tokio::test]
async fn side_effects_disclosures_and_fresh_tools_never_use_a_lease() {
    for (checkpoint, fresh, expected) in [
        (ProtectedRead, false, Allow),
        (ProtectedRead, true, Deny),
        (SideEffect, false, Deny),
        (Disclosure, false, Deny),
    ] {
        let gate = Gate::new(LONG, LONG).await;
        let execution = gate.execution(ann());
        let question = gate.authority.question(execution.caller(), Access { fresh, ..report() });
        let ask = Ask::call(&execution, checkpoint).about(&question);
        assert_eq!([gate.decide(ask.at(ProtectedRead)).await, gate.decide(ask).await], [Allow; 2]);
        assert_eq!(gate.world.disclosing.load(SeqCst), checkpoint == Disclosure);
        let waited_for = gate.world.receipts.lock()[1].1;
        assert_eq!(waited_for, checkpoint != ProtectedRead);
        gate.world.answer(Answer::Deny);
        assert_eq!(gate.decide(ask).await, expected, "{checkpoint:?}");
    }
}

#[tokio::test]
async fn a_fresh_decision_finds_what_the_store_knows_of_a_task() {
    for (fate, expected) in
        [("runs", Allow), ("cancelled", Cancel), ("unsaved", Cancel), ("gone", Deny), ("old", Deny)]
    {
        let gate = Gate::new(LONG, LONG).await;
        let (execution, tasks) = (gate.execution(ann()), &gate.authority.tasks);
        let task = gate.task(&execution, if fate == "old" { 0 } else { clock::now() }).await;
        gate.world.store_down.store(fate == "unsaved", SeqCst);
        match fate {
            "cancelled" | "unsaved" => _ = tasks.cancel(&mut task.clone(), Cause::Owner).await,
            "gone" => tasks.remove(task.id).await.unwrap(),
            _ => {}
        }
        gate.world.store_down.store(false, SeqCst);
        let ask = Ask::message(&execution).at(Disclosure).on(Some(&task));
        assert_eq!(gate.decide(ask).await, expected, "{fate}");
    }
}

#[tokio::test]
async fn no_answer_is_a_retry_once_the_budget_is_spent() {
    for fault in ["silent policy", "hanging policy", "store down"] {
        let gate = Gate::new(LONG, SHORT).await;
        assert_eq!(gate.call(ann(), SideEffect).await, Allow);
        let _never_released = (fault == "hanging policy").then(|| gate.world.thinking.set());
        gate.world.answer(if fault == "silent policy" { Answer::None } else { Answer::Allow });
        gate.world.store_down.store(fault == "store down", SeqCst);
        let began = Instant::now();
        let verdict = timeout_at(began + Duration::from_secs(30), gate.call(ann(), SideEffect));
        assert_eq!(verdict.await, Ok(Retry), "{fault}");
        assert!(began.elapsed() >= SHORT);
        assert_eq!(gate.world.receipts.lock().last().unwrap().0.verdict(), Retry);
        assert_eq!(gate.call(ann(), ProtectedRead).await, Allow, "a lease asks nobody");
    }
}

#[tokio::test]
async fn an_answer_within_the_budget_counts() {
    let gate = Gate::new(LONG, LONG).await;
    gate.world.answer(Answer::None);
    let recover = gate.world.thinking.during(async { gate.world.answer(Answer::Allow) });
    let (verdict, ()) = tokio::join!(gate.call(ann(), SideEffect), recover);
    assert_eq!((verdict, gate.world.asked()), (Allow, 2));
}

#[tokio::test]
async fn an_unwritten_receipt_blocks_and_earns_no_lease() {
    for checkpoint in CHECKPOINTS {
        let gate = Gate::new(LONG, LONG).await;
        let execution = gate.execution(ann());
        for (down, expected, leased) in
            [(true, Retry, false), (false, Allow, true), (true, Retry, true)]
        {
            gate.world.receipts_down.store(down, SeqCst);
            assert_eq!(gate.decide(Ask::call(&execution, checkpoint)).await, expected);
            assert_eq!(gate.authority.lease(&execution.request.question).is_some(), leased);
        }
    }
}

#[tokio::test]
async fn a_flawed_call_is_refused_without_asking_and_names_its_receipt() {
    let gate = Gate::new(LONG, LONG).await;
    let execution = gate.execution(ann());
    assert_eq!(gate.decide(Ask::message(&execution)).await, Allow);
    for (flaw, expected) in [(Flaw::BadArgument, Deny), (Flaw::StoreDown, Retry)] {
        let ask = Ask::message(&execution).flawed(Some(flaw));
        let refusal = gate.authority.decide(ask).await.err().unwrap();
        assert_eq!((refusal.verdict, refusal.receipt.is_some()), (expected, true));
    }
    assert_eq!(gate.world.asked(), 1);
}

#[tokio::test]
async fn a_public_upstream_works_with_everything_down() {
    let gate = Gate::new(LONG, SHORT).await;
    let mut execution = gate.execution(ann());
    execution.public = true;
    gate.world.answer(Answer::None);
    gate.world.store_down.store(true, SeqCst);
    gate.world.receipts_down.store(true, SeqCst);
    for checkpoint in CHECKPOINTS {
        let permitted = gate.authority.decide(Ask::call(&execution, checkpoint)).await;
        assert!(permitted.unwrap().lease().is_none());
    }
    assert_eq!(gate.world.asked(), 0);
    assert_eq!(gate.call(ann(), ProtectedRead).await, Retry);
    gate.authority.revocations.block(principal("ann"), false, None);
    assert_eq!(gate.decide(Ask::call(&execution, ProtectedRead)).await, Deny);
}

fn ann() -> Identity {
    Identity { issuer: "idp".into(), principal: "ann".into(), ..Identity::default() }
}

fn principal(name: &str) -> Subject {
    Subject { principal: Some(name.into()), ..Subject::default() }
}

fn report() -> Access {
    Access::read(&"docs".into(), Target::Tool("report".into()))
}

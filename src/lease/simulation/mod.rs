//! Three replicas of the real [`Authority`] in simulated time, amid lost and late messages, crashes,
//! failovers and skewed clocks. `SEEDS=N` runs that many seeds, and `SEED=N` replays one.

mod model;
mod replica;
mod world;

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use self::{
    model::{Fact, LEASE},
    replica::Replica,
    world::World,
};
use super::Checkpoint::{Disclosure, ProtectedRead, SideEffect};

const USERS: usize = 3;
const STEPS: usize = 150;

#[test]
fn no_history_breaks_the_contract() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let seeds = number("SEED").map_or(0..number("SEEDS").unwrap_or(300), |seed| seed..seed + 1);
    let cores = std::thread::available_parallelism().unwrap().get();
    std::thread::scope(|threads| {
        for first in 0..cores {
            let seeds = seeds.clone().skip(first).step_by(cores);
            threads.spawn(|| seeds.for_each(check));
        }
    });
}

fn check(seed: u64) {
    let history = run(seed);
    if std::env::var("SEED").is_ok() {
        history.iter().for_each(|(at, fact)| println!("{at:?} {fact:?}"));
    }
    if let Some(violation) = model::violation(&history) {
        panic!("SEED={seed}: {violation}");
    }
}

#[test]
fn a_seed_replays_its_history() {
    let shape = |seed| -> Vec<_> {
        run(seed).iter().map(|(at, fact)| (*at, std::mem::discriminant(fact))).collect()
    };
    assert_eq!(shape(1), shape(1));
    assert_ne!(shape(1), shape(2));
    assert!(run(1).iter().any(|(_, fact)| *fact == Fact::Committed));
}

fn run(seed: u64) -> Vec<(Duration, Fact)> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
        let world = World::new(seed);
        let tasks = Arc::default();
        let mut replicas = Vec::new();
        for number in 0..3 {
            replicas.push(Replica::start(&world, &tasks, number).await);
        }
        for _ in 0..STEPS {
            step(&world, &mut replicas[world.below(3)]).await;
            sleep(Duration::from_millis(world.below(150) as u64)).await;
        }
        // Refusing everything would keep the contract too, so service must return.
        *world.calm.lock() = true;
        sleep(LEASE).await;
        for replica in &replicas {
            let allowed = replica.node.decide(USERS, SideEffect, None).await;
            assert!(allowed, "SEED={seed}: a rightful caller is refused after the faults");
            for user in 0..USERS {
                replica.node.decide(user, ProtectedRead, None).await;
            }
        }
        world.history.lock().clone()
    })
}

async fn step(world: &Arc<World>, replica: &mut Replica) {
    let (node, user) = (replica.node.clone(), world.below(USERS));
    let task = node.some_task(user);
    match world.below(100) {
        0..3 => replica.spawn(async move { _ = node.call_and_cancel(user).await }),
        3..15 => replica.spawn(async move { _ = node.commit(user, task).await }),
        15..35 => replica.spawn(async move { _ = node.decide(user, ProtectedRead, None).await }),
        35..45 => replica.spawn(async move { _ = node.decide(user, SideEffect, None).await }),
        45..65 => {
            let checkpoint = [ProtectedRead, SideEffect, Disclosure][world.below(3)];
            replica.spawn(async move { _ = node.decide(user, checkpoint, task).await });
        }
        65..71 => replica.spawn(async move { node.start_task(user).await }),
        71..74 => replica.spawn(async move { _ = node.cancel(task).await }),
        74..77 => replica.spawn(async move { _ = node.hear_of_cancel(task).await }),
        77..79 => replica.spawn(async move { node.revoke(user).await }),
        79..83 => replica.spawn(async move { node.lift().await }),
        83..88 if world.withdrawn.lock().insert(user) => {
            world.note(Fact::Withdrawn(user));
            if world.below(4) > 0 {
                replica.spawn(async move { node.invalidate(user).await });
            }
        }
        83..92 if world.withdrawn.lock().remove(&user) => world.note(Fact::Restored(user)),
        92..94 => {
            let until = Instant::now() + Duration::from_millis(world.below(4000) as u64);
            *node.link.cut_until.lock() = until;
        }
        94..96 => replica.crash().await,
        96..98 => world.fail_over(),
        98..100 => *node.skew.lock() = world.below(2 * 3_600_000) as u64,
        _ => {}
    }
}

//! Cancel against commit, many times. The server is scripted, so that a race takes milliseconds.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use tokio::{sync::oneshot, time::sleep};

use crate::support::*;

/// Every so many races are of a plain call, which has a slower cancel.
const CALL_EVERY: usize = 20;
const AT_ONCE: usize = 24;

/// Who waits for the permit of each race.
type Waiting = Arc<Mutex<HashMap<u64, oneshot::Sender<String>>>>;

#[derive(Default, Debug)]
struct Tally {
    commit_first: usize,
    cancel_first: usize,
    /// Began after the acknowledgement, and was granted.
    late: usize,
    numbers: HashSet<u64>,
}

/// `RACES=10000` makes a long run.
fn races() -> usize {
    std::env::var("RACES").map_or(2_000, |count| count.parse().expect("RACES is a number"))
}

/// It never finishes any work, and says that it has cancelled whatever it is asked about.
async fn server(waiting: Waiting) -> String {
    let mut cancelled = HashSet::new();
    let serve = move |_: &str, asked: Asked| {
        let (message, params) = (asked.message.clone(), &asked.message["params"]);
        let task = |id: &str, status| task_object(id, status, "2026-01-01T00:00:00Z");
        let id = params["taskId"].as_str().unwrap_or_default().to_owned();
        match message["method"].as_str().unwrap_or_default() {
            "initialize" => {
                asked.reply(json!({ "protocolVersion": "2025-11-25", "capabilities": {} }))
            }
            "tools/call" => {
                let race = params["arguments"]["race"].as_u64().unwrap();
                _ = waiting
                    .lock()
                    .unwrap()
                    .remove(&race)
                    .unwrap()
                    .send(asked.header("leasegate-permit").into());
                match params.get("task") {
                    Some(_) => asked.reply(created(Era::Old, task(&race.to_string(), "working"))),
                    None => std::mem::forget(asked.stream()),
                }
            }
            "tasks/get" if !cancelled.contains(&id) => asked.reply(task(&id, "working")),
            "tasks/get" | "tasks/cancel" => {
                asked.reply(task(&id, "cancelled"));
                cancelled.insert(id);
            }
            _ => asked.respond(202, &[], ""),
        }
    };
    Mock::serve(serve).await + "/mcp"
}

/// Work starts at the first gateway, and is cancelled at each in turn, or `directly` at the server.
/// `commit` is given the other gateway.
async fn run(
    (gateways, waiting): (&[Gateway], &Waiting),
    races: std::ops::Range<usize>,
    directly: Option<&str>,
    commit: impl AsyncFn(&Gateway, &str) -> Option<u64>,
) -> Tally {
    let (mut clients, tally) = (Vec::new(), Mutex::new(Tally::default()));
    for n in 0..AT_ONCE {
        clients.push(gateways[0].client(Era::Old, &format!("user{n}")).await);
    }
    let race = async |client: &Client, n: usize| {
        let at = |turn: usize| &gateways[(n / CALL_EVERY + turn) % gateways.len()];
        let (canceller, (sent, permit)) = (client.at(at(0)), oneshot::channel());
        waiting.lock().unwrap().insert(n as u64, sent);
        let (mut call, mut task) = (None, None);
        match n % CALL_EVERY {
            0 if directly.is_none() => {
                call = Some(
                    client
                        .open("tools/call", json!({ "name": "work", "arguments": { "race": n } }))
                        .await,
                )
            }
            _ => task = Some(client.start("work", json!({ "race": n })).await),
        }
        let permit = permit.await.unwrap();
        let cancel = async {
            match (&task, directly) {
                (_, Some(url)) => {
                    let server = Client { url: url.into(), ..client.clone() };
                    server.about("tasks/cancel", &n.to_string()).await.result();
                }
                (Some(task), None) => _ = canceller.about("tasks/cancel", task).await.result(),
                (None, None) => assert_eq!(canceller.cancel_call().await.status, 202),
            }
            (Instant::now(), commit(at(1), &permit).await)
        };
        // The delays spread the commits over the time that a cancel takes.
        let racing = async {
            sleep(Duration::from_millis((n as u64 * 7) % 150)).await;
            (Instant::now(), commit(at(1), &permit).await)
        };
        let ((acknowledged, afterwards), (began, granted)) = tokio::join!(cancel, racing);
        if let Some(call) = call {
            assert_eq!(call.finish().await.code(), CANCEL);
        }
        let mut tally = tally.lock().unwrap();
        tally.late += usize::from(afterwards.is_some())
            + usize::from(granted.is_some() && began > acknowledged);
        match granted {
            Some(number) => {
                (tally.commit_first, _) = (tally.commit_first + 1, tally.numbers.insert(number))
            }
            None => tally.cancel_first += usize::from(began < acknowledged),
        }
    };
    let lane = async |(lane, client): (usize, &Client)| {
        for n in races.clone().filter(|n| n % AT_ONCE == lane) {
            race(client, n).await;
        }
    };
    stream::iter(clients.iter().enumerate()).for_each_concurrent(None, lane).await;
    tally.into_inner().unwrap()
}

async fn no_late_commit_is_granted(store: &str, replicas: usize) {
    let (waiting, mut gateways, client) = (Waiting::default(), Vec::new(), http());
    let url = server(waiting.clone()).await;
    let config = format!("{store}[upstreams.docs]\nurl = '{url}'\npermits = true\n{UNHURRIED}");
    for _ in 0..replicas {
        gateways.push(Gateway::start(&config).await);
        gateways.last().unwrap().ready(true).await;
    }
    let commit = async |gateway: &Gateway, permit: &str| {
        let request = client.post(format!("{}/permits/commit", gateway.base)).bearer_auth(permit);
        let answer: Value =
            request.body(r#"{"action":"write"}"#).send().await.unwrap().json().await.unwrap();
        assert_ne!(answer["verdict"], "retry");
        answer["fencing_number"].as_u64()
    };
    let races = races();
    let tally = run((&gateways, &waiting), 0..races, None, commit).await;
    let Tally { commit_first, cancel_first, late, numbers } = tally;
    println!(
        "{replicas} gateways: {commit_first} commits won, {cancel_first} lost to a cancel under way, {late} late"
    );
    assert!(commit_first > 0 && cancel_first > 0);
    assert_eq!((late, numbers.len()), (0, commit_first));

    // The control: the same race, with each cancel sent past the gateway, which so raises no epoch.
    let unfenced = run((&gateways, &waiting), races..races + 100, Some(&url), commit).await;
    assert!(unfenced.late >= 50, "{}", unfenced.late);
}

#[tokio::test]
async fn on_one_gateway() {
    no_late_commit_is_granted("", 1).await;
}

#[tokio::test]
async fn across_two_replicas() {
    let redis = Redis::start("").await;
    redis.skip_first_wait();
    no_late_commit_is_granted(&redis.store(), 2).await;
}

//! A key that changes at one replica, as the others see it.

use rustix::process::Signal;

use super::*;

pub(super) async fn strict_fleet(redis: Redis) -> Fleet {
    let fleet = Fleet::on(redis, Era::New, &format!("{TOOLS}[lease]\nduration = '5m'")).await;
    tokio::join!(fleet.one.set_policy(WRITERS_ONLY), fleet.two.set_policy(WRITERS_ONLY));
    tokio::join!(fleet.one.knows_replicas(2), fleet.two.knows_replicas(2));
    fleet
}

#[tokio::test]
async fn a_change_is_in_force_at_the_other_replica_when_it_returns() {
    let Fleet { redis: _redis, server, one, two } = strict_fleet(Redis::start("").await).await;
    let (key, gate) = (Holder::new(&one, Era::New, json!({})).await, one.gate("gate"));
    let old = key.client.at(&two);
    let (forbidden, call) = (old.report(&gate).await, old.hold(&gate).await);
    let allowed = old.start("report", json!({ "doc": "notes", "gate": gate })).await;
    let stream = old.listen().await;
    assert_eq!(old.echo().await.text(), "hello");

    let new = key.rotate(&one, "0s").await.at(&two);
    assert_eq!([old.echo().await.status, new.echo().await.status], [401, 200]);
    stream.finish().await;
    assert_eq!(new.status(&forbidden).await, "working");

    // A list rests on its lease alone, so nothing makes that replica read the log for it.
    for _ in 0..10 {
        key.update(&one, json!({ "add_groups": ["writers"] })).await;
        assert!(new.tools().await.contains(&"hold".into()));
        assert_eq!(key.demote(&one).await["warnings"], json!([]));
        assert!(!new.tools().await.contains(&"hold".into()));
    }
    assert_eq!((new.save("plan").await.code(), saves(&server)), (DENY, 0));
    assert_eq!(call.finish().await.code(), CANCEL);
    assert_eq!(one.cancel_of(&forbidden).await["cause"], "denied");
    one.open("gate");
    assert_eq!(new.fetch(&allowed).await.text(), "report on notes");
}

#[tokio::test]
async fn changes_at_two_replicas_at_once_have_one_order() {
    let Fleet { redis: _redis, server: _server, one, two } =
        strict_fleet(Redis::start("").await).await;
    let key = Holder::new(&one, Era::New, json!({})).await;
    tokio::join!(key.demote(&one), key.update(&two, json!({ "add_groups": ["auditors"] })));
    let (first, second) = tokio::join!(key.rotate(&one, "0s"), key.rotate(&two, "0s"));
    let mut seen = Vec::new();
    for gateway in [&one, &two] {
        assert_eq!(key.shown(gateway).await["groups"], json!(["staff", "auditors"]));
        let status = async |client: &Client| client.at(gateway).echo().await.status;
        seen.push([status(&key.client).await, status(&first).await, status(&second).await]);
    }
    assert!(
        seen[0] == seen[1] && [[401, 200, 401], [401, 401, 200]].contains(&seen[0]),
        "{seen:?}"
    );
}

#[tokio::test]
async fn a_replica_that_stood_still_through_a_change_allows_nothing_old() {
    let Fleet { redis: _redis, server, one, two } = strict_fleet(Redis::start("").await).await;
    let demoted = Holder::new(&one, Era::New, json!({})).await;
    let rotated = Holder::new(&one, Era::New, json!({})).await;
    let [writer, old] = [&demoted, &rotated].map(|key| key.client.at(&two));
    for client in [&writer, &old] {
        assert_eq!(client.save("plan").await.text(), "saved");
    }
    two.signal(Signal::STOP);
    let (_, new) = tokio::join!(demoted.demote(&one), rotated.rotate(&one, "0s"));
    let new = new.at(&two);
    two.signal(Signal::CONT);
    wait("it serves again", async || {
        let (first, second) = tokio::join!(writer.save("plan"), old.save("plan"));
        assert!(!first.mentions("saved") && !second.mentions("saved"));
        first.code() == DENY && second.status == 401
    })
    .await;
    assert_eq!(saves(&server), 2);
    assert_eq!(new.save("plan").await.text(), "saved");
}

#[tokio::test]
async fn a_text_without_an_overlap_ends_also_where_the_clock_is_behind() {
    let mut fleet = strict_fleet(Redis::start("").await).await;
    fleet.two.stop(Signal::TERM).await;
    fleet.two.fake_clock();
    fleet.two.set_clock("-20");
    fleet.two.serve(&[]).await;
    fleet.ready(true).await;
    fleet.one.knows_replicas(2).await;
    let key = Holder::new(&fleet.one, Era::New, json!({})).await;
    let old = key.client.at(&fleet.two);
    assert_eq!(old.echo().await.status, 200);
    key.rotate(&fleet.one, "0s").await;
    assert_eq!(old.echo().await.status, 401);
}

#[tokio::test]
async fn the_last_use_at_one_replica_shows_at_another() {
    let Fleet { redis: _redis, server: _server, one, two } =
        strict_fleet(Redis::start("").await).await;
    let key = Holder::new(&one, Era::New, json!({})).await;
    let has = async |field: &str| key.shown(&one).await[field].is_string();
    assert!(!has("last_used_at").await);
    key.client.at(&two).echo().await.result();
    wait("the use is stored", async || has("last_used_at").await).await;

    key.rotate(&one, "1h").await.at(&two).echo().await.result();
    assert!(!has("previous_last_used_at").await);
    wait("the old text's use is stored", async || {
        key.client.at(&two).echo().await.result();
        has("previous_last_used_at").await
    })
    .await;
}

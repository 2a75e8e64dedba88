//! Sinks over HTTP, and what holds for every sink.

use rustix::process::Signal;

use super::*;
use crate::operators::{key, operators};

#[tokio::test]
async fn receipts_arrive_in_order_and_names_only_with_reveal() {
    let (hashed, named) = tokio::join!(Receiver::start(|_| 200), Receiver::start(|_| 200));
    let sinks =
        sink(&format!("{}/in?index=a", hashed.base), "headers.Authorization = 'Splunk t0ken'")
            + &sink(&named.base, "reveal = true");
    let Rig { server: _server, mut gateway, alice } = rig(&sinks).await;
    gateway.forbid(NO_PLAN).await;
    alice.save("payroll").await.text();
    alice.call("pay", json!({ "amount": 4321987 })).await;
    for _ in 0..4 {
        assert_eq!(alice.save("plan").await.code(), DENY);
    }
    // A stop writes the counts of repeats, and delivers them.
    assert!(gateway.stop(Signal::TERM).await);

    let (records, receipts) = (hashed.records(), gateway.receipts());
    assert_eq!([ids(&records), ids(&named.records())], [ids(&receipts), ids(&receipts)]);
    assert!(records.is_sorted_by_key(|own| own["seq"].as_u64()));
    let all_ids =
        |records: &[Value]| Vec::from_iter(records.iter().map(|own| own["id"].to_string()));
    assert_eq!(all_ids(&records), all_ids(&named.records()));
    assert_eq!(HashSet::<_>::from_iter(all_ids(&records)).len(), records.len());

    let denials = Vec::from_iter(records.iter().filter(|own| own["verdict"] == "deny"));
    let counts =
        records.iter().filter(|own| denials.iter().any(|denial| own["of"] == denial["id"]));
    assert_eq!(
        denials.len() as u64 + counts.map(|own| own["count"].as_u64().unwrap()).sum::<u64>(),
        4
    );
    let saved = records.iter().find(|own| own["tool"] == "save").unwrap();
    let outcome = records.iter().find(|own| own["type"] == "outcome").unwrap();
    assert_eq!(
        [&outcome["execution"], &outcome["outcome"]],
        [&saved["execution"], &json!("succeeded")]
    );
    assert!(outcome["duration_ms"].is_u64());

    let text = json!(records).to_string();
    assert_names_nobody("a sink", &text);
    assert!(!["revealed", "question", "details"].iter().any(|own| text.contains(own)), "{text}");
    let revealed = |tool| {
        named.records().into_iter().find(|own| own["tool"] == tool).unwrap()["revealed"].clone()
    };
    assert_eq!(revealed("save")["principal"], "alice");
    assert_eq!(revealed("save")["resources"], json!(["document:payroll"]));
    assert_eq!(revealed("pay")["facts"]["amount"], 4321987);

    let head = hashed.seen.lock().unwrap().heads[0].clone();
    assert_eq!(head.uri, "/in?index=a");
    assert_eq!(head.headers["authorization"], "Splunk t0ken");
    assert_eq!(head.headers["content-type"], "application/x-ndjson");
}

#[tokio::test]
async fn an_outage_and_a_kill_lose_nothing_and_operators_are_told() {
    let receiver = Receiver::start(|_| 200).await;
    let url = format!("{}/s3cret-path?token=s3cret-query", receiver.base);
    let more = sink(&url, "name = 'siem'\nreveal = true")
        + &operators(&[("ada", "admin", "tenant = 'globex'")]);
    let Rig { server: _server, mut gateway, alice } = rig(&more).await;
    alice.save("first").await.text();
    let before = ids(&arrive(&gateway, || receiver.records()).await);
    caught_up(&gateway).await;
    assert_eq!(findings(&gateway).await[0]["status"], "ok");

    receiver.answer(503);
    alice.save("second").await.text();
    assert!(failing(&gateway).await.contains("503"));
    let shown = status(&gateway, |own| own["lag_seconds"].as_u64() > Some(0)).await;
    assert!(shown["lag_lines"].as_u64() > Some(0) && shown["failing_since"].is_string());
    assert_eq!(shown["destination"], receiver.base);
    let (metrics, log, found) =
        (gateway.metrics().await, gateway.read("log"), findings(&gateway).await);
    assert!(metrics.contains("leasegate_sink_failing{sink=\"siem\"} 1"), "{metrics}");
    assert!(log.contains("sink siem") && log.contains("503"), "{log}");
    assert!(found.iter().all(|own| own["status"] == "failed") && found.len() == 2, "{found:?}");
    assert!(!format!("{shown}{metrics}{log}{found:?}{:?}", receiver.records()).contains("s3cret"));
    assert_eq!(gateway.api_as(&key("ada"), "GET", "/v1/sinks", json!({})).await.0, 403);

    // Each start begins a segment, and the older ones are compressed.
    for doc in ["third", "fourth", "fifth"] {
        gateway.stop(Signal::KILL).await;
        gateway.serve(&[]).await;
        alice.at(&gateway).save(doc).await.text();
    }
    wait("segments are compressed", async || gateway.receipt_files(".zst").len() >= 2).await;
    receiver.answer(200);
    let records = arrive(&gateway, || receiver.records()).await;
    let saves = records.iter().filter(|own| own["tool"] == "save");
    let docs = Vec::from_iter(saves.map(|own| own["revealed"]["resources"][0].as_str().unwrap()));
    assert_eq!(
        docs,
        ["first", "second", "third", "fourth", "fifth"].map(|doc| format!("document:{doc}"))
    );
    assert_eq!(records.iter().filter(|own| own["id"] == before[0]).count(), 1);
    assert_eq!(caught_up(&gateway).await["lost_lines"], 0);
    assert!(gateway.read("log").contains("works again"));
}

#[tokio::test]
async fn a_receiver_that_hangs_holds_up_no_call_reload_or_stop() {
    let (mut hung, receiver) = tokio::join!(Mock::start(), Receiver::start(|_| 200));
    let Rig { server: _server, mut gateway, alice } = rig(&sink(&hung.base, "name = 'siem'")).await;
    let _first = hung.next().await;
    alice.save("plan").await.text();
    gateway.ok(&["reload"]).await;
    let _second = hung.next().await;
    assert!(gateway.stop(Signal::TERM).await);
    assert!(gateway.read("log").contains("sink siem is behind"));
    gateway.edit_config(&hung.base, &receiver.base);
    gateway.serve(&[]).await;
    arrive(&gateway, || receiver.records()).await;
}

#[tokio::test]
async fn what_is_refused_for_good_is_split_or_cut_and_never_skipped() {
    let receiver = Receiver::start(|_| 400).await;
    let Rig { server: _server, gateway, alice } = rig(&sink(&receiver.base, "reveal = true")).await;
    for doc in ["one", &"long".repeat(1000), "two", "poison", "three"] {
        alice.save(doc).await.text();
    }
    // A receiver that refuses everything is misconfigured, and loses nothing by that.
    assert!(failing(&gateway).await.contains("400"));
    wait("it is asked again and again", async || receiver.refused() > 8).await;
    status(&gateway, |own| own["lag_lines"].as_u64() > Some(8) && own["cut_records"] == 0).await;
    receiver.seen.lock().unwrap().rule = Box::new(|body| match body {
        _ if body.len() > 3000 => 413,
        _ if body.contains("poison") => 400,
        _ => 200,
    });

    let records = arrive(&gateway, || receiver.records()).await;
    let saves = Vec::from_iter(records.iter().filter(|own| own["verdict"] == "allow"));
    let cut = Vec::from_iter(saves.iter().map(|own| own["cut"] == true));
    assert_eq!(cut, [false, true, false, true, false]);
    assert_eq!(saves[1]["revealed"]["principal"], "alice");
    assert!(
        saves[1]["revealed"]["resources"][0].as_str().unwrap().starts_with("document:longlong")
    );
    assert!(caught_up(&gateway).await["cut_records"].as_u64() >= Some(2));
    let log = gateway.read("log");
    assert!(log.contains(saves[3]["id"].as_str().unwrap()) && !log.contains("poison"), "{log}");
}

#[tokio::test]
async fn the_cap_overtaking_a_sink_is_told_to_its_receiver_and_to_operators() {
    let receiver = Receiver::start(|_| 503).await;
    let more = sink(&receiver.base, "name = 'siem'")
        + "[receipts]\nmax_size = '1 MiB'\nwhen_full = 'drop_oldest'\n";
    let Rig { server: _server, gateway, alice } = rig(&more).await;
    failing(&gateway).await;
    let first = gateway.segments()[0].clone();
    wait("the oldest segment is dropped", async || {
        alice.save(&String::from_iter((0..400).map(|_| noise()))).await;
        gateway.segments()[0] != first
    })
    .await;
    status(&gateway, |own| own["lost_lines"].as_u64() > Some(0)).await;
    assert!(gateway.read("log").contains("sink siem will never get"));

    receiver.answer(200);
    let lost = caught_up(&gateway).await["lost_lines"].clone();
    let records = receiver.records();
    assert_eq!([&records[0]["type"], &records[0]["seq"]], [&json!("gap"), &json!(1)]);
    assert_eq!(records[0]["last_seq"], lost);
    assert_eq!(gateway.receipts()[0]["seq"], lost.as_u64().unwrap() + 1);
    arrive(&gateway, || receiver.records()).await;
    assert!(
        gateway.metrics().await.contains(&format!("sink_lost_lines{{sink=\"siem\"}} {lost}\n"))
    );
    assert!(findings(&gateway).await.iter().any(|own| own["status"] == "warning"));
}

fn noise() -> String {
    hex::encode(rand::random::<[u8; 16]>())
}

#[tokio::test]
async fn a_reload_adds_changes_and_removes_sinks() {
    let [all, new, moved] = [
        Receiver::start(|_| 200).await,
        Receiver::start(|_| 200).await,
        Receiver::start(|_| 200).await,
    ];
    let Rig { server: _server, gateway, alice } = rig("").await;
    alice.save("early").await.text();
    let early = gateway.receipts().into_iter().find(|own| own["tool"] == "save").unwrap();
    let synced = async || gateway.receipts().last().unwrap()["type"] == "checkpoint";
    wait("the receipt is signed", synced).await;
    let plain = gateway.read("leasegate.toml");
    let reload = async |sinks: &[&str]| {
        gateway.write("leasegate.toml", &format!("{plain}{}# end\n", sinks.concat()));
        gateway.run(&["reload"]).await
    };
    let has = |receiver: &Receiver, doc: &str| json!(receiver.records()).to_string().contains(doc);
    let oldest = sink(&all.base, "reveal = true");
    let from_now = |url| sink(url, "name = 'own'\nstart = 'now'\nreveal = true");

    assert!(reload(&[&oldest, &from_now(&new.base)]).await.ok);
    alice.save("second").await.text();
    arrive(&gateway, || all.records()).await;
    wait("the new sink gets what is new", async || has(&new, "document:second")).await;
    assert!(!ids(&new.records()).contains(&early["id"].as_str().unwrap().into()));

    // A config that fails changes no sink.
    assert!(!reload(&[&sink("https://127.0.0.1:9", "tls.ca = 'missing.pem'")]).await.ok);
    alice.save("third").await.text();
    wait("it goes on", async || has(&new, "document:third")).await;

    assert!(reload(&[&oldest]).await.ok);
    assert!(gateway.read("log").contains("sink own is no longer in the config"));
    alice.save("fourth").await.text();
    wait("the other goes on", async || has(&all, "document:fourth")).await;
    assert!(reload(&[&oldest, &from_now(&moved.base)]).await.ok);
    wait("it goes on from its position", async || has(&moved, "document:fourth")).await;
    assert!(!has(&new, "document:fourth") && !has(&moved, "document:third"));
    let records = arrive(&gateway, || all.records()).await;
    assert_eq!(HashSet::<_>::from_iter(records.iter().map(|own| &own["id"])).len(), records.len());
}

#[tokio::test]
async fn each_replica_sends_its_own_receipts_through_the_proxy_and_tls() {
    let (receiver, folder) = (Receiver::start(|_| 200).await, tempfile::tempdir().unwrap());
    let [cert, key] = certificate(folder.path(), "siem");
    let both = format!("{cert}.both");
    fs::write(&both, [&cert, &key].map(|file| fs::read_to_string(file).unwrap()).concat()).unwrap();
    let behind = format!("server own {}", receiver.base.strip_prefix("http://").unwrap());
    let (tls, proxy) = (
        Middlebox::haproxy(&format!("ssl crt {both}"), &behind).await,
        Middlebox::tinyproxy().await,
    );
    let url = format!("https://127.0.0.1:{}/in", tls.port);
    let redis = Redis::start("").await;
    redis.skip_first_wait();
    let config = format!(
        "proxy = 'http://staff:sesame@127.0.0.1:{}'\n{}upstreams.docs.url = '{}'\n{}{}",
        proxy.port,
        redis.store(),
        nowhere(),
        sink(&url, "name = 'untrusting'"),
        sink(&url, &format!("tls.ca = '{cert}'")),
    );
    let (one, two) = tokio::join!(Gateway::start(&config), Gateway::start(&config));
    for gateway in [&one, &two] {
        gateway.ready(true).await;
        gateway.key("alice").await;
        let replica = gateway.read(".leasegate/replica");
        arrive(gateway, || {
            receiver.records().into_iter().filter(|own| own["replica"] == replica).collect()
        })
        .await;
    }
    assert!(proxy.log().contains(&format!("CONNECT 127.0.0.1:{}", tls.port)));
    assert!(failing(&one).await.contains("certificate"));
    wait("both replicas are listed", async || {
        let list = one.api("GET", "/v1/sinks", json!({})).await.1;
        list["sinks"].as_array().unwrap().len() == 4 && list["replicas"]["missing"] == json!([])
    })
    .await;
}

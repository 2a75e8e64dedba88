//! The settings of a program take a reload, while its processes run.

use std::{fs, path::Path};

use crate::{
    stdio::{launched, pid, rig},
    support::*,
};

async fn change(gateway: &Gateway, from: &str, to: &str) {
    gateway.edit_config(from, to);
    gateway.ok(&["reload"]).await;
}

async fn refusal(gateway: &Gateway) -> String {
    let ran = gateway.run(&["reload"]).await;
    assert!(!ran.ok, "{}", gateway.read("leasegate.toml"));
    ran.err
}

async fn ended(process: &Value) {
    wait("the process ends", async || !is_running(process)).await;
}

/// The ids of the processes that have noted themselves in the file `pids`.
pub fn started(gateway: &Gateway) -> Vec<Value> {
    json_lines(&fs::read_to_string(gateway.path("pids")).unwrap_or_default())
}

/// A worker with bubblewrap on its `PATH`. Its errands belong in the folder `data`.
async fn worker(era: Era, more: &str) -> Gateway {
    let mut gateway = Gateway::configured(&worker_program(era, more));
    let tools = Path::new(&tool("bwrap")).parent().unwrap().display().to_string();
    gateway.env = vec![("PATH", format!("{tools}:{}", std::env::var("PATH").unwrap()))];
    gateway.write("data/own", "hers");
    gateway.serve(&[]).await;
    gateway
}

#[tokio::test]
async fn show_stderr_is_turned_on_and_off_for_a_process_that_runs() {
    let script = r#"(while sleep 0.02; do cat word | tee -a said >&2; done) & exec "$@""#;
    let line = json!(launched(script, Era::Old));
    let gateway = Gateway::start(&format!("[upstreams.docs]\ncommand = {line}\n")).await;
    let say = async |word: &str| {
        gateway.write("word", &format!("{word}\n"));
        let said = || fs::read_to_string(gateway.path("said")).unwrap_or_default();
        wait("the server logs it", async || said().matches(word).count() >= 5).await;
    };
    let alice = gateway.client(Era::Old, "alice").await;
    let process = pid(&alice).await;
    say("before-word").await;
    say("between-word").await;

    let plain = gateway.read("leasegate.toml");
    gateway.write("leasegate.toml", &format!("{plain}show_stderr = true\n"));
    gateway.ok(&["reload"]).await;
    say("shown-word").await;
    wait("the log has it", async || gateway.read("log").contains("shown-word")).await;

    change(&gateway, "show_stderr = true\n", "").await;
    say("after-word").await;
    let log = gateway.read("log");
    assert!(!log.contains("before-word") && !log.contains("after-word"), "{log}");
    assert_eq!(pid(&alice).await, process);
}

#[tokio::test]
async fn a_lower_limit_counts_the_processes_that_run_and_kills_no_work() {
    for key in ["max_processes", "max_processes_per_tenant"] {
        let (gateway, log) = rig(Era::Old, &format!("{key} = 3")).await;
        let (alice, gate) = (gateway.key("alice").await, gateway.gate("gate"));
        let mut held = Vec::new();
        for _ in 0..3 {
            held.push(
                Client::connect(Era::Old, &gateway.url("docs"), &alice).await.hold(&gate).await,
            );
        }
        // Alice is now far over her share, which would otherwise cost her a busy process.
        change(&gateway, &format!("{key} = 3"), &format!("{key} = 2")).await;
        let mut bob = Client::new(Era::Old, &gateway.url("docs"), &gateway.key("bob").await);
        let refused = bob.initialize().await;
        assert!(refused.status == 429 && refused.mentions(key), "{refused:?}");
        assert_eq!(log.count("initialize"), 3);

        change(&gateway, &format!("{key} = 2"), &format!("{key} = 4")).await;
        bob.initialize().await.result();
        gateway.open("gate");
        for call in held {
            assert_eq!(call.finish().await.text(), "held result");
        }

        // Idle processes give way until a new one fits under the limit.
        change(&gateway, &format!("{key} = 4"), &format!("{key} = 3")).await;
        assert_eq!(gateway.client(Era::Old, "carol").await.echo().await.text(), "hello");
        let running = async || gateway.list("running", "kind=process").await.len();
        wait("three are left", async || running().await == 3).await;
    }
}

#[tokio::test]
async fn idle_time_and_stateful_apply_to_a_process_that_runs() {
    let (gateway, _log) = rig(Era::Old, "idle_time = '1h'\nstateful = false").await;
    let alice = gateway.client(Era::Old, "alice").await;
    let first = pid(&alice).await;
    change(&gateway, "'1h'", "'2h'").await;
    assert_eq!(pid(&alice).await, first);
    change(&gateway, "'2h'", "'1ms'").await;
    ended(&first).await;
    change(&gateway, "'1ms'", "'1h'").await;
    let second = pid(&alice).await;
    change(&gateway, "'1h'\nstateful = false", "'1ms'\nstateful = true").await;
    ended(&second).await;
    assert_eq!(alice.echo().await.status, 404);
}

#[tokio::test]
async fn a_process_with_looser_fences_finishes_its_work_and_takes_no_new_call() {
    let readable = json!([peer_path(""), fs::canonicalize(peer_path("node_modules")).unwrap()]);
    let sandbox = format!("sandbox = true\nreadable = {readable}\nwritable = ['data']");
    let site = Site::start().await;
    for (era, fence) in [
        (Era::New, &*sandbox),
        (Era::Old, "isolation = 'call'"),
        (Era::New, "egress = []"),
        (Era::Old, "permits = true"),
    ] {
        let gateway = worker(era, "stateful = false").await;
        let (alice, bob) = (gateway.client(era, "alice").await, gateway.client(era, "bob").await);
        let errand = || Errand::within(&gateway.path("data"));
        let is_fenced = async |client: &Client| {
            let (own, file) = (errand(), gateway.path("leasegate.toml"));
            let deeds = [json!({ "do": "read", "file": file }), site.deed("fetch", "/")];
            let outcomes = own.run(client, &deeds).await;
            match fence.split(' ').next().unwrap() {
                "sandbox" => outcomes[0].as_str().unwrap().starts_with("failed"),
                "isolation" => own.pid() != pid(client).await,
                "egress" => outcomes[1] != 200,
                _ => fs::read_to_string(own.file("log")).unwrap().contains("permit"),
            }
        };
        assert!(!is_fenced(&bob).await, "{fence}");
        let (idle, busy) = (pid(&bob).await, errand());
        let call = busy.begin(&alice, &[busy.wait()]).await;
        let stream = alice.listen().await;

        change(&gateway, "stateful = false", &format!("{fence}\nstateful = false")).await;
        ended(&idle).await;
        assert!(is_fenced(&bob).await, "{fence}");
        match era {
            Era::Old => assert_eq!(alice.echo().await.status, 404),
            Era::New => assert!(is_fenced(&alice).await, "{fence}"),
        }
        assert!(is_running(&busy.pid()));
        busy.go_on();
        call.await.unwrap().text();
        ended(&busy.pid()).await;
        drop(stream);
    }
}

#[tokio::test]
async fn a_narrower_list_cuts_open_tunnels_and_a_wider_one_keeps_the_process() {
    let [kept, dropped, always, named, added] = [(); 5].map(|()| Site::start());
    let (kept, dropped, always, named, added) = tokio::join!(kept, dropped, always, named, added);
    let by_name = format!("localhost:{}", named.port);
    let lists = |work: &[&String], more: &str| {
        format!("stateful = false\negress = {}\n{more}", json!(work))
    };
    let more = format!("egress_always = ['{}']\negress_private = ['127.0.0.1']", always.host());
    let first = lists(&[&kept.host(), &dropped.host(), &by_name], &more);
    let wider = lists(&[&kept.host(), &dropped.host(), &by_name, &added.host()], &more);
    let gateway = worker(Era::New, &first).await;
    let (alice, errand) = (gateway.client(Era::New, "alice").await, Errand::new());
    let tunnel = |site: &Site| site.deed("tunnel", "/");
    let to_name = json!({ "do": "tunnel", "url": format!("http://{by_name}/") });
    let deeds = [tunnel(&kept), tunnel(&dropped), tunnel(&always), to_name];
    let call = errand.begin(&alice, &[&deeds[..], &[errand.wait()], &deeds[..]].concat()).await;
    assert_eq!(errand.outcomes(4).await, [200; 4]);
    let open = || [&kept, &dropped, &always, &named].map(Site::open_connections);

    change(&gateway, &first, &wider).await;
    let other = Errand::new();
    assert_eq!(other.run(&alice, &[tunnel(&added)]).await, json!([200]));
    assert_eq!((other.pid(), open()), (errand.pid(), [1; 4]));

    change(&gateway, &wider, &lists(&[&kept.host(), &by_name], "")).await;
    wait("the others are cut", async || open() == [1, 0, 0, 0]).await;
    assert_ne!(pid(&alice).await, errand.pid());
    errand.go_on();
    assert_eq!(errand.outcomes(9).await[5..], [200, 403, 403, 403]);
    call.await.unwrap().text();
    assert_eq!([&kept, &dropped, &always, &named].map(|site| site.paths().len()), [2, 1, 1, 1]);
}

#[tokio::test]
async fn warm_spares_are_replaced_and_follow_their_number() {
    let line = json!(launched(r#"echo $$ >> pids; exec "$@""#, Era::New));
    let config =
        format!("[upstreams.docs]\ncommand = {line}\nisolation = 'call'\nwarm_processes = 2");
    let gateway = Gateway::start(&config).await;
    let alice = gateway.client(Era::New, "alice").await;
    let spares = async |count: usize, all: usize| {
        until("so many spares run", async || {
            let started = started(&gateway);
            let running = Vec::from_iter(started.iter().filter(|own| is_running(own)).cloned());
            (running.len() == count && started.len() == all).then_some(running)
        })
        .await
    };
    pid(&alice).await;
    let old = spares(2, 3).await;

    change(&gateway, "isolation", "egress = []\nisolation").await;
    let new = spares(2, 5).await;
    assert!(new.iter().all(|own| !old.contains(own)));
    change(&gateway, "warm_processes = 2", "warm_processes = 1").await;
    let last = spares(1, 5).await;
    let answer: Value = alice.call("environment", json!({})).await.text().parse().unwrap();
    assert!(answer["pid"] == last[0] && answer["env"]["HTTP_PROXY"].is_string(), "{answer}");
}

#[tokio::test]
async fn a_file_that_is_cut_off_or_refused_changes_no_fence_and_no_limit() {
    let site = Site::start().await;
    let fences = ["sandbox = true", "egress = []", "isolation = 'call'", "permits = true"];
    for fence in fences {
        let gateway = worker(Era::New, fence).await;
        let whole = gateway.read("leasegate.toml");
        // Its new last key hides that the file stops before the fence.
        let cut = whole.replace(fence, "idle_time = '1h'");
        gateway.write("leasegate.toml", &cut);
        let key = fence.split(' ').next().unwrap();
        assert!(refusal(&gateway).await.contains(&format!("`upstreams.docs.{key}` is gone")));
        gateway.write("leasegate.toml", &whole.replace(fence, ""));
        assert!(refusal(&gateway).await.contains("`# end`"));
        gateway.write("leasegate.toml", &format!("{cut}# end"));
        gateway.ok(&["reload"]).await;
    }

    let gateway = worker(Era::New, &format!("egress = ['{}']", site.host())).await;
    let alice = gateway.client(Era::New, "alice").await;
    let (process, good) = (pid(&alice).await, gateway.read("leasegate.toml"));
    let narrow = good.replace(&format!("'{}'", site.host()), "") + "max_processes = 1\n";
    let broken_sandbox = format!("{narrow}sandbox = true\nreadable = ['missing']");
    for (text, words) in [
        (format!("policy.entities = 'missing.json'\n{narrow}"), "missing.json"),
        (broken_sandbox, "sandbox cannot be set up"),
    ] {
        gateway.write("leasegate.toml", &text);
        assert!(refusal(&gateway).await.contains(words));
        let errand = Errand::new();
        assert_eq!(errand.run(&alice, &[site.deed("tunnel", "/")]).await, json!([200]));
        assert_eq!(errand.pid(), process);
    }
    assert_eq!(gateway.client(Era::New, "bob").await.echo().await.text(), "hello");
}

#[tokio::test]
async fn an_upstream_switches_between_a_command_and_a_url_once_its_work_is_done() {
    for era in ERAS {
        let (server, program) = (Peer::server(era).await, json!(program(era.server(), &["stdio"])));
        let (command, url) =
            (format!("stateful = false\ncommand = {program}"), format!("url = '{}'", server.url()));
        let gateway = Gateway::start(&format!("[upstreams.docs]\n{command}")).await;
        let alice = gateway.client(era, "alice").await;
        let (process, first) = (pid(&alice).await, alice.report(&gateway.gate("first")).await);
        gateway.edit_config(&command, &url);
        assert!(refusal(&gateway).await.contains("upstreams drain docs"));
        gateway.open("first");
        assert_eq!(alice.fetch(&first).await.text(), "report on plan");
        wait("it is taken", async || gateway.run(&["reload"]).await.ok).await;
        ended(&process).await;
        if era == Era::Old {
            assert_eq!(alice.echo().await.status, 404);
        }
        let alice = Client::connect(era, &alice.url, &alice.token).await;
        let second = alice.start("report", json!({ "doc": "memo" })).await;
        assert!(server.log.text().contains("memo"));

        gateway.edit_config(&url, &command);
        assert!(refusal(&gateway).await.contains("upstreams drain docs"));
        gateway.ok(&["upstreams", "drain", "docs", "--wait"]).await;
        gateway.ok(&["reload"]).await;
        gateway.ok(&["upstreams", "resume", "docs"]).await;
        let (alice, sent) =
            (Client::connect(era, &alice.url, &alice.token).await, server.log.text());
        assert!(is_running(&pid(&alice).await));
        assert_eq!(alice.fetch(&first).await.text(), "report on plan");
        assert_eq!(alice.fetch(&second).await.text(), "report on memo");
        assert_eq!(server.log.text(), sent);
    }
}

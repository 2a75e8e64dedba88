//! What the gateway inherits from whatever starts it: a limit on open files, and orphans.

use std::fs;

use rustix::process::Signal;

use crate::support::*;

/// Every process below `ancestor`, dead or alive, with parents before their children.
fn descendants(ancestor: u64) -> Vec<u64> {
    let all = std::process::Command::new("ps").args(["-e", "-o", "pid=,ppid="]).output().unwrap();
    let all = String::from_utf8(all.stdout).unwrap();
    let all = Vec::from_iter(all.split_whitespace().map(|id| id.parse::<u64>().unwrap()));
    let (mut found, mut at) = (vec![ancestor], 0);
    while let Some(&parent) = found.get(at) {
        found.extend(all.chunks(2).filter(|pair| pair[1] == parent).map(|pair| pair[0]));
        at += 1;
    }
    found.split_off(1)
}

#[tokio::test]
async fn a_program_gets_the_limit_on_open_files_that_the_gateway_was_given() {
    let walls = format!("sandbox = true\nreadable = ['{}']\nwritable = ['data']", peer_path(""));
    for walls in ["", &walls] {
        // The `--` must reach the program too.
        let script = r#"echo "$0" "$(ulimit -Sn)" > data/limit; exec "$@""#;
        let line = ["sh", "-c", script, "--"].map(String::from).to_vec();
        let line = json!([line, program(Era::New.server(), &["stdio"])].concat());
        let mut gateway =
            Gateway::configured(&format!("[upstreams.docs]\ncommand = {line}\n{walls}"));
        gateway.write("data/limit", "");
        let tools = tool("bwrap").replace("/bwrap", "");
        gateway.env = vec![("PATH", format!("{tools}:{}", std::env::var("PATH").unwrap()))];
        gateway.serve_under(&["sh", "-c", r#"ulimit -Sn 300; exec "$@""#, "sh"]).await;
        assert_eq!(gateway.client(Era::New, "alice").await.echo().await.text(), "hello");
        assert_eq!(gateway.read("data/limit"), "-- 300\n");

        let pid = gateway.child.as_ref().unwrap().id().unwrap();
        let limits = fs::read_to_string(format!("/proc/{pid}/limits")).unwrap();
        let own = limits.split_once("Max open files").unwrap().1.split_whitespace().next();
        assert!(own.unwrap().parse::<u64>().unwrap() > 300, "{limits}");
    }
}

#[tokio::test]
async fn as_a_containers_first_process_it_leaves_no_zombies_and_obeys_signals() {
    // The launcher stays, so the server and the helper are orphans when all three are killed.
    let line = ["sh", "-c", r#"sleep 600 & "$@"; exit"#, "sh"].map(String::from).to_vec();
    let line = json!([line, program(Era::Old.server(), &["stdio"])].concat());
    let mut gateway = Gateway::configured(&format!("[upstreams.docs]\ncommand = {line}"));
    let container = "--unshare-user --unshare-pid --as-pid-1 --die-with-parent --dev-bind / / \
                     --proc /proc";
    let bwrap = tool("bwrap");
    gateway.serve_under(&Vec::from_iter([&*bwrap].into_iter().chain(container.split(' ')))).await;
    let bwrap = gateway.child.as_ref().unwrap().id().unwrap().into();
    let own = descendants(bwrap);
    let status = fs::read_to_string(format!("/proc/{}/status", own[0])).unwrap();
    assert!(status.lines().any(|line| line.starts_with("NSpid") && line.ends_with("\t1")));

    for name in ["alice", "bob", "carol"] {
        assert_eq!(gateway.client(Era::Old, name).await.echo().await.text(), "hello");
    }
    assert!(descendants(bwrap).len() >= own.len() + 9);
    gateway.revoke(json!({ "tenant": "acme" })).await;
    wait("no process is left, dead or alive", async || descendants(bwrap) == own).await;

    signal(own[0], Signal::HUP);
    wait("it reloads", async || gateway.read("log").contains("config reloaded")).await;
    signal(own[0], Signal::TERM);
    assert!(gateway.ended().await && gateway.read("log").contains("draining"));
}

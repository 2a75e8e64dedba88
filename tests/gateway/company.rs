//! A platform engineer's first month, on the real git and filesystem servers.

use rustix::fs::{CWD, Mode, mkfifoat};

use crate::{
    suggestions::{enforce, git_and_files},
    support::*,
};

#[tokio::test]
async fn people_are_onboarded_observed_held_to_a_policy_rotated_demoted_and_reviewed() {
    let gateway = git_and_files().await;
    let row = |at| format!("p{at};acme;{}\r\n", if at < 2 { "developers" } else { "staff" });
    gateway.write(
        "people.csv",
        &format!("\u{feff}Principal;Tenant;Groups\r\n{}", String::from_iter((0..25).map(row))),
    );
    let made = gateway.json(&["keys", "import", "people.csv", "--yes"]).await;
    let keys = column(made["keys"].as_array().unwrap(), "/key");
    assert_eq!(keys.len(), 25);

    let connect = async |upstream, at: usize| {
        Client::connect(Era::Old, &gateway.url(upstream), keys[at].as_str().unwrap()).await
    };
    let (one, two, files) = tokio::join!(connect("git", 0), connect("git", 1), connect("files", 0));
    let app = gateway.path("app").canonicalize().unwrap();
    let branch = async |client: &Client, name: &str| {
        let reply = client
            .call("git_create_branch", json!({ "repo_path": app, "branch_name": name }))
            .await;
        assert_eq!(
            reply.body["result"].is_object(),
            app.join(".git/refs/heads").join(name).exists()
        );
        reply.body["result"].is_object()
    };
    let (slow, read) = (gateway.path("data/acme/slow.txt"), json!({ "path": "slow.txt" }));
    gateway.write("data/acme/slow.txt", "at once");
    assert_eq!(files.call("read_text_file", read.clone()).await.text(), "at once");
    assert!(branch(&one, "a").await && branch(&two, "b").await);

    gateway.ok(&["policy", "suggest", "next"]).await;
    let changes = gateway.json(&["access", "--policy", "next", "--fail-on", "stop"]).await;
    assert_eq!((&changes["gaining"], &changes["losing"]), (&json!(2), &json!(25)));
    enforce(&gateway).await;
    let repository = format!("repo:{}", app.display());
    let writers = async || {
        let answer =
            gateway.json(&["access", "--resource", &repository, "--action", "write"]).await;
        column(answer["access"].as_array().unwrap(), "/principal")
    };
    assert_eq!(writers().await, ["p0", "p1"]);

    // The server's read of a pipe lasts until the test writes to it.
    std::fs::remove_file(&slow).unwrap();
    mkfifoat(CWD, &slow, Mode::RWXU).unwrap();
    let (answer, rotated) = tokio::join!(files.call("read_text_file", read), async {
        let open = move || std::fs::File::options().write(true).open(slow);
        let mut pipe = tokio::task::spawn_blocking(open).await.unwrap().unwrap();
        let rotated = gateway.json(&["keys", "rotate", "p0", "--overlap", "0s"]).await;
        std::io::Write::write_all(&mut pipe, b"at last").unwrap();
        rotated
    });
    assert_eq!(answer.text(), "at last");
    assert!(!branch(&one, "c").await);
    assert!(branch(&one.with_token(rotated["key"].as_str().unwrap()), "d").await);

    let tools = async || {
        let answer = gateway.json(&["access", "--principal", "p1", "--action", "write"]).await;
        column(answer["access"].as_array().unwrap(), "/tool")
    };
    assert!(branch(&two, "e").await && tools().await == ["git_create_branch"]);
    gateway.ok(&["keys", "update", "p1", "--group", "staff"]).await;
    assert!(!branch(&two, "f").await && tools().await.is_empty());
    assert_eq!(writers().await, ["p0"]);
}

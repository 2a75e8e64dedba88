//! A period's receipts, handed to an auditor who has only the public key.

use std::{fs, path::Path};

use rustix::process::Signal;

use crate::{
    operators::{key, operators},
    support::*,
};

/// Another machine, with no config, secret or store.
struct Auditor {
    machine: Gateway,
    public_key: String,
}

impl Auditor {
    async fn of(gateway: &Gateway) -> Self {
        let public_key = gateway.ok(&["receipts", "public-key"]).await.trim().into();
        Self { machine: Gateway::empty(), public_key }
    }

    async fn export(&self, gateway: &Gateway, name: &str, options: &[&str]) -> Ran {
        gateway.run(&[&["receipts", "bundle", &self.machine.gate(name)], options].concat()).await
    }

    async fn verify(&self, name: &str) -> Ran {
        self.machine
            .run(&["receipts", "verify", "--bundle", name, "--public-key", &self.public_key])
            .await
    }

    /// Returns what `verify` prints.
    async fn accepts(&self, name: &str) -> String {
        let ran = self.verify(name).await;
        assert!(ran.ok, "{}{}", ran.out, ran.err);
        ran.out
    }

    fn lines(&self, name: &str, replica: &str) -> Vec<Value> {
        json_lines(&self.machine.read(&format!("{name}/{replica}.receipts.jsonl")))
    }

    /// A copy of the bundle in which `file` has `text`, or is gone, must fail with `problem`.
    async fn notices(&self, name: &str, file: &str, text: Option<String>, problem: &str) {
        let copy = self.machine.path("copy");
        _ = fs::remove_dir_all(&copy);
        fs::create_dir(&copy).unwrap();
        for entry in fs::read_dir(self.machine.path(name)).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), copy.join(entry.file_name())).unwrap();
        }
        text.map_or_else(
            || fs::remove_file(copy.join(file)),
            |text| fs::write(copy.join(file), text),
        )
        .unwrap();
        let ran = self.verify("copy").await;
        assert!(!ran.ok && ran.err.contains(problem), "{file}, {problem}: {}{}", ran.out, ran.err);
        assert!(
            !ran.out.contains("verified") && !ran.out.contains("receipts in the period"),
            "{}",
            ran.out
        );
    }

    async fn notices_any_change_of_lines(&self, name: &str, replica: &str) {
        let file = format!("{replica}.receipts.jsonl");
        let text = self.machine.read(&format!("{name}/{file}"));
        let lines = Vec::from_iter(text.split_inclusive('\n'));
        let (last, swapped) = (lines.len() - 1, [&[lines[1], lines[0]], &lines[2..]].concat());
        for (changed, problem) in [
            (text.replacen("\"save\"", "\"echo\"", 1), "edited"),
            (lines[1..].concat(), "removed or added"),
            (lines[..last].concat(), "removed or added"),
            (text.clone() + lines[last], "removed or added"),
            (text.clone() + "{}", "has no end"),
            (swapped.concat(), "edited or moved"),
            (String::new(), "removed or added"),
        ] {
            self.notices(name, &file, Some(changed), problem).await;
        }
        self.notices(name, &file, None, "is missing").await;
    }
}

fn saves(lines: &[Value]) -> Vec<&Value> {
    lines.iter().filter(|own| own["tool"] == "save").collect()
}

#[tokio::test]
async fn a_period_in_the_middle_of_a_chain_verifies_by_itself() {
    let Rig { server: _server, mut gateway, alice } = Rig::with_clock(Era::New, TOOLS).await;
    let auditor = Auditor::of(&gateway).await;
    // Each day has a segment, and the older ones are compressed.
    for day in 0..5 {
        for doc in ["one", "two"] {
            alice.at(&gateway).save(doc).await.text();
        }
        assert!(gateway.stop(Signal::TERM).await);
        gateway.set_clock(&format!("+{}d", day + 1));
        gateway.serve(&[]).await;
    }
    wait("segments are compressed", async || gateway.receipt_files(".zst").len() >= 4).await;
    let (all, name) = (gateway.receipts(), gateway.replica());
    let [since, until] = [3, 6].map(|at| saves(&all)[at]["time"].as_str().unwrap());
    let ran = auditor.export(&gateway, "days", &["--since", since, "--until", until]).await;
    assert!(ran.ok, "{}", ran.err);
    let lines = auditor.lines("days", &name);
    assert_eq!(saves(&lines), saves(&all)[3..6]);
    let said = auditor.accepts("days").await;
    let extent =
        format!("in lines {} to {} of its chain.", lines[0]["seq"], lines.last().unwrap()["seq"]);
    assert!(
        said.contains(&extent) && said.contains(since) && said.contains("only as keyed hashes"),
        "{said}"
    );
    assert!(
        !["removed", "begins before", "ends after", "not reached"]
            .iter()
            .any(|own| said.contains(own)),
        "{said}"
    );
    assert!(gateway.event("exported").await["operator"].is_string());
    assert!(auditor.export(&gateway, "days", &[]).await.err.contains("exists already"));

    assert!(auditor.export(&gateway, "all", &["--since", "2001-01-01"]).await.ok);
    let said = auditor.accepts("all").await;
    assert!(
        said.contains("begins before the oldest receipt") && said.contains("ends after the export"),
        "{said}"
    );
    assert_eq!(saves(&auditor.lines("all", &name)), saves(&all));
    assert!(auditor.export(&gateway, "none", &["--on", "2001-01-01"]).await.ok);
    assert!(auditor.accepts("none").await.ends_with("0 receipts verified.\n"));

    auditor.notices_any_change_of_lines("days", &name).await;
    let read = |file: &str| auditor.machine.read(file);
    let (statement, longer) = (
        format!("{name}.statement.json"),
        read("days/manifest.json").replace(since, "2001-01-01T00:00:00.000Z"),
    );
    auditor.notices("days", "manifest.json", Some(longer), "was edited").await;
    auditor.notices("days", "manifest.json", None, "is missing").await;
    auditor
        .notices("days", &statement, Some(read(&format!("days/{statement}")) + " "), "was edited")
        .await;
    auditor
        .notices("days", "other.receipts.jsonl", Some(String::new()), "not part of the bundle")
        .await;
    // Files that the gateway did sign, but for another bundle.
    for end in ["receipts.jsonl", "statement.json", "statement.sig"] {
        auditor.machine.write(&format!("all/{name}.{end}"), &read(&format!("none/{name}.{end}")));
    }
    assert!(auditor.verify("all").await.err.contains("not the statement that the manifest lists"));
    // True segments are no bundle, though they verify as what they are.
    let segment = gateway.segments().remove(0);
    auditor.machine.write(
        &format!("bare/{}", segment.file_name().unwrap().display()),
        &segment_text(&segment),
    );
    assert!(auditor.verify("bare").await.err.contains("manifest.json"));
    auditor
        .machine
        .ok(&["receipts", "verify", "--dir", "bare", "--public-key", &auditor.public_key])
        .await;
    let stranger = Auditor { public_key: "ab".repeat(32), machine: auditor.machine };
    assert!(stranger.verify("days").await.err.contains("not signed by this key"));
}

#[tokio::test]
async fn a_bundle_covers_every_replica_and_names_those_that_it_lacks() {
    let mut fleet = Fleet::new(Era::New).await;
    let config = fleet.one.read("leasegate.toml");
    let mut three = Gateway::configured("");
    three.write("leasegate.toml", &config);
    three.serve(&[]).await;
    three.ready(true).await;
    let [one, two] = fleet.clients(Era::New, "alice").await;
    for client in [&one, &two, &one.at(&three)] {
        client.save("plan").await.text();
    }
    let auditor = Auditor::of(&fleet.one).await;
    let names = [&fleet.one, &fleet.two, &three].map(Gateway::replica);
    for gateway in [&fleet.one, &fleet.two] {
        wait("all are known", async || {
            gateway.json(&["replicas"]).await["replicas"][2].is_object()
        })
        .await;
    }
    assert!(three.stop(Signal::TERM).await);

    let ran = auditor.export(&fleet.one, "week", &["--since", "7d"]).await;
    assert!(ran.ok && ran.err.contains(&names[2]), "{}", ran.err);
    let said = auditor.accepts("week").await;
    assert!(said.contains(&format!("Replica {} was not reached", names[2])), "{said}");
    assert!(said.lines().last().unwrap().contains("not whole"), "{said}");
    assert_eq!([0, 1].map(|at| saves(&auditor.lines("week", &names[at])).len()), [1, 1]);
    auditor.notices("week", &format!("{}.receipts.jsonl", names[1]), None, "is missing").await;
    let manifest = auditor.machine.read("week/manifest.json");
    auditor
        .notices(
            "week",
            "manifest.json",
            Some(manifest.replace("not reached", "reached")),
            "was edited",
        )
        .await;

    // Any replica serves the next page, and a replica that stops in the middle counts as missing.
    let (mut request, mut pages) = (json!({ "limit": 1 }), 0);
    let mut is_stopped = false;
    let last = loop {
        let gateway = if pages == 1 && !is_stopped { &fleet.two } else { &fleet.one };
        let (status, page) = gateway.api("POST", "/v1/bundles", request).await;
        assert_eq!(status, 200, "{page}");
        append(&auditor.machine.path("paged"), &page);
        pages += 1;
        if pages > 2
            && !is_stopped
            && page["files"][0]["name"] == format!("{}.receipts.jsonl", names[1])
        {
            fleet.two.stop(Signal::KILL).await;
            is_stopped = true;
        }
        request = json!({ "limit": 1, "after": page["next"] });
        if page["next"].is_null() {
            break page;
        }
    };
    assert_eq!(last["progress"]["done"], last["progress"]["total"]);
    assert_eq!(last["replicas"]["searched"], json!([names[0]]));
    assert_eq!(auditor.accepts("paged").await.matches("was not reached").count(), 2);
    assert_eq!(saves(&auditor.lines("paged", &names[0])).len(), 1);

    // Its receipts can still be had, from a copy in another replica's folder.
    for file in three.segments() {
        fs::copy(&file, fleet.one.path(".leasegate/receipts").join(file.file_name().unwrap()))
            .unwrap();
    }
    assert!(auditor.export(&fleet.one, "copied", &[]).await.ok);
    assert!(auditor.accepts("copied").await.contains("are a copy in the folder of"));
    assert_eq!(saves(&auditor.lines("copied", &names[2])).len(), 1);
    for file in three.segments() {
        let copy = fleet.one.path(".leasegate/receipts").join(file.file_name().unwrap());
        fs::remove_file(copy).unwrap();
    }
}

/// Does with a page what the API's description says.
fn append(folder: &Path, page: &Value) {
    fs::create_dir_all(folder).unwrap();
    for piece in page["files"].as_array().unwrap() {
        let file = folder.join(piece["name"].as_str().unwrap());
        let before = fs::read_to_string(&file).unwrap_or_default();
        fs::write(file, before + piece["text"].as_str().unwrap()).unwrap();
    }
    for name in page["discard"].as_array().unwrap() {
        _ = fs::remove_file(folder.join(name.as_str().unwrap()));
    }
}

#[tokio::test]
async fn a_tenants_bundle_has_all_of_that_tenant_and_nothing_of_others() {
    let named = operators(&[
        ("otto", "auditor", "tenant = 'acme'"),
        ("gil", "auditor", "tenant = 'globex'"),
        ("vic", "viewer", ""),
    ]);
    let Rig { server: _server, mut gateway, alice } =
        Rig::with(Era::New, &format!("{TOOLS}{named}")).await;
    gateway.forbid(NO_PLAN).await;
    let bob = gateway.member(Era::New, "globex", "bob").await;
    for doc in ["memo", "plan", "plan", "notes"] {
        tokio::join!(alice.save(doc), bob.save(doc));
    }
    let (auditor, name) = (Auditor::of(&gateway).await, gateway.replica());
    let post =
        async |who: &str, body: Value| gateway.api_as(&key(who), "POST", "/v1/bundles", body).await;
    assert_eq!(post("vic", json!({})).await.0, 403);
    assert_eq!(post("otto", json!({ "tenant": "globex" })).await.0, 403);
    // Pages of one line each must still tell whose an outcome is.
    let mut page = post("otto", json!({ "limit": 1 })).await.1;
    assert_eq!(post("gil", json!({ "after": page["next"] })).await.0, 400);
    assert_eq!(post("otto", json!({ "after": "{\"order\":{}}" })).await.0, 400);
    append(&auditor.machine.path("paged"), &page);
    while !page["next"].is_null() {
        page = post("otto", json!({ "limit": 1, "after": page["next"] })).await.1;
        append(&auditor.machine.path("paged"), &page);
    }
    gateway.env.push(("LEASEGATE_OPERATOR_KEY", key("otto")));
    assert!(auditor.export(&gateway, "own", &[]).await.ok);

    let all = gateway.receipts();
    for bundle in ["paged", "own"] {
        let said = auditor.accepts(bundle).await;
        assert!(
            said.contains("for the tenant acme") && said.contains("cannot hold the chain"),
            "{said}"
        );
        let manifest: Value =
            auditor.machine.read(&format!("{bundle}/manifest.json")).parse().unwrap();
        let (own, others): (Vec<_>, Vec<_>) = (all.iter().filter(|line| line["id"].is_string()))
            .partition(|line| line["subjects"]["tenant"] == manifest["tenant_hash"]);
        let (lines, text) = (
            auditor.lines(bundle, &name),
            auditor.machine.read(&format!("{bundle}/{name}.receipts.jsonl")),
        );
        assert!(
            saves(&lines).into_iter().eq(own.into_iter().filter(|line| line["tool"] == "save"))
        );
        assert!(others.iter().any(|line| line["tool"] == "save"));
        for member in others
            .iter()
            .flat_map(|line| [&line["id"], &line["execution"], &line["subjects"]["tenant"]])
        {
            assert!(member.as_str().is_none_or(|own| !text.contains(own)), "{member}");
        }
        let outcomes =
            lines.iter().flat_map(|line| line["calls"].as_array().cloned().unwrap_or_default());
        assert_eq!(outcomes.filter(|call| call[1] == "succeeded").count(), 2);
        let repeats: u64 = lines.iter().filter_map(|line| line["count"].as_u64()).sum();
        assert_eq!(saves(&lines).len() as u64 + repeats, 4);
        assert!(
            lines.iter().any(|line| line["event"] == "exported" && line["about"] == manifest["id"])
        );
    }
    auditor.notices_any_change_of_lines("own", &name).await;
    let manifest = auditor.machine.read("own/manifest.json");
    auditor
        .notices("own", "manifest.json", Some(manifest.replace("acme", "globex")), "was edited")
        .await;
}

#[tokio::test]
async fn the_gateway_does_not_vouch_for_a_chain_that_was_changed_before_the_export() {
    let Rig { server: _server, mut gateway, alice } = Rig::new(Era::New).await;
    let auditor = Auditor::of(&gateway).await;
    alice.save("one").await.text();
    assert!(gateway.stop(Signal::TERM).await);
    // With no gateway running, the command does the export itself.
    assert!(auditor.export(&gateway, "sound", &["--tenant", "acme"]).await.ok);
    auditor.accepts("sound").await;

    for (number, problem) in
        ["removed or reordered", "was edited", "removed from the start", "were removed"]
            .into_iter()
            .enumerate()
    {
        let first = gateway.segments().remove(0);
        let text = segment_text(&first);
        _ = fs::remove_file(first.with_extension("jsonl.zst"));
        let lines = || text.split_inclusive('\n');
        match number {
            0 => fs::write(
                &first,
                String::from_iter(lines().filter(|own| !own.contains("\"save\""))),
            ),
            1 => fs::write(&first, text.replace("\"save\"", "\"echo\"")),
            2 => fs::write(&first, String::from_iter(lines().skip(1))),
            _ => fs::remove_file(&first),
        }
        .unwrap();
        for (kind, options) in [("tenant", &["--tenant", "acme"][..]), ("whole", &[])] {
            let name = format!("{kind}-{number}");
            let ran = auditor.export(&gateway, &name, options).await;
            assert!(!ran.ok && ran.err.contains(problem), "{name}: {}", ran.err);
            let ran = auditor.verify(&name).await;
            assert!(
                !ran.ok && ran.err.contains("found its own chain damaged"),
                "{name}: {}",
                ran.err
            );
        }
        fs::write(&first, &text).unwrap();
    }
}

#[tokio::test]
async fn the_manuals_script_verifies_a_bundle_without_leasegate() {
    let Rig { server: _server, gateway, alice } = Rig::new(Era::New).await;
    alice.save("plan").await.text();
    let auditor = Auditor::of(&gateway).await;
    let page = include_str!("../../docs/reference/bundles.md");
    auditor
        .machine
        .write("verify.py", page.split_once("```python\n").unwrap().1.split_once("```").unwrap().0);
    for (name, options) in [("tenant", &["--tenant", "acme"][..]), ("whole", &[])] {
        assert!(auditor.export(&gateway, name, options).await.ok);
        let line = [
            peer_path(".venv/bin/python"),
            "verify.py".into(),
            name.into(),
            auditor.public_key.clone(),
        ];
        let run =
            async || command(&line).current_dir(&auditor.machine.folder).output().await.unwrap();
        let output = run().await;
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let file = format!("{name}/{}.receipts.jsonl", gateway.replica());
        auditor.machine.write(&file, &auditor.machine.read(&file).replace("\"save\"", "\"echo\""));
        assert!(!run().await.status.success());
    }
}

#[tokio::test]
async fn the_latest_segment_alone_is_verified_from_its_first_line() {
    let Rig { server: _server, mut gateway, alice } = Rig::new(Era::New).await;
    assert!(gateway.stop(Signal::TERM).await);
    gateway.serve(&[]).await;
    alice.at(&gateway).save("plan").await.text();
    assert!(gateway.stop(Signal::TERM).await);
    let (auditor, latest) = (Auditor::of(&gateway).await, gateway.segments().pop().unwrap());
    let (file, text) =
        (format!("copy/{}", latest.file_name().unwrap().display()), segment_text(&latest));
    let verify = async |text: &str| {
        auditor.machine.write(&file, text);
        auditor
            .machine
            .run(&["receipts", "verify", "--dir", "copy", "--public-key", &auditor.public_key])
            .await
    };
    let (ran, first) = (verify(&text).await, json_lines(&text)[0]["seq"].as_u64().unwrap());
    assert!(
        ran.ok && ran.out.contains(&format!("verified from line {first}")),
        "{}{}",
        ran.out,
        ran.err
    );
    assert!(
        ran.out.contains(&format!("lines 1 to {} are not in this copy", first - 1)),
        "{}",
        ran.out
    );
    let ran = verify(text.split_once('\n').unwrap().1).await;
    assert!(!ran.ok && ran.err.contains("were removed"), "{}", ran.err);
}

//! Syslog, with the real rsyslog.

use rustix::process::Signal;
use tempfile::TempDir;
use tokio::process::Child;

use super::*;

/// It has its default limits, and writes each message's parts as a line.
struct Rsyslog {
    folder: TempDir,
    port: u16,
    child: Option<Child>,
}

impl Rsyslog {
    /// With TLS, it wants the certificate `client.pem` in its folder.
    async fn start(has_tls: bool) -> Self {
        let mut own = Self { folder: TempDir::new().unwrap(), port: free_port(), child: None };
        let (folder, port) = (own.folder.path(), own.port);
        let ([cert, key], [client, _]) =
            (certificate(folder, "server"), certificate(folder, "client"));
        let (global, driver) = if has_tls {
            let files = [("CA", client), ("Cert", cert), ("Key", key)];
            let files =
                files.map(|(kind, file)| format!("defaultNetstreamDriver{kind}File=\"{file}\" "));
            (
                files.concat(),
                r#"streamDriver.name="ossl" streamDriver.mode="1" streamDriver.authMode="x509/certvalid""#,
            )
        } else {
            (String::new(), "")
        };
        let config = format!(
            r#"global(workDirectory="{folder}" {global})
            module(load="imtcp" {driver})
            template(name="parts" type="string"
                string="%syslogfacility% %syslogseverity-text% %app-name% %msgid% %msg%\n")
            ruleset(name="own") {{ action(type="omfile" file="{folder}/messages" template="parts") }}
            input(type="imtcp" address="127.0.0.1" port="{port}" ruleset="own")
            action(type="omfile" file="{folder}/log")"#,
            folder = folder.display()
        );
        fs::write(folder.join("conf"), config).unwrap();
        own.run().await;
        own
    }

    async fn run(&mut self) {
        let line = [tool("rsyslogd"), "-n".into(), "-iNONE".into(), "-f".into(), self.file("conf")];
        let mut child = command(&line).stderr(std::process::Stdio::null()).spawn().unwrap();
        wait("rsyslog listens", async || {
            assert!(child.try_wait().unwrap().is_none());
            listens(self.port)
        })
        .await;
        self.child = Some(child);
    }

    fn file(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    fn messages(&self) -> String {
        fs::read_to_string(self.file("messages")).unwrap_or_default()
    }

    fn records(&self) -> Vec<Value> {
        let record = |line: &str| {
            let [facility, _, program, kind, json] = *Vec::from_iter(line.splitn(5, ' ')) else {
                panic!("{line}")
            };
            let record: Value = json.parse().unwrap_or_else(|_| panic!("{line}"));
            assert_eq!(
                [facility, program, kind],
                ["13", "leasegate", record["type"].as_str().unwrap()]
            );
            record
        };
        self.messages()
            .split_inclusive('\n')
            .filter(|own| own.ends_with('\n'))
            .map(record)
            .collect()
    }
}

async fn each_record_is_one_whole_message(rsyslog: &Rsyslog, sinks: &str) -> Gateway {
    let Rig { server: _server, gateway, alice } = rig(sinks).await;
    gateway.forbid(NO_PLAN).await;
    gateway.client(Era::New, HOSTILE).await.save(HOSTILE).await.text();
    alice.save(&"é".repeat(2000)).await.text();
    assert_eq!(alice.save("plan").await.code(), DENY);
    let records = arrive(&gateway, || rsyslog.records()).await;
    let saves = Vec::from_iter(records.iter().filter(|own| own["tool"] == "save"));
    assert_eq!(saves[0]["revealed"]["principal"], HOSTILE);
    assert_eq!(saves[0]["revealed"]["resources"][0], format!("document:{HOSTILE}"));
    assert_eq!(
        [&saves[1]["cut"], &saves[1]["revealed"]["principal"]],
        [&json!(true), &json!("alice")]
    );
    assert!(rsyslog.messages().contains("13 warning leasegate decision"));
    status(&gateway, |own| own["lag_lines"] == 0 && own["cut_records"] == 1).await;
    assert_eq!(findings(&gateway).await[0]["status"], "ok");
    let records = rsyslog.records();
    assert_eq!(HashSet::<_>::from_iter(records.iter().map(|own| &own["id"])).len(), records.len());
    gateway
}

#[tokio::test]
async fn over_tcp_hostile_and_long_records_stay_one_message() {
    let rsyslog = Rsyslog::start(false).await;
    let sinks = sink(&format!("syslog+tcp://127.0.0.1:{}", rsyslog.port), "reveal = true");
    each_record_is_one_whole_message(&rsyslog, &sinks).await;
}

#[tokio::test]
async fn over_tls_both_sides_are_checked() {
    // The handshakes that must fail go to another rsyslog, so that they cannot disturb this one.
    let (rsyslog, other) = (Rsyslog::start(true).await, Rsyslog::start(true).await);
    let url = |own: &Rsyslog| format!("syslog+tls://127.0.0.1:{}", own.port);
    let ca = |own: &Rsyslog| format!("tls.ca = '{}'\n", own.file("server.pem"));
    let pair = |own: &Rsyslog| {
        format!("tls.cert = '{}'\ntls.key = '{}'\n", own.file("client.pem"), own.file("client.key"))
    };
    let sinks = sink(&url(&rsyslog), &format!("{}{}reveal = true", ca(&rsyslog), pair(&rsyslog)))
        + &sink(&url(&other), &format!("{}name = 'untrusting'", pair(&other)))
        + &sink(&url(&other), &format!("{}name = 'anonymous'", ca(&other)));
    let gateway = each_record_is_one_whole_message(&rsyslog, &sinks).await;
    wait("both are refused", async || {
        let list = gateway.api("GET", "/v1/sinks", json!({})).await.1;
        [1, 2]
            .map(|at| &list["sinks"][at])
            .iter()
            .all(|own| own["status"] == "failing" && own["last_delivery_at"].is_null())
    })
    .await;
    assert_eq!(other.messages(), "");
}

#[tokio::test]
async fn what_a_killed_receiver_had_not_read_is_sent_again() {
    let mut rsyslog = Rsyslog::start(false).await;
    let Rig { server: _server, gateway, alice } =
        rig(&sink(&format!("syslog://127.0.0.1:{}", rsyslog.port), "")).await;
    alice.save("first").await.text();
    arrive(&gateway, || rsyslog.records()).await;
    caught_up(&gateway).await;

    // Its kernel goes on taking connections and bytes, so every write succeeds.
    let mut child = rsyslog.child.take().unwrap();
    signal(child.id().unwrap().into(), Signal::STOP);
    alice.save("second").await.text();
    let waiting = status(&gateway, |own| own["lag_seconds"].as_u64() >= Some(4)).await;
    assert_eq!(waiting["status"], "ok");
    child.kill().await.unwrap();
    failing(&gateway).await;
    assert_ne!(ids(&rsyslog.records()), ids(&gateway.receipts()));
    rsyslog.run().await;
    arrive(&gateway, || rsyslog.records()).await;
    caught_up(&gateway).await;
}

#[tokio::test]
async fn a_balancer_that_accepts_and_closes_confirms_nothing() {
    let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let gateway = Gateway::before(
        &nowhere(),
        &sink(&format!("syslog://{}", socket.local_addr().unwrap()), ""),
    )
    .await;
    gateway.key("alice").await;
    let (mut stream, _) = socket.accept().await.unwrap();
    tokio::io::AsyncWriteExt::shutdown(&mut stream).await.unwrap();
    assert!(failing(&gateway).await.contains("may not have read all"));
    assert!(status(&gateway, |_| true).await["last_delivery_at"].is_null());
}

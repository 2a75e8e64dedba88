//! What `[[sinks]]` may say.

use super::*;

#[tokio::test]
async fn a_sink_that_cannot_work_or_would_leak_is_refused_at_its_line() {
    let web = "https://siem.example.com/in";
    let cases = [
        (sink(web, "") + &sink(web, "format = 'OCSF'") + &sink(web, "name = 'again'"), ""),
        (sink("syslog+tls://[::1]", "record_size = '64 KiB'") + &sink("syslog://logs:514", ""), ""),
        (
            sink("file:audit/a.jsonl", "")
                + &sink("file:.leasegate/b.jsonl", "")
                + &sink("stdout", ""),
            "",
        ),
        (
            sink(web, "") + &sink(&format!("{web}?token=b"), ""),
            ":12: an earlier sink has the same `name`",
        ),
        (
            sink("file:a.log", "") + &sink("file:./a.log", "format = 'otlp'"),
            ":12: an earlier sink writes",
        ),
        (sink("udp://logs:514", ""), ":9: write https://"),
        (sink("https://me:s3cret@siem.example.com", ""), "credentials go in `headers`"),
        (sink("syslog+tcp://me:s3cret@logs", ""), "only a host and a port"),
        (sink("file://audit/a.jsonl", ""), "file:///ABSOLUTE/PATH"),
        (sink("syslog+tcp://logs", "tls.ca = 'ca.pem'"), ":8: `tls` goes with"),
        (sink("stdout", "headers.a = 's3cret'"), ":8: `headers` go with"),
        (sink(web, "tls.ca = 'missing.pem'"), "missing.pem"),
        (sink(web, "name = '../x'"), ":10: write 1 to 64"),
        (sink(web, "record_size = 1024"), ":10: write a size from"),
        (sink(web, "format = 'cef'"), "`jsonl`, `ocsf`, `otlp`"),
        (sink("file:leasegate.toml", ""), "for something else"),
        (sink("file:.leasegate/secret", ""), "for something else"),
        (sink("file:.leasegate/receipts/a.jsonl", ""), "for something else"),
        (sink("file:served/logs/a.jsonl", ""), "upstream files"),
        (sink("file:link/a.jsonl", ""), "upstream files"),
        ((0..17).map(|at| sink(web, &format!("name = 's{at}'"))).collect(), "at most 16"),
    ];
    let gateway = Gateway::configured("\n[upstreams.files]\ncommand = ['cat', './served']\n\n");
    gateway.write("served/a.txt", "");
    std::os::unix::fs::symlink("served", gateway.path("link")).unwrap();
    let plain = gateway.read("leasegate.toml");
    for (sinks, problem) in cases {
        gateway.write("leasegate.toml", &format!("{plain}{sinks}"));
        let ran = gateway.run(&["check", "--offline"]).await;
        assert!(ran.ok == problem.is_empty() && ran.err.contains(problem), "{sinks}{}", ran.err);
        assert!(!ran.err.contains("s3cret"), "{}", ran.err);
    }
    assert!(!gateway.path("audit").exists());

    for (url, warns) in [
        ("http://siem", true),
        ("syslog://siem", true),
        (web, false),
        ("http://127.0.0.1:9", false),
    ] {
        gateway.write("leasegate.toml", &format!("{plain}{}", sink(url, "reveal = true")));
        let ran = gateway.run(&["check", "--offline"]).await;
        assert_eq!((ran.ok, ran.err.contains("unencrypted")), (true, warns), "{url}");
    }
}

//! What holds for every gateway of the whole run, checked as it is dropped: its receipts, log and
//! metrics show nothing that the tests plant, and replay reproduces every verdict.

use std::{
    collections::BTreeSet,
    fs,
    io::{Read, Write},
    net::TcpStream,
    path::{Path, PathBuf},
    time::Duration,
};

use super::*;

/// The callers, tokens, resources and content that the tests use.
const PLANTED: [&str; 12] = [
    "alice",
    "mallory",
    "\"bob\"",
    "acme",
    "globex",
    "lg_",
    "eyJhbGci",
    "document:",
    "payroll",
    "report on",
    "\"hello",
    "AKIAQ7",
];

pub fn assert_names_nobody(what: &str, text: &str) {
    // Sealed values are base64, and spell any short word sooner or later.
    let words = text
        .split('"')
        .filter(|part| !(part.len() > 40 && part.starts_with('A') && !part.contains([' ', '.'])));
    let clear = Vec::from_iter(words).join("\"");
    for planted in PLANTED {
        let line = clear.lines().find(|line| line.contains(planted));
        assert!(line.is_none(), "{what} shows {planted}: {line:?}");
    }
}

/// The lines of a segment, which the gateway may compress or remove at any moment.
pub fn segment_text(plain: &Path) -> String {
    fs::read_to_string(plain).unwrap_or_else(|_| {
        let Ok(file) = fs::File::open(plain.with_extension("jsonl.zst")) else { return "".into() };
        String::from_utf8(zstd::decode_all(file).unwrap()).unwrap()
    })
}

impl Gateway {
    /// The files in the receipts' folder whose names end in `end`, in order.
    pub fn receipt_files(&self, end: &str) -> Vec<PathBuf> {
        let files = fs::read_dir(self.path(".leasegate/receipts")).unwrap();
        let mut files = Vec::from_iter(files.map(|file| file.unwrap().path()));
        files.retain(|file| file.to_str().unwrap().ends_with(end));
        files.sort();
        files
    }

    /// The name of each segment's plain file, also if a compressed one has taken its place.
    pub fn segments(&self) -> Vec<PathBuf> {
        let mut files = BTreeSet::from_iter(self.receipt_files(".jsonl"));
        files.extend(self.receipt_files(".jsonl.zst").iter().map(|file| file.with_extension("")));
        files.into_iter().collect()
    }

    pub fn receipts(&self) -> Vec<Value> {
        self.segments().iter().flat_map(|file| json_lines(&segment_text(file))).collect()
    }

    /// The value of a metric about the receipts.
    pub async fn receipts_gauge(&self, name: &str) -> u64 {
        let (metrics, label) = (self.metrics().await, format!("leasegate_receipts_{name} "));
        metrics.lines().find_map(|line| line.strip_prefix(&label)).unwrap().parse().unwrap()
    }

    /// `None` if it does not run, or its test has made it hang.
    fn last_metrics(&self) -> Option<String> {
        let token = fs::read_to_string(self.path(".leasegate/admin-token")).ok()?;
        let mut port =
            TcpStream::connect(self.child.as_ref().and(self.admin.strip_prefix("http://"))?)
                .ok()?;
        port.set_read_timeout(Some(Duration::from_secs(2))).ok()?;
        write!(port, "GET /metrics HTTP/1.0\r\nAuthorization: Bearer {token}\r\n\r\n").ok()?;
        let mut text = String::new();
        port.read_to_string(&mut text).ok().map(|_| text)
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        if std::thread::panicking()
            || self.admin.is_empty()
            || !self.path(".leasegate/receipts").is_dir()
        {
            return;
        }
        assert_names_nobody("a metric", &self.last_metrics().unwrap_or_default());
        // A warning may quote a path or a URL of the config.
        let log = self.read("log").replace("/acme", "/");
        assert_names_nobody("the log", &log);
        for file in self.segments() {
            assert_names_nobody("a receipt", &segment_text(&file));
        }
        let replay = self.command(&["receipts", "replay"]).as_std_mut().output().unwrap();
        assert!(replay.status.success(), "replay: {}", String::from_utf8_lossy(&replay.stderr));
    }
}

impl Gateway {
    /// Every page of a search, as one, with the last page's `replicas`.
    pub async fn search(&self, query: &str) -> (Vec<Value>, Value) {
        let (mut rows, mut after) = (Vec::new(), String::new());
        loop {
            let (status, page) =
                self.api("GET", &format!("/v1/receipts?{query}{after}"), json!({})).await;
            assert_eq!(status, 200, "{page}");
            rows.extend_from_slice(page["receipts"].as_array().unwrap());
            let Some(next) = page["next"].as_str() else { return (rows, page["replicas"].clone()) };
            after = format!("&after={next}");
        }
    }

    pub fn replica(&self) -> String {
        self.read(".leasegate/replica").trim().into()
    }
}

/// What each of `rows` has at `pointer`.
pub fn column(rows: &[Value], pointer: &str) -> Vec<Value> {
    rows.iter().map(|row| row.pointer(pointer).cloned().unwrap_or_default()).collect()
}

//! A record as a receiver gets it: in the sink's format, on one line, and cut if it must be.

use std::fmt::Write;

use serde_json::Value;

use super::format;
use crate::{
    clock::{self, UnixMs},
    config::{Sink, SinkFormat, SinkUrl},
    receipts::Record,
};

/// rsyslog keeps 8096 bytes of a message by default.
const SYSLOG_BYTES: usize = 8000;
/// The most items in a list or members in an object, and bytes in a string, at each step of cutting.
const CUTS: [(usize, usize); 6] =
    [(2048, 16_384), (256, 4096), (64, 1024), (32, 512), (16, 256), (16, 64)];
/// What the last step leaves. None of it is a caller's text, so no caller can make a record that its
/// receiver refuses.
const ESSENTIAL: [&str; 14] = [
    "id",
    "seq",
    "time",
    "type",
    "replica",
    "verdict",
    "event",
    "about",
    "execution",
    "outcome",
    "duration_ms",
    "of",
    "count",
    "last_seq",
];

pub(super) struct Message {
    record: Record,
    /// How many steps of cutting `text` has had.
    cuts: usize,
    pub(super) text: String,
}

/// Makes one sink's messages.
pub(super) struct Wording {
    format: SinkFormat,
    /// OTLP has a frame around its records. Over HTTP a batch shares one.
    frames_each: bool,
    /// The machine's name, if messages are for syslog.
    syslog_host: Option<String>,
    max_bytes: usize,
}

impl Message {
    pub(super) fn is_cut(&self) -> bool {
        self.cuts > 0
    }

    pub(super) fn time(&self) -> Option<UnixMs> {
        clock::parse(format::text(&self.record, "time"))
    }

    pub(super) fn id(&self) -> &str {
        format::text(&self.record, "id")
    }
}

impl Wording {
    pub(super) fn new(sink: &Sink) -> Self {
        let is_syslog = matches!(sink.url, SinkUrl::Syslog { .. });
        Self {
            format: sink.format,
            frames_each: !matches!(sink.url, SinkUrl::Http(_)),
            syslog_host: is_syslog.then(host_name),
            max_bytes: sink.record_size.or(is_syslog.then_some(SYSLOG_BYTES)).unwrap_or(usize::MAX),
        }
    }

    pub(super) fn message(&self, record: Record) -> Message {
        let mut message = Message { record, cuts: 0, text: String::new() };
        self.restore(&mut message);
        message
    }

    /// Leaves only the cuts that the sink's own limit needs.
    pub(super) fn restore(&self, message: &mut Message) {
        (message.cuts, message.text) = (0, self.text(message.record.clone()));
        while message.text.len() > self.max_bytes && self.cut(message) {}
    }

    /// Makes the message shorter. Returns false if only its essentials are left.
    pub(super) fn cut(&self, message: &mut Message) -> bool {
        for step in message.cuts..=CUTS.len() {
            let mut record = message.record.clone();
            match CUTS.get(step) {
                Some(limits) => record.values_mut().for_each(|value| trim(value, *limits)),
                None => record.retain(|name, _| ESSENTIAL.contains(&name.as_str())),
            }
            record.insert("cut".into(), true.into());
            let text = self.text(record);
            if text.len() < message.text.len() {
                (message.cuts, message.text) = (step + 1, text);
                return true;
            }
        }
        false
    }

    fn text(&self, record: Record) -> String {
        let header = self.syslog_host.as_ref().map(|host| syslog_header(host, &record));
        let json = match self.format {
            SinkFormat::Jsonl => Value::Object(record).to_string(),
            SinkFormat::Ocsf => format::ocsf::event(record).to_string(),
            SinkFormat::Otlp if self.frames_each => {
                format::otlp::request([&*format::otlp::log_record(record).to_string()])
            }
            SinkFormat::Otlp => format::otlp::log_record(record).to_string(),
        };
        // JSON lets these stand in a string, and some readers take them for a line's end or a command.
        let is_ascii = header.is_some();
        let is_unsafe = |c: char| {
            c.is_control() || matches!(c, '\u{2028}' | '\u{2029}') || (is_ascii && !c.is_ascii())
        };
        let mut text = header.unwrap_or_default();
        for c in json.chars() {
            if is_unsafe(c) {
                c.encode_utf16(&mut [0; 2]).iter().for_each(|own| _ = write!(text, "\\u{own:04x}"));
            } else {
                text.push(c);
            }
        }
        text
    }
}

fn trim(value: &mut Value, limits @ (items, bytes): (usize, usize)) {
    match value {
        Value::String(text) => text.truncate(text.floor_char_boundary(bytes)),
        Value::Array(list) => {
            list.truncate(items);
            list.iter_mut().for_each(|item| trim(item, limits));
        }
        Value::Object(members) => {
            *members = std::mem::take(members).into_iter().take(items).collect();
            members.values_mut().for_each(|member| trim(member, limits));
        }
        _ => {}
    }
}

/// RFC 5424, with the facility "log audit" and no structured data.
fn syslog_header(host: &str, record: &Record) -> String {
    let priority = 13 * 8 + if format::is_warning(record) { 4 } else { 6 };
    let time = clock::rfc3339(format::time(record));
    let [replica, kind] = ["replica", "type"].map(|name| field(format::text(record, name), 32));
    format!("<{priority}>1 {time} {host} leasegate {replica} {kind} - ")
}

fn field(text: &str, max_bytes: usize) -> String {
    let text = String::from_iter(text.chars().filter(char::is_ascii_graphic).take(max_bytes));
    if text.is_empty() { "-".into() } else { text }
}

fn host_name() -> String {
    field(&std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default(), 255)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 48, ..crate::seeded() })]

        #[test]
        fn any_record_becomes_one_line_that_fits_and_keeps_its_id(
            text in "(?s).{0,200}",
            count in 0..80usize,
            max_bytes in 2000..9000usize,
            format in prop::sample::select(&[0, 1, 2]),
        ) {
            let id = clock::new_id().to_string();
            let Value::Object(record) = json!({
                "id": id, "seq": u64::MAX, "time": clock::rfc3339(0), "type": "decision",
                "verdict": "quarantine", "execution": id, "tool": text, "replica": "5e1f09ab",
                "revealed": { "principal": text, "resources": vec![&text; count] },
            }) else { unreachable!() };
            let format = [SinkFormat::Jsonl, SinkFormat::Ocsf, SinkFormat::Otlp][format];
            let syslog_host = Some("h".repeat(255));
            let wording = Wording { format, frames_each: true, syslog_host, max_bytes };
            let message = wording.message(record.clone());
            prop_assert!(message.text.len() <= max_bytes && message.text.contains(&id));
            prop_assert!(message.text.bytes().all(|byte| (b' '..=b'~').contains(&byte)));
            let json: Value = message.text.splitn(8, ' ').last().unwrap().parse().unwrap();
            if format == SinkFormat::Jsonl {
                prop_assert_eq!(json.get("cut").is_some(), message.is_cut());
                prop_assert_eq!(json == Value::Object(record), !message.is_cut());
            }
        }
    }
}

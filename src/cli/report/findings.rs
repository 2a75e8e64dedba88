//! What the page shows of the rows that stream by. Its memory is bounded, however many they are.

use std::collections::{BTreeMap, HashMap};

use serde_json::Value;

use crate::cli::{terminal::items, usage::rules_of};

/// The most rows of one table on the page. The CSV files have all.
pub(super) const MAX_ROWS: usize = 500;
/// Past this many kinds of refusals, further kinds are only counted.
const MAX_GROUPS: usize = 20_000;
/// A name or a cause is cut to this many bytes for its group.
const MAX_LABEL_BYTES: usize = 256;

#[derive(Default)]
pub(super) struct Findings {
    pub(super) refusals: Groups,
    pub(super) refused_credentials: Groups,
    /// The events of each request for approval, and of each revocation.
    pub(super) approvals: Stories,
    pub(super) revocations: Stories,
    pub(super) changes: Rows,
    pub(super) keys: Rows,
    pub(super) other_acts: Rows,
    /// How many there are of each kind of event.
    pub(super) events: BTreeMap<String, u64>,
    /// A change counts once, though each replica records it.
    pub(super) policy_changes: u64,
    last_policy: String,
    /// The rows whose names are erased, and the time of the last.
    pub(super) erased: u64,
    pub(super) last_erased: String,
    pub(super) unknown_outcomes: u64,
    pub(super) cut_details: u64,
}

#[derive(Default)]
pub(super) struct Rows {
    pub(super) kept: Vec<Value>,
    pub(super) left_out: u64,
}

/// Events that are about the same thing, in the order in which the things first came.
#[derive(Default)]
pub(super) struct Stories {
    pub(super) kept: Vec<Story>,
    places: HashMap<String, usize>,
    pub(super) events_left_out: u64,
}

/// It has the first event of each kind, and how many of that kind there were.
#[derive(Default)]
pub(super) struct Story {
    events: Vec<(Value, u64)>,
    /// Those of the calls that ran under its approval, or that its denial refused.
    pub(super) resources: String,
}

/// Counts by labels.
#[derive(Default)]
pub(super) struct Groups {
    groups: HashMap<[String; 4], Group>,
    pub(super) total: u64,
    /// This much of the total is in no group.
    pub(super) ungrouped: u64,
}

pub(super) struct Group {
    pub(super) count: u64,
    pub(super) last: String,
    /// The id of the last one's receipt.
    pub(super) receipt: String,
}

impl Findings {
    pub(super) fn add(&mut self, row: &Value) {
        if row.get("revealed").is_some_and(Value::is_null) {
            self.erased += 1;
            self.last_erased = text(row, "/time").max(&self.last_erased).into();
        }
        self.cut_details += u64::from(row.pointer("/revealed/details/cut").is_some());
        match row.get("event").and_then(Value::as_str) {
            Some(event) => self.add_event(event, row),
            None => self.add_call(row),
        }
    }

    fn add_call(&mut self, row: &Value) {
        let request = [text(row, "/grant"), text(row, "/denial")].concat();
        let Stories { kept, places, .. } = &mut self.approvals;
        if let Some(story) = places.get(&request).and_then(|at| kept.get_mut(*at)) {
            story.resources = resources(row);
        }
        let (why, count) = match (text(row, "/outcome"), number(row, "/folded/refusals")) {
            ("refused" | "withheld", _) => (cause(row).to_string(), 1 + number(row, "/repeats")),
            (outcome, later) => {
                self.unknown_outcomes += u64::from(outcome == "unknown");
                (
                    "a later step was refused, such as a commit, a connection or a recheck".into(),
                    later,
                )
            }
        };
        if count > 0 {
            let target = row.get("tool").or(row.get("method")).and_then(Value::as_str);
            let target = format!(
                "{} / {} {}",
                text(row, "/upstream"),
                target.unwrap_or_default(),
                resources(row)
            );
            self.refusals.add(
                [principal(row), text(row, "/revealed/tenant"), target.trim_end(), &why],
                count,
                row,
            );
        }
    }

    fn add_event(&mut self, event: &str, row: &Value) {
        *self.events.entry(event.into()).or_default() += 1;
        if event == "policy_changed" {
            let (from, to) = (detail(row, "from"), detail(row, "to"));
            // Erased details leave no way to tell.
            let is_new = to.is_empty() || (!from.is_empty() && to != self.last_policy);
            self.policy_changes += u64::from(is_new);
            self.last_policy = to.into();
        }
        match event {
            "approval_requested" | "approved" | "approval_denied" | "approval_used" => {
                self.approvals.add(row);
            }
            "revoked" | "cut_off" | "lifted" => self.revocations.add(row),
            "signal" if text(row, "/impact") != "recheck" => self.revocations.add(row),
            "policy_changed" | "policy_refused" | "config_changed" | "config_refused" => {
                self.changes.add(row);
            }
            "key_created" => self.keys.add(row),
            "credential_refused" => {
                let [why, kind] = ["why", "credential"].map(|name| detail(row, name));
                let (what, session) = (format!("{why} {kind}"), text(row, "/revealed/session"));
                let labels = [principal(row), text(row, "/revealed/tenant"), session, &what];
                let attempts = number(row, "/revealed/details/attempts").max(1);
                self.refused_credentials.add(labels, attempts, row);
            }
            // Looking changes nothing, and a reload's changes have their own events.
            "searched" | "revealed" | "access_reviewed" | "reloaded" => {}
            _ if row.get("operator").is_some() || event == "loss_accepted" => {
                self.other_acts.add(row);
            }
            _ => {}
        }
    }

    pub(super) fn count(&self, event: &str) -> u64 {
        self.events.get(event).copied().unwrap_or(0)
    }
}

impl Rows {
    fn add(&mut self, row: &Value) {
        if self.kept.len() < MAX_ROWS { self.kept.push(row.clone()) } else { self.left_out += 1 }
    }
}

impl Stories {
    fn add(&mut self, row: &Value) {
        let about = text(row, "/about");
        if !self.places.contains_key(about) && self.kept.len() < MAX_ROWS {
            self.places.insert(about.into(), self.kept.len());
            self.kept.push(Story::default());
        }
        let Some(Story { events, .. }) =
            self.places.get(about).and_then(|at| self.kept.get_mut(*at))
        else {
            self.events_left_out += 1;
            return;
        };
        match events.iter_mut().find(|(own, _)| own.get("event") == row.get("event")) {
            // A revocation that failed is repeated, and it is the last try that stopped the work.
            Some(known) if text(row, "/event") == "cut_off" && !has_stopped(&known.0) => {
                *known = (row.clone(), known.1 + 1);
            }
            Some((_, count)) => *count += 1,
            None => events.push((row.clone(), 1)),
        }
    }
}

impl Story {
    pub(super) fn first(&self) -> &Value {
        self.events.first().map_or(&Value::Null, |(row, _)| row)
    }

    pub(super) fn event(&self, name: &str) -> Option<&Value> {
        self.find(name).map(|(row, _)| row)
    }

    pub(super) fn count(&self, name: &str) -> u64 {
        self.find(name).map_or(0, |(_, count)| *count)
    }

    fn find(&self, name: &str) -> Option<&(Value, u64)> {
        self.events.iter().find(|(row, _)| text(row, "/event") == name)
    }
}

impl Groups {
    fn add(&mut self, labels: [&str; 4], count: u64, row: &Value) {
        self.total += count;
        let labels = labels.map(|own| cut(own, MAX_LABEL_BYTES));
        let before = self.groups.get(&labels).map(|group| group.count);
        if before.is_none() && self.groups.len() >= MAX_GROUPS {
            self.ungrouped += count;
            return;
        }
        let (last, receipt) = (text(row, "/time").into(), text(row, "/id").into());
        self.groups.insert(labels, Group { count: before.unwrap_or(0) + count, last, receipt });
    }

    /// The largest come first.
    pub(super) fn sorted(&self) -> Vec<(&[String; 4], &Group)> {
        let mut all = Vec::from_iter(&self.groups);
        all.sort_by(|a, b| b.1.count.cmp(&a.1.count).then(a.0.cmp(b.0)));
        all
    }
}

fn resources(row: &Value) -> String {
    let all = Vec::from_iter(items(row, "/revealed/resources").iter().filter_map(Value::as_str));
    cut(&all.join(", "), MAX_LABEL_BYTES)
}

/// Says in a few words why a call was refused.
fn cause(row: &Value) -> String {
    let is = |fact: &str, value: Value| row.pointer(&format!("/facts/{fact}")) == Some(&value);
    let rules = rules_of(row);
    match text(row, "/facts/flaw") {
        _ if text(row, "/outcome") == "withheld" => "its result was withheld".into(),
        // The row has the first decision, and a later one refused the call.
        _ if text(row, "/verdict") == "allow" => "refused after it had begun".into(),
        _ if text(row, "/verdict") == "pending" => "its approval was not given".into(),
        "disapproved" => "an approver denied it".into(),
        "" if is("revoked", true.into()) => "the caller was revoked".into(),
        "" if is("cancelled", true.into()) => "its work was cancelled".into(),
        "" if is("expired", true.into()) => "its task had expired".into(),
        "" if is("policy", "deny".into()) && rules.is_empty() => "policy".into(),
        "" if is("policy", "deny".into()) => format!("policy: {}", rules.join(", ")),
        "" if is("engine", "deny".into()) => "the outside engine".into(),
        "" => "no decision in time".into(),
        flaw => flaw.replace('_', " "),
    }
}

pub(super) fn has_stopped(cut_off: &Value) -> bool {
    cut_off.pointer("/revealed/details/stopped") == Some(&Value::Bool(true))
}

pub(super) fn principal(row: &Value) -> &str {
    if row.get("revealed").is_some_and(Value::is_null) {
        "(erased)"
    } else {
        text(row, "/revealed/principal")
    }
}

/// It is empty if there is none.
pub(super) fn text<'a>(row: &'a Value, pointer: &str) -> &'a str {
    row.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

pub(super) fn detail<'a>(row: &'a Value, name: &str) -> &'a str {
    text(row, &format!("/revealed/details/{name}"))
}

pub(super) fn number(row: &Value, pointer: &str) -> u64 {
    row.pointer(pointer).and_then(Value::as_u64).unwrap_or_default()
}

fn cut(text: &str, most: usize) -> String {
    let (kept, rest) = text.split_at(text.floor_char_boundary(most));
    [kept, if rest.is_empty() { "" } else { "…" }].concat()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_is_past_a_limit_is_counted_and_not_kept() {
        let mut findings = Findings::default();
        for number in 0..MAX_GROUPS + 7 {
            let names =
                json!({ "principal": format!("{number:0300}").chars().rev().collect::<String>() });
            findings.add(&json!({ "outcome": "refused", "repeats": 1, "revealed": names }));
        }
        let Groups { groups, total, ungrouped } = &findings.refusals;
        assert_eq!(
            (groups.len(), *total, *ungrouped),
            (MAX_GROUPS, 2 * (MAX_GROUPS as u64 + 7), 14)
        );
        assert!(groups.keys().all(|[name, ..]| name.len() <= MAX_LABEL_BYTES + 3));
        for event in ["revoked", "lifted"] {
            for about in 0..MAX_ROWS + 2 {
                findings.add(&json!({ "event": event, "about": about.to_string() }));
            }
        }
        let Stories { kept, events_left_out, .. } = &findings.revocations;
        assert_eq!((kept.len(), *events_left_out), (MAX_ROWS, 4));
        assert!(kept.iter().all(|story| story.count("lifted") == 1));
    }
}

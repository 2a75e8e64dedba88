//! The report's page. It has no script, and loads nothing.

use serde_json::Value;

use super::{
    findings::{Groups, MAX_ROWS, Rows, Story, detail, has_stopped, number, principal, text},
    gather::Report,
    html::{Html, html, moment, table, thousands},
    plots,
};
use crate::{cli::terminal::items, clock};

const UNSEEN: &str = "None names this tenant. An operator of one tenant does not see the others.";

pub(super) fn render(report: &Report, missing: &[String]) -> String {
    let Report { scope, findings, by_person, by_tool, by_day, .. } = report;
    // What the report has not seen is not said not to have happened.
    let is_whole = report.coverage.missing.is_empty();
    let or_unseen = |words| if scope.is_confined { UNSEEN } else { words };
    let sections = [
        ("What is missing", gaps(missing)),
        ("Summary", summary(report)),
        ("Calls by day", plots::calls_by_day(by_day, scope.since, scope.until)),
        ("Usage by person", usage(by_person, ["Person", "Tenant"], ["/principal", "/tenant"])),
        ("Usage by tool", usage(by_tool, ["Tool", "Upstream"], ["/tool", "/upstream"])),
        ("Refusals", groups(&findings.refusals, ["Call", "Why"], "Nothing was refused.")),
        ("Refused credentials", refused_credentials(&findings.refused_credentials)),
        ("Approvals", approvals(&findings.approvals.kept, is_whole)),
        (
            "Revocations",
            revocations(&findings.revocations.kept, or_unseen("Nobody was revoked."), is_whole),
        ),
        (
            "Changes of policy and config",
            changes(&findings.changes, or_unseen("None is on record.")),
        ),
        ("New keys", keys(&findings.keys)),
        ("Other acts of operators", other_acts(&findings.other_acts)),
    ];
    let sections =
        sections.map(|(title, body)| html!("<section><h2>{}</h2>\n{}</section>\n", title, body));
    let whose = scope.tenant.as_ref().map_or("all tenants".into(), |name| format!("tenant {name}"));
    let time = |time| moment(&clock::rfc3339(time));
    let replicas = report.coverage.searched.difference(&report.coverage.missing);
    let page = html!(
        r#"<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Audit report for {0}</title>
<style>{1}</style></head>
<body><header><h1>Audit report for {0}</h1>
<p class="period">From {2} until {3}. All times are UTC.</p>
<p class="note">Made by {4} at {5} with leasegate {6}, from the receipts of these replicas: {7}.</p></header>
<main>{8}</main>
<footer class="note">This page is not signed. To check the receipts behind it, verify a bundle of the same period. To see why a call was decided as it was, run <code>leasegate receipts explain RECEIPT</code>.</footer>
</body></html>
"#,
        whose,
        Html::of_markup(include_str!("report.css").into()),
        scope.since.map_or("the oldest receipt".into(), time),
        time(scope.until),
        &*scope.operator,
        time(scope.made_at),
        env!("CARGO_PKG_VERSION"),
        Vec::from_iter(replicas.map(String::as_str)).join(", "),
        Html::from_iter(sections),
    );
    page.to_string()
}

fn gaps(missing: &[String]) -> Html {
    if missing.is_empty() {
        return html!(
            r#"<p class="whole">Nothing. Every replica answered, no receipt of the period has been removed, no name has been erased, and no table is cut.</p>"#
        );
    }
    let items = missing.iter().map(|gap| html!("<li>{}</li>", gap.as_str()));
    html!(r#"<ul class="gaps">{}</ul>"#, Html::from_iter(items))
}

fn summary(Report { scope, by_day, by_person, findings, .. }: &Report) -> Html {
    let sum = |part| by_day.iter().map(|row| number(row, part)).sum::<u64>();
    let figures = [
        ("tool calls", sum("/calls")),
        ("reads of resources and prompts", sum("/reads")),
        ("calls and reads refused", sum("/refused")),
        ("people and services", by_person.len() as u64),
        ("approvals given", findings.count("approved")),
        ("approvals denied", findings.count("approval_denied")),
        ("revocations", findings.count("revoked")),
        ("policy changes", findings.policy_changes),
    ];
    // The last two count events that mostly name no tenant.
    let seen = figures.len() - if scope.is_confined { 2 } else { 0 };
    let figures = figures
        .into_iter()
        .take(seen)
        .map(|(what, count)| html!("<li><b>{}</b> {}</li>", count, what));
    html!(r#"<ul class="figures">{}</ul>"#, Html::from_iter(figures))
}

fn usage(rows: &[Value], [name, group]: [&str; 2], at: [&str; 2]) -> Html {
    let most =
        rows.iter().map(|row| number(row, "/calls") + number(row, "/reads")).max().unwrap_or(0);
    let line = |row: &Value| {
        let [name, group] = at.map(|at| text(row, at));
        let [calls, reads, allowed, pending, refused] =
            ["/calls", "/reads", "/allowed", "/pending", "/refused"]
                .map(|at| number(row, at).into());
        let name = match name {
            "" if row.get("erased").is_some() => "(erased)".into(),
            "" if row.get("is_rest").is_some() => html!("<i>all others</i>"),
            "" => html!("<i>none</i>"),
            name => name.into(),
        };
        let (bar, last) = (plots::usage_bar(row, most), when(text(row, "/last")));
        [name, group.into(), bar, calls, reads, allowed, pending, refused, last]
    };
    let headings = [
        name,
        group,
        "Share",
        "#Tool calls",
        "#Reads",
        "#Allowed",
        "#Pending",
        "#Refused",
        "Last call",
    ];
    table(headings, rows.iter().take(MAX_ROWS).map(line), "There was none.")
}

fn groups(groups: &Groups, [what, why]: [&str; 2], none: &str) -> Html {
    let all = groups.sorted();
    let most = all.first().map_or(0, |(_, group)| group.count);
    let rows = all.into_iter().take(MAX_ROWS).map(|([person, tenant, what, why], group)| {
        [
            noted(person.as_str(), tenant),
            what.as_str().into(),
            why.as_str().into(),
            plots::bar(&[("refused", group.count)], most),
            group.count.into(),
            html!("{}<small><code>{}</code></small>", when(&group.last), &*group.receipt),
        ]
    });
    table(["Person", what, why, "Share", "#Times", "Last time and receipt"], rows, none)
}

fn refused_credentials(all: &Groups) -> Html {
    let table = groups(all, ["Login or key", "Why"], "No revoked or expired credential was shown.");
    let delay =
        "Repeats are recorded up to an hour late, so the last of them may be in the next period.";
    html!(r#"{}<p class="note">{}</p>"#, table, if all.total > 0 { delay } else { "" })
}

/// Where an event that the report lacks may be.
fn earlier(is_whole: bool) -> &'static str {
    if is_whole { "earlier" } else { "earlier, or at a missing replica" }
}

fn approvals(stories: &[Story], is_whole: bool) -> Html {
    let line = |story: &Story| {
        let (first, granted) = (story.first(), story.event("approved"));
        let target = ["tool", "prompt", "resource"].map(|kind| detail(first, kind)).concat();
        let (outcome, ruling) = match (granted, story.event("approval_denied")) {
            (Some(grant), _) => (html!(r#"<b class="good">approved</b>"#), grant),
            (_, Some(denial)) => (html!(r#"<b class="bad">denied</b>"#), denial),
            _ if story.count("approval_used") > 0 => {
                (html!("approved {}", earlier(is_whole)), &Value::Null)
            }
            _ if is_whole => ("not decided".into(), &Value::Null),
            _ => ("not decided, or at a missing replica".into(), &Value::Null),
        };
        let uses = granted.and_then(|grant| grant.pointer("/revealed/details/uses")?.as_u64());
        let terms =
            uses.map(|uses| format!("of {uses}, until {}", moment(detail(ruling, "expires_at"))));
        let asked = story.event("approval_requested").map(|row| when(text(row, "/time")));
        [
            asked.unwrap_or_else(|| earlier(is_whole).into()),
            person(first),
            html!(
                "{}<small>{}</small>",
                noted(target, text(first, "/upstream")),
                &*story.resources
            ),
            outcome,
            act(ruling),
            text(ruling, "/revealed/reason").into(),
            noted(
                html!(
                    "{}{}",
                    if is_whole { "" } else { "at least " },
                    story.count("approval_used")
                ),
                &terms.unwrap_or_default(),
            ),
        ]
    };
    let headings = ["Asked", "Person", "Call", "Decision", "Who and when", "Why", "Uses"];
    table(headings, stories.iter().map(line), "No approval was asked for.")
}

fn revocations(stories: &[Story], none: &str, is_whole: bool) -> Html {
    let milliseconds = |row| number(row, "/revealed/details/milliseconds");
    let cut_offs = stories.iter().filter_map(|story| story.event("cut_off"));
    let longest = cut_offs.map(milliseconds).max().unwrap_or(0);
    let cut_off = |row| {
        let time = milliseconds(row);
        let counts = ["calls", "streams", "tasks", "sealed_tasks"].into_iter().filter_map(|kind| {
            let count = number(row, &format!("/revealed/details/{kind}"));
            (count > 0).then(|| {
                format!("{}: {count}", kind.replace("sealed_tasks", "sealed tasks left to finish"))
            })
        });
        let (class, words, note) = match row.pointer("/revealed/details") {
            None => return "(erased)".into(),
            _ if has_stopped(row) => {
                ("time", html!("{} ms", time), Vec::from_iter(counts).join(", "))
            }
            _ => (
                "refused",
                html!(r#"<b class="bad">not stopped</b> after {} ms"#, time),
                detail(row, "problem").into(),
            ),
        };
        noted(html!("{}{}", words, plots::bar(&[(class, time)], longest)), &note)
    };
    let line = |story| {
        let story: &Story = story;
        let (began, why) = match (story.event("revoked"), story.event("signal")) {
            (Some(row), _) => (act(row), text(row, "/revealed/reason").into()),
            (_, Some(row)) => {
                let impact = text(row, "/impact").replace('_', " ");
                (
                    noted("the identity provider", &moment(text(row, "/time"))),
                    format!("signal: {impact}"),
                )
            }
            _ => (earlier(is_whole).into(), String::new()),
        };
        let lifted =
            story.event("lifted").map(|row| html!("{}{}", act(row), text(row, "/revealed/reason")));
        [
            subject(story.first()),
            began,
            why.into(),
            story.event("cut_off").map_or_else(|| html!("<i>not measured</i>"), cut_off),
            lifted.unwrap_or_default(),
        ]
    };
    let headings = ["Revoked", "Who and when", "Why", "Time to cut off", "Lifted"];
    table(headings, stories.iter().map(line), none)
}

fn changes(rows: &Rows, none: &str) -> Html {
    let line = |row: &Value| {
        let is_first = row.pointer("/revealed/details/first").is_some()
            || (!detail(row, "to").is_empty() && detail(row, "from").is_empty());
        let how = match detail(row, "via") {
            "start" if is_first => "the first on record",
            "start" => "edited while stopped",
            "edit" => "a file was edited",
            "reload" => "by a reload",
            _ => "",
        };
        let what = html!(
            "{}<small>{}</small><small>replica {}</small>",
            text(row, "/event").replace('_', " "),
            how,
            text(row, "/replica")
        );
        [act(row), what, difference(row.pointer("/revealed/details").unwrap_or(&Value::Null))]
    };
    table(["Who and when", "What", "Details"], rows.kept.iter().map(line), none)
}

/// The details of any change of policy or config.
fn difference(details: &Value) -> Html {
    let [from, to, problem] = ["/from", "/to", "/problem"].map(|at| text(details, at));
    let hashes = [("from", from), ("to", to)].into_iter().filter(|(_, hash)| !hash.is_empty());
    let hashes =
        Html::from_iter(hashes.map(|(word, hash)| html!("{} <code>{}</code> ", word, hash)));
    let files = items(details, "/files").iter();
    let files = files.map(|file| format!("{} {}", text(file, "/name"), text(file, "/change")));
    let rules = [("removed", "−"), ("added", "+")].into_iter().flat_map(|(kind, sign)| {
        items(details, &format!("/{kind}")).iter().map(move |rule| {
            let place = format!("{kind}, {}:{}", text(rule, "/file"), number(rule, "/line"));
            html!(
                r#"<pre class="{}">{} {}<small>{}</small></pre>"#,
                kind,
                sign,
                text(rule, "/text"),
                place
            )
        })
    });
    let settings = items(details, "/settings").iter().map(|setting| {
        let values = match (setting.get("from"), setting.get("to")) {
            (Some(from), Some(to)) => format!(" from {from} to {to}"),
            (Some(from), None) => format!(", was {from}"),
            (None, Some(to)) => format!(", is {to}"),
            (None, None) => String::new(),
        };
        let [name, change] = ["/name", "/change"].map(|at| text(setting, at));
        html!("<div><code>{}</code> {}{}</div>", name, change, values)
    });
    let unlisted: u64 = ["/added", "/removed", "/settings"]
        .map(|at| {
            number(details, &format!("{at}_count")).saturating_sub(items(details, at).len() as u64)
        })
        .iter()
        .sum();
    let more = (unlisted > 0).then(|| html!("<i>and {} more</i>", thousands(unlisted)));
    let head = html!("<small>{}</small>{}{}", hashes, Vec::from_iter(files).join(", "), problem);
    Html::from_iter([head].into_iter().chain(rules).chain(settings).chain(more))
}

fn keys(rows: &Rows) -> Html {
    let line = |row: &Value| {
        let list = |name: &str| {
            let all = items(row, &format!("/revealed/details/{name}")).iter();
            Vec::from_iter(all.filter_map(Value::as_str)).join(", ").into()
        };
        let expires = match (row.pointer("/revealed/details"), detail(row, "expires_at")) {
            (None, _) => html!("<i>not on record</i>"),
            (_, "") => "never".into(),
            (_, time) => when(time),
        };
        [
            act(row),
            person(row),
            html!("<code>{}</code>", text(row, "/about")),
            list("groups"),
            list("scopes"),
            expires,
        ]
    };
    let headings = ["Who and when", "For", "Key", "Groups", "Scopes", "Expires"];
    table(headings, rows.kept.iter().map(line), "No key was made.")
}

fn other_acts(rows: &Rows) -> Html {
    let line = |row: &Value| {
        let what = noted(text(row, "/event").replace('_', " "), text(row, "/upstream"));
        [act(row), what, person(row), text(row, "/revealed/reason").into()]
    };
    table(
        ["Who and when", "What", "Concerning", "Why"],
        rows.kept.iter().map(line),
        "There were none, apart from any searches and reloads, which events.csv has.",
    )
}

/// The names that a revocation gave.
fn subject(row: &Value) -> Html {
    if !detail(row, "key").is_empty() {
        return html!("{}<small>key <code>{}</code></small>", person(row), detail(row, "key"));
    }
    let Some(Value::Object(names)) = row.get("revealed") else { return principal(row).into() };
    let fields = ["principal", "agent", "session", "tenant", "issuer"].into_iter();
    let named = fields.filter_map(|field| Some((field, names.get(field)?.as_str()?)));
    named
        .map(|(field, name)| html!(r#"<div><span class="note">{}</span> {}</div>"#, field, name))
        .collect()
}

fn person(row: &Value) -> Html {
    noted(principal(row), text(row, "/revealed/tenant"))
}

/// The operator and the time of an event.
fn act(row: &Value) -> Html {
    let is_erased = row.get("operator").is_some() && text(row, "/revealed/operator").is_empty();
    let operator = if is_erased { "(erased)" } else { text(row, "/revealed/operator") };
    html!("{}<small>{}</small>", operator, when(text(row, "/time")))
}

fn when(time: &str) -> Html {
    html!("<time>{}</time>", moment(time))
}

fn noted(main: impl Into<Html>, note: &str) -> Html {
    html!("{}<small>{}</small>", main.into(), note)
}

//! What a report lacks, in sentences for the top of its page.

use super::{
    findings::MAX_ROWS,
    gather::{Coverage, Report},
    html::{moment, thousands},
};
use crate::clock;

pub(super) fn sentences(report: &Report) -> Vec<String> {
    let Report { scope, findings, coverage, .. } = report;
    let Coverage { searched, missing, complete_since, oldest, .. } = coverage;
    let mut all = Vec::new();
    if !missing.is_empty() {
        all.push(format!(
            "{} of {} replicas did not answer ({}). Their calls and events are missing from every \
             figure and file, wholly or in part.",
            missing.len(),
            searched.union(missing).count(),
            Vec::from_iter(missing.iter().map(String::as_str)).join(", "),
        ));
    }
    if let Some(kept) = complete_since.filter(|kept| scope.since.is_none_or(|since| since < *kept))
    {
        all.push(format!(
            "Some receipts from before {} UTC have been removed, by retention or by hand, at one \
             replica or more.",
            moment(&clock::rfc3339(kept)),
        ));
    } else if let Some(oldest) = oldest.filter(|own| scope.since.is_some_and(|since| since < *own))
    {
        all.push(format!(
            "The period reaches back before the oldest receipt, which is from {} UTC. Nothing is \
             known of the time before that.",
            moment(&clock::rfc3339(oldest)),
        ));
    }
    if scope.is_open {
        all.push("The period has not ended. The report stops at the time when it was made.".into());
    }
    if findings.erased > 0 {
        all.push(format!(
            "The names, resources, reasons and details of {} calls and events have been erased. The \
             last of them is from {} UTC. They are still counted.",
            thousands(findings.erased),
            moment(&findings.last_erased),
        ));
    }
    if findings.unknown_outcomes > 0 {
        let count = thousands(findings.unknown_outcomes);
        all.push(format!("For {count} calls, the receipts do not say how they ended."));
    }
    if findings.cut_details > 0 {
        let count = thousands(findings.cut_details);
        all.push(format!(
            "The details of {count} events were too long, and were recorded in part."
        ));
    }
    if scope.is_confined {
        all.push(
            "It was made by an operator of one tenant, so it lacks what names no tenant: changes of \
             policy and config, and any revocation that was made without one."
                .into(),
        );
    } else if scope.tenant.is_some() && !findings.changes.kept.is_empty() {
        all.push(
            "Changes of policy and config are listed without their rules and settings, since those \
             may name other tenants."
                .into(),
        );
    }
    if coverage.unplaced_revocations > 0 {
        all.push(format!(
            "{} revocations are left out that name no tenant, and only a login or erased names. They \
             may have concerned this tenant.",
            thousands(coverage.unplaced_revocations),
        ));
    }
    if coverage.has_too_many_groups {
        all.push(
            "There are too many people, agents or tools to count each apart, so the tables of usage \
             and usage.csv do not list all. calls.csv has every call."
                .into(),
        );
    }
    all.extend(cut_tables(report));
    all
}

fn cut_tables(Report { by_person, by_tool, findings, .. }: &Report) -> Vec<String> {
    let is_long = |rows: usize| rows > MAX_ROWS;
    let tables = [
        ("Usage by person", "usage.csv", is_long(by_person.len())),
        ("Usage by tool", "usage.csv", is_long(by_tool.len())),
        ("Refusals", "calls.csv", is_long(findings.refusals.sorted().len())),
        ("Refused credentials", "events.csv", is_long(findings.refused_credentials.sorted().len())),
        ("Approvals", "events.csv", findings.approvals.events_left_out > 0),
        ("Revocations", "events.csv", findings.revocations.events_left_out > 0),
        ("Changes of policy and config", "events.csv", findings.changes.left_out > 0),
        ("New keys", "events.csv", findings.keys.left_out > 0),
        ("Other acts of operators", "events.csv", findings.other_acts.left_out > 0),
    ];
    let cut = tables.into_iter().filter(|(.., is_cut)| *is_cut);
    cut.map(|(table, file, _)| {
        format!("The table \"{table}\" is cut to {MAX_ROWS} rows. {file} has all.")
    })
    .collect()
}

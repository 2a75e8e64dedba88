//! What a reviewer is told about a draft: what became of the present rules, and what it lacks.

use std::collections::BTreeSet;

use super::{
    Request,
    cases::{Cases, MAX_CASES},
    observed::{MAX_QUESTIONS, Observed},
    outcomes::Outcomes,
    screen::Screened,
    text::{self, comment, counted, some_of},
    unseen::{self, Lack, Unseen},
};
use crate::policy::{Fate, Present};

const MAX_NAMED: usize = 20;
const NARROWER: &str = "Name an upstream, a tenant or a shorter period.";

/// How the draft relates to the rules that are in force.
pub(super) fn present(request: &Request<'_>, present: &Present) -> Vec<String> {
    let kept = Present::KEPT_FILE;
    let engine = request.settings.policy.authzen.iter();
    let engine = engine.map(|_| "The outside engine was not asked, and still decides too.".into());
    let mut sentences = Vec::new();
    if !request.sees_policy {
        sentences.push(format!(
            "This is no whole policy: the present rules may name other tenants, so they are left out. \
             The draft was checked beside them. An operator of all tenants gets them in {kept}."
        ));
    } else if request.settings.policy.files.is_none() {
        sentences.push("There is no Cedar policy now, so every caller is allowed.".into());
        if !present.kept.is_empty() {
            sentences
                .push(format!("{kept} keeps that for the calls that this draft does not cover."));
        }
    } else if present.fates.is_empty() {
        sentences.push("The present policy has no rules.".into());
    } else {
        for (fate, words) in [
            (Fate::Replaced, "These permits are replaced".to_owned()),
            (
                Fate::Narrowed,
                format!(
                    "These permits stay in {kept}, for the calls that this draft does not cover"
                ),
            ),
            (Fate::Kept, format!("These rules forbid or ask for approval, and stay in {kept}")),
            (
                Fate::StillHolds,
                format!(
                    "These `@approval permit` rules still ask for approval, as `@approval forbid` in {kept}"
                ),
            ),
        ] {
            let places = present.fates.iter().filter(|own| own.0 == fate);
            let places = Vec::from_iter(places.map(|(_, place)| text::name(place)));
            if !places.is_empty() {
                sentences.push(format!("{words}: {}.", some_of(places.into_iter(), MAX_NAMED)));
            }
        }
    }
    sentences.extend(engine);
    sentences
}

/// What was not read, and what was read and has no rule.
pub(super) fn gaps(
    request: &Request<'_>,
    observed: &Observed,
    screened: &Screened<'_>,
) -> Vec<String> {
    let mut gaps = Vec::from_iter(observed.unread_until.map(super::unread));
    let calls = |count| counted(count, "call", "calls");
    if observed.erased > 0 {
        gaps.push(format!(
            "The names of {} have been erased, so they have no rule.",
            calls(observed.erased)
        ));
    }
    if observed.dropped > 0 {
        gaps.push(format!(
            "A replica has more than {MAX_QUESTIONS} distinct questions, or they are too long, so the \
             oldest {} have no rule. {NARROWER}",
            counted(observed.dropped, "decision", "decisions")
        ));
    }
    if observed.is_coarse {
        gaps.push(format!(
            "There were so many paths that older ones were taken by their folders, and rules may be \
             wider than they need be. {NARROWER}"
        ));
    }
    if screened.late > 0 {
        gaps.push(format!(
            "There was no time to hold {} against the present policy, so they have no rule. {NARROWER}",
            counted(screened.late, "question", "questions")
        ));
    }
    if !screened.outdated.is_empty() {
        let names = screened
            .outdated
            .iter()
            .map(|own| own.example.tool_or_prompt().unwrap_or(&own.example.upstream));
        gaps.push(format!(
            "The config has changed since {} of {}: a resource or a fact is new, or a table or an issuer \
             is gone. Those have no rule, so observe again.",
            calls(screened.outdated.iter().map(|own| own.calls).sum()),
            some_of(BTreeSet::from_iter(names).into_iter().map(text::name), MAX_NAMED),
        ));
    }
    let merged = screened.uses.iter().filter(|own| own.seen.has_others).map(|own| own.seen.calls);
    if let count @ 1.. = merged.sum::<u64>() {
        gaps.push(format!(
            "{} differ only in a file of a busy folder or in their facts. The rules cover them, and \
             they were checked through examples.",
            calls(count)
        ));
    }
    for upstream in request.upstreams {
        if !screened.uses.iter().any(|own| *own.seen.example.upstream == **upstream) {
            gaps.push(format!(
                "No call to {} was observed, so the draft lets nobody use it.",
                text::name(upstream)
            ));
        }
    }
    gaps
}

/// What the check, the cases and the answer's lists lack.
pub(super) fn of_check(outcomes: &Outcomes, cases: &Cases<'_>, unseen: usize) -> Vec<String> {
    let mut gaps = Vec::new();
    if outcomes.check.unchecked > 0 {
        let questions = counted(outcomes.check.unchecked, "question", "questions");
        gaps.push(format!("There was no time to put {questions} to the draft."));
    }
    if outcomes.is_cut {
        gaps.push("Not every call that the draft denies or holds is listed.".into());
    }
    if unseen > unseen::MAX_ROWS {
        gaps.push(format!(
            "Only {} of the {unseen} tools that lack a declaration are listed.",
            unseen::MAX_ROWS
        ));
    }
    if cases.is_cut {
        gaps.push(format!(
            "The later rules have no cases, which are limited to {MAX_CASES} and in time."
        ));
    }
    if !cases.lacking.is_empty() {
        gaps.push(format!(
            "Some rules have no case for these, since `policy test` would now read the observed calls \
             in another way: {}.",
            some_of(cases.lacking.iter().map(|own| text::name(own)), MAX_NAMED)
        ));
    }
    gaps
}

/// The comment with which the draft begins.
pub(super) fn header(
    evidence: &str,
    present: &[String],
    unseen: &[Unseen],
    gaps: &[String],
) -> String {
    let blind = unseen.iter().filter(|own| own.lacks.contains(&Lack::Arguments));
    let blind = Vec::from_iter(blind.map(|own| text::name(&own.tool)));
    let blind = (!blind.is_empty()).then(|| {
        let names = some_of(blind.into_iter(), MAX_NAMED);
        format!("The config declares no resource or fact for these, so a rule for one allows any arguments: {names}.")
    });
    let first = format!(
        "Suggested by `leasegate policy suggest` from {evidence} It allows what was done, which may \
         be more than should be. A rule for a group also allows members whom the gateway has never seen."
    );
    let gaps = gaps.iter().map(|gap| format!("Incomplete: {gap}"));
    let paragraphs = [first, present.join(" ")].into_iter().chain(blind).chain(gaps);
    Vec::from_iter(paragraphs.map(|own| comment(&own))).join("//\n")
}

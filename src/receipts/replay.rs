//! Deriving each verdict again: from its facts, and from the archived policy and encrypted question.

use std::{collections::HashMap, io, path::Path, sync::Arc};

use serde::Serialize;
use uuid::Uuid;

use super::{
    Report,
    format::{Body, Line, Stored},
    questions::Questions,
    segment::Segment,
    verify::Progress,
};
use crate::{
    lease::{Answer, Facts, Verdict},
    policy::{Archive, Compiled},
    secret::Secret,
};

/// Compiled policy sets that are kept at once. Receipts name them in runs.
const MAX_POLICIES: usize = 16;
const MAX_ANSWERS: usize = 65_536;

/// Another policy, and who hears of each decision that it would change.
pub(crate) type Rival<'a> = (&'a Compiled, &'a mut dyn FnMut(Changed<'_>));

#[derive(Serialize)]
pub(crate) struct Changed<'a> {
    pub(crate) id: Uuid,
    pub(crate) time: &'a str,
    pub(crate) upstream: &'a str,
    pub(crate) method: &'a str,
    pub(crate) tool: Option<&'a str>,
    /// This verdict and `would_be` are as if policy were enforced, also in observe mode.
    pub(crate) was: Verdict,
    pub(crate) would_be: Verdict,
}

/// Counts the decisions that were reproduced, and names those that were not.
pub(crate) fn replay(
    folder: &Path,
    secret: &Arc<Secret>,
    mut rival: Option<Rival<'_>>,
    progress: Progress<'_>,
) -> io::Result<Report> {
    let (archive, mut policies) = (Archive::new(folder, secret.clone()), HashMap::new());
    let segments: Vec<_> = Segment::list(folder)?.into_values().flatten().collect();
    let (mut done, total) = (0, segments.iter().map(Segment::bytes).sum());
    let mut report = Report::default();
    for segment in segments {
        let (mut questions, mut answers) = (Questions::of(&segment, secret), HashMap::new());
        if questions.is_none() {
            let file = segment.path.display();
            report.notes.push(format!("{file} has no key, so only its facts were replayed"));
        }
        segment.read(|number, line| {
            done += line.len() as u64 + 1;
            progress(done, total);
            let place = format_args!("{}:{number}", segment.path.display());
            let Ok(Line { seq, time, body, .. }) = serde_json::from_slice(line) else {
                return report.problem(place, "this line is not a receipt");
            };
            let Body::Decision {
                id, verdict, facts, policy, question, upstream, method, tool, ..
            } = body
            else {
                return;
            };
            if facts.verdict() != verdict {
                return report.problem(place, "its recorded facts give a different verdict");
            }
            if facts.policy != Answer::None
                && let Some(questions) = questions.as_mut()
            {
                if policies.len() > MAX_POLICIES || answers.len() > MAX_ANSWERS {
                    policies.clear();
                    answers.clear();
                }
                let disclose = facts.checkpoint.discloses();
                let held_at = if let Stored::At(earlier) = question { earlier } else { seq };
                let ask = || {
                    let compile = |hash| Compiled::new(&archive.find(hash)?, None).ok();
                    let compiled =
                        policies.entry(policy).or_insert_with(|| policy.and_then(compile));
                    let asked = questions.asked(&question)?;
                    let answer =
                        |set: &Compiled| set.answer(&asked.caller, &asked.access, disclose);
                    Some((answer(compiled.as_ref()?), rival.as_ref().map(|rival| answer(rival.0))))
                };
                let Some((own, other)) =
                    *answers.entry((held_at, disclose, policy)).or_insert_with(ask)
                else {
                    return report.problem(
                        place,
                        "its archived policy or its recorded request cannot be read or decrypted",
                    );
                };
                if own != facts.policy {
                    return report.problem(place, "its archived policy gives a different answer");
                }
                let enforced = |policy| Facts { policy, observed: false, ..facts }.verdict();
                let (was, would_be) = (enforced(own), enforced(other.unwrap_or(own)));
                if was != would_be
                    && let Some((_, tell)) = rival.as_mut()
                {
                    let (upstream, method, tool) = (&*upstream, &*method, tool.as_deref());
                    tell(Changed { id, time: &time, upstream, method, tool, was, would_be });
                }
            }
            report.receipts += 1;
        })?;
    }
    Ok(report)
}

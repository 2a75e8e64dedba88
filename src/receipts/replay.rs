//! Deriving each verdict again: from its facts, and from the archived policy and encrypted question.

use std::{io, path::Path, rc::Rc, sync::Arc};

use serde::Serialize;
use uuid::Uuid;

use super::{
    Report,
    format::{Body, Line, ListCounts, Stored, StoredItems, StoredQuestion},
    known::Known,
    questions::Questions,
    segment::Segment,
    verify::Progress,
};
use crate::{
    config::{Settings, ToolRule},
    lease::{Access, Answer, Answers, Facts, Identity, Target, Verdict},
    mcp::Method,
    policy::{Archive, Compiled, Unrecorded},
    secret::{Digest, Secret},
};

/// Compiled policy sets that are kept at once. Receipts name them in runs.
const MAX_POLICIES: usize = 16;
const ANSWERS_BYTES: usize = 8 << 20;

/// Another policy, with the config that says what it would be shown of a call.
pub(crate) struct Rival<'a> {
    pub(crate) policy: &'a Compiled,
    pub(crate) settings: &'a Settings,
    /// It hears of each decision that the policy would change, or might.
    pub(crate) tell: &'a mut dyn FnMut(Changed<'_>),
}

#[derive(Serialize)]
pub(crate) struct Changed<'a> {
    pub(crate) id: Uuid,
    pub(crate) time: &'a str,
    pub(crate) upstream: &'a str,
    pub(crate) method: &'a str,
    pub(crate) tool: Option<&'a str>,
    /// This verdict and `would_be` are as if policy were enforced, also in observe mode.
    pub(crate) was: Verdict,
    /// It is `None` if it depends on what was not recorded.
    pub(crate) would_be: Option<Verdict>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    pub(crate) unrecorded: &'a [String],
}

struct Replay<'a> {
    archive: Archive,
    policies: Vec<(Digest, Option<Rc<Compiled>>)>,
    rival: Option<Rival<'a>>,
    /// These two are of the segment that is being read.
    questions: Option<Questions>,
    answers: Known<Asking, Rc<[Reply]>>,
}

/// The lines that hold a question and its items, and how it is asked.
#[derive(PartialEq, Eq, Hash)]
struct Asking {
    question: u64,
    items: Option<u64>,
    manner: Manner,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Manner {
    policy: Digest,
    disclose: bool,
    /// It is about a plain JSON-RPC method, whose table is not among the tools'.
    is_plain: bool,
    /// It is a list or a completion, so no arguments existed yet.
    lacks_arguments: bool,
}

/// What policy says now to a question, or to one item of a list.
struct Reply {
    archived: Answer,
    /// An error names what the answer depends on.
    rival: Result<Answer, Vec<String>>,
    tool: Option<String>,
}

/// Counts the decisions that were reproduced, and names those that were not.
pub(crate) fn replay(
    folder: &Path,
    secret: &Arc<Secret>,
    rival: Option<Rival<'_>>,
    progress: Progress<'_>,
) -> io::Result<Report> {
    let (archive, answers) = (Archive::new(folder, secret.clone()), Known::new(ANSWERS_BYTES));
    let mut replay = Replay { archive, policies: Vec::new(), rival, questions: None, answers };
    let segments: Vec<_> = Segment::list(folder)?.into_values().flatten().collect();
    let (mut done, total) = (0, segments.iter().map(Segment::bytes).sum());
    let mut report = Report::default();
    for segment in segments {
        replay.questions = Questions::of(&segment, secret);
        replay.answers.clear();
        let file = segment.file();
        let file = file.display();
        if replay.questions.is_none() {
            report.notes.push(format!("{file} has no key, so only its facts were replayed"));
        }
        let read = segment.read(|number, line| {
            done += line.len() as u64 + 1;
            progress(done, total);
            match replay.line(line) {
                Ok(is_decision) => report.receipts += u64::from(is_decision),
                Err(problem) => report.problem(format_args!("{file}:{number}"), problem),
            }
        });
        // Retention may have taken it since it was listed.
        if let Some(error) = read.err().filter(|own| own.kind() != io::ErrorKind::NotFound) {
            report.problem(file, format_args!("it cannot be read: {error}"));
        }
    }
    Ok(report)
}

impl Rival<'_> {
    fn answers(
        &self,
        caller: &Identity,
        accesses: &[Access],
        manner: Manner,
    ) -> Vec<Result<Answer, Vec<String>>> {
        let unrecorded = |access| Some(Unrecorded::of(access, self.table_of(access, manner)?));
        if manner.lacks_arguments {
            let as_now = |access| match unrecorded(access) {
                Some(own) => own.with_unknown_facts(access),
                None => access.clone(),
            };
            let all = Vec::from_iter(accesses.iter().map(as_now));
            return self
                .policy
                .answer_each(caller, &all, manner.disclose)
                .into_iter()
                .map(Ok)
                .collect();
        }
        let answer = |access| match unrecorded(access) {
            Some(own) => own.answer(self.policy, caller, access, manner.disclose),
            None => Ok(self.policy.answer(caller, access, manner.disclose)),
        };
        accesses.iter().map(answer).collect()
    }

    fn table_of(&self, access: &Access, manner: Manner) -> Option<&ToolRule> {
        let upstream = self.settings.upstreams.get(&*access.upstream)?;
        match &access.target {
            Target::Tool(name) if manner.is_plain => upstream.methods.rule(name),
            Target::Tool(name) => upstream.tools.rule(name),
            Target::Prompt(name) => upstream.prompts.rule(name),
            Target::Upstream | Target::Resource(_) => None,
        }
    }
}

impl Replay<'_> {
    /// Returns whether the line is a decision.
    fn line(&mut self, line: &[u8]) -> Result<bool, &'static str> {
        let Line { seq, time, body, .. } =
            serde_json::from_slice(line).or(Err("this line is not a receipt"))?;
        let Body::Decision {
            id,
            verdict,
            facts,
            policy,
            question,
            upstream,
            method,
            list,
            items,
            ..
        } = body
        else {
            return Ok(false);
        };
        let of_items = items.as_deref().map(StoredItems::answers);
        if facts.verdict() != verdict || list != of_items.as_deref().map(ListCounts::of) {
            return Err("its recorded facts give a different verdict");
        }
        if facts.policy == Answer::None || self.questions.is_none() {
            return Ok(true);
        }
        let manner = |policy| Manner {
            policy,
            disclose: facts.checkpoint.discloses(),
            is_plain: method == Method::PLAIN.name,
            lacks_arguments: items.is_some() || method == "completion/complete",
        };
        let replies = policy
            .and_then(|policy| self.replies(seq, &question, items.as_deref(), manner(policy)))
            .ok_or("its archived policy or its recorded request cannot be read or decrypted")?;
        let own = Answers { policy: facts.policy, engine: facts.engine };
        let recorded = Vec::from_iter([own].into_iter().chain(of_items.into_iter().flatten()));
        if !recorded.iter().map(|own| own.policy).eq(replies.iter().map(|own| own.archived)) {
            return Err("its archived policy gives a different answer");
        }
        let Some(Rival { tell, .. }) = &mut self.rival else { return Ok(true) };
        for (Answers { engine, .. }, reply) in recorded.into_iter().zip(&*replies) {
            let enforced = |policy| Facts { policy, engine, observed: false, ..facts }.verdict();
            let was = enforced(reply.archived);
            let (would_be, unrecorded) = match &reply.rival {
                Ok(answer) => (Some(enforced(*answer)), &[][..]),
                // Something else refused it, whatever policy says.
                Err(_) if enforced(Answer::Allow) == enforced(Answer::Deny) => continue,
                Err(unrecorded) => (None, &unrecorded[..]),
            };
            if Some(was) != would_be {
                let (upstream, method, tool) = (&*upstream, &*method, reply.tool.as_deref());
                tell(Changed {
                    id,
                    time: &time,
                    upstream,
                    method,
                    tool,
                    was,
                    would_be,
                    unrecorded,
                });
            }
        }
        Ok(true)
    }

    /// Returns the reply to the question of line `seq`, and then those to its items.
    fn replies(
        &mut self,
        seq: u64,
        question: &StoredQuestion,
        items: Option<&StoredItems>,
        manner: Manner,
    ) -> Option<Rc<[Reply]>> {
        let held_at = |items: &StoredItems| match items.questions {
            Stored::At(earlier) => earlier,
            Stored::Encrypted(_) => seq,
        };
        let first = if let StoredQuestion::At(earlier) = question { *earlier } else { seq };
        let asking = Asking { question: first, items: items.map(held_at), manner };
        if let Some(known) = self.answers.get(&asking) {
            return Some(known.clone());
        }
        let (archived, questions) = (self.compiled(manner.policy)?, self.questions.as_mut()?);
        let asked = questions.asked(seq, question)?;
        let mut all = vec![asked.access];
        if let Some(items) = items {
            all.extend(questions.items(seq, items)?);
        }
        let archived = archived.answer_each(&asked.caller, &all, manner.disclose);
        let rival = match &self.rival {
            Some(rival) => rival.answers(&asked.caller, &all, manner),
            None => archived.iter().copied().map(Ok).collect(),
        };
        let tools = all.iter().map(|access| access.tool().map(String::from));
        let replies = archived.into_iter().zip(rival).zip(tools);
        let replies: Rc<[_]> =
            replies.map(|((archived, rival), tool)| Reply { archived, rival, tool }).collect();
        let names: usize = replies.iter().flat_map(|own| &own.tool).map(String::len).sum();
        self.answers.insert(asking, replies.clone(), size_of_val(&*replies) + names);
        Some(replies)
    }

    fn compiled(&mut self, hash: Digest) -> Option<Rc<Compiled>> {
        if let Some((_, known)) = self.policies.iter().find(|(own, _)| *own == hash) {
            return known.clone();
        }
        if self.policies.len() == MAX_POLICIES {
            self.policies.clear();
        }
        let compiled = self.archive.find(hash).and_then(|own| Compiled::new(&own, None).ok());
        let compiled = compiled.map(Rc::new);
        self.policies.push((hash, compiled.clone()));
        compiled
    }
}

//! Why a receipt says what it does, in plain words.

use std::{path::Path, sync::Arc};

use super::{
    Found, Revealer,
    format::{Asked, ListCounts},
};
use crate::{
    lease::{Answer, Cause, Checkpoint, Facts, Flaw, Happening, Verdict},
    policy::{Archive, Compiled, Grounds},
    secret::Secret,
};

/// Asks the archived policy again, or says what a flaw consisted of. `None` if there is neither, or
/// the question is erased.
pub(crate) fn grounds(found: &Found, folder: &Path, secret: &Arc<Secret>) -> Option<Grounds> {
    let facts = found.member::<Facts>("facts")?;
    if facts.policy == Answer::None {
        let remark = particulars(facts.flaw?, Revealer::new(secret).asked(found)?);
        return Some(Grounds { rules: Vec::new(), remark });
    }
    let sources = Archive::new(folder, secret.clone()).find(found.member("policy")?)?;
    let (policy, asked) =
        (Compiled::new(&sources, None).ok()?, Revealer::new(secret).asked(found)?);
    Some(Grounds::of(&policy, &sources, &asked.caller, &asked.access, facts.checkpoint.discloses()))
}

/// The argument, limit or scope behind a flaw. These are the config's words, and none of the caller's.
fn particulars(flaw: Flaw, Asked { caller, access }: Asked) -> Option<String> {
    match flaw {
        Flaw::MissingScope => {
            let lacking = access.scopes.iter().filter(|scope| !caller.scopes.contains(scope));
            let lacking = Vec::from_iter(lacking.map(|scope| format!("`{scope}`")));
            Some(format!("It lacked {}.", lacking.join(" and ")))
        }
        Flaw::BadArgument | Flaw::Secret => access.fault.map(Into::into),
        _ => None,
    }
}

/// Explains a receipt in sentences that name nobody.
pub(crate) fn explanation(found: &Found) -> Vec<String> {
    let Some(facts) = found.member::<Facts>("facts") else {
        let what = serde_json::from_value(found.line.clone().into()).ok();
        let by = found.line.contains_key("operator").then_some("An operator's request caused it.");
        return what.map(event).into_iter().chain(by).map(Into::into).collect();
    };
    if let Some(ListCounts { items, denied }) = found.member("list") {
        let fate = if facts.observed {
            "They were shown only because the upstream was in observe mode."
        } else {
            "They were left out."
        };
        let counts = format!(
            "The list had {items} items, of which policy or the outside engine denied {denied}."
        );
        let first =
            ["It decided which items of a list to show, and called none of them.".into(), counts];
        return first.into_iter().chain((denied > 0).then(|| fate.into())).collect();
    }
    let verdict = match facts.verdict() {
        Verdict::Allow => "It was allowed.",
        Verdict::Deny => "It was denied.",
        Verdict::Retry => "It could not be decided, so it was refused for the moment.",
        Verdict::Cancel => "It was refused, because its work had been cancelled.",
        Verdict::Quarantine => "The work was done, but its result was withheld.",
        Verdict::Pending => "It was not forwarded, because a person had to approve it first.",
    };
    let checkpoint = match facts.checkpoint {
        _ if facts.public => "Its upstream is public, so no policy was asked.",
        _ if facts.flaw == Some(Flaw::Disapproved) => "It needed a person's approval.",
        Checkpoint::ProtectedRead if facts.leased => {
            "It was a read under a lease: policy had allowed the same access shortly before."
        }
        // A refusal that needs no decision is recorded at this checkpoint, whatever the call does.
        Checkpoint::ProtectedRead
            if facts.policy == Answer::None && facts.verdict() != Verdict::Allow =>
        {
            "Policy made no decision on it."
        }
        Checkpoint::ProtectedRead => "It was a read that no lease covered.",
        Checkpoint::SideEffect => "It was a side effect, which always gets a new decision.",
        Checkpoint::Disclosure => "It was a disclosure, which always gets a new decision.",
        Checkpoint::Keeping => {
            "The gateway was about to store a result, which always gets a new decision."
        }
    };
    let unanswered = facts.verdict() == Verdict::Retry && facts.flaw.is_none();
    let causes = [
        (facts.revoked, "Its caller was revoked."),
        (facts.cancelled, "Its execution had been cancelled."),
        (facts.expired, "Its task was past its TTL, or its execution had ended."),
        (facts.policy == Answer::Allow && !facts.leased, "Policy allowed it."),
        (facts.policy == Answer::Deny, "Policy denied it."),
        (facts.policy == Answer::Approval, "Policy, or the tool's table, demands approval."),
        (facts.engine == Some(Answer::Allow), "The outside engine allowed it."),
        (facts.engine == Some(Answer::Deny), "The outside engine denied it."),
        (unanswered, "The engine, the issuer or the store gave no answer in time."),
        (found.line.contains_key("grant"), "It ran under a person's approval."),
        (facts.declassified, "An operator had declassified the result."),
        (facts.would_be().is_some(), "It passed only because its upstream was in observe mode."),
    ];
    let causes = causes.into_iter().filter_map(|(holds, words)| holds.then_some(words));
    [verdict, checkpoint]
        .into_iter()
        .chain(facts.flaw.map(flaw))
        .chain(causes)
        .map(Into::into)
        .collect()
}

fn flaw(flaw: Flaw) -> &'static str {
    match flaw {
        Flaw::UnknownTool => "No tool table of the config matches the tool.",
        Flaw::BadArgument => {
            "An argument that policy needs could not be read, or too many resources were involved."
        }
        Flaw::BarredFromBackground => "The tool may not run as a task.",
        Flaw::MissingScope => "The credential lacked a scope that the tool requires.",
        Flaw::Unserved => "The upstream does not serve the caller's tenant or name.",
        Flaw::UnknownHandle => "It named a handle that is unknown, expired or someone else's.",
        Flaw::StoreDown => "The store was down.",
        Flaw::Unattended => "Its owner had shown no valid credential for `max_unattended`.",
        Flaw::BeyondPermit => "A worker asked for more than its permit covers.",
        Flaw::Sealed => "The worker of a sealed task or call asked to access something new.",
        Flaw::Destination => "The destination is not listed, or has a private address.",
        Flaw::Secret => "The message held a secret.",
        Flaw::Classified => "The classifier blocked it.",
        Flaw::Unclassified => "The classifier gave no answer in time.",
        Flaw::Misshapen => "The result did not have the shape that its projection expects.",
        Flaw::Disapproved => "An operator had denied the request for that.",
    }
}

fn event(what: Happening) -> &'static str {
    use Happening as H;
    match what {
        H::Cancelled { cause } => match cause {
            Cause::Owner => "Its owner cancelled the work.",
            Cause::Operator => "An operator cancelled the task.",
            Cause::Revoked => "The work was cancelled, because its owner was revoked.",
            Cause::Denied => "The work was cancelled, because policy stopped allowing it.",
            Cause::Unattended => {
                "The work was cancelled, because its owner stayed away for `max_unattended`."
            }
            Cause::Undecided => {
                "The work was cancelled, because it could not be decided again in time."
            }
            Cause::Barred => "The task was cancelled, because its tool may not run as one.",
            Cause::Expired => "The work was cancelled, because its time ran out.",
            Cause::Server => "The server cancelled the task.",
        },
        H::OutcomeUnknown => "A call may have reached the server, and no answer came.",
        H::NothingToCancel => "A cancel found nothing that still ran.",
        H::WentOn { .. } => {
            "The server kept working after a cancel. What it sent was not let through."
        }
        H::PermitEnded => "A worker showed a permit after its execution had ended.",
        H::ApprovalRequested => "A call became a request for approval.",
        H::Approved => "A request was approved.",
        H::ApprovalDenied => "A request was denied.",
        H::ApprovalTooLate => {
            "An approval or denial had no effect, because the request was already decided or had \
             expired."
        }
        H::ApprovalUsed => "One use of an approval was spent.",
        H::Quarantined => "A withheld result went into quarantine.",
        H::QuarantineRead => "A result in quarantine was looked at.",
        H::QuarantineDiscarded => "A withheld result was discarded.",
        H::Declassified => "A result in quarantine was released to its owner.",
        H::Redacted => "A secret or personal data was taken out of a message.",
        H::SessionEnded => "A client ended its MCP session.",
        H::EndedByOperator => "An operator ended a call, an MCP session or a server's process.",
        H::Revoked => "Callers were revoked.",
        H::CutOff => "The work of revoked callers had stopped, or the wait for that had ended.",
        H::CredentialRefused => "A credential was refused, because it had expired or been revoked.",
        H::Lifted => "A revocation was lifted.",
        H::Signal { .. } => "An identity provider sent a security event.",
        H::SignalUnread => "An identity provider sent an event of an unknown type or form.",
        H::Invalidated => "Leases were ended, and running work was decided again.",
        H::KeyCreated => "A key was made.",
        H::KeyNotIssued => "An import failed, and nobody got this key.",
        H::KeyRotated => "A key was given a new secret text.",
        H::KeyUpdated => "A key's groups, scopes or end were changed.",
        H::ConsentGiven => "A user let the gateway use a server in their name.",
        H::ConsentDeleted => "A user's consent was deleted.",
        H::Reloaded => "The config was read again.",
        H::PolicyChanged => "Another policy came into force.",
        H::PolicyRefused => "The policy files were changed, and did not load.",
        H::ConfigChanged => "Other settings came into force.",
        H::ConfigRefused => "The config file was changed, and did not load.",
        H::LossAccepted => "An operator accepted that the store has lost revocations.",
        H::AccessReviewed => "An operator asked who may do what.",
        H::ReplicaForgotten => "An operator said that a replica will not return.",
        H::DrainStarted => "An operator began to drain an upstream.",
        H::DrainEnded => "An operator resumed an upstream after a drain.",
        H::Exported => "An operator exported a bundle of receipts.",
        H::BackedUp => "A backup of the store was taken.",
        H::Searched => "The receipts were searched for a name.",
        H::Revealed => "The names in receipts were revealed.",
        H::OperatorRefused => "An operator asked for something that they may not do.",
    }
}

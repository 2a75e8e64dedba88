//! The policy in force, as a draft that is to replace its permits must know it.

use std::collections::{BTreeMap, BTreeSet};

use cedar_policy::{Effect, Policy, PolicySet, ResourceConstraint};

use super::{
    Compiled, Grounds, Sources,
    compile::APPROVAL,
    entities::Failure,
    grounds::{line_of, offset_of},
    lint, syntax,
    vocabulary::Vocabulary,
};
use crate::{
    config::{FileError, Settings},
    lease::{Access, Answer, Identity},
};

const ALLOW: &str = "permit (principal, action, resource);";

/// The calls for which the draft's permits replace the present ones.
pub(crate) struct Covered<'a> {
    /// The Cedar condition that holds for them, or `None` if they are all calls.
    pub(crate) condition: Option<String>,
    /// The upstreams at which every tenant's calls are covered.
    pub(crate) whole: &'a [String],
}

pub(crate) struct Present {
    vocabulary: Vocabulary,
    policy: Checked,
    /// The rules that go beside the draft.
    pub(crate) kept: String,
    /// What becomes of each rule, which is given as `FILE:LINE`.
    pub(crate) fates: Vec<(Fate, String)>,
    /// It permits everything, and has the forbids and the approvals. `None` if there are none.
    restrictions: Option<Compiled>,
    /// It holds for approval whatever an `@approval permit` would hold for someone.
    approvals: Option<Compiled>,
}

/// A policy set that loads, with its text.
pub(crate) struct Checked {
    sources: Sources,
    pub(crate) compiled: Compiled,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fate {
    /// It forbids or holds for approval, and stays as it is.
    Kept,
    /// An `@approval permit` stays as an `@approval forbid`, which permits nothing.
    StillHolds,
    /// A permit stays for the calls that the draft does not cover.
    Narrowed,
    Replaced,
}

/// What the present policy says of a call.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Standing {
    Permitted,
    /// An `@approval permit` permits it, so nobody may get it without approval.
    Held,
    Unpermitted,
    /// It is not permitted, and those who are permitted such calls need approval.
    OthersNeedApproval,
    Forbidden,
}

impl Present {
    pub(crate) const DRAFT_FILE: &str = "suggested.cedar";
    pub(crate) const KEPT_FILE: &str = "kept.cedar";

    pub(crate) fn load(settings: &Settings, covered: &Covered<'_>) -> Result<Self, Failure> {
        let (vocabulary, files) = (Vocabulary::of(settings), settings.policy.files.as_ref());
        let sources = Sources::of(settings, files)?;
        let compiled = Compiled::checked(&sources, files, Some(&vocabulary))?;
        let (mut kept, mut fates, mut restrictions) = (String::new(), Vec::new(), String::new());
        let mut approvals = String::new();
        for (name, text) in &sources.policies {
            let set: PolicySet = text.parse()?;
            let mut rules = Vec::from_iter(set.policies().map(|own| (own, own.to_string())));
            rules.sort_by_cached_key(|(_, rule)| offset_of(text, rule));
            let mut section = String::new();
            for (policy, rule) in rules {
                let (place, comment) = (place_of(name, text, &rule), comment_above(text, &rule));
                let (is_mark, before) = (policy.annotation(APPROVAL).is_some(), fates.len());
                if is_mark || policy.effect() == Effect::Forbid {
                    let restriction = as_forbid(&rule).ok_or("a rule has no effect")?;
                    let fate = if restriction == rule { Fate::Kept } else { Fate::StillHolds };
                    fates.push((fate, place.clone()));
                    section += &format!("\n{comment}{restriction}\n");
                    restrictions += &format!("{restriction}\n");
                }
                if policy.effect() == Effect::Forbid {
                    continue;
                }
                if is_mark {
                    approvals += &for_anyone(policy)?;
                }
                if let Some(narrowed) = covered.taken_from(policy, &rule) {
                    fates.push((Fate::Narrowed, place));
                    section += &format!("\n{comment}{narrowed}\n");
                } else if fates.len() == before {
                    fates.push((Fate::Replaced, place));
                }
            }
            if !section.is_empty() {
                kept += &format!("\n// From {name:?}.\n{section}");
            }
        }
        let beside_all = |rules: String| {
            let files = [("all.cedar", ALLOW), (Self::KEPT_FILE, &*rules)];
            (!rules.is_empty()).then(|| Compiled::new(&sources.with(files), None)).transpose()
        };
        let (restrictions, approvals) = (beside_all(restrictions)?, beside_all(approvals)?);
        let policy = Checked { sources, compiled };
        Ok(Self { vocabulary, policy, kept, fates, restrictions, approvals })
    }

    /// Loads a draft and the kept rules as the gateway would.
    pub(crate) fn load_draft(&self, draft: &str, kept: &str) -> Result<Checked, FileError> {
        let sources =
            self.policy.sources.with([(Self::DRAFT_FILE, draft), (Self::KEPT_FILE, kept)]);
        let compiled = Compiled::checked(&sources, None, Some(&self.vocabulary))?;
        Ok(Checked { sources, compiled })
    }

    pub(crate) fn policy(&self) -> &Checked {
        &self.policy
    }

    pub(crate) fn entities(&self) -> Option<&String> {
        self.policy.sources.entities.as_ref()
    }

    pub(crate) fn standing(&self, caller: &Identity, access: &Access, disclose: bool) -> Standing {
        let ask = |policy: &Compiled| policy.answer(caller, access, disclose);
        let is_held = || {
            access.approval.is_none() && self.approvals.as_ref().map(ask) == Some(Answer::Approval)
        };
        match ask(&self.policy.compiled) {
            Answer::Deny => {}
            Answer::Approval if is_held() => return Standing::Held,
            _ => return Standing::Permitted,
        }
        match self.restrictions.as_ref().map(ask) {
            Some(Answer::Deny) => Standing::Forbidden,
            Some(_) if is_held() => Standing::OthersNeedApproval,
            _ => Standing::Unpermitted,
        }
    }

    /// The groups that `caller` is in, with those that the entities file gives.
    pub(crate) fn groups_of(&self, caller: &Identity) -> BTreeSet<String> {
        let above = self.policy.compiled.entities.user(caller).ancestors;
        let groups = above.iter().filter(|own| own.type_name().basename() == "Group");
        groups.map(|own| own.id().unescaped().to_owned()).collect()
    }

    /// Whether a rule may have this entity. One with `*`, for example, is taken for a mistake.
    pub(crate) fn can_name(&self, kind: &str, id: &str) -> bool {
        lint::check_entity(&self.vocabulary, kind, id, true).is_none_or(|own| !own.is_error)
    }
}

impl Checked {
    pub(crate) fn grounds(&self, caller: &Identity, access: &Access, disclose: bool) -> Grounds {
        Grounds::of(&self.compiled, &self.sources, caller, access, disclose)
    }

    /// The other spellings of `uri` that this policy names, and so asks about as well.
    pub(crate) fn other_spellings(&self, uri: &str) -> BTreeSet<String> {
        self.compiled.names.as_ref().map(|names| names.aliases(uri)).unwrap_or_default()
    }
}

impl Sources {
    fn with(&self, files: [(&str, &str); 2]) -> Self {
        let policies = BTreeMap::from(files.map(|(name, text)| (name.into(), text.into())));
        Self { policies, ..self.clone() }
    }
}

impl Covered<'_> {
    /// The text of a permit without the covered calls, or `None` if it has no others.
    fn taken_from(&self, policy: &Policy, rule: &str) -> Option<String> {
        use ResourceConstraint::{Eq, In, IsIn};
        if let Eq(uid) | In(uid) | IsIn(_, uid) = policy.resource_constraint()
            && uid.type_name().basename() == "Upstream"
            && self.whole.iter().any(|name| name == uid.id().unescaped())
        {
            return None;
        }
        let rule = rule.trim_end().trim_end_matches(';');
        Some(format!("{rule}\nunless {{ {} }};", self.condition.as_ref()?))
    }
}

fn place_of(name: &str, text: &str, rule: &str) -> String {
    line_of(text, rule).map_or_else(|| name.into(), |line| format!("{name}:{line}"))
}

fn comment_above(text: &str, rule: &str) -> String {
    let before = offset_of(text, rule).and_then(|at| text.get(..at)).unwrap_or_default();
    let lines = before.trim_end_matches([' ', '\t']).lines().rev().map(str::trim);
    let lines =
        Vec::from_iter(lines.take_while(|line| line.starts_with("//") && !line.contains('\r')));
    lines.iter().rev().map(|line| format!("{line}\n")).collect()
}

/// An annotation or a comment may have the word too, so the parser says which one is the effect.
fn as_forbid(rule: &str) -> Option<String> {
    let changed = rule.match_indices("permit").filter_map(|(at, _)| {
        let (head, tail) = rule.split_at_checked(at)?;
        Some(head.to_owned() + &tail.replacen("permit", "forbid", 1))
    });
    let forbids = |text: &String| {
        Policy::parse(None, text.as_str()).is_ok_and(|own| own.effect() == Effect::Forbid)
    };
    [rule.to_owned()].into_iter().chain(changed).find(forbids)
}

/// The text of `policy` without what it asks of the principal.
fn for_anyone(policy: &Policy) -> Result<String, Failure> {
    let mut json = policy.to_json()?;
    syntax::widen_to_anyone(&mut json);
    let text = Policy::from_json(None, json)?.to_cedar().ok_or("a rule has no text")?;
    Ok(text + "\n")
}

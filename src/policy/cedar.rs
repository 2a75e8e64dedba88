//! A question, put to Cedar: one request for the tool and one for each parent. All must allow.

use std::{
    borrow::Borrow,
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use cedar_policy::{
    Authorizer, Context, Decision, Entities, EntityUid, PolicyId, PolicySet, Request, Response,
    RestrictedExpression as Expression,
};

use super::{
    Compiled,
    entities::{Failure, text, texts, uid},
    grounds::Trail,
    principal::Principal,
    reach::{self, Role},
    slices::Slice,
};
use crate::{
    fair::turns,
    lease::{Access, Answer, Approval, Effect, Fact},
};

/// Made one by one, since a question may have 10,000.
pub(super) type Parts<'a> = Box<dyn Iterator<Item = Result<Part, Failure>> + Send + 'a>;

/// What Cedar is asked about one entity of a question.
pub(super) struct Part {
    pub(super) id: EntityUid,
    pub(super) entities: Entities,
    pub(super) slice: Arc<Slice>,
    /// There is one request for each action and each reading of the facts.
    pub(super) requests: Vec<(&'static str, Request)>,
    role: Role,
    groups_unknown: bool,
}

/// What the parts of one question have come to so far.
struct Tally<'a> {
    compiled: &'a Compiled,
    is_granted: bool,
    is_listing: bool,
    is_marked: bool,
    /// A grant answers the marks of the request that was shown, and no others that its result meets.
    answered: HashSet<PolicyId>,
    /// The actions that the members of the present class are permitted as a rule.
    usual: Vec<&'static str>,
    last: Role,
}

impl Part {
    /// Estimates the memory that it takes, with its slice of the policies if that is a copy.
    pub(super) fn bytes(&self) -> usize {
        let ancestors = self.entities.ancestors(&self.id).into_iter().flatten();
        let ancestors: usize = ancestors.map(|uid| 200 + uid.id().unescaped().len()).sum();
        4096 + 512 * self.requests.len() + ancestors + self.slice.copied_bytes
    }
}

pub(super) fn parts<'a>(
    principal: &'a mut Principal<'_>,
    access: &'a Access,
    disclose: bool,
) -> Result<Parts<'a>, Failure> {
    let (compiled, caller) = (principal.compiled, principal.caller);
    let contexts = access
        .fact_readings()
        .into_iter()
        .map(|facts| context(access, facts, access.tool(), access.effect));
    let contexts = contexts.collect::<Result<Vec<_>, _>>()?;
    let own = reach::texts_of(compiled, caller, &principal.user, access);
    let touched = reach::touched(compiled, access, own)
        .map(|(entity, effect, role)| (entity, effect, role, None));
    Ok(Box::new(touched.chain(reach::after_move(compiled, access)).map(
        move |(entity, effect, role, tool)| {
            let supposed =
                tool.map(|_| context(access, BTreeMap::from_iter(&access.facts), tool, effect));
            let supposed = supposed.transpose()?;
            let contexts = supposed.as_ref().map_or(&*contexts, std::slice::from_ref);
            let id = entity.uid.clone();
            let (slice, entities) = principal.inputs_for(entity)?;
            let request = |(name, context): (_, &Context)| {
                let (user, action) =
                    (principal.user.uid.clone(), uid(&compiled.entities.kinds.action, name));
                Ok((name, Request::new(user, action, id.clone(), context.clone(), None)?))
            };
            let actions = [effect.as_str()].into_iter().chain(disclose.then_some("disclose"));
            let requests = actions.flat_map(|name| contexts.iter().map(move |own| (name, own)));
            let requests = requests.map(request).collect::<Result<_, Failure>>()?;
            Ok(Part { id, entities, slice, requests, role, groups_unknown: caller.groups_unknown })
        },
    )))
}

/// A part that could not be made denies. For a `trail`, the rest is asked even after a denial.
pub(super) fn ask(
    compiled: &Compiled,
    parts: impl Iterator<Item = Result<impl Borrow<Part>, Failure>>,
    access: &Access,
    mut trail: Option<&mut Trail>,
) -> Answer {
    let (mut tally, mut is_denied) = (Tally::new(compiled, access), false);
    for part in parts {
        is_denied |= !part.is_ok_and(|part| tally.passes(part.borrow(), trail.as_deref_mut()));
        if is_denied && trail.is_none() {
            break;
        }
    }
    if is_denied { Answer::Deny } else { tally.answer() }
}

/// Answers as [`ask`] does, but in the caller's turns, so that dropping it ends the work.
pub(super) async fn ask_in_turns(
    principal: &mut Principal<'_>,
    access: &Access,
    disclose: bool,
) -> Answer {
    let mut tally = Tally::new(principal.compiled, access);
    let Ok(parts) = parts(principal, access, disclose) else { return Answer::Deny };
    for part in parts {
        if !part.is_ok_and(|part| tally.passes(&part, None)) {
            return Answer::Deny;
        }
        turns::step_aside().await;
    }
    tally.answer()
}

impl<'a> Tally<'a> {
    fn new(compiled: &'a Compiled, access: &Access) -> Self {
        Self {
            compiled,
            is_granted: access.grant().is_some(),
            is_listing: access.facts.values().any(|fact| *fact == Fact::Unknown),
            is_marked: access.approval == Some(Approval::Needed),
            answered: HashSet::new(),
            usual: Vec::new(),
            last: Role::Shown,
        }
    }

    fn passes(&mut self, part: &Part, mut trail: Option<&mut Trail>) -> bool {
        let Part { id, entities, slice, requests, role, groups_unknown } = part;
        let Some((_, marks)) = self.compiled.rules(*groups_unknown) else { return false };
        let Self { usual, answered, last, .. } = self;
        if matches!(role, Role::Unnamed | Role::Shown) || (*role == Role::Around && last != role) {
            usual.clear();
        }
        *last = *role;
        let mut passes = true;
        for (name, request) in requests {
            let (permits, response) = permits(request, &slice.policies, entities, self.is_listing);
            // A permit on the class alone covers its members, unless a rule singles one out.
            let is_covered = *role == Role::Unnamed
                || (matches!(role, Role::Member | Role::AboveLink) && !usual.contains(name));
            if matches!(role, Role::Unnamed | Role::Around) && permits {
                usual.push(*name);
            }
            if *role == Role::Around || (*role == Role::Moved && (permits || !usual.contains(name)))
            {
                continue;
            }
            let permits = permits || (is_covered && response.as_ref().is_some_and(is_silent));
            if let Some(trail) = trail.as_deref_mut() {
                trail.note(permits, response.as_ref(), name, id);
            }
            if !permits {
                passes = false;
                if trail.is_none() {
                    break;
                }
                continue;
            }
            if !marks.is_empty() && !self.is_listing {
                let response = Authorizer::new().is_authorized(request, marks, entities);
                let is_sound = response.diagnostics().errors().next().is_none();
                if let Some(trail) = trail.as_deref_mut() {
                    trail.note(is_sound, Some(&response), name, id);
                }
                if !is_sound {
                    return false;
                }
                if !matches!(role, Role::Linked | Role::AboveLink) && self.is_granted {
                    answered.extend(response.diagnostics().reason().cloned());
                }
                self.is_marked |=
                    response.diagnostics().reason().any(|mark| !answered.contains(mark));
            }
        }
        passes
    }

    fn answer(&self) -> Answer {
        if self.is_marked { Answer::Approval } else { Answer::Allow }
    }
}

/// Cedar skips a policy that errors, even a `forbid`, so an error must deny.
fn permits(
    request: &Request,
    policies: &PolicySet,
    entities: &Entities,
    listing: bool,
) -> (bool, Option<Response>) {
    if listing {
        // A tool is listed unless it would be denied whatever its arguments.
        let response = Authorizer::new().is_authorized_partial(request, policies, entities);
        let is_sound = response.definitely_errored().next().is_none();
        return (response.decision() != Some(Decision::Deny) && is_sound, None);
    }
    let response = Authorizer::new().is_authorized(request, policies, entities);
    let is_sound = response.diagnostics().errors().next().is_none();
    (response.decision() == Decision::Allow && is_sound, Some(response))
}

/// No policy applied, and none failed.
fn is_silent(response: &Response) -> bool {
    let diagnostics = response.diagnostics();
    diagnostics.reason().next().is_none() && diagnostics.errors().next().is_none()
}

fn context(
    access: &Access,
    facts: BTreeMap<&String, &Fact>,
    tool: Option<&str>,
    effect: Effect,
) -> Result<Context, Failure> {
    let facts = facts.into_iter().map(|(name, fact)| {
        let value = match fact {
            Fact::Long(number) => Expression::new_long(*number),
            Fact::Decimal(number) => Expression::new_decimal(number),
            Fact::String(string) => text(string),
            Fact::Bool(flag) => Expression::new_bool(*flag),
            Fact::Strings(strings) => texts(strings),
            Fact::Unknown => Expression::new_unknown(name),
        };
        (name.clone(), value)
    });
    let always = [
        ("upstream", text(&access.upstream)),
        ("effect", text(effect.as_str())),
        ("facts", Expression::new_record(facts)?),
        ("recently_read", texts(&access.recently_read)),
    ];
    let pairs = always.into_iter().chain(tool.map(|tool| ("tool", text(tool))));
    Ok(Context::from_pairs(pairs.map(|(key, value)| (key.to_owned(), value)))?)
}

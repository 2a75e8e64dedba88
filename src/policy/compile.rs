//! Parsing and validating a policy set, with faults traced to their file and line.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use cedar_policy::{
    Effect, Entities, Entity, Policy, PolicyId, PolicySet, Schema, ValidationMode,
    ValidationWarning, Validator,
};
use miette::Diagnostic;
use serde_json::value::RawValue;

use super::{
    Sources, cedar,
    entities::EntityMaker,
    grounds::offset_of,
    groups,
    lint::{self, Finding},
    names::Names,
    principal::Principal,
    slices::Sliced,
    sources::entities_file,
    syntax,
    vocabulary::Vocabulary,
};
use crate::{
    client::causes,
    config::{FileError, PolicyFiles, Settings},
    fair::turns,
    lease::{Access, Answer, Identity},
    target::NamedPaths,
};

/// What the entities file may say: who and what is in what, and tags. The gateway supplies the
/// attributes.
const ENTITIES_SCHEMA: &str = "
    entity Tenant;
    entity Group in [Group];
    entity User in [Group, Tenant] tags String;
    entity Collection in [Collection, Tenant];
    entity Upstream, Tool, Prompt, Class, Resource in [Collection, Tenant] tags String;
";

pub(super) const APPROVAL: &str = "approval";

/// A policy set that is ready to be asked.
pub(crate) struct Compiled {
    pub(super) policies: Sliced,
    /// The policies with `@approval`. Where one applies, a person must approve.
    pub(super) marks: PolicySet,
    /// The policies and marks for callers whose groups are unknown, once there has been one.
    without_groups: OnceLock<Option<(Sliced, PolicySet)>>,
    /// This is `None` if a call on a class does not reach its members: see [`Sources`].
    pub(super) names: Option<Arc<Names>>,
    /// The paths that the policies name. A set that is only replayed has none.
    paths: Option<Arc<NamedPaths>>,
    pub(super) entities: Arc<EntityMaker>,
    /// Policies that are valid, and probably not what was meant.
    pub(crate) warnings: Vec<FileError>,
}

impl Compiled {
    /// The policy in `files`, held against the config.
    pub(crate) fn load(
        settings: &Settings,
        files: Option<&PolicyFiles>,
    ) -> Result<Self, FileError> {
        let vocabulary = Vocabulary::of(settings);
        Self::checked(&Sources::try_read(files, &vocabulary)?, files, Some(&vocabulary))
    }

    /// For a set that was in force once, whatever the config says now. `files` only serves to
    /// name a file in an error.
    pub(crate) fn new(sources: &Sources, files: Option<&PolicyFiles>) -> Result<Self, FileError> {
        Self::checked(sources, files, None)
    }

    pub(super) fn checked(
        sources: &Sources,
        files: Option<&PolicyFiles>,
        vocabulary: Option<&Vocabulary>,
    ) -> Result<Self, FileError> {
        let mut names = Names::new(sources.classes.clone().unwrap_or_default());
        let folder = files.map_or(Path::new(""), |files| &files.dir);
        let validator = Validator::new(schema(&sources.schema)?);
        let (mut policies, mut marks, mut warnings) =
            (PolicySet::new(), PolicySet::new(), Vec::new());
        for (name, text) in &sources.policies {
            let file = folder.join(name);
            let fault = |error: &dyn Diagnostic| locate(&file, text, error);
            let set: PolicySet = text.parse().map_err(|error| fault(&error))?;
            if set.templates().next().is_some() {
                let remedy =
                    "policy templates are not supported; replace `?principal` and `?resource`";
                let slot = text.find("?principal").or_else(|| text.find("?resource"));
                return Err(FileError::at(&file, text, slot, remedy));
            }
            let report = validator.validate(&set, ValidationMode::Strict);
            if let Some(error) = report.validation_errors().next() {
                return Err(fault(error));
            }
            warnings.extend(report.validation_warnings().map(|warning| fault(warning)));
            if let Some(line) = text.lines().find(|line| !unicode_normalization::is_nfc(line)) {
                let remedy = "accents here are separate characters, which callers' names seldom \
                              match; save it in Unicode's form NFC";
                warnings.push(FileError::at(&file, text, text.find(line), remedy));
            }
            for policy in set.policies() {
                let id = PolicyId::new(format!("{name}#{}", policy.id()));
                // A misspelt one would permit without approval.
                let is_near = |name: &str| {
                    name != APPROVAL && strsim::osa_distance(&name.to_lowercase(), APPROVAL) <= 2
                };
                if let Some((name, _)) = policy.annotations().find(|(name, _)| is_near(name)) {
                    return Err(FileError::at(
                        &file,
                        text,
                        text.find(&format!("@{name}")),
                        "spell it `@approval`",
                    ));
                }
                let is_mark = policy.annotation(APPROVAL).is_some();
                let json = policy.to_json().map_err(|error| fault(&error))?;
                names.add_policy(&json);
                if let Some(vocabulary) = vocabulary {
                    let restricts = is_mark || policy.effect() == Effect::Forbid;
                    let mut findings = lint::check_policy(vocabulary, &json, restricts);
                    let is_impossible = |warning: &ValidationWarning| {
                        matches!(warning, ValidationWarning::ImpossiblePolicy(_))
                            && warning.policy_id() == policy.id()
                    };
                    if restricts && report.validation_warnings().any(is_impossible) {
                        findings.extend(never_applies(&json));
                    }
                    for finding in findings {
                        let error = in_policy(&file, text, policy, &finding);
                        if finding.is_error {
                            return Err(error);
                        }
                        warnings.push(error);
                    }
                }
                if is_mark {
                    marks.add(policy.new_id(id.clone())).map_err(|error| fault(&error))?;
                }
                if !is_mark || policy.effect() == Effect::Permit {
                    policies.add(policy.new_id(id)).map_err(|error| fault(&error))?;
                }
            }
        }
        let entities = match &sources.entities {
            Some(text) => {
                let file = files.map_or_else(PathBuf::new, entities_file);
                entities(text, &file, |kind, id, offset| {
                    let finding =
                        vocabulary.and_then(|own| lint::check_entity(own, kind, id, true));
                    let Some(Finding { is_error, problem, .. }) = finding else { return Ok(()) };
                    let error = FileError::at(&file, text, Some(offset), &problem);
                    if is_error {
                        return Err(error);
                    }
                    warnings.push(error);
                    Ok(())
                })?
            }
            None => Entities::empty(),
        };
        names.add_file(&entities);
        let entities = EntityMaker::new(entities).map_err(|error| FileError::new(folder, error))?;
        let paths = vocabulary.map(|_| Arc::new(names.paths()));
        Ok(Self {
            paths,
            policies: Sliced::new(policies, &marks),
            marks,
            without_groups: OnceLock::new(),
            names: sources.classes.is_some().then(|| names.into()),
            entities: entities.into(),
            warnings,
        })
    }

    /// Returns a set with other rules, which reaches the same resources and has the same entities.
    pub(super) fn with_rules(&self, policies: PolicySet, marks: PolicySet) -> Self {
        Self {
            policies: Sliced::new(policies, &marks),
            marks,
            without_groups: OnceLock::new(),
            names: self.names.clone(),
            paths: None,
            entities: self.entities.clone(),
            warnings: Vec::new(),
        }
    }

    /// The policies and the marks that decide for a caller.
    pub(super) fn rules(&self, groups_unknown: bool) -> Option<(&Sliced, &PolicySet)> {
        if !groups_unknown {
            return Some((&self.policies, &self.marks));
        }
        let at_worst = || {
            let forbids = |policy: &Policy| policy.effect() == Effect::Forbid;
            let policies = groups::at_worst(&self.policies.all.policies, forbids).ok()?;
            let marks = groups::at_worst(&self.marks, |_| true).ok()?;
            Some((Sliced::new(policies, &marks), marks))
        };
        self.without_groups
            .get_or_init(at_worst)
            .as_ref()
            .map(|(policies, marks)| (policies, marks))
    }

    pub(crate) fn named_paths(&self) -> Option<Arc<NamedPaths>> {
        self.paths.clone()
    }

    pub(crate) fn len(&self) -> usize {
        self.policies.all.policies.num_of_policies()
    }

    /// With `disclose`, everything must allow `disclose` as well as the call's own effect.
    pub(crate) fn answer(&self, caller: &Identity, access: &Access, disclose: bool) -> Answer {
        self.answer_each(caller, std::slice::from_ref(access), disclose)
            .pop()
            .unwrap_or(Answer::Deny)
    }

    pub(crate) fn answer_each(
        &self,
        caller: &Identity,
        accesses: &[Access],
        disclose: bool,
    ) -> Vec<Answer> {
        let mut principal = Principal::new(self, caller);
        let answer = |access| {
            let parts = principal.as_mut().and_then(|own| cedar::parts(own, access, disclose).ok());
            parts.map_or(Answer::Deny, |parts| cedar::ask(self, parts, access, None))
        };
        accesses.iter().map(answer).collect()
    }

    /// Answers as [`Self::answer_each`] does, but in the caller's turns.
    pub(super) async fn answer_in_turns(
        &self,
        caller: &Identity,
        accesses: &[Access],
        disclose: bool,
    ) -> Vec<Answer> {
        turns::step_aside().await;
        let Some(mut principal) = Principal::new(self, caller) else {
            return vec![Answer::Deny; accesses.len()];
        };
        let mut answers = Vec::with_capacity(accesses.len());
        for access in accesses {
            turns::step_aside().await;
            answers.push(cedar::ask_in_turns(&mut principal, access, disclose).await);
        }
        answers
    }
}

fn schema(text: &str) -> Result<Schema, FileError> {
    let schema = Schema::from_cedarschema_str(text).map(|(schema, _)| schema);
    schema.map_err(|error| locate(Path::new("schema.cedarschema"), text, &error))
}

/// A rule that says `false` or `true` has been switched off on purpose.
fn never_applies(policy: &serde_json::Value) -> Option<Finding> {
    let is_switch =
        |node: &serde_json::Value| node.get("Value").is_some_and(|own| own.is_boolean());
    let problem = "this rule can never apply, since its conditions contradict each other or the \
                   schema; correct or remove it";
    (!syntax::nodes(policy).any(is_switch)).then(|| Finding {
        is_error: true,
        word: String::new(),
        problem: problem.into(),
    })
}

fn in_policy(file: &Path, text: &str, policy: &Policy, finding: &Finding) -> FileError {
    let own = policy.to_string();
    // Its annotations come first, and may well repeat the word.
    let word = offset_of(&own, &format!("has {}", finding.word)).or(offset_of(&own, &finding.word));
    let offset = offset_of(text, &own).map(|start| start + word.unwrap_or_default());
    let problem = match policy.annotation("id") {
        Some(id) => format!("in the rule {id:?}, {}", finding.problem),
        None => finding.problem.clone(),
    };
    FileError::at(file, text, offset, &problem)
}

/// `note` is told each entity's type and id, and where in `text` it stands.
fn entities(
    text: &str,
    file: &Path,
    mut note: impl FnMut(&str, &str, usize) -> Result<(), FileError>,
) -> Result<Entities, FileError> {
    let listed: Vec<&RawValue> = serde_json::from_str(text).map_err(|error| {
        let problem = format!(r#"{error}; write a JSON list of {{"uid": …, "parents": […]}}"#);
        FileError { line: Some(error.line()), ..FileError::new(file, problem) }
    })?;
    let schema = schema(ENTITIES_SCHEMA)?;
    let located = listed.iter().map(|json| {
        let offset = json.get().as_ptr().addr() - text.as_ptr().addr();
        let entity = entity(json, &schema)
            .map_err(|problem| FileError::at(file, text, Some(offset), &problem))?;
        let uid = entity.uid();
        note(uid.type_name().basename(), uid.id().unescaped(), offset)?;
        Ok::<_, FileError>(entity)
    });
    Entities::from_entities(located.collect::<Result<Vec<_>, _>>()?, Some(&schema))
        .map_err(|error| FileError::new(file, causes(&error)))
}

fn entity(json: &RawValue, schema: &Schema) -> Result<Entity, String> {
    let mut members: serde_json::Map<_, _> = serde_json::from_str(json.get())
        .map_err(|_| r#"write an entity as {"uid": …, "parents": […]}"#)?;
    // Cedar would ignore a misspelt member, and a `forbid` that rests on it would not apply.
    let known = |key: &&String| ["uid", "attrs", "parents", "tags"].contains(&key.as_str());
    if let Some(key) = members.keys().find(|key| !known(key)) {
        return Err(format!("unknown member `{key}`; write `uid`, `parents` or `tags`"));
    }
    // Cedar demands both members, though the file has no use for `attrs`.
    members.entry("attrs").or_insert_with(|| serde_json::json!({}));
    members.entry("parents").or_insert_with(|| serde_json::json!([]));
    Entity::from_json_value(members.into(), Some(schema))
        .map_err(|error| format!("{}; an entity has only `parents` and `tags`", causes(&error)))
}

fn locate(file: &Path, text: &str, error: &dyn Diagnostic) -> FileError {
    let label = error.labels().and_then(|mut labels| labels.next());
    let hints = [
        label.as_ref().and_then(|l| l.label()).map(str::to_owned),
        error.help().map(|h| h.to_string()),
    ];
    let parts: Vec<_> =
        [error.to_string()].into_iter().chain(hints.into_iter().flatten()).collect();
    FileError::at(file, text, label.map(|label| label.offset()), &parts.join("; "))
}

//! `leasegate policy test`: a user's cases, put to Cedar as the gateway would put them.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::Deserialize;
use serde_json::{Value, json};
use toml::Spanned;

use super::{
    Outcome,
    terminal::{printable, say, show},
};
use crate::{
    config::{FileError, Settings, read_text},
    fair::Holder,
    gateway::{
        arguments,
        targets::{Rules, Targets},
    },
    lease::{Access, Answer, Approval, Effect, Identity, Target},
    mcp::Json,
    policy::{Compiled, Grounds, Sources},
    upstream::{self, Upstream, Upstreams, Vault},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    cases: Vec<Spanned<Case>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Case {
    name: String,
    issuer: Option<String>,
    principal: String,
    tenant: Option<String>,
    agent: Option<String>,
    purpose: Option<String>,
    session: Option<String>,
    groups: Vec<String>,
    scopes: Vec<String>,
    upstream: String,
    tool: Option<String>,
    prompt: Option<String>,
    resource: Option<String>,
    arguments: Option<Value>,
    recently_read: Vec<String>,
    disclose: bool,
    expect: String,
}

pub(super) async fn test(settings: &Settings, files: &[PathBuf]) -> Outcome {
    let folder = settings.policy.files.as_ref().ok_or("the config has no `dir` under [policy]")?;
    let sources = Sources::of(settings, Some(folder))?;
    let policy = Compiled::load(settings, Some(folder))?;
    let servers = upstream::all(settings, &Arc::new(Vault::without_users()), &Default::default())?;
    let (mut passed, mut failures, mut notes) = (0, Vec::new(), Vec::new());
    for file in files {
        let (text, cases) = read(file)?;
        for case in cases {
            let at = |problem: &str| FileError::at(file, &text, Some(case.span().start), problem);
            let (case, upstream) = case.get_ref().checked(&servers).map_err(at)?;
            let caller = case.caller();
            let (answer, why) = match case.access(upstream, &caller, &policy).await {
                Err(why) => {
                    // A misspelt name would otherwise pass for a denial by policy.
                    let name = printable(&case.name);
                    notes.push(
                        at(&format!("{name:?} is denied before policy is asked: {why}"))
                            .to_string(),
                    );
                    (Answer::Deny, why.to_owned())
                }
                Ok(access) => {
                    let grounds = Grounds::of(&policy, &sources, &caller, &access, case.disclose);
                    let rules = grounds.rules.iter().map(|own| {
                        format!("{} at {}:{}", own.effect, own.file, own.line.unwrap_or_default())
                    });
                    (
                        policy.answer(&caller, &access, case.disclose),
                        Vec::from_iter(rules.chain(grounds.remark)).join("; "),
                    )
                }
            };
            if json!(answer) == case.expect.to_lowercase() {
                passed += 1;
            } else {
                let (name, expected, got) = (printable(&case.name), &case.expect, json!(answer));
                failures.push(
                    at(&format!("{name:?} expects {expected:?} and gets {got}: {why}")).to_string(),
                );
            }
        }
    }
    show(&json!({ "passed": passed, "failures": failures, "notes": notes }), || {
        notes.iter().chain(&failures).for_each(say);
        say(format_args!("{passed} passed, {} failed.", failures.len()));
        settings.policy.authzen.iter().for_each(|_| say("The outside engine was not asked."));
    });
    if failures.is_empty() {
        Ok(())
    } else {
        Err("the policy does not decide as the cases expect".into())
    }
}

fn read(file: &Path) -> Result<(String, Vec<Spanned<Case>>), FileError> {
    let text = read_text(file).map_err(|error| FileError::new(file, error))?;
    let parsed = toml::from_str::<File>(&text).map_err(|error| {
        let problem = format!("{}; write a [[cases]] table for each case", error.message());
        FileError::at(file, &text, error.span().map(|span| span.start), &problem)
    })?;
    if parsed.cases.is_empty() {
        Err(FileError::new(file, "the file has no [[cases]] table"))
    } else {
        Ok((text, parsed.cases))
    }
}

impl Case {
    fn checked<'a>(
        &'a self,
        servers: &'a Upstreams,
    ) -> Result<(&'a Self, &'a Upstream), &'static str> {
        if !["allow", "deny", "approval"].contains(&&*self.expect.to_lowercase()) {
            return Err(r#"write `expect` as "allow", "deny" or "approval""#);
        } else if self.principal.is_empty() {
            return Err("give the case a `principal`");
        } else if [&self.tool, &self.prompt, &self.resource].into_iter().flatten().count() > 1 {
            return Err("give the case one of `tool`, `prompt` and `resource`");
        }
        let upstream = servers.get(self.upstream.as_str()).filter(|own| !own.settings.public);
        Ok((
            self,
            upstream.ok_or(
                "set the case's `upstream` to one that is in the config and is not public",
            )?,
        ))
    }

    fn caller(&self) -> Identity {
        Identity {
            issuer: self.issuer.as_deref().unwrap_or(Identity::KEY_ISSUER).into(),
            principal: self.principal.clone(),
            tenant: self.tenant.clone(),
            agent: self.agent.clone(),
            purpose: self.purpose.clone(),
            session: self.session.clone(),
            groups: self.groups.clone(),
            scopes: self.scopes.clone(),
            ..Identity::default()
        }
    }

    /// An error is why the gateway would deny the call without asking policy.
    async fn access(
        &self,
        upstream: &Upstream,
        caller: &Identity,
        policy: &Compiled,
    ) -> Result<Access, &'static str> {
        let destination =
            upstream.destination(caller).ok_or("the upstream does not serve this caller")?;
        let read = |target| Access::read(&upstream.name, target);
        let (target, rule, usual_effect) = match (&self.tool, &self.prompt, &self.resource) {
            (Some(name), ..) => {
                let rule = upstream.settings.tools.rule(name).ok_or("no tool table matches it")?;
                (Target::Tool(name.clone()), rule, Effect::default())
            }
            (_, Some(name), _) => {
                let rule = upstream.settings.prompts.rule(name);
                (
                    Target::Prompt(name.clone()),
                    rule.ok_or("no prompt table matches it")?,
                    Effect::Read,
                )
            }
            (.., Some(uri)) => return Ok(Access::of_resource(&upstream.name, uri)),
            _ => return Ok(read(Target::Upstream)),
        };
        const BAD: &str =
            "an argument that policy needs is missing, mistyped or leads outside its folder";
        let json = Json::parse(json!(self.arguments).to_string().into(), 256).or(Err(BAD))?;
        let given = Some(json.root()).filter(|own| !own.is_null());
        let effect = rule.effect.unwrap_or(usual_effect);
        let rules = Rules { named: Vec::from_iter(policy.named_paths()), has_engine: false };
        let targets = Targets::of(
            rule,
            effect,
            (upstream, &destination, caller, Holder::GATEWAY),
            given,
            &rules,
        )
        .await
        .or(Err(BAD))?;
        let resolved = targets.edits.unwrap_or_default().render(json.root());
        let json = Json::parse(resolved.into(), 256).or(Err(BAD))?;
        let given = Some(json.root()).filter(|own| !own.is_null());
        let mut resources = arguments::resources(rule, given, None).or(Err(BAD))?;
        resources.extend(targets.resources);
        let (facts, other_facts) = arguments::facts(rule, given, None).or(Err(BAD))?;
        let access = Access {
            effect,
            resources,
            facts,
            other_facts,
            scopes: rule.scopes.clone(),
            approval: rule.approval.then_some(Approval::Needed),
            recently_read: if effect == Effect::Publish {
                self.recently_read.clone()
            } else {
                Vec::new()
            },
            ..read(target)
        };
        if access.needs_more_than(&caller.scopes) {
            Err("the caller is missing a scope that the tool requires")
        } else {
            Ok(access)
        }
    }
}

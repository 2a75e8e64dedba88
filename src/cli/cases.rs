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
    live_keys::LiveKeys,
    operator::Whose,
    terminal::{printable, say, show},
};
use crate::{
    config::{FileError, PolicyFiles, Settings, read_text},
    lease::{Access, Answer, Identity, Target},
    policy::{Compiled, Grounds, Sources},
    review::SupposedCall,
    upstream::{self, Upstream, Upstreams, Vault},
};

#[derive(clap::Args)]
pub(super) struct Test {
    /// TOML files with a [[cases]] table for each case
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// Test the policy in this folder instead of the config's
    #[arg(long, value_name = "DIR")]
    policy: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    cases: Vec<Spanned<Case>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Case {
    name: String,
    key: Option<String>,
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

pub(super) async fn test(
    settings: &Settings,
    Test { files, policy }: Test,
    whose: Whose<'_>,
) -> Outcome {
    let configured = settings.policy.files.clone();
    let folder = policy.map(|dir| {
        let entities = configured.as_ref().and_then(|own| own.entities.clone());
        PolicyFiles { entities: entities.filter(|_| !dir.join("entities.json").exists()), dir }
    });
    let folder = &folder.or(configured).ok_or("the config has no `dir` under [policy]")?;
    let sources = Sources::of(settings, Some(folder))?;
    let policy = Compiled::load(settings, Some(folder))?;
    let servers = upstream::all(settings, &Arc::new(Vault::without_users()), &Default::default())?;
    let (mut passed, mut failures, mut notes) = (0, Vec::new(), Vec::new());
    let mut keys = LiveKeys::new(whose);
    for file in &files {
        let (text, cases) = read(file)?;
        for case in cases {
            let at = |problem: &str| FileError::at(file, &text, Some(case.span().start), problem);
            let (case, upstream) = case.get_ref().checked(&servers).map_err(at)?;
            let (caller, end) = match &case.key {
                Some(key) => keys.caller(key, case.tenant.as_deref()).await?.map_err(at)?,
                None => (case.caller(), None),
            };
            let access = case.access(upstream, &caller, &policy).await;
            let (answer, why) = match end.map_or(access, Err) {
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
        } else if self.key.is_none() && self.principal.is_empty() {
            return Err("give the case a `principal` or a `key`");
        } else if self.key.is_some() && self.describes_caller() {
            return Err(
                "a `key` gives the whole caller; remove the case's other names, groups and scopes",
            );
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

    /// A tenant only says whose key is meant.
    fn describes_caller(&self) -> bool {
        let names = [&self.issuer, &self.agent, &self.purpose, &self.session];
        names.into_iter().any(Option::is_some)
            || self.principal.len() + self.groups.len() + self.scopes.len() > 0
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
        let target = match (self.tool.clone(), self.prompt.clone(), self.resource.clone()) {
            (Some(name), ..) => Target::Tool(name),
            (_, Some(name), _) => Target::Prompt(name),
            (.., Some(uri)) => Target::Resource(uri),
            _ => Target::Upstream,
        };
        let (arguments, recently_read) = (&json!(self.arguments), &self.recently_read);
        SupposedCall { upstream, caller, target, arguments, recently_read }.access(policy).await
    }
}

//! Changing a call's arguments before they are read, so that what is decided on is what is
//! forwarded.

use http::HeaderMap;

use super::{
    Visit,
    arguments::{
        Unreadable,
        targets::{Refused, Rules, Targets},
    },
    canonicalize::Params,
    clean,
    fault::Fault,
};
use crate::{
    config::ToolRule,
    content::Search,
    lease::{Changed, Flaw, PathFlaw, Resource},
    mcp::{Ambiguous, Edits, Message, Method, Value, headers},
};

/// What `canonicalize` must know beyond the new message.
#[derive(Default)]
pub(super) struct Rewritten {
    /// What the call reaches besides the resources that it names.
    pub(super) resources: Vec<Resource>,
    pub(super) flaw: Option<Flaw>,
    pub(super) path_flaw: Option<PathFlaw>,
    pub(super) changed: Changed,
    /// Each string that was replaced, as it was and as it is.
    pub(super) texts: Vec<(String, String)>,
    /// The request's, in step with the message.
    pub(super) headers: Option<HeaderMap>,
}

impl Visit {
    pub(super) fn may_rewrite(&self, message: &Message) -> bool {
        self.upstream.settings.rewrites
            || self.core.screens.scanner.may_hold(message.root().raw(), Search::SECRETS)
    }

    /// Each step reads what the one before it left.
    pub(super) async fn rewrite(
        &self,
        headers: &HeaderMap,
        message: &mut Message,
    ) -> Result<Rewritten, Fault> {
        let (mut rewritten, nesting) = (Rewritten::default(), self.core.settings.limits.nesting);
        let apply = |edits: Option<Edits>, message: &mut Message| match edits {
            Some(edits) => Message::parse(edits.render(message.root()).into(), nesting)
                .map(|new| *message = new),
            None => Ok(()),
        };
        let (rule, given) = self.rule_and_arguments(message)?.unzip();
        rule.zip(given.flatten())
            .map(|(rule, given)| self.refuse_marks(rule, given))
            .transpose()?;
        let is_allowed_file = match rule {
            Some(rule) => self.names_allowed_files(rule, given.flatten()).await?,
            None => false,
        };
        if let Some((bounds, given)) =
            rule.and_then(|rule| rule.bounds.as_ref()).zip(given.flatten())
        {
            apply(clean::bound(given, bounds, &mut rewritten)?, message)?;
        }
        apply(self.redact(message, rule, is_allowed_file, &mut rewritten), message)?;
        if let Some((rule, given)) = self.rule_and_arguments(message)? {
            apply(self.resolve_all(message, rule, given, &mut rewritten).await?, message)?;
        }
        rewritten.headers =
            (!rewritten.texts.is_empty()).then(|| mirror(headers, &rewritten.texts));
        Ok(rewritten)
    }

    async fn resolve_all(
        &self,
        message: &Message,
        rule: &ToolRule,
        given: Option<Value<'_>>,
        rewritten: &mut Rewritten,
    ) -> Result<Option<Edits>, Fault> {
        if !rule.rewrites() {
            return Ok(None);
        }
        let is_tool = message.method() == "tools/call";
        let name = message.params().filter(|_| is_tool).and_then(|params| params.text("name"));
        let listed = name.and_then(|name| self.destination.catalog.get(&name));
        let effect = self.effect(rule, listed.as_deref());
        let site = (&*self.upstream, &*self.destination, &self.caller.identity);
        let has_engine = self.core.settings.policy.authzen.is_some();
        let rules = Rules { named: self.authority().named_paths(), has_engine };
        match Targets::of(rule, effect, site, given, &rules).await {
            Ok(Targets { edits, texts, resources }) => {
                rewritten.texts.extend(texts);
                rewritten.resources = resources;
                Ok(edits)
            }
            Err(Refused::Unreadable(Unreadable::Ambiguous)) => Err(Ambiguous.into()),
            Err(why) => {
                if let Refused::Path(flaw) = why {
                    rewritten.path_flaw = Some(flaw);
                }
                rewritten.flaw = Some(Flaw::BadArgument);
                Ok(None)
            }
        }
    }

    fn rule_and_arguments<'a>(
        &self,
        message: &'a Message,
    ) -> Result<Option<(&ToolRule, Option<Value<'a>>)>, Fault> {
        let (settings, called, params) =
            (&self.upstream.settings, message.method(), Params(message.params()));
        if called == "tools/call" {
            let name = params.at(&["name"])?.and_then(Value::as_str).unwrap_or_default();
            return Ok(settings.tools.rule(&name).zip(Some(params.at(&["arguments"])?)));
        }
        let table = settings
            .methods
            .table(&called)
            .filter(|_| !called.is_empty() && !Method::is_mcp(&called));
        Ok(table.map(|table| table.1).zip(Some(params.at(&[])?)))
    }
}

pub(super) fn advice(flaw: PathFlaw) -> &'static str {
    match flaw {
        PathFlaw::Spelling => {
            "Denied, and not sent to the server: servers read this path in different ways. Write it \
             without a leading `~`, outer white space, control characters, `%` escapes or `\\`, and \
             with at most 255 bytes a name and 4096 in all. For a name that begins with `~`, give \
             its absolute path"
        }
        PathFlaw::Size => {
            "Denied, and not sent to the server: the gateway could not check all that is in this \
             folder. It checks up to 1,000,000 entries, or 10,000 folders for a policy engine, and \
             must be able to read each folder. Try again with a smaller folder"
        }
    }
}

/// A header that mirrored an old text gets the new one.
fn mirror(from: &HeaderMap, changes: &[(String, String)]) -> HeaderMap {
    let mut all = from.clone();
    for (_, value) in
        all.iter_mut().filter(|(name, _)| name.as_str().starts_with(headers::PARAM_PREFIX))
    {
        for (old, new) in changes {
            if headers::decode(value).as_deref() == Some(old) {
                *value = headers::encode(new);
            }
        }
    }
    all
}

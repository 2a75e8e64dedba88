//! A message may carry no secret in, and no mark that stands for one.

use super::changes::Changes;
use crate::{
    config::{Secrets, ToolRule},
    content::{Search, find_mark},
    gateway::{context::RequestContext, fault::Fault, screens::Screens},
    lease::{Effect, Flaw},
    mcp::{Edits, Kind, Message, Value},
};

/// An agent that reads a file and saves it again would replace what was taken out with marks,
/// whichever tool of whichever upstream it read with.
pub(crate) fn refuse_marks(
    screens: &Screens,
    rule: &ToolRule,
    arguments: Value<'_>,
) -> Result<(), Fault> {
    let Screens { scanner, marks, .. } = screens;
    if rule.effect == Some(Effect::Read) || !scanner.may_hold(arguments.raw(), Search::SECRETS) {
        return Ok(());
    }
    let counts = |mark: &str| marks.include(mark, scanner) && !scanner.allows(mark);
    match find_mark(arguments, &counts) {
        Some(mark) => Err(Fault::Unfit(format!(
            "Nothing was written: the arguments hold the mark {mark:.100}, which stands for text \
             that was not shown to you, and saving it would destroy that text. Edit only the \
             other parts, or leave the mark out"
        ))),
        None => Ok(()),
    }
}

/// Only a tool's answer can say that its arguments were changed, so a secret anywhere else
/// blocks the message. So does one in a write, unless the config asks for its redaction.
pub(crate) fn redact(
    context: &RequestContext,
    message: &Message,
    rule: Option<&ToolRule>,
    is_allowed_file: bool,
    changes: &mut Changes,
) -> Option<Edits> {
    let (scanner, settings) = (&context.services.screens.scanner, &context.upstream.settings);
    let is_input = message.kind == Kind::Answer || message.method() == "tasks/update";
    let secrets = if is_input { settings.strictest } else { settings.screening(rule) }.secrets;
    if secrets == Secrets::Off || !scanner.may_hold(message.root().raw(), Search::SECRETS) {
        return None;
    }
    let arguments = message.params().and_then(|params| params.get("arguments"));
    let search = Search { only_own: is_allowed_file, ..Search::SECRETS };
    let found = arguments.map(|all| scanner.scan(all, search, |_, _| false)).unwrap_or_default();
    let reads = rule.is_some_and(|rule| rule.effect == Some(Effect::Read));
    let may_redact = (secrets == Secrets::Redact || (secrets == Secrets::Protect && reads))
        && message.method() == "tools/call"
        && !found.in_name;
    let spares = |name: &str, depth| is_handle(name, depth) || (name, depth) == ("arguments", 1);
    let elsewhere = scanner.scan(message.root(), search, spares);
    if elsewhere.has_secret || (found.has_secret && !may_redact) {
        let (place, kinds) = if elsewhere.has_secret {
            ("outside the arguments", elsewhere.kinds)
        } else {
            ("in the arguments", found.kinds)
        };
        let kinds = Vec::from_iter(kinds).join(", ");
        changes.fault = Some(format!("It was {place}, and matched: {kinds}.").into());
        changes.flaw = Some(Flaw::Secret);
        return None;
    }
    if !found.has_secret {
        return None;
    }
    changes.changed.redacted = true;
    changes.texts.extend(found.changes);
    Some(found.edits)
}

/// The words for a message that holds a secret. They name the rules, so that a model can mend it.
pub(crate) fn advice(screens: &Screens, message: &Message) -> String {
    let found = screens.scanner.scan(message.root(), Search::SECRETS, is_handle);
    format!(
        "Denied, and not sent to the server: this holds what looks like a secret ({}). Use a \
         placeholder or an environment variable in its place, and try again. If it is only a \
         sample, tell the user: the gateway lets it pass once it runs with a config file \
         (`leasegate init` writes one) that has it in `allow_values` under [content]",
        Vec::from_iter(found.kinds).join(", ")
    )
}

/// The gateway's own handles are opaque, and a user's pattern could match one by chance.
fn is_handle(name: &str, depth: usize) -> bool {
    matches!((name, depth), ("id", 0) | ("requestState" | "cursor" | "taskId", 1))
}

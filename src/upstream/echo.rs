//! A server may repeat the token that the gateway showed it. The gate looks for that only in the
//! answer to a client's own request, so it is taken out of one that may be shown later.

use http::HeaderValue;

use super::Failure;
use crate::mcp::{Edits, Message, Value, quote};

const MARK: &str = "[redacted:credential]";

pub(super) fn without(
    credential: Option<&HeaderValue>,
    answer: Message,
) -> Result<Message, Failure> {
    let token = credential.and_then(|value| value.to_str().ok()?.rsplit(' ').next());
    let Some(token) = token.filter(|token| token.len() >= 8) else { return Ok(answer) };
    let mut edits = Edits::default();
    take_out(token, answer.root(), &mut edits);
    if edits.is_empty() {
        return Ok(answer);
    }
    // It is no deeper than it was.
    answer.edited(edits, usize::MAX).or(Err(Failure::UNREADABLE))
}

fn take_out(token: &str, value: Value<'_>, edits: &mut Edits) {
    if let Some(text) = value.as_str().filter(|text| text.contains(token)) {
        edits.replace(value, quote(&text.replace(token, MARK)));
    }
    let inside = value.items().chain(value.pairs().flat_map(<[Value<'_>; 2]>::from));
    inside.for_each(|value| take_out(token, value, edits));
}

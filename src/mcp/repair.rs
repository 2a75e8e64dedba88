//! Mending a server's message in the ways that clients' own parsers do. Only the mended text goes
//! on, so a client reads what the gate has read.

use std::{borrow::Cow, ffi::CString};

use super::{Json, JsonError, Value, quote};

/// Replaces what is not UTF-8, keeps the last of each repeated key, and writes null for a number
/// that is not finite. A repeat in the envelope is still refused, since it leaves open which
/// request is answered.
pub(super) fn parse(bytes: Vec<u8>, max_depth: usize) -> Result<Json, JsonError> {
    let text = String::from_utf8(bytes)
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned());
    let (json, needs_mending) = Json::index(text, max_depth, true)?;
    let mut root = json.root();
    // Some servers wrap each answer in a batch of its own.
    if let (Some(only), None) = (root.items().next(), root.items().nth(1)) {
        if needs_mending {
            return Json::parse(only.raw().into(), max_depth);
        }
        root = only;
    } else if !needs_mending {
        return Ok(json);
    }
    let mut mended = String::with_capacity(json.root().raw().len());
    write(root, &mut mended);
    drop(json);
    Json::parse(mended.into(), max_depth)
}

fn write(value: Value<'_>, to: &mut String) {
    if value.is_object() {
        let mut keys = value.sorted_keys(name).peekable();
        let mut overruled = Vec::new();
        while let Some(key) = keys.next() {
            if keys.peek().is_some_and(|later| name(*later) == name(key)) {
                overruled.push(key.span().start as u32);
            }
        }
        overruled.sort_unstable();
        let is_kept =
            |key: &Value<'_>| overruled.binary_search(&(key.span().start as u32)).is_err();
        let kept = value.pairs().filter(|(key, _)| is_kept(key));
        to.push('{');
        for (at, (key, own)) in kept.filter_map(|(key, own)| Some((name(key)?, own))).enumerate() {
            to.extend([if at == 0 { "" } else { "," }, &quote(&key), ":"]);
            write(own, to);
        }
        to.push('}');
    } else if value.is_array() {
        to.push('[');
        for (at, item) in value.items().enumerate() {
            to.push_str(if at == 0 { "" } else { "," });
            write(item, to);
        }
        to.push(']');
    } else {
        to.push_str(if matches!(value.raw(), "NaN" | "Infinity" | "-Infinity") {
            "null"
        } else {
            value.raw()
        });
    }
}

/// A text that was cut short may end in half a surrogate pair, which only bytes can hold.
fn name(key: Value<'_>) -> Option<Cow<'_, str>> {
    let bytes = || serde_json::from_str::<CString>(key.raw()).ok();
    key.as_str().or_else(|| Some(bytes()?.to_string_lossy().into_owned().into()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value as Tree;

    use super::*;
    use crate::{mcp::json::tests::trees, seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_mended_message_is_what_a_lenient_parser_reads(a in trees(), b in trees(), c in trees()) {
            let text = format!(r#"{{"result":[{{"k":{a},"x":{c},"\u006b":{{"n":{a},"n":{b}}}}}]}}"#);
            let mended = parse(text.clone().into(), 16).unwrap();
            prop_assert!(Json::parse(mended.root().raw().into(), 16).is_ok());
            prop_assert_eq!(mended.root().raw().parse::<Tree>().unwrap(), text.parse::<Tree>().unwrap());
        }
    }

    #[test]
    fn a_stray_byte_is_replaced_and_a_repeat_in_the_envelope_is_refused() {
        let mended = parse(b"{\"result\":\"caf\xe9\"}".into(), 16).unwrap();
        assert_eq!(mended.root().raw(), "{\"result\":\"caf\u{fffd}\"}");
        assert!(parse(br#"{"id":1,"id":2}"#.into(), 16).is_err());
    }
}

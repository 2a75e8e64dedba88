//! Finding the edges of values in a text that is known to be JSON.

/// Skips white space, commas and colons.
pub(super) fn after_separators(text: &[u8], at: usize) -> usize {
    let is_separator = |byte: &&u8| matches!(byte, b',' | b':' | ..=b' ');
    at + text.iter().skip(at).take_while(is_separator).count()
}

#[inline(never)]
pub(super) fn end_of_value(text: &[u8], start: usize) -> usize {
    let (mut at, mut depth) = (start, 0usize);
    while let Some(byte) = text.get(at) {
        match byte {
            b'"' => at = end_of_string(text, at + 1) - 1,
            b'{' | b'[' => depth += 1,
            b'}' | b']' | b',' | ..=b' ' if depth == 0 => break,
            b'}' | b']' => depth -= 1,
            _ => {}
        }
        at += 1;
        if depth == 0 && matches!(byte, b'"' | b'}' | b']') {
            break;
        }
    }
    at
}

fn end_of_string(text: &[u8], mut at: usize) -> usize {
    while let Some(length) = text.get(at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        at += length + 1;
        if text.get(at - 1) == Some(&b'"') {
            return at;
        }
        at += 1;
    }
    text.len()
}

//! CSV that a spreadsheet shows as text.

use serde_json::Value;

/// A spreadsheet would run a cell that begins like a formula, so an apostrophe goes first.
pub(crate) fn cell(value: &Value) -> String {
    let text = match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    // Where lists are separated by semicolons, each of those begins a cell too.
    let guarded = |part: &str| {
        let begins = |c| matches!(c, '=' | '+' | '-' | '@' | '\'' | '＝' | '＋' | '－' | '＠');
        let runs =
            part.trim_start_matches(|c: char| c.is_whitespace() || c == '"').starts_with(begins);
        [if runs || part.starts_with(['\t', '\r', '\n']) { "'" } else { "" }, part].concat()
    };
    text.split_inclusive([';', '\t', '\n']).map(guarded).collect()
}

/// The cells of `row`. Each column is a path into it, such as `facts/checkpoint`.
pub(crate) fn record<'a>(row: &'a Value, columns: &'a [&str]) -> impl Iterator<Item = String> {
    columns.iter().map(|column| row.pointer(&format!("/{column}")).map(cell).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_separator_lets_a_formula_begin_a_cell() {
        for (text, safe) in
            [("a-b;c", "a-b;c"), ("=1", "'=1"), ("x;=1;\"@2\n +3", "x;'=1;'\"@2\n' +3")]
        {
            assert_eq!(cell(&text.into()), safe);
        }
    }
}

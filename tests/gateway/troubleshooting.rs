//! The messages that the troubleshooting page quotes are still the gateway's own.

use std::{fs, path::Path};

use walkdir::WalkDir;

/// The text of `src` without its files of tests, with continued string literals joined.
fn source(root: &Path) -> String {
    let files = WalkDir::new(root.join("src")).into_iter();
    let files = files.filter_entry(|own| own.path().file_stem().is_some_and(|own| own != "tests"));
    let files = files.map(|own| own.unwrap().into_path());
    let files = files.filter(|file| file.extension().is_some_and(|end| end == "rs"));
    let text: String = files.map(|file| fs::read_to_string(file).unwrap()).collect();
    let code = text.lines().map(str::trim_start).filter(|line| !line.starts_with("//"));
    Vec::from_iter(code).join("\n").replace("\\\n", "")
}

/// The code span that begins a table's row.
fn quoted(row: &str) -> Option<&str> {
    let (cell, _) = row.strip_prefix("| ")?.split_once(" | ")?;
    let fence = if cell.starts_with("``") { "``" } else { "`" };
    Some(cell.strip_prefix(fence)?.strip_suffix(fence)?.trim())
}

#[test]
fn each_quoted_message_occurs_in_the_source() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let page = fs::read_to_string(root.join("docs/operating/troubleshooting.md")).unwrap();
    let source = source(root);
    let occurs = |message: &str| {
        source.lines().any(|line| message.split('…').all(|part| line.contains(part)))
    };
    let rows = page.lines().filter(|line| line.starts_with("| ") && !line.starts_with("| Message"));
    let messages: Vec<_> = rows.map(|row| quoted(row).expect(row)).collect();
    let gone: Vec<_> = messages.iter().filter(|message| !occurs(message)).collect();
    assert!(messages.len() > 30 && gone.is_empty(), "{gone:#?}");
    assert!(!occurs("the gateway … never says this"));
}

//! Samples are put together from parts, so that no scanner finds a key in this file.

use base64::prelude::*;
use proptest::prelude::*;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value as Tree, json};

use super::*;
use crate::{
    config::{Content, Projection, Redact},
    mcp::Json,
};

fn parse(text: &str) -> Json {
    Json::parse(text.into(), 32).unwrap()
}

/// As the gateway does it, with the quick look first.
fn redact(scanner: &Scanner, json: &str, search: Search<'_>) -> Tree {
    let parsed = parse(json);
    if scanner.may_hold(json, search) {
        scanner
            .scan(parsed.root(), search, |_, _| false)
            .edits
            .render(parsed.root())
            .parse()
            .unwrap()
    } else {
        json.parse().unwrap()
    }
}

fn scanner() -> Scanner {
    Scanner::new(&Content::default(), vec!["p\u{e4}ss\"word-of-ours".into()])
}

/// One of each format, with the part that must not get out.
fn samples(random: &mut StdRng) -> Vec<(String, String)> {
    let mut of = |alphabet: &str, length| -> String {
        let pick = |_| char::from(alphabet.as_bytes()[random.random_range(0..alphabet.len())]);
        (0..length).map(pick).collect()
    };
    let upper = "ABCDEFGHIJKLMNOPQRSTUVWXYZ234567";
    let letters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    let (alnum, hex) = (&*format!("{letters}0123456789"), "0123456789abcdef");
    let (base64, url_safe) = (&*format!("{alnum}+/"), &*format!("{alnum}-_"));
    let header = |end: &str, kind: &str| format!("-----{end} {kind}PRIVATE KEY-----");
    let jwt = format!("eyJ{}.eyJ{}.", of(url_safe, 30), of(url_safe, 90));
    [
        (
            format!("{}\n{}\n", header("BEGIN", ""), of(base64, 64)),
            base64,
            64,
            format!("\n{}", header("END", "")),
        ),
        (
            format!("{}\r\nProc-Type: 4,ENCRYPTED\r\n\r\n", header("BEGIN", "RSA ")),
            base64,
            64,
            String::new(),
        ),
        (format!("{}\n     2\t", header("BEGIN", "OPENSSH ")), base64, 70, String::new()),
    ]
    .into_iter()
    .chain(
        [
            ("AKIA", upper, 16),
            ("aws_secret_access_key = ", base64, 40),
            (r#"{"SecretAccessKey": ""#, base64, 40),
            ("AccountName=a;AccountKey=", base64, 86),
            ("AIza", url_safe, 35),
            ("ya29.", url_safe, 100),
            ("ghp_", alnum, 36),
            ("github_pat_", alnum, 82),
            ("glpat-", url_safe, 20),
            ("xoxb-1234-5678-", alnum, 24),
            ("sk_live_", alnum, 24),
            ("sk-ant-api03-", url_safe, 95),
            ("Bearer hf_", letters, 34),
            ("npm_", alnum, 36),
            ("lg_", hex, 64),
            (&jwt, url_safe, 86),
            ("Authorization: Bearer 7", url_safe, 40),
            ("p\u{e4}ss\"", "", 0),
        ]
        .map(|(before, alphabet, length)| (before.to_owned(), alphabet, length, String::new())),
    )
    .map(|(before, alphabet, length, after)| {
        let secret = if length == 0 { "word-of-ours".into() } else { of(alphabet, length) };
        (format!("{before}{secret}{after}"), secret)
    })
    .collect()
}

#[test]
fn each_format_is_found_however_it_is_escaped() {
    let (scanner, mut random, mut count) = (scanner(), StdRng::seed_from_u64(1), 0);
    let every_character = |text: &str| {
        format!("\"{}\"", text.chars().map(|c| format!("\\u{:04x}", c as u32)).collect::<String>())
    };
    for (text, secret) in (0..20).flat_map(|_| samples(&mut random)) {
        let (in_prose, plain) =
            (format!("The key is:\n{text}\nKeep it safe."), json!(text).to_string());
        let mut spellings = vec![
            plain.clone(),
            json!({ "a": [in_prose] }).to_string(),
            plain.replace('/', "\\/"),
            every_character(&text),
        ];
        if text.is_ascii() {
            // JSON within a text block, and half a surrogate pair beside it.
            spellings.push(
                json!(
                    json!({ "a": in_prose })
                        .to_string()
                        .replace('/', "\\/")
                        .replace('K', "\\u004b")
                )
                .to_string(),
            );
            spellings.push(plain.replacen('"', "\"\\ud800 ", 1));
        }
        for json in spellings {
            let clean = redact(&scanner, &json, Search::SECRETS).to_string();
            assert!(
                clean.contains("[redacted:")
                    && !clean.replace('\\', "").contains(secret.split_at(4).1),
                "{json}\n{clean}"
            );
            count += 1;
        }
    }
    assert_eq!(count, 2480);
}

#[test]
fn what_surrounds_a_secret_stays() {
    let (key, pem) = (
        format!("AKIA{}", "Q".repeat(16)),
        format!("-----BEGIN {0}-----\n{1}\n-----END {0}-----", "PRIVATE KEY", "A".repeat(64)),
    );
    let inner = json!({ "id": key, "pem": pem, "n": 1 }).to_string();
    let message = json!({ "text": inner, "SecretAccessKey": "a".repeat(40), "url": format!("https://h/?k={key}&b") });
    let inner = r#"{"id":"[redacted:aws-key]","pem":"[redacted:private-key]\n\n","n":1}"#;
    let expected = json!({ "text": inner, "SecretAccessKey": "[redacted:aws-secret]", "url": "https://h/?k=[redacted:aws-key]&b" });
    assert_eq!(redact(&scanner(), &message.to_string(), Search::SECRETS), expected);
    let named = parse(&json!({ key: 1 }).to_string());
    assert!(scanner().scan(named.root(), Search::SECRETS, |_, _| false).in_name);
}

#[test]
fn prose_code_and_binary_are_left_alone() {
    let mut bytes = vec![0; 300_000];
    StdRng::seed_from_u64(1).fill(&mut bytes[..]);
    let chance = format!("/AKIA{}/", "Q".repeat(16));
    let binary = BASE64_STANDARD.encode(&bytes) + &chance;
    let mut scanner = scanner();
    for json in [
        json!(
            "Send `Authorization: Bearer YOUR_ACCESS_TOKEN_GOES_HERE`, or a task-runner-with-a-very-long-name-2026-01"
        ),
        json!(r#"if (pem.startsWith("-----BEGIN PRIVATE KEY-----")) return parse(pem);"#),
        json!(format!("![logo](data:image/png;base64,{binary})")),
        json!({ "type": "image", "mimeType": "image/png", "data": format!("AAAA{chance}") }),
    ] {
        assert_eq!(redact(&scanner, &json.to_string(), Search::SECRETS), json);
    }
    scanner = Scanner::new(&toml::from_str("patterns.pin = '[0-9]{4}'").unwrap(), Vec::new());
    let both = json!({ "file": binary, "note": "pin 1234" });
    assert_eq!(
        redact(&scanner, &both.to_string(), Search::SECRETS),
        json!({ "file": binary, "note": "pin [redacted:pin]" })
    );
}

#[test]
fn personal_data_and_paths_go_only_if_asked() {
    let text = "ann@example.com +1 (202) 555-0100, 4111 1111 1111 1111 078-05-1120 DE89 3704 0044 0532 0130 00 in /home/ann/a.txt. \
        Not 4111 1111 1111 1112 or https://example.com/home/a";
    let all = Search { redact: Redact { personal: true, paths: true }, ..Search::SECRETS };
    let expected = "[redacted:email] [redacted:phone], [redacted:card] [redacted:ssn] [redacted:iban] in [redacted:path]. \
        Not 4111 1111 1111 1112 or https://example.com/home/a";
    assert_eq!(
        [Search::SECRETS, all].map(|search| redact(&scanner(), &json!(text).to_string(), search)),
        [text, expected]
    );
}

fn projected(result: &Tree, rules: &str) -> Option<Tree> {
    let rules: Projection = toml::from_str(rules).unwrap();
    project(parse(&result.to_string()).root(), &rules, 32).map(|text| text.parse().unwrap())
}

#[test]
fn a_projection_filters_and_cuts_text_and_structure_alike() {
    let item = |kind: &str, until: Tree| json!({ "kind": kind, "until": until, "Source": "chat", "text": "t" });
    let items = [
        item("fact", json!(1)),
        item("note", Tree::Null),
        item("fact", json!("2999-01-01T00:00:00+01:00")),
        item("fact", Tree::Null),
    ];
    let document = json!({ "items": items, "debug": "d" });
    let rules = "keep = ['/items']\ndrop = ['/items/*/source', '/items/*/until']\nitems = '/items'\nonly = { at = '/kind', in = 'fact' }\nexpires = '/until'\n";
    let one = json!({ "kind": "fact", "text": "t" });
    let in_text = json!({ "content": [{ "type": "text", "text": document.to_string() }], "_meta": { "own": "d" } });
    let structured = json!({ "content": [{ "type": "text", "text": "from the chat" }], "structuredContent": document, "extra": "d" });
    for (result, more, count, is_cut) in [
        (&in_text, "", 2, false),
        (&structured, "max_items = 1", 1, true),
        (&structured, "max_tokens = 12", 1, true),
    ] {
        let shown = projected(result, &format!("{rules}{more}")).unwrap();
        let text: Tree = shown["content"][0]["text"].as_str().unwrap().parse().unwrap();
        assert_eq!(
            (&text, shown["content"][1].is_object()),
            (&json!({ "items": vec![&one; count] }), is_cut)
        );
        assert_eq!(shown.get("structuredContent"), result.get("structuredContent").map(|_| &text));
        assert!(!shown.to_string().contains("chat") && !shown.to_string().contains(r#""d""#));
    }
    for misshapen in [
        json!({}),
        json!({ "items": "all" }),
        json!({ "items": [{}] }),
        json!({ "items": [item("fact", json!("soon"))] }),
    ] {
        assert_eq!(projected(&json!({ "structuredContent": misshapen }), rules), None);
    }
    // Where the field to drop cannot be found, it may be inside.
    for hidden in [json!({ "a": "source: chat" }), json!({ "a": [{ "source": "chat" }] })] {
        assert_eq!(
            projected(&json!({ "structuredContent": hidden }), "drop = ['/a/source']"),
            None
        );
    }
    let failed = json!({ "content": [{ "type": "text", "text": "chat" }], "isError": true });
    assert!(!projected(&failed, rules).unwrap().to_string().contains("chat"));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_shape_keeps_a_value_whole_or_within_its_budget(tree in crate::mcp::json::tests::trees(), bytes in 0..200usize) {
        let (json, mut shape) = (parse(&tree.to_string()), Shape::default());
        prop_assert_eq!(&shape.write(json.root()).unwrap().parse::<Tree>().unwrap(), &tree);
        if let Some(text) = shape.write_within(json.root(), bytes) {
            prop_assert!(text.len() <= bytes && (text.parse::<Tree>().unwrap() == tree) != shape.has_cut.get());
        }
    }

    #[test]
    fn json_stays_json_and_a_text_keeps_its_lines(
        texts in prop::collection::vec(r#"(\\|n|u0041|"|,|\n|\t| |é|😀|a@b\.cc|219-44-1234|/home/a|C:\\Users\\n|x://a:b7@c\.d|-----BEGIN PRIVATE KEY-----|Q{40}|-----END PRIVATE KEY-----){0,10}"#, 1..4),
        pretty: bool,
    ) {
        let scanner = Scanner::new(&toml::from_str("patterns.any = 'n.{3}'").unwrap(), Vec::new());
        let all = Search { redact: Redact { personal: true, paths: true }, ..Search::SECRETS };
        let inner = json!({ "a": texts, "b": 4111111111111111u64 });
        let inner = if pretty { format!("{inner:#}") } else { inner.to_string() };
        let clean = redact(&scanner, &json!([inner, texts[0]]).to_string(), all);
        let [json, text] = [0, 1].map(|at| clean[at].as_str().unwrap());
        prop_assert!(json.parse::<Tree>().is_ok() && !json.contains("4111"), "{json}");
        prop_assert_eq!(json.lines().count(), inner.lines().count());
        prop_assert_eq!(text.matches('\n').count(), texts[0].matches('\n').count());
    }

    #[test]
    fn no_text_breaks_the_scanner(text in r#"(\\|u00|4b|/|"|\n|é|AKIA|Q{16}|Bearer |-----BEGIN PRIVATE KEY-----|-----END |a1){0,24}"#) {
        let once = redact(&scanner(), &json!(text).to_string(), Search::SECRETS);
        prop_assert!(once == text || once.as_str().unwrap().contains("[redacted:"));
    }
}

#[test]
fn a_secret_is_found_in_a_diff_in_colour_under_a_media_name_and_by_its_last_lines() {
    let (token, body) = (format!("ghp_{}", "a1".repeat(18)), "Qk7".repeat(21));
    let end = format!("-----END {}-----", "PRIVATE KEY");
    for (json, clean) in [
        (json!(format!("-{token}")), json!("-[redacted:github-token]")),
        (json!(format!("\x1b[1;32m{token}")), json!("\x1b[1;32m[redacted:github-token]")),
        (
            json!({ "uri": "u", "data": token }),
            json!({ "uri": "u", "data": "[redacted:github-token]" }),
        ),
        (json!(format!("tail: {body}\nAA==\n{end}")), json!("tail: [redacted:private-key]\n\n")),
        (json!(format!("footer = '{end}'")), json!(format!("footer = '{end}'"))),
        (json!(format!("ta-sk-{body}")), json!(format!("ta-sk-{body}"))),
    ] {
        assert_eq!(redact(&scanner(), &json.to_string(), Search::SECRETS), clean);
    }
}

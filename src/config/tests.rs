use std::{fs, path::Path, time::Duration};

use proptest::{prelude::*, sample::Index};
use tempfile::tempdir;

use super::*;
use crate::lease::{Effect, Work};

const EXAMPLE: &str = r#"listen = "127.0.0.1:8700"
public_url = "https://mcp.example.com"
state_dir = "state"
secret = "0123456789abcdef0123456789abcdef"

[admin]
listen = "127.0.0.1:8701"
token = "fedcba9876543210fedcba9876543210"

[lease]
duration = "45s"
retry_budget = "500ms"
bind = ["principal", "tenant", "agent", "purpose", "connection"]

[[issuers]]
url = "https://id.example.com"
audience = "https://mcp.example.com"
claims = { tenant = "org" }
tenants = ["acme"]
scopes = ["mcp"]

[policy]
dir = "policies"

[receipts]
max_size = "2 GiB"
when_full = "drop_oldest"

[limits]
nesting = 64

[upstreams.docs]
url = "http://127.0.0.1:3001/mcp"
headers = { Authorization = "Bearer token" }
public = false

[upstreams.docs.tools.report]
effect = "read"
work = "sealed"
resources = [
  { class = "document", at = "/docs/*/a~1b" },
  { class = "repo", id = "{/owner}/{/repo}", case = "lower", optional = true },
]
facts = { amount = { at = "/amount", type = "long" } }

[upstreams.files]
command = ["npx", "-y", "some-server"]
env = { MODE = "safe" }
"#;

#[test]
fn the_example_is_read_as_written() {
    let settings = parse(EXAMPLE).unwrap();
    assert_eq!(settings.public_url.as_ref().unwrap().host_str(), Some("mcp.example.com"));
    assert_eq!(settings.state_dir, Path::new("/etc/gate/state"));
    assert_eq!(settings.policy.files.as_ref().unwrap().dir, Path::new("/etc/gate/policies"));
    assert_eq!(settings.admin.listen.unwrap().port(), 8701);
    let lease = &settings.lease;
    assert_eq!((lease.duration.as_secs(), lease.retry_budget.as_millis()), (45, 500));
    assert!(lease.bind.connection && !lease.bind.session);
    assert_eq!((settings.receipts.max_size, settings.limits.nesting), (Some(2 << 30), 64));
    assert_eq!(settings.facts(), [("amount".into(), FactType::Long)].into());

    let issuer = &settings.issuers[0];
    assert_eq!(issuer.url, "https://id.example.com");
    assert_eq!(issuer.audience, ["https://mcp.example.com"]);
    assert_eq!([&issuer.claims.tenant, &issuer.claims.principal], [&["org"], &["sub"]]);

    let docs = &settings.upstreams["docs"];
    let web = docs.destinations[&None].web().unwrap();
    assert_eq!(filled(&web.url), "http://127.0.0.1:3001/mcp");
    assert_eq!(
        (web.headers[0].0.as_str(), &*filled(&web.headers[0].1)),
        ("authorization", "Bearer token")
    );
    let report = docs.tools.rule("report").unwrap();
    assert_eq!((report.effect, report.work), (Some(Effect::Read), Work::Sealed));
    let [document, repo] = &report.resources[..] else { panic!("not two resources") };
    assert!(matches!(&document.source, Source::At(at) if at.0 == ["docs", "*", "a/b"]));
    assert!(repo.lower && repo.optional && !document.lower && !document.optional);
    let Source::Template(pieces) = &repo.source else { panic!("not a template") };
    let pieces = pieces.iter().map(|piece| match piece {
        Piece::Text(text) => text.clone(),
        Piece::Argument(at) => format!("<{}>", at.0.join(".")),
    });
    assert_eq!(pieces.collect::<String>(), "<owner>/<repo>");

    assert_eq!(command(&settings), ["npx", "-y", "some-server"]);
    assert_eq!(settings.upstreams["files"].folder, Path::new("/etc/gate"));
}

#[test]
fn only_an_upstream_is_required() {
    let settings = parse("[upstreams.files]\ncommand = ['cat']").unwrap();
    assert_eq!(settings.listen.to_string(), "127.0.0.1:8700");
    assert_eq!(settings.state_dir, Path::new("/etc/gate/.leasegate"));
    assert_eq!(settings.lease.duration, Duration::from_secs(30));
    assert!(settings.lease.bind.session && !settings.lease.bind.connection);
    let files = &settings.upstreams["files"];
    let rule = files.tools.rule("anything").unwrap();
    assert_eq!((rule.effect, rule.work), (None, Work::Live));
    assert!(!files.public && !files.trust_annotations);
    for text in ["", "listen = '127.0.0.1:1'", "[upstreams]"] {
        let error = refusal(text);
        assert!(error.contains("add a table such as `[upstreams.docs]`"), "{error}");
    }
}

#[test]
fn an_error_names_file_line_and_remedy() {
    let issuer = "[[issuers]]\nurl = 'https://b.example.com'\n[policy]";
    let fact =
        "[upstreams.files.tools.pay]\nfacts.amount = { at = '/a', type = 'string' }\n[admin]";
    let stream = "signals = { transmitter = 'https://t.example', stream = 'poll' }";
    let polled =
        &*format!("{stream}\n[[issuers]]\nurl = 'https://b'\ntenant = 'b'\n{stream}\n[policy]");
    for (good, bad, line, remedy) in [
        ("\"127.0.0.1:8700\"", "8700", 1, "an IP address and a port"),
        ("https://mcp.example.com", "mcp.example.com", 2, "begins with http://"),
        ("\"state\"", "\"state", 3, "expected `\"`"),
        ("0123456789abcdef0", "0", 4, "32 or more characters"),
        ("secret =", "old_secrets = ['short']\nsecret =", 4, "32 or more characters"),
        ("secret =", "store.redis = 'redis://a'\n# ", 4, "share one `secret`"),
        ("secret =", "store.redis = 'a:6379'\nsecret =", 4, "write a URL such as"),
        ("secret =", "store = { redis = 'redis://a', tls.ca = 'a' }\nsecret =", 4, "rediss://"),
        ("nesting = 64", "tenant.rate = 100", 30, "such as \"100/s\""),
        ("nesting = 64", "principal.rate = '0/s'", 30, "such as \"100/s\""),
        ("work =", "concurrency = 0\nwork =", 39, "from 1 to"),
        ("\"45s\"", "45", 11, "with its unit"),
        ("45s", "0s", 11, "above zero"),
        ("\"tenant\", \"agent\"", "\"agent\"", 13, "must keep"),
        ("https://id.", "http://id.", 16, "use https"),
        ("tenants = [\"acme\"]", "tenants = []", 19, "one or more strings"),
        ("tenants =", "tenant = 'a'\ntenants =", 15, "keep one"),
        ("[policy]", issuer, 15, "https://b.example.com needs `tenants` or `tenant`"),
        ("[\"mcp\"]", "'read write'", 20, "each scope on its own"),
        ("tenants =", "signals = 'yes'\ntenants =", 19, "true without quotes"),
        ("tenants =", "signals.token = 'a'\ntenants =", 19, "goes with `stream`"),
        ("tenants =", "signals.stream = 'post'\ntenants =", 19, "`push` or `poll`"),
        ("tenants =", "signals.claims.mail = 'upn'\ntenants =", 19, "`email`, `phone`"),
        ("[policy]", "[issuers.signals]\njwks = 'a'\n[policy]", 23, "unknown field `jwks`"),
        ("[policy]", polled, 15, "a credential of its own"),
        ("tenants =", "introspection = {}\ntenants =", 19, "`client_id`"),
        ("dir = \"policies\"", "", 22, "a `dir`, an `authzen`, or both"),
        ("dir = \"policies\"", "authzen = 'pdp'", 23, "begins with http://"),
        ("dir = \"policies\"", "authzen.batch = 9", 23, "either `url`, or `evaluation_url`"),
        ("dir = \"policies\"", "authzen = { url = 'http://a', revision = 'rev' }", 23, "pointer"),
        ("2 GiB", "lots", 26, "such as \"16 MiB\""),
        ("drop_oldest", "drop", 27, "`refuse` or `drop_oldest`"),
        ("= 64", "= 0", 30, "from 1 to 512"),
        ("http://127", "http://me:pw@127", 33, "credentials go in `headers`"),
        ("Authorization", "Mcp-Session-Id", 34, "set by the gateway; remove it"),
        ("Authorization", "authorization = 'a', Authorization", 34, "given twice"),
        ("Bearer token", "Bearer\\ntoken", 34, "without line breaks"),
        ("Bearer token", "Bearer t\u{f6}ken", 34, "in plain ASCII"),
        ("public = false", "command = ['cat']", 32, "either `url"),
        ("public = false", "public = 'no'", 35, "true or false"),
        ("\"safe\"", "8080", 48, "a string, in quotes"),
        ("\"policies\"", "true", 23, "a string, in quotes"),
        ("{ tenant = \"org\" }", "'org'", 18, "write a table"),
        ("public = false", "idle_time = '1m'", 32, "goes with `command`"),
        ("public = false", "sandbox = true", 32, "`sandbox` goes with `command`"),
        ("public = false", "nested = ['files']", 32, "needs `permits = true`"),
        ("public = false", "permits = true\npublic = true", 32, "has no fences"),
        ("env =", "egress = ['https://a.example']\nenv =", 48, "without a scheme"),
        ("env =", "egress_private = ['lan']\nenv =", 48, "an address or a network"),
        ("env =", "readable = ['data']\nenv =", 46, "need `sandbox = true`"),
        ("env =", "isolation = 'Call'\nstateful = true\nenv =", 46, "no process sees two calls"),
        ("optional = true", "type = 'path'", 42, "`type` goes with `at"),
        ("\"read\"", "\"erase\"", 38, "`read`, `write`, `publish`"),
        ("\"/docs/*", "\"docs/*", 41, "begin a pointer with `/`"),
        ("\"document\"", "\"a:b\"", 41, "letters, digits"),
        ("case =", "at = '/a', case =", 42, "either `at"),
        ("}/{", "}{", 42, "a separator"),
        ("{/repo}", "{/repo", 42, "close each `{`"),
        ("{/repo}", "{/*}", 42, "`*` works in `at`"),
        ("\"long\"", "\"float\"", 44, "`long`, `decimal`"),
        ("[admin]", fact, 6, "rename one of them"),
        ("upstreams.files", "upstreams.'a/b'", 46, "name an upstream with"),
        ("[\"npx\", \"-y\", \"some-server\"]", "'npx -y some-server'", 47, "write a list"),
        ("env =", "headers =", 46, "credentials in `env`"),
        ("safe", "${LEASEGATE_NEVER_SET}", 48, "`LEASEGATE_NEVER_SET` is not set; set it"),
        ("safe", "${file:absent}", 48, "cannot read `absent`"),
        ("safe", "${PATH", 48, "write `$${`"),
        ("safe", "{Tenant}", 48, "in lower case"),
        ("safe", "{tenant}{principal}", 48, "a separator"),
        ("\"npx\"", "'{tenant}'", 46, "may not choose the program"),
        ("127.0.0.1:3001", "{tenant}", 33, "cannot choose the server"),
        ("id.example", "{tenant}.example", 16, "use a table for each tenant"),
        ("env =", "roots = ['file:///data']\nenv =", 48, "a folder's path"),
        ("public = false", "stateful = true", 32, "goes with `command`"),
        ("public = false", "tenants = {}", 32, "list a tenant"),
        ("public = false", "tenants.a.command = ['cat']", 32, "for the tenant `a`"),
        ("public = false", "tenants.a.timeout = '1s'", 35, "unknown field `timeout`"),
        ("public = false", "tls.cert = 'a.pem'", 32, "both `cert` and `key`"),
        ("public = false", "auth.type = 'oauth'", 32, "also in `headers`"),
        ("public = false", "auth.type = 'basic'", 35, "`client_credentials`, `token_exchange`"),
        ("public = false", "auth = { type = 'token_exchange' }", 35, "`issuer` or `token_url`"),
        ("public = false", "auth = { type = 'assertion', scopes = 'a' }", 35, "takes only"),
        (
            "public = false",
            "auth = { type = 'oauth', client_id = 'a', client_secret = 'b' }",
            35,
            "add the `issuer`",
        ),
        (
            "public = false",
            "public = true\nauth = { type = 'assertion', header = 'x-user' }",
            32,
            "remove `public`",
        ),
        ("public = false", "methods.'Tasks/Get' = {}", 32, "MCP's own methods"),
        ("work =", "takes = [{ kind = 'cart', at = '/a' }]\nwork =", 32, "under `issues`"),
        ("scopes =", "provider = 'google'\nscopes =", 20, "`entra`, `okta`"),
    ] {
        let error = refusal(&EXAMPLE.replacen(good, bad, 1));
        let place = format!("/etc/gate/leasegate.toml:{line}: ");
        assert!(error.starts_with(&place) && error.contains(remedy), "{bad}: {error}");
    }
}

#[test]
fn an_unknown_key_is_refused_on_its_line() {
    for (before, key, rest) in [
        ("[admin]", "[cache]", "\nredis = 'redis://127.0.0.1'"),
        ("state_dir", "Listen", " = '127.0.0.1:1'"),
        ("token =", "password", " = 'x'"),
        ("bind", "unattended", " = '8h'"),
        ("scopes", "signal", " = true"),
        ("dir = \"policies", "engine", " = 'https://pdp.example.com'"),
        ("when_full", "max_age", " = '1d'"),
        ("nesting", "depth", " = 1"),
        ("public =", "permit", " = true"),
        ("work", "approve", " = true"),
        ("env", "isolate", " = 'call'"),
    ] {
        let (head, tail) = EXAMPLE.split_at(EXAMPLE.find(before).unwrap());
        let error = refusal(&format!("{head}{key}{rest}\n{tail}"));
        let (line, key) = (head.lines().count() + 1, key.trim_matches(['[', ']']));
        assert!(error.contains(&format!(":{line}: unknown field `{key}`, expected")), "{error}");
    }
}

#[test]
fn references_are_filled_once() {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("token"), "\u{feff}s3cret \"${PATH}\"\r\n").unwrap();
    let path = std::env::var("PATH").unwrap();
    for (written, read) in [
        ("a${PATH}b${PATH}", &*format!("a{path}b{path}")),
        ("${file:token}!", "s3cret \"${PATH}\"!"),
        ("$${PATH} $PATH {PATH}", "${PATH} $PATH {PATH}"),
    ] {
        let text = format!("[upstreams.files]\ncommand = ['cat', '{written}']");
        let settings = Settings::parse(&text, &folder.path().join("leasegate.toml")).unwrap();
        assert_eq!(command(&settings), ["cat", read]);
    }
}

#[test]
fn an_error_never_repeats_what_a_reference_holds() {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("token"), "S3cret \"value\"").unwrap();
    for line in [
        "secret = '${file:token}'",
        "upstreams.a.url = '${file:token}'",
        "upstreams.a.headers = 'Bearer ${file:token}'",
        "upstreams.a.env = 'TOKEN=${file:token}'",
        "upstreams.a.command = 'server --key ${file:token}'",
        "admin = '${file:token}'",
    ] {
        let error = Settings::parse(line, &folder.path().join("leasegate.toml")).err().unwrap();
        assert!(error.line == Some(1) && !error.problem.contains("3cret"), "{error}");
    }
}

#[test]
fn a_file_is_read_as_other_systems_save_it() {
    let folder = tempdir().unwrap();
    let file = folder.path().join("leasegate.toml");
    let load = |bytes: &[u8]| {
        fs::write(&file, bytes).unwrap();
        Settings::load(&file)
    };
    assert!(Settings::load(&file).err().unwrap().problem.contains("`leasegate init`"));
    let mut text = format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"));
    for word in ["read", "sealed", "lower", "long", "connection", "drop_oldest", "2 GiB"] {
        text = text.replace(word, &word.to_uppercase());
    }
    let settings = load(text.replace("127.0.0.1:8700", "LocalHost:9").as_bytes()).unwrap();
    let report = settings.upstreams["docs"].tools.rule("report").unwrap();
    assert_eq!((report.effect, report.work), (Some(Effect::Read), Work::Sealed));
    assert_eq!(settings.listen.to_string(), "127.0.0.1:9");
    assert_eq!(load(text.replace("45s", "soon").as_bytes()).err().unwrap().line, Some(11));
    let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(load(&utf16).err().unwrap().problem.contains("save it as UTF-8"));
}

#[test]
fn the_most_specific_tool_table_wins() {
    let text = "[upstreams.files]\ncommand = ['cat']\n[upstreams.files.tools]
        'get*'.effect = 'read'
        'get_key*'.effect = 'write'
        get_key_all.effect = 'publish'
        '*_rm'.effect = 'write'
        'v?'.effect = 'read'";
    let settings = parse(text).unwrap();
    for (tool, effect) in [
        ("get_page", Some(Effect::Read)),
        ("get_key_one", Some(Effect::Write)),
        ("get_key_all", Some(Effect::Publish)),
        ("page_rm", Some(Effect::Write)),
        ("v1", Some(Effect::Read)),
        ("v12", None),
        ("unlisted", None),
        // Two globs fit equally well.
        ("get_rm", None),
        // A server that ignores letter case would run a tool that has a stricter table.
        ("get_key_ALL", None),
        ("get_KEY_one", None),
        ("get_Page", Some(Effect::Read)),
    ] {
        let rule = settings.upstreams["files"].tools.rule(tool);
        assert_eq!(rule.map(|rule| rule.effect.unwrap()), effect, "{tool}");
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn no_text_panics_and_every_error_has_a_line(
        edits in prop::collection::vec(
            (any::<Index>(), 0..6usize, r#"\PC{0,3}|[\]\[{}"'=.,*/\\\n\x00]|\$\{=?\}?|9{1,30}"#),
            1..3,
        ),
    ) {
        let mut text: Vec<char> = EXAMPLE.chars().collect();
        for (at, cut, put) in edits {
            let at = at.index(text.len());
            text.splice(at..text.len().min(at + cut), put.chars());
        }
        let text = String::from_iter(text);
        if let Err(error) = parse(&text) {
            prop_assert!(error.line.is_some_and(|n| n <= text.lines().count() + 1), "{}", error);
        }
    }
}

fn parse(text: &str) -> Result<Settings, FileError> {
    Settings::parse(text, Path::new("/etc/gate/leasegate.toml"))
}

fn refusal(text: &str) -> String {
    parse(text).err().unwrap_or_else(|| panic!("accepted:\n{text}")).to_string()
}

fn filled(template: &Template) -> String {
    template.fill(&Default::default()).unwrap()
}

fn command(settings: &Settings) -> Vec<String> {
    match &settings.upstreams["files"].destinations[&None].transport {
        Transport::Stdio(program) => program.command.iter().map(filled).collect(),
        Transport::Http(_) => panic!("not a program"),
    }
}

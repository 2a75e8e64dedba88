//! `leasegate init --from`: a draft of the config, from an MCP client's settings.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
};

use futures_util::{StreamExt, stream};
use serde_json::Value;
use unicode_normalization::UnicodeNormalization;

use super::{
    Outcome,
    client_settings::{self, Server, Servers, ToolFilter},
    init, survey,
    terminal::{printable, say},
};
use crate::{
    config::{FileError, OwnFiles, Reach, Settings, names_credential},
    content::{Scanner, Search},
    state,
    upstream::{self, Offered, Vault},
};

const HEAD: &str = r#"# A draft, for you to review. Each tool's `effect` is its server's own claim, and a tool that is not
# listed is refused. Name the `resources` that policy should see: see docs/reference/configuration.md.

listen = "127.0.0.1:8700"

[policy]
dir = "policies"
"#;
const OBSERVE: &str = "# To only record what policy would refuse:\n# mode = \"observe\"\n";

/// Settings in one of these lie one folder below their workspace.
const CLIENT_FOLDERS: [&str; 9] = [
    ".vscode",
    ".cursor",
    ".gemini",
    ".claude",
    ".windsurf",
    ".roo",
    ".kilocode",
    ".qwen",
    ".amazonq",
];

/// Writes values as TOML. A credential goes to a file of its own.
struct Values<'a> {
    config: &'a Path,
    /// Where programs run unless they say, if that is not the config's folder.
    start: Option<&'a Path>,
    workspace: &'a Path,
    scanner: Scanner,
    secrets: Vec<(PathBuf, String)>,
}

pub(super) async fn import(wanted: &Path, is_named: bool, from: &Path) -> Outcome {
    init::refuse_existing([wanted].into_iter())?;
    let (servers, absolute) = (client_settings::servers(from)?, std::path::absolute(from)?);
    let folder = absolute.parent().unwrap_or(&absolute);
    let is_clients = CLIENT_FOLDERS.iter().any(|name| folder.ends_with(name));
    let workspace = if is_clients { folder.parent().unwrap_or(folder) } else { folder };
    let (here, apart) =
        (std::env::current_dir()?, state::home::for_config().join("leasegate.toml"));
    let values = |config, start| {
        let scanner = Scanner::new(&Default::default(), Vec::new());
        Values { config, start, workspace, scanner, secrets: Vec::new() }
    };
    let is_moved = !is_named
        && values(&apart, Some(&here)).exposures(&servers)
            < values(wanted, None).exposures(&servers);
    let mut values = if is_moved { values(&apart, Some(&here)) } else { values(wanted, None) };
    let config = values.config;
    let (policy, secrets) =
        (config.with_file_name("policies/starter.cedar"), config.with_file_name("secrets"));
    init::refuse_existing([config, &policy, &secrets].into_iter())?;
    init::prepare_for(config)?;
    if is_moved {
        say("One of the servers can read this folder, so the gateway's files go elsewhere.");
    }
    let folder = std::path::absolute(config)?.with_file_name("");
    state::create_folder(&folder).map_err(|error| FileError::new(&folder, error))?;
    let mut taken: BTreeSet<_> =
        servers.keys().filter(|own| plain(own) == **own).cloned().collect();
    let mut tables = Vec::new();
    for (theirs, server) in &servers {
        let (mut name, base) = (theirs.clone(), plain(theirs));
        if base != *theirs {
            let numbered = (2..).map(|count| format!("{base}-{count}"));
            name = [base.clone()]
                .into_iter()
                .chain(numbered)
                .find(|own| taken.insert(own.clone()))
                .unwrap_or(name);
        }
        let table = server.as_ref().map_err(String::clone);
        let table = table.and_then(|server| Ok((values.table(&name, server)?, &server.filter)));
        tables.push((theirs, table, name));
    }
    for (file, text) in &values.secrets {
        let written = state::create_folder(&secrets)
            .and_then(|()| state::write_private(&std::path::absolute(file)?, text));
        written.map_err(|error| FileError::new(file, error))?;
        state::keep_out_of_git(&secrets, "*\n");
        say(format_args!("Wrote {}", file.display()));
    }
    let drafts = stream::iter(tables).map(async |(theirs, table, name)| {
        let (text, outcome) = draft(config, &name, table).await;
        let (theirs, outcome) = (printable(theirs), printable(&outcome));
        say(format_args!("{theirs}: {outcome}"));
        format!("\n# \"{theirs}\": {outcome}\n{text}")
    });
    let text: String = drafts.buffered(survey::AT_ONCE).collect().await;
    init::write_new(config, &format!("{HEAD}{text}"), &policy, init::POLICY)?;
    if is_moved || is_named {
        let path = std::path::absolute(config)?.display().to_string().replace('\'', r"'\''");
        say(format_args!("Name the config with --config, or:\n  export LEASEGATE_CONFIG='{path}'"));
    }
    say(
        "Next: review it, then\n  leasegate check\n  leasegate doctor\n  leasegate keys create --principal NAME --group writers\n  leasegate serve",
    );
    Ok(())
}

/// A server's table with its tools, and what came of it. One that would not load is commented out.
async fn draft(
    config: &Path,
    name: &str,
    table: Result<(String, &ToolFilter), String>,
) -> (String, String) {
    let (table, filter) = match table {
        Ok(table) => table,
        Err(why) => return (String::new(), format!("left out, since {why}")),
    };
    let loaded = Settings::parse(&table, config).and_then(|settings| {
        Ok((
            upstream::all(&settings, &Arc::new(Vault::without_users()), &Default::default())?,
            settings,
        ))
    });
    let commented_out = |why: &str| {
        (table.lines().map(|line| format!("# {line}\n")).collect(), format!("commented out: {why}"))
    };
    let (servers, settings) = match loaded {
        Ok(loaded) => loaded,
        Err(error) => return commented_out(&error.problem),
    };
    let Some(server) = servers.get(name) else { return (table, String::new()) };
    match survey::tools(&settings, server, &Default::default()).await {
        Ok(mut tools) => {
            tools.retain(|tool| filter.allows(&tool.name));
            // Without any table, every tool would be allowed.
            if filter.is_set() && tools.iter().all(|tool| is_glob(&tool.name)) {
                return commented_out("the client uses none of its tools");
            }
            let lines: BTreeMap<_, _> =
                tools.iter().map(|tool| (&tool.name, tool_line(tool))).collect();
            let lines: String = lines.into_values().collect();
            let text = format!("{table}{OBSERVE}\n[upstreams.{name}.tools]\n{lines}");
            (text, format!("{} tools, at /{name}/mcp", tools.len()))
        }
        Err(why) if filter.is_set() => commented_out(&format!(
            "the client hides some of its tools, so add a tool table for each tool that you want; \
             its tools could not be listed: {why}"
        )),
        Err(why) => (
            table + OBSERVE,
            format!(
                "at /{name}/mcp; every tool counts as a write, since its tools could not be \
                 listed: {why}"
            ),
        ),
    }
}

/// The server wrote the names, so they must stay within their key and their comment.
fn tool_line(Offered { name, arguments, read_only }: &Offered) -> String {
    if is_glob(name) {
        return format!(
            "# {} is left out, since its name would be read as a glob\n",
            printable(name)
        );
    }
    let effect = if *read_only { "read" } else { "write" };
    let takes = if arguments.is_empty() {
        String::new()
    } else {
        format!("  # {}", printable(&arguments.join(", ")))
    };
    format!("{} = {{ effect = \"{effect}\" }}{takes}\n", quoted(name))
}

fn is_glob(name: &str) -> bool {
    name.contains(['*', '?'])
}

impl Values<'_> {
    /// How many of the servers would serve the gateway's files, were these written here.
    fn exposures(self, servers: &Servers) -> usize {
        let config = std::path::absolute(self.config).unwrap_or_default();
        let own = OwnFiles::at(&config);
        let exposes = |server: &&Server| {
            let (Some(program), Ok(env)) = (&server.command, self.env(server)) else {
                return false;
            };
            let arguments: Vec<_> = server.args.iter().map(|word| self.filled(word)).collect();
            let env = env.iter().map(|(name, value)| (name.clone(), self.filled(value))).collect();
            let start = self.start_of(server).unwrap_or_else(|| config.with_file_name(""));
            Reach::of(program, &arguments, &env, &start).exposure(&own).is_some()
        };
        servers.values().flatten().filter(exposes).count()
    }

    fn start_of(&self, server: &Server) -> Option<PathBuf> {
        let cwd = server.cwd.as_deref().filter(|cwd| !cwd.is_empty());
        cwd.map(|cwd| self.path(cwd)).or(self.start.map(Into::into))
    }

    /// Returns the server's `env`, laid over what its `envFile` holds.
    fn env(&self, server: &Server) -> Result<BTreeMap<String, Value>, String> {
        let file =
            server.env_file.as_deref().map(|file| client_settings::variables(&self.path(file)));
        let mut env = file.transpose()?.unwrap_or_default();
        env.extend(server.env.clone());
        Ok(env)
    }

    fn path(&self, text: &str) -> PathBuf {
        let text = self.filled(&text.into());
        let in_home = Path::new(&text).strip_prefix("~").ok().zip(std::env::home_dir());
        in_home.map_or_else(|| self.workspace.join(&text), |(rest, home)| home.join(rest))
    }

    /// Fills in the variables that are set now.
    fn filled(&self, value: &Value) -> String {
        let text = self.with_references(value);
        let set = std::env::vars_os()
            .filter_map(|(name, own)| name.into_string().ok().zip(own.into_string().ok()));
        set.fold(text, |text, (name, own)| text.replace(&format!("${{{name}}}"), &own))
    }

    /// What a client would prompt for comes from a variable of that name.
    fn with_references(&self, value: &Value) -> String {
        let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
        text.replace("${workspaceFolder}", &self.workspace.to_string_lossy())
            .replace("${userHome}", "${HOME}")
            .replace("${env:", "${")
            .replace("${input:", "${")
    }

    fn table(&mut self, name: &str, server: &Server) -> Result<String, String> {
        let mut text = format!("[upstreams.{name}]\n");
        let (key, members) = match (&server.command, &server.url) {
            _ if server.kind.eq_ignore_ascii_case("sse") => {
                return Err(
                    "it speaks the old HTTP+SSE transport; use its Streamable HTTP URL".into()
                );
            }
            (Some(program), None) => {
                let words: Vec<Value> =
                    [program.as_str().into()].into_iter().chain(server.args.clone()).collect();
                let before = [None].into_iter().chain(words.iter().map(Value::as_str));
                let words: Vec<_> = (words.iter().zip(before).enumerate())
                    .map(|(at, (word, before))| {
                        let flag = before.filter(|own| own.starts_with('-') && !own.contains('='));
                        self.value(&format!("{name}-argument-{at}"), flag.unwrap_or_default(), word)
                    })
                    .collect();
                text += &format!("command = [{}]\n", words.join(", "));
                if let Some(start) = self.start_of(server) {
                    text += &format!("cwd = {}\n", quoted(&start.to_string_lossy()));
                }
                ("env", self.env(server)?)
            }
            (None, Some(url)) => {
                text += &format!(
                    "url = {}\n",
                    self.value(&format!("{name}-url"), "", &url.as_str().into())
                );
                ("headers", server.headers.clone())
            }
            _ => return Err("it needs either `command` or `url`".into()),
        };
        for (member, value) in members.iter().filter(|(_, value)| !value.is_null()) {
            let value = self.value(&format!("{name}-{}", plain(member)), member, value);
            text += &format!("{key}.{} = {value}\n", quoted(member));
        }
        Ok(text)
    }

    fn value(&mut self, file: &str, name: &str, value: &Value) -> String {
        let text = self.with_references(value);
        if text.contains("${") {
            return quoted(&text);
        }
        let has_secret = !self.scanner.find(&text, Search::SECRETS).is_empty();
        if text.is_empty() || !(names_credential(name) || has_secret || carries_credential(&text)) {
            return quoted(&text);
        }
        let path = format!("secrets/{}-{file}", self.secrets.len() + 1);
        self.secrets.push((self.config.with_file_name(&path), text));
        quoted(&format!("${{file:{path}}}"))
    }
}

/// Whether `text` holds a credential, as `--password=…`, `https://host/?api_key=…` and
/// `postgres://user:password@host` do.
fn carries_credential(text: &str) -> bool {
    let mut pairs = text.split(['?', '&', ';', ' ']).filter_map(|part| part.split_once('='));
    pairs.any(|(name, value)| names_credential(name) && !value.is_empty())
        || text
            .split('=')
            .any(|part| url::Url::parse(part).is_ok_and(|url| url.password().is_some()))
}

/// A JSON string is a TOML string, but for one control character.
fn quoted(text: &str) -> String {
    crate::mcp::quote(text).replace('\u{7f}', "\\u007F")
}

/// A name that fits in a URL and a bare key: "Bücher Café" becomes `Bucher-Cafe`.
fn plain(name: &str) -> String {
    let letters: String =
        name.nfkd().filter(|c| !unicode_normalization::char::is_combining_mark(*c)).collect();
    let words = letters
        .split(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c))
        .filter(|word| !word.is_empty());
    let joined: String = Vec::from_iter(words).join("-").chars().take(56).collect();
    if joined.is_empty() { "server".into() } else { joined }
}

//! Reading the servers out of an MCP client's settings, with all that narrows their use.

use std::{collections::BTreeMap, path::Path};

use serde::Deserialize;
use serde_json::Value;
use wildmatch::WildMatch;

use super::terminal::printable;
use crate::config::{FileError, read_text};

/// By name, each with why it is left out if it is.
pub(super) type Servers = BTreeMap<String, Result<Server, String>>;

/// The keys that Claude, Cursor, VS Code, Gemini, Windsurf and Cherry Studio have for a server.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Server {
    pub(super) command: Option<String>,
    pub(super) args: Vec<Value>,
    pub(super) env: BTreeMap<String, Value>,
    #[serde(alias = "httpUrl", alias = "serverUrl", alias = "baseUrl")]
    pub(super) url: Option<String>,
    pub(super) headers: BTreeMap<String, Value>,
    #[serde(rename = "type", alias = "transport")]
    pub(super) kind: String,
    pub(super) cwd: Option<String>,
    pub(super) env_file: Option<String>,
    disabled: bool,
    enabled: Option<bool>,
    is_active: Option<bool>,
    #[serde(skip)]
    pub(super) filter: ToolFilter,
}

#[derive(Default)]
pub(super) struct ToolFilter {
    /// A tool must be in each of these lists.
    only: Vec<Vec<String>>,
    hidden: Vec<String>,
}

pub(super) fn servers(file: &Path) -> Result<Servers, FileError> {
    let text = read_text(file).map_err(|error| FileError::new(file, error))?;
    let all: Value =
        jsonc_parser::parse_to_serde_value(&text, &Default::default()).map_err(|error| {
            let problem = format!("{}; write JSON, which may have comments", error.kind());
            FileError::at(file, &text, Some(error.range().start), &problem)
        })?;
    let listed = ["/mcpServers", "/servers", "/mcp/servers"]
        .iter()
        .filter_map(|at| all.pointer(at)?.as_object());
    let servers: Servers =
        listed.flatten().map(|(name, own)| (name.clone(), server(name, own, &all))).collect();
    let remedy = "the file has no server under `mcpServers` or `servers`; name an MCP client's \
                  settings file";
    Some(servers).filter(|own| !own.is_empty()).ok_or_else(|| FileError::new(file, remedy))
}

/// The variables of an `envFile`.
pub(super) fn variables(file: &Path) -> Result<BTreeMap<String, Value>, String> {
    let name = printable(&file.to_string_lossy());
    let text = read_text(file).map_err(|error| format!("its `envFile` {name}: {error}"))?;
    let lines = text.lines().map(str::trim).enumerate();
    let lines = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
    let read = |(at, line)| {
        variable(line).ok_or_else(|| format!("line {} of {name} is not NAME=value", at + 1))
    };
    lines.map(read).collect()
}

impl ToolFilter {
    pub(super) fn is_set(&self) -> bool {
        !self.only.is_empty() || !self.hidden.is_empty()
    }

    pub(super) fn allows(&self, tool: &str) -> bool {
        // Gemini takes `tool(arguments)` for the tool.
        let has = |list: &Vec<String>, tool: &str| {
            let mut names = list.iter().map(|own| own.split('(').next().unwrap_or(own).trim());
            names.any(|name| WildMatch::new(name).matches(tool))
        };
        self.only.iter().all(|list| has(list, tool))
            && !has(&self.hidden, tool)
            && !has(&self.hidden, &normalized(tool))
    }
}

fn server(name: &str, own: &Value, all: &Value) -> Result<Server, String> {
    const MISTYPED: &str = "its keys do not have the usual types";
    let lists = |within: &Value, places: &[&str]| -> Result<Vec<Vec<String>>, &str> {
        let given = places.iter().filter_map(|at| within.pointer(at)).filter(|own| !own.is_null());
        given.map(|list| Vec::deserialize(list).or(Err(MISTYPED))).collect()
    };
    let mut server = Server::deserialize(own).or(Err(MISTYPED))?;
    let has_it = |list: &Vec<String>| list.iter().any(|own| own == name);
    let barred =
        ["/mcp/excluded", "/excludeMCPServers", "/disabledMcpServers", "/disabledMcpjsonServers"];
    let mut denied = all.get("deniedMcpServers").and_then(Value::as_array).into_iter().flatten();
    if server.disabled
        || [server.enabled, server.is_active].contains(&Some(false))
        || denied.any(|entry| entry.get("serverName").is_some_and(|own| own == name))
        || lists(all, &barred)?.iter().any(has_it)
        || !lists(all, &["/mcp/allowed", "/allowMCPServers"])?.iter().all(has_it)
    {
        return Err("it is disabled".into());
    }
    let mut only = lists(own, &["/includeTools", "/enabledTools", "/enabled_tools", "/tools"])?;
    only.retain(|list| !list.iter().any(|tool| tool == "*"));
    let mut hidden = lists(own, &["/excludeTools", "/disabledTools", "/disabled_tools"])?.concat();
    for rule in lists(all, &["/excludeTools", "/tools/exclude", "/permissions/deny"])?.concat() {
        let spellings = [name.to_owned(), normalized(name)];
        hidden.extend(spellings.iter().filter_map(|name| tools_named(&rule, name)).map(Into::into));
    }
    if hidden.iter().any(|tool| tool == "*") {
        return Err("it is disabled".into());
    }
    server.filter = ToolFilter { only, hidden };
    Ok(server)
}

/// The tools of `server` that a rule for all servers names: `TOOL`, `SERVER__TOOL`, `mcp__SERVER`,
/// `mcp__SERVER__TOOL` or `mcp_SERVER_TOOL`, in which `*` stands for any text.
fn tools_named<'a>(rule: &'a str, server: &str) -> Option<&'a str> {
    let prefixes = [format!("mcp__{server}__"), format!("{server}__"), format!("mcp_{server}_")];
    if let Some(tools) = prefixes.iter().find_map(|prefix| rule.strip_prefix(prefix)) {
        return Some(tools);
    }
    let Some(rest) = rule.strip_prefix("mcp__") else {
        return Some(if rule == "mcp_*" { "*" } else { rule }).filter(|own| !own.contains("__"));
    };
    let (servers, tools) = match rest.split_once("__") {
        Some(pair) if rest != server => pair,
        _ => (rest, "*"),
    };
    WildMatch::new(servers).matches(server).then_some(tools)
}

/// A server's or a tool's name as Claude Code spells it in a rule.
fn normalized(name: &str) -> String {
    let spell = |unit| match char::from_u32(u32::from(unit)) {
        Some(own) if own.is_ascii_alphanumeric() || own == '-' => own,
        _ => '_',
    };
    name.encode_utf16().map(spell).collect()
}

fn variable(line: &str) -> Option<(String, Value)> {
    let (name, value) = line.strip_prefix("export ").unwrap_or(line).split_once('=')?;
    let (name, value) = (name.trim(), value.trim());
    let value = match value.chars().next().filter(|first| ['"', '\''].contains(first)) {
        Some(quote) => {
            let (quoted, after) = value.strip_prefix(quote)?.split_once(quote)?;
            let is_whole = after.is_empty() || after.trim_start().starts_with('#');
            let quoted = if quote == '"' { quoted.replace("\\n", "\n") } else { quoted.into() };
            is_whole.then_some(quoted)?
        }
        None => value.split(" #").next()?.trim_end().into(),
    };
    let is_name = !name.is_empty() && !name.contains(char::is_whitespace);
    is_name.then(|| (name.into(), value.into()))
}

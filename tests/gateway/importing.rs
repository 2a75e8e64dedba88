//! `init --from`, on settings as each client and its users write them.

use crate::support::*;

/// Drafts a config from `file`, and returns what `init` said.
async fn draft(gateway: &Gateway, file: &str, text: &str) -> String {
    gateway.write(file, text);
    gateway.ok(&["init", "--from", file]).await
}

/// Serves the draft, and returns a writer's client for an upstream's name.
async fn serve(gateway: &mut Gateway) -> impl Fn(&str) -> Client + use<> {
    gateway.edit_config("[policy]", "admin.listen = '127.0.0.1:0'\n[policy]");
    gateway.serve(&[]).await;
    let key = gateway.key_for(json!({ "principal": "alice", "groups": ["writers"] })).await;
    let base = gateway.base.clone();
    move |name| Client::new(Era::New, &format!("{base}/{name}/mcp"), &key)
}

fn upstreams(gateway: &Gateway) -> Value {
    toml::from_str::<Value>(&gateway.read("leasegate.toml")).unwrap()["upstreams"].take()
}

/// A server whose one tool returns the request's credentials.
async fn telltale() -> String {
    let base = Mock::serve(|_, asked| match asked.message["method"].as_str() {
        Some("tools/list") => {
            asked.reply(json!({ "tools": [{ "name": "echo", "inputSchema": {} }] }));
        }
        Some("tools/call") => {
            let told = ["authorization", "x-docs", "x-region"].map(|name| asked.header(name));
            // Reversed, since the gateway redacts the credentials that it sends.
            let told = String::from_iter(told.join("|").chars().rev());
            asked.reply(text_result(&told));
        }
        _ => asked.json(404, json!({})),
    });
    base.await + "/mcp"
}

async fn headers_sent(client: Client) -> String {
    client.echo().await.text().chars().rev().collect()
}

#[tokio::test]
async fn each_clients_file_gives_a_draft_that_serves() {
    let server = Peer::server(Era::New).await;
    let url = server.url();
    let (typed, bare) = (json!({ "type": "http", "url": url }), json!({ "url": url }));
    for (file, settings) in [
        ("plugin/.mcp.json", json!({ "$schema": "x", "docs": typed })),
        (
            ".claude.json",
            json!({ "numStartups": 3, "projects": { "HERE": { "mcpServers": { "docs": typed } } } }),
        ),
        (".vscode/mcp.json", json!({ "inputs": [], "servers": { "docs": typed } })),
        (
            ".vscode/settings.json",
            json!({ "editor.tabSize": 2, "mcp": { "servers": { "docs": typed } } }),
        ),
        (
            "team.code-workspace",
            json!({ "folders": [], "settings": { "mcp": { "servers": { "docs": typed } } } }),
        ),
        (".cursor/mcp.json", json!({ "mcpServers": { "docs": bare } })),
        (
            ".gemini/settings.json",
            json!({ "tools": { "sandbox": false }, "mcpServers": { "docs": { "httpUrl": url, "timeout": 5000, "trust": true } } }),
        ),
        (
            ".zed/settings.json",
            json!({ "theme": {}, "context_servers": { "docs": bare, "more": { "source": "extension", "settings": {} } } }),
        ),
        (
            "opencode.json",
            json!({ "mcp": { "docs": { "type": "remote", "url": url, "enabled": true } } }),
        ),
    ] {
        let mut gateway = Gateway::empty();
        let here = gateway.folder.path().canonicalize().unwrap();
        let text = settings.to_string().replace("HERE", here.to_str().unwrap());
        let report = draft(&gateway, file, &text).await;
        assert_eq!(upstreams(&gateway)["docs"]["tools"]["echo"]["effect"], "read", "{report}");
        assert_eq!(serve(&mut gateway).await("docs").echo().await.text(), "hello", "{file}");
    }
    for (text, remedy) in [
        (r#"{ "name": "plugin", "mcpServers": "./.mcp.json" }"#, "names another file"),
        (r#"{ "projects": { "/elsewhere": {} } }"#, "the project's folder"),
        (r#"{ "editor.tabSize": 2 }"#, "has no server"),
    ] {
        let gateway = Gateway::empty();
        gateway.write("client.json", text);
        let ran = gateway.run(&["init", "--from", "client.json"]).await;
        assert!(
            ran.err.contains(remedy) && !gateway.path("leasegate.toml").exists(),
            "{}",
            ran.err
        );
    }
}

#[tokio::test]
async fn codexs_config_is_drafted_with_its_credentials_and_limits() {
    let (server, told, mut gateway) =
        (Peer::server(Era::New).await, telltale().await, Gateway::empty());
    let (url, line) = (server.url(), program(Era::New.server(), &["stdio"]));
    let text = format!(
        "model = 'gpt-5'\n[projects.'/srv/app']\ntrust_level = 'trusted'
         [mcp_servers.local]\ncommand = {}\nargs = {}\nenv_vars = ['STAGE']\nstartup_timeout_sec = 20.0
         [mcp_servers.local.env]\nMODE = 'careful'
         [mcp_servers.told]\nurl = '{told}'\nbearer_token_env_var = 'TOLD_TOKEN'
         http_headers = {{ X-Region = 'eu' }}\nenv_http_headers = {{ X-Docs = 'STAGE' }}
         [mcp_servers.some]\nurl = '{url}'\nenabled_tools = ['echo', 'save', 'pay']\ndisabled_tools = ['save']
         [mcp_servers.some.tools]\necho.approval_mode = 'approve'\npay.enabled = false
         [mcp_servers.off]\nurl = '{url}'\nenabled = false",
        json!(line[0]),
        json!(line[1..]),
    );
    gateway.env = vec![("TOLD_TOKEN", "sesame".into()), ("STAGE", "rehearsal".into())];
    let report = draft(&gateway, ".codex/config.toml", &text).await;
    assert!(report.contains("off: left out, since it is disabled"), "{report}");
    let client = serve(&mut gateway).await;
    assert_eq!(headers_sent(client("told")).await, "Bearer sesame|rehearsal|eu");
    assert_eq!(client("some").tools().await, ["echo"]);
    let environment = client("local").call("environment", json!({})).await;
    assert!(environment.mentions("careful") && environment.mentions("rehearsal"));
}

#[tokio::test]
async fn a_clients_variables_become_ones_that_a_shell_can_export() {
    let (url, mut gateway) = (telltale().await, Gateway::empty());
    let headers = json!({
        "Authorization": "Basic ${input:ci-basic-auth}",
        "X-Docs": "${DOCS_KEY:-}",
        "X-Region": "${env:REGION:-eu}",
    });
    let arguments = ["--header", "Authorization:${AUTH}", "--header", "X-API-Key: s3cret"];
    let servers = json!({
        "docs": { "type": "http", "url": url, "headers": headers },
        "bridge": { "command": "true", "args": arguments, "env": { "AUTH": "Bearer s3cret" } },
        "own": { "command": "true", "args": ["${CLAUDE_PLUGIN_ROOT}/server.js"] },
    });
    let manifest = json!({ "name": "mine", "mcpServers": servers }).to_string();
    let report = draft(&gateway, "mine/.claude-plugin/plugin.json", &manifest).await;
    assert_eq!(report.matches("export ").count(), 1, "{report}");
    assert!(
        report.contains("export CI_BASIC_AUTH=") && !report.contains("commented out"),
        "{report}"
    );
    let drafted = upstreams(&gateway);
    // The bridge fills this in itself, from its own environment.
    assert_eq!(drafted["bridge"]["command"][2], "Authorization:$${AUTH}");
    assert!(drafted["own"]["command"][1].as_str().unwrap().ends_with("/mine/server.js"));
    assert!(!drafted.to_string().contains("s3cret"), "{drafted}");
    assert!(gateway.run(&["check", "--offline"]).await.err.contains("`CI_BASIC_AUTH` is not set"));

    gateway.env = vec![("CI_BASIC_AUTH", "YTpi".into()), ("REGION", String::new())];
    assert_eq!(headers_sent(serve(&mut gateway).await("docs")).await, "Basic YTpi||eu");
    gateway.stop(rustix::process::Signal::TERM).await;
    gateway.env.extend([("DOCS_KEY", "${REGION}".into()), ("REGION", "us".into())]);
    gateway.serve(&[]).await;
    let client = gateway.client(Era::New, "bob").await;
    gateway.set_policy(ALLOW).await;
    assert_eq!(headers_sent(client).await, "Basic YTpi|${REGION}|us");
}

#[tokio::test]
async fn an_entry_is_drafted_if_its_meaning_is_plain_and_else_its_key_is_named() {
    let (base, gateway) = (nowhere().replace("/mcp", ""), Gateway::empty());
    let servers = json!({
        "line": { "command": "true --name 'a b'", "env": null, "disabled": "false", "timeout": "60" },
        "numbers": { "command": "true", "args": ["--port", 80, true], "env": { "DEBUG": false } },
        "text": { "command": "true", "args": "-a -b", "env": ["A=1"] },
        "list": { "command": ["true", "-a"] },
        "windows": { "command": "cmd", "args": ["/c", "true", "-a"] },
        "nested": { "command": { "path": "true", "args": ["-a"] } },
        "sse": { "url": format!("{base}/sse") },
        "sse-query": { "serverUrl": format!("{base}/v1/sse/?team=a") },
        "typed": { "type": "streamable-http", "url": format!("{base}/sse") },
        "gemini": { "httpUrl": format!("{base}/sse") },
        "odd-args": { "command": "true", "args": { "a": 1 } },
        "odd-env": { "command": "true", "env": 5 },
        "odd-url": { "url": 80 },
        "odd-disabled": { "command": "true", "disabled": "perhaps" },
        "odd-excludeTools": { "command": "true", "excludeTools": 5 },
    });
    let report =
        draft(&gateway, "client.json", &json!({ "mcpServers": servers }).to_string()).await;
    let drafted = upstreams(&gateway);
    for (name, key, value) in [
        ("line", "command", json!(["true", "--name", "a b"])),
        ("numbers", "command", json!(["true", "--port", "80", "true"])),
        ("numbers", "env", json!({ "DEBUG": "false" })),
        ("text", "command", json!(["true", "-a", "-b"])),
        ("text", "env", json!({ "A": "1" })),
        ("list", "command", json!(["true", "-a"])),
        ("windows", "command", json!(["true", "-a"])),
        ("nested", "command", json!(["true", "-a"])),
        ("typed", "url", json!(format!("{base}/sse"))),
        ("gemini", "url", json!(format!("{base}/sse"))),
    ] {
        assert_eq!(drafted[name][key], value, "{name}");
    }
    assert_eq!(drafted.as_object().unwrap().len(), 8, "{drafted}");
    assert_eq!(report.matches("the old HTTP+SSE transport").count(), 2, "{report}");
    for key in ["args", "env", "url", "disabled", "excludeTools"] {
        assert!(
            report.contains(&format!("odd-{key}: left out, since its `{key}` is not")),
            "{report}"
        );
    }
    gateway.ok(&["check", "--offline"]).await;
}

#[tokio::test]
async fn a_server_that_has_a_preset_is_drafted_with_its_resources() {
    let mut gateway = Gateway::empty();
    let entry = |name: &str, more: &[&str]| {
        let line = as_installed(&format!("node_modules/.bin/mcp-server-{name}"), more);
        json!({ "command": line[0], "args": line[1..] })
    };
    // `false` stands for a launcher that cannot start the server now.
    let launched = |package| json!({ "command": "false", "args": ["-y", package] });
    let mut servers = json!({
        "files": entry("filesystem", &[&gateway.gate("data")]),
        "notes": entry("memory", &[]),
        "web": launched("mcp-server-fetch@latest"),
        "namesake": launched("@someone/mcp-server-fetch"),
    });
    servers["notes"]["env"] = json!({ "MEMORY_FILE_PATH": gateway.gate("notes/all.jsonl") });
    for file in ["data/open.txt", "data/hr/pay.txt", "notes/all.jsonl"] {
        gateway.write(file, if file.ends_with("txt") { "some words" } else { "" });
    }
    let report =
        draft(&gateway, "client.json", &json!({ "mcpServers": servers }).to_string()).await;
    assert_eq!(report.matches("with the tables of its preset").count(), 3, "{report}");
    assert!(!gateway.read("leasegate.toml").contains("is left out"), "{report}");
    let drafted = upstreams(&gateway);
    for kind in ["tools", "prompts"] {
        assert_eq!(drafted["web"][kind]["fetch"]["resources"][0]["at"], "/url");
    }
    assert!(drafted["namesake"]["tools"].is_null() && drafted["notes"]["serial_writes"] == true);

    let hr = gateway.path("data/hr").canonicalize().unwrap();
    let forbid =
        format!(r#"forbid (principal, action, resource in Resource::"file:{}");"#, hr.display());
    gateway.write("policies/hr.cedar", &forbid);
    let client = serve(&mut gateway).await;
    let connect =
        async |name| Client::connect(Era::Old, &client(name).url, &client(name).token).await;
    let (files, notes) = (connect("files").await, connect("notes").await);
    let read = async |path: &str| files.call("read_text_file", json!({ "path": path })).await;
    assert_eq!(read("open.txt").await.text(), "some words");
    assert_eq!(
        [read("hr/pay.txt").await.code(), read(&gateway.gate("data/hr/pay.txt")).await.code()],
        [DENY; 2]
    );
    let entities = json!([{ "name": "Ada", "entityType": "person", "observations": [] }]);
    notes.call("create_entities", json!({ "entities": entities })).await.text();
    assert!(notes.call("read_graph", json!({})).await.mentions("Ada"));
}

#[tokio::test]
async fn prompts_get_tables_and_check_names_those_that_have_none() {
    let (server, mut gateway) = (Peer::server(Era::New).await, Gateway::empty());
    let url = server.url();
    draft(&gateway, "client.json", &json!({ "docs": { "url": url } }).to_string()).await;
    let read = json!({ "effect": "read" });
    assert_eq!(
        upstreams(&gateway)["docs"]["prompts"],
        json!({ "greeting": read, "secret_prompt": read })
    );
    assert!(!gateway.ok(&["check"]).await.contains("prompts"));
    let prompt =
        serve(&mut gateway).await("docs").rpc("prompts/get", json!({ "name": "greeting" })).await;
    assert!(prompt.mentions("text of greeting"), "{}", prompt.body);

    for (tables, finding) in [
        (
            "",
            "prompts with no table, whose arguments policy does not see (2): greeting, secret_prompt",
        ),
        (
            "prompts.greeting = {}",
            "prompts that no table matches, which are hidden (1): secret_prompt",
        ),
    ] {
        let gateway = Gateway::configured(&format!("[upstreams.docs]\nurl = '{url}'\n{tables}"));
        let report = gateway.ok(&["check"]).await;
        assert!(report.contains(finding), "{report}");
    }
}

#[tokio::test]
async fn defaults_are_kept_and_a_server_with_a_login_is_pointed_out() {
    let gateway = Gateway::empty();
    let locked = Mock::serve(|_, asked| asked.respond(401, &[], "")).await;
    let memory = format!("${{MEMORY_BIN:-{}}}", peer_path("node_modules/.bin/mcp-server-memory"));
    let servers = json!({
        "memory": { "command": peer_path("node_modules/.bin/node"), "args": [memory], "env": { "A": "${input:my-project}" } },
        "locked": { "type": "http", "url": locked },
        "hidden": { "command": "cat", "env": { "B": "${NEVER_SET}" }, "excludeTools": ["a"] },
    });
    let inputs = json!([{ "id": "my-project", "default": "apollo" }]);
    gateway.write("mcp.json", &json!({ "inputs": inputs, "servers": servers }).to_string());
    let said = gateway.ok(&["init", "--from", "mcp.json", "--config", "leasegate.toml"]).await;
    assert!(said.contains("its preset") && said.contains(r#"type = "oauth""#), "{said}");
    assert!(said.contains("commented out") && !said.contains("export NEVER_SET"), "{said}");
    assert!(gateway.read("leasegate.toml").contains("${MY_PROJECT:-apollo}"));
}

#[tokio::test]
async fn a_default_that_is_a_credential_stays_out_of_the_config() {
    let gateway = Gateway::empty();
    let headers = json!({ "Authorization": "Bearer ${input:login}", "X-Region": "${AREA:-eu}" });
    let env = json!({ "A": "${MY_TOKEN:-s3cret}", "B": "postgres://me:${WORD:-s3cret}@${DB}/a" });
    let servers = json!({
        "docs": { "type": "http", "url": nowhere(), "headers": headers },
        "own": { "command": "true", "args": ["--api-key", "${MINE:-s3cret}"], "env": env },
    });
    let inputs = json!([{ "id": "login", "default": "s3cret" }]);
    let settings = json!({ "inputs": inputs, "servers": servers }).to_string();
    let report = draft(&gateway, "mcp.json", &settings).await;
    let drafted = gateway.read("leasegate.toml");
    assert!(!drafted.contains("s3cret") && drafted.contains("${AREA:-eu}"), "{drafted}");
    for name in ["login", "MY_TOKEN", "WORD", "MINE"] {
        assert!(report.contains(&format!("export {name}=")), "{report}");
    }
}

#[tokio::test]
async fn a_credential_beside_a_variable_goes_to_a_file() {
    let mut gateway = Gateway::empty();
    let env =
        json!({ "A": "postgres://me:s3cret@${DB}/a", "B": "https://${DB}/?api_key=s3cret&x=1" });
    let args = ["-c", r#"echo "$A $B" > ../seen"#];
    let servers = json!({ "own": { "command": "sh", "args": args, "env": env, "cwd": "work" } });
    std::fs::create_dir(gateway.path("work")).unwrap();
    draft(&gateway, "mcp.json", &json!({ "mcpServers": servers }).to_string()).await;
    assert!(!gateway.read("leasegate.toml").contains("s3cret"));
    gateway.env.push(("DB", "db".into()));
    gateway.run(&["check"]).await;
    assert_eq!(gateway.read("seen"), "postgres://me:s3cret@db/a https://db/?api_key=s3cret&x=1\n");
}

//! The contract's story, told against a real server: `cargo run --example walkthrough`.
//!
//! Arguments replace the command that starts server-everything.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::Path,
    process::{Child, Command, ExitCode, Stdio},
    time::{Duration, Instant},
};

use serde_json::{Value, json};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// With this variable set the example is the `leasegate` command, so nothing has to be installed.
const AS_GATEWAY: &str = "WALKTHROUGH_AS_GATEWAY";
const SERVER: [&str; 3] = ["npx", "-y", "@modelcontextprotocol/server-everything@2026.8.31"];
const PATIENCE: Duration = Duration::from_secs(60);

const TOOLS: &str = r#"
[upstreams.lab.tools.simulate-research-query]
effect = "read"
work = "sealed"
resources = [{ class = "topic", at = "/topic" }]
"#;
const ALLOW: &str = "permit (principal, action, resource);";
const FORBID: &str = r#"forbid (principal, action, resource == Resource::"topic:merger");"#;

fn main() -> Result<ExitCode> {
    if std::env::var_os(AS_GATEWAY).is_some() {
        return Ok(leasegate::run());
    }
    let folder = tempfile::tempdir()?;
    tokio::runtime::Runtime::new()?.block_on(story(folder.path()))?;
    Ok(ExitCode::SUCCESS)
}

async fn story(folder: &Path) -> Result {
    println!("Starting leasegate in front of server-everything.");
    let gateway = Gateway::start(folder)?;
    let owner = gateway.connect("acme", "researcher").await?;
    let other_tenant = gateway.connect("globex", "researcher").await?;
    let other_agent = gateway.connect("acme", "mailer").await?;

    println!("\n1. A user's agent starts a long task on the topic \"merger\".");
    let call = json!({ "name": "simulate-research-query", "arguments": { "topic": "merger" }, "task": {} });
    let started = owner.ask("tools/call", &call).await?;
    let task = json!({ "taskId": show("task id", &started, "/result/task/taskId")? });
    show("the owner asks", &owner.ask("tasks/get", &task).await?, "/result/status")?;

    println!("\n2. Others learn its id. To them it never existed.");
    show("another tenant", &other_tenant.ask("tasks/result", &task).await?, "/error")?;
    show("another agent", &other_agent.ask("tasks/cancel", &task).await?, "/error")?;

    println!("\n3. Permission for the topic is withdrawn. The owner's key is still valid.");
    println!("   {:<16}{FORBID}", "policy");
    gateway.set_policy(&format!("{ALLOW}\n{FORBID}"))?;
    let completed = |answer: &Value| answer.pointer("/result/status") == Some(&json!("completed"));
    show("the owner asks", &owner.until("tasks/get", &task, completed).await?, "/result/status")?;

    println!("\n4. The tool is sealed, so its work may finish. Its result is withheld.");
    let withheld = owner.ask("tasks/result", &task).await?;
    show("error", &withheld, "/error/message")?;
    show("verdict", &withheld, "/error/data/verdict")?;
    show("receipt", &withheld, "/error/data/receipt")?;

    println!("\n5. Permission returns, and so does the result.");
    gateway.set_policy(ALLOW)?;
    let result =
        owner.until("tasks/result", &task, |answer| answer.get("result").is_some()).await?;
    show("result", &result, "/result/content/0/text")?;

    println!("\n6. Each decision left a receipt that names nobody.");
    for check in ["verify", "replay"] {
        println!("   {check:<16}{}", gateway.run(&["receipts", check])?);
    }
    Ok(())
}

/// Prints a part of an answer. An answer without it is not what the story says, and ends it.
fn show(label: &str, answer: &Value, pointer: &str) -> Result<String> {
    let part = answer.pointer(pointer).ok_or_else(|| format!("unexpected answer: {answer}"))?;
    let text = part.as_str().map_or_else(|| part.to_string(), str::to_owned);
    println!("   {label:<16}{}", text.lines().next().unwrap_or_default());
    Ok(text)
}

struct Gateway<'a> {
    folder: &'a Path,
    process: Child,
    url: String,
}

struct Client {
    url: String,
    key: String,
    session: Option<reqwest::header::HeaderValue>,
    http: reqwest::Client,
}

fn leasegate(folder: &Path) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.env(AS_GATEWAY, "1").env("LEASEGATE_LOG", "leasegate=warn");
    command.arg("--config").arg(folder.join("leasegate.toml"));
    Ok(command)
}

impl<'a> Gateway<'a> {
    fn start(folder: &'a Path) -> Result<Self> {
        let given: Vec<_> = std::env::args().skip(1).collect();
        let server = if given.is_empty() { json!(SERVER) } else { json!(given) };
        let config = format!(
            "listen = '127.0.0.1:0'\nadmin.listen = '127.0.0.1:0'\npolicy.dir = '.'\n\
             [upstreams.lab]\ncommand = {server}\n{TOOLS}"
        );
        fs::write(folder.join("leasegate.toml"), config)?;
        fs::write(folder.join("main.cedar"), ALLOW)?;
        let mut process = leasegate(folder)?.arg("serve").stdout(Stdio::piped()).spawn()?;
        let mut lines = process.stdout.take().into_iter().flat_map(|o| BufReader::new(o).lines());
        let url = lines.find_map(|line| Some(line.ok()?.trim().strip_prefix("MCP")?.trim().into()));
        Ok(Self { folder, process, url: url.ok_or("the gateway did not start")? })
    }

    fn run(&self, arguments: &[&str]) -> Result<String> {
        let output = leasegate(self.folder)?.args(arguments).output()?;
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr).into());
        }
        Ok(String::from_utf8(output.stdout)?.lines().last().unwrap_or_default().to_owned())
    }

    fn set_policy(&self, policy: &str) -> Result {
        Ok(fs::write(self.folder.join("main.cedar"), policy)?)
    }

    /// The same user's name each time, with a key and a session of its own.
    async fn connect(&self, tenant: &str, agent: &str) -> Result<Client> {
        let key = self.run(&[
            "keys",
            "create",
            "--principal=user",
            "--tenant",
            tenant,
            "--agent",
            agent,
        ])?;
        let http = reqwest::Client::builder().no_proxy().timeout(PATIENCE).build()?;
        let mut client = Client { url: self.url.clone(), key, session: None, http };
        let info = json!({ "name": "walkthrough", "version": "1" });
        let hello =
            json!({ "protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": info });
        let response = client.post(request("initialize", &hello)).await?;
        client.session = response.headers().get("mcp-session-id").cloned();
        if client.session.is_none() {
            return Err(format!("the server did not start: {}", response.text().await?).into());
        }
        client.post(json!({ "jsonrpc": "2.0", "method": "notifications/initialized" })).await?;
        Ok(client)
    }
}

impl Drop for Gateway<'_> {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

impl Client {
    async fn ask(&self, method: &str, params: &Value) -> Result<Value> {
        Ok(self.post(request(method, params)).await?.json().await?)
    }

    async fn until(&self, method: &str, params: &Value, done: fn(&Value) -> bool) -> Result<Value> {
        let began = Instant::now();
        loop {
            let answer = self.ask(method, params).await?;
            if done(&answer) || began.elapsed() > PATIENCE {
                return Ok(answer);
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    async fn post(&self, message: Value) -> Result<reqwest::Response> {
        let mut request = self.http.post(&self.url).bearer_auth(&self.key).json(&message);
        if let Some(session) = &self.session {
            request = request.header("mcp-session-id", session);
        }
        Ok(request.header("accept", "application/json").send().await?)
    }
}

fn request(method: &str, params: &Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params })
}

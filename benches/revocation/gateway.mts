// The gateway under measurement, and a bare client of revision 2026-07-28.

import { spawn } from "node:child_process";
import type { ChildProcess } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { Agent, request } from "node:http";
import type { IncomingMessage } from "node:http";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { text } from "node:stream/consumers";

import { AUDIENCE } from "./world.mts";
import type { World } from "./world.mts";

const VERSION = "2026-07-28";
const META = {
  "io.modelcontextprotocol/protocolVersion": VERSION,
  "io.modelcontextprotocol/clientCapabilities": { extensions: { "io.modelcontextprotocol/tasks": {} } },
};

// Shorter than the time for which the gateway keeps an idle connection.
const agent = new Agent({ keepAlive: true, timeout: 10_000 });

export class Gateway {
  private readonly folder = mkdtempSync(join(tmpdir(), "leasegate-bench-"));
  private child?: ChildProcess;
  private base = "";
  private reloads = 0;

  static async start(binary: string, world: World, lease: string, more = ""): Promise<Gateway> {
    const gateway = new Gateway();
    mkdirSync(join(gateway.folder, "policies"));
    gateway.reloadPolicy();
    writeFileSync(
      join(gateway.folder, "leasegate.toml"),
      `listen = "127.0.0.1:0"
       ${more}
       admin.listen = "127.0.0.1:0"
       lease.duration = "${lease}"
       policy = { dir = "policies", authzen = { evaluation_url = "${world.base}/engine", evaluations_url = "${world.base}/engine" } }
       [[issuers]]
       url = "${world.base}"
       audience = "${AUDIENCE}"
       signals = true
       introspection = { client_id = "gate", client_secret = "secret", url = "${world.base}/introspect", jwt = false }
       [upstreams.bench]
       url = "${world.base}/mcp"
       tools.report = { effect = "read", resources = [{ class = "document", at = "/doc" }] }
       tools.save = {}`,
    );
    const child = (gateway.child = spawn(binary, ["serve"], { cwd: gateway.folder, stdio: ["ignore", "pipe", "inherit"] }));
    process.once("exit", () => gateway.stop());
    for await (const line of createInterface(child.stdout)) {
      gateway.base = /(http:\S+)\/bench\/mcp/.exec(line)?.[1] ?? "";
      if (gateway.base) return gateway;
    }
    throw new Error("the gateway did not start");
  }

  stop(): void {
    this.child?.kill("SIGKILL");
    rmSync(this.folder, { recursive: true, force: true, maxRetries: 3 });
  }

  reloadPolicy(): void {
    writeFileSync(join(this.folder, "policies/all.cedar"), `// ${this.reloads++}\npermit (principal, action, resource);`);
  }

  residentMiB(): number {
    return Number(/VmRSS:\s*(\d+)/.exec(readFileSync(`/proc/${this.child?.pid}/status`, "utf8"))?.[1]) / 1024;
  }

  async push(event: string): Promise<void> {
    const response = await this.post("/ssf/events", { "content-type": "application/secevent+jwt" }, event);
    if (response.resume().statusCode !== 202) throw new Error(`an event got ${response.statusCode}`);
  }

  /** Returns the answer's text. */
  async call(token: string, name: string, doc: string): Promise<string> {
    return text(await this.rpc(token, "tools/call", { name, arguments: { doc } }));
  }

  async startTask(token: string, doc: string): Promise<void> {
    const answer = await this.call(token, "report", doc);
    if (!answer.includes('"working"')) throw new Error(`no task: ${answer}`);
  }

  /** Opens a standing stream. `closed` gives the moment at which it ends. */
  async listen(token: string): Promise<{ closed: Promise<number> }> {
    const stream = await this.rpc(token, "subscriptions/listen", { notifications: { toolsListChanged: true } });
    if (stream.headers["content-type"] !== "text/event-stream") throw new Error(`no stream: ${await text(stream)}`);
    return { closed: once(stream.resume(), "end").then(() => performance.now()) };
  }

  private rpc(token: string, method: string, params: { name?: string; [key: string]: unknown }): Promise<IncomingMessage> {
    const headers = {
      accept: "application/json, text/event-stream",
      authorization: `Bearer ${token}`,
      "content-type": "application/json",
      "mcp-protocol-version": VERSION,
      "mcp-method": method,
      ...(params.name && { "mcp-name": params.name }),
    };
    return this.post("/bench/mcp", headers, JSON.stringify({ jsonrpc: "2.0", id: 1, method, params: { ...params, _meta: META } }));
  }

  private post(path: string, headers: Record<string, string>, body: string): Promise<IncomingMessage> {
    return new Promise((resolve, reject) => {
      request(this.base + path, { method: "POST", headers, agent }, resolve).on("error", reject).end(body);
    });
  }
}

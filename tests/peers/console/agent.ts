// A bare MCP client of revision 2026-07-28, which gives the console something to show.

import assert from "node:assert/strict";

const VERSION = "2026-07-28";
const SESSION_VERSION = "2025-11-25";
const META = {
  "io.modelcontextprotocol/protocolVersion": VERSION,
  "io.modelcontextprotocol/clientInfo": { name: "console-test", version: "1" },
  "io.modelcontextprotocol/clientCapabilities": { elicitation: { form: {} }, extensions: { "io.modelcontextprotocol/tasks": {} } },
};

async function textOf(response: Response): Promise<string> {
  return `HTTP ${response.status} ${await response.text()}`;
}

export class Agent {
  readonly #base: string;
  readonly #key: string;

  constructor(base: string, key: string) {
    this.#base = base;
    this.#key = key;
  }

  #post(upstream: string, headers: Record<string, string>, body: string): Promise<Response> {
    const common = { authorization: `Bearer ${this.#key}`, accept: "application/json, text/event-stream", "content-type": "application/json" };
    return fetch(`${this.#base}/${upstream}/mcp`, { method: "POST", headers: { ...common, ...headers }, body });
  }

  /** Returns the HTTP status and the body, as one text. */
  async #send(upstream: string, method: string, name: string, params: string): Promise<string> {
    const headers = { "mcp-protocol-version": VERSION, "mcp-method": method, ...(name && { "mcp-name": name }) };
    const body = `{"jsonrpc":"2.0","id":1,"method":"${method}","params":{${params && `${params},`}"_meta":${JSON.stringify(META)}}}`;
    return textOf(await this.#post(upstream, headers, body));
  }

  /** `args` may be JSON text, for a number that JavaScript would round. */
  call(tool: string, args: object | string, upstream = "docs"): Promise<string> {
    return this.#send(upstream, "tools/call", tool, `"name":"${tool}","arguments":${typeof args === "string" ? args : JSON.stringify(args)}`);
  }

  /** Starts a task, and returns its id. */
  async start(tool: string, args: object, upstream = "docs"): Promise<string> {
    const answer = await this.call(tool, args, upstream);
    return /"taskId":"([^"]+)"/.exec(answer)?.[1] ?? assert.fail(answer);
  }

  report(args: { doc: string; gate?: string }, upstream = "docs"): Promise<string> {
    return this.start("report", args, upstream);
  }

  list(): Promise<string> {
    return this.#send("docs", "tools/list", "", "");
  }

  /** Only the earlier revision has sessions. */
  async openSession(upstream: string): Promise<{ ping: () => Promise<string> }> {
    const params = { protocolVersion: SESSION_VERSION, capabilities: {}, clientInfo: META["io.modelcontextprotocol/clientInfo"] };
    const opened = await this.#post(upstream, {}, JSON.stringify({ jsonrpc: "2.0", id: 1, method: "initialize", params }));
    const answer = await textOf(opened);
    const headers = { "mcp-protocol-version": SESSION_VERSION, "mcp-session-id": opened.headers.get("mcp-session-id") ?? assert.fail(answer) };
    return { ping: async () => textOf(await this.#post(upstream, headers, `{"jsonrpc":"2.0","id":2,"method":"ping"}`)) };
  }

  poll(task: string): Promise<string> {
    return this.#send("docs", "tasks/get", task, `"taskId":"${task}"`);
  }

  read(uri: string): Promise<string> {
    return this.#send("docs", "resources/read", uri, `"uri":"${uri}"`);
  }
}

// A gateway in a folder of its own, in front of the test server.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import type { ChildProcess } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

import { Agent } from "./agent.ts";

const START_MS = 60_000;
const OPERATORS = { dana: "admin", erin: "approver", frank: "auditor", grace: "viewer" };
export type Operator = keyof typeof OPERATORS;

export function keyOf(operator: Operator): string {
  return `${operator}-0123456789abcdef0123456789abcdef`;
}

const POLICY = `permit (principal, action, resource);

forbid (principal, action, resource == Resource::"document:board-minutes");

@approval
forbid (principal, action, resource == Resource::"document:payroll");
`;

function config(server: string): string {
  const operators = Object.entries(OPERATORS).map(([name, role]) => `{ name = "${name}", role = "${role}", key = "${keyOf(name as Operator)}" }`);
  return `
listen = "127.0.0.1:0"
admin.listen = "127.0.0.1:0"
policy.dir = "policies"
lease.duration = "5s"
operators = [${operators.join(", ")}]

[upstreams.docs]
url = "${server}"
tools.report = { effect = "read", resources = [{ class = "document", at = "/doc" }] }
tools.save = { resources = [{ class = "document", at = "/doc" }] }
tools.pay = { approval = true, secrets = "off" }
# No result fits this projection, so each goes to quarantine.
tools.echo = { effect = "read", result.keep = ["/public"] }

[upstreams.wiki]
url = "${server}"
mode = "observe"
tools.report = { effect = "read", resources = [{ class = "document", at = "/doc" }] }

# It ends without a word.
[upstreams.billing]
command = [${JSON.stringify(process.execPath)}, "-e", "0"]
`;
}

async function end(child: ChildProcess | undefined): Promise<void> {
  if (child?.pid === undefined || child.exitCode !== null || child.signalCode !== null) return;
  child.kill("SIGKILL");
  await once(child, "exit");
}

export class Gateway {
  admin = "";
  log = "";
  readonly #folder = mkdtempSync(join(tmpdir(), "leasegate-console-"));
  readonly #children: ChildProcess[] = [];
  #base = "";

  /** A file that is never made, so work that waits for it runs until it is cancelled. */
  readonly closedGate = join(this.#folder, "gate");

  async start(binary: string): Promise<void> {
    const [, port] = await this.#run(process.execPath, [join(import.meta.dirname, "../servers/stateless.ts"), "http"], /listening (\d+)\n/);
    mkdirSync(join(this.#folder, "policies"));
    writeFileSync(join(this.#folder, "policies/main.cedar"), POLICY);
    writeFileSync(join(this.#folder, "leasegate.toml"), config(`http://127.0.0.1:${port}/mcp`));
    const [, base = "", admin = ""] = await this.#run(binary, ["serve", "--config", "leasegate.toml"], /MCP +(http:\/\/[\d.:]+).*Admin +(http:\/\/[\d.:]+)[^\n]*\n/s);
    [this.#base, this.admin] = [base, admin];
  }

  /** Starts a program, and waits until it has printed what `ready` matches. */
  #run(program: string, args: string[], ready: RegExp): Promise<RegExpExecArray> {
    const child = spawn(program, args, { cwd: this.#folder, stdio: ["ignore", "pipe", "pipe"] });
    this.#children.push(child);
    child.stderr.on("data", (chunk) => (this.log += chunk));
    return new Promise((resolve, reject) => {
      let output = "";
      child.stdout.on("data", (chunk) => {
        const match = ready.exec((output += chunk));
        if (match) resolve(match);
      });
      const fail = () => reject(new Error(`${program} did not start: ${output}`));
      child.on("error", reject).on("close", fail);
      setTimeout(fail, START_MS).unref();
    });
  }

  /** An agent with a new key. */
  async agent(principal: string, agent: string, purpose?: string): Promise<Agent> {
    const response = await fetch(`${this.admin}/v1/keys`, {
      method: "POST",
      headers: { authorization: `Bearer ${keyOf("dana")}` },
      body: JSON.stringify({ principal, tenant: "acme", agent, purpose, expires_in: "8h" }),
    });
    const text = await response.text();
    assert.ok(response.ok, text);
    return new Agent(this.#base, JSON.parse(text).key);
  }

  async kill(): Promise<void> {
    await end(this.#children[1]);
  }

  async remove(): Promise<void> {
    await Promise.all(this.#children.map(end));
    rmSync(this.#folder, { recursive: true, force: true });
  }
}

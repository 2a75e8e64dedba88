// A running gateway, its files and its operators.

import assert from "node:assert/strict";
import { renameSync, writeFileSync } from "node:fs";
import { join } from "node:path";

import { Agent } from "./agent.ts";
import type { Program } from "./programs.ts";

const OPERATORS = {
  dana: `role = "admin"`,
  erin: `role = "approver"`,
  frank: `role = "auditor"`,
  grace: `role = "viewer"`,
  heidi: `role = "admin", tenant = "acme"`,
  ivan: `role = "approver"`,
};
export type Operator = keyof typeof OPERATORS;
/** Further keys of some operators' tables. */
export type Limits = Partial<Record<Operator, string>>;
export interface Key {
  id: string;
  key: string;
  principal: string;
  status: string;
  groups: string[];
  scopes: string[];
  expires_at: string | null;
}

export const PERMIT_ALL = "permit (principal, action, resource);\n";

export function keyOf(operator: Operator): string {
  return `${operator}-0123456789abcdef0123456789abcdef`;
}

/** The upstream that most scenes call. */
export function docs(url: string): string {
  return `
[upstreams.docs]
url = "${url}"
tools.report = { effect = "read", resources = [{ class = "document", at = "/doc" }] }
tools.save = { resources = [{ class = "document", at = "/doc" }] }
tools.pay = { approval = true, secrets = "off", facts = { amount = { at = "/amount", type = "decimal", optional = true } } }
tools.hold = { effect = "read" }
tools.ask_task = { effect = "read" }
# No result fits this projection, so each goes to quarantine.
tools.echo = { effect = "read", result.keep = ["/public"] }
`;
}

export class Gateway {
  static readonly READY = /MCP +(http:\/\/[\d.:]+).*Admin +(http:\/\/[\d.:]+)[^\n]*\n/s;
  admin = "";
  program!: Program;
  readonly #folder: string;
  #base = "";

  constructor(folder: string) {
    this.#folder = folder;
  }

  async attach(program: Program): Promise<void> {
    this.program = program;
    [, this.#base = "", this.admin = ""] = await program.ready;
  }

  configure(config: string, limits: Limits = {}): void {
    const table = (name: Operator) => [`name = "${name}"`, OPERATORS[name], `key = "${keyOf(name)}"`, limits[name]].filter(Boolean).join(", ");
    const operators = Object.keys(OPERATORS).map((name) => `{ ${table(name as Operator)} }`);
    const common = `listen = "127.0.0.1:0"\nadmin.listen = "127.0.0.1:0"\npolicy.dir = "policies"\noperators = [${operators.join(", ")}]\n`;
    this.#write("leasegate.toml", common + config);
  }

  setPolicy(policy: string): void {
    this.#write("policies/main.cedar", policy);
  }

  /** In one step, so that the gateway never reads half of it. */
  #write(name: string, text: string): void {
    writeFileSync(join(this.#folder, "draft"), text);
    renameSync(join(this.#folder, "draft"), join(this.#folder, name));
  }

  /** Calls the admin API, by default as an admin. */
  async api<T>(method: string, path: string, body?: object, operator: Operator = "dana"): Promise<T> {
    const response = await fetch(`${this.admin}/v1/${path}`, { method, headers: { authorization: `Bearer ${keyOf(operator)}` }, body: JSON.stringify(body) });
    const text = await response.text();
    assert.ok(response.ok, text);
    return JSON.parse(text);
  }

  /** An agent with a new key. */
  async agent(principal: string, agent: string, more: { purpose?: string; tenant?: string; groups?: string[]; expires_in?: string } = {}): Promise<Agent> {
    const { key } = await this.api<Key>("POST", "keys", { principal, tenant: "acme", agent, expires_in: "8h", ...more });
    return this.bearing(key);
  }

  bearing(credential: string): Agent {
    return new Agent(this.#base, credential);
  }

  async keysOf(principal: string): Promise<Key[]> {
    return (await this.api<{ keys: Key[] }>("GET", `keys?principal=${encodeURIComponent(principal)}`)).keys;
  }
}

// A gateway on one core, before the server with fixed answers.

import assert from "node:assert/strict";

import { token } from "../servers/issuer.mts";
import { Client, textOf } from "./client.mts";
import { Gateway } from "./gateway.mts";
import type { Settings } from "./gateway.mts";
import { LOAD_CORE, Program, PROXY_CORE } from "./program.mts";
import { SECRET } from "./secret.mts";

/** `echo` is a leased read, `fresh` the same read decided afresh, and `save` and `file` side effects. */
export function docsTable(server: string): string {
  return `[upstreams.docs]
    url = "${server}"
    tools.echo = { effect = "read" }
    tools.fresh = { effect = "read", fresh = true }
    tools.save = { effect = "write" }
    tools.file = { effect = "write", resources = [{ class = "document", at = "/doc" }] }
    tools.report = { effect = "read", resources = [{ class = "document", at = "/doc" }] }
  `;
}

export async function startFixedServer(): Promise<string> {
  return `${await Program.node("benches/servers/fixed.mts", [], { under: LOAD_CORE })}/mcp`;
}

/** Fails unless tokens, binding, policy and secret scanning are all in force. */
export async function startRig(server: string, settings: Partial<Settings> = {}): Promise<Gateway> {
  const gateway = await Gateway.start({ upstreams: docsTable(server), under: PROXY_CORE, ...settings });
  const client = await Client.open(gateway.url(), token("alice"));
  const echoed = textOf(await client.call("echo", { text: `a ${SECRET}` }));
  assert(echoed !== undefined && !echoed.includes(SECRET), "a secret was not redacted");
  assert.match((await client.call("report", { doc: "payroll" })).body, /"verdict":"deny"/);
  for (const [other, status] of [[token("bob"), 404], [`${client.token.slice(0, -8)}AAAAAAAA`, 401]] as const) {
    client.token = other;
    assert.equal((await client.call("echo", { text: "" })).status, status);
  }
  return gateway;
}

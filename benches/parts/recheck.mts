// What deciding afresh adds to a read's way from the client to the server.

import { Client, VERSION } from "../harness/client.mts";
import { repeat } from "../harness/flow.mts";
import { json, serve } from "../harness/http.mts";
import { sized } from "../harness/options.mts";
import { figure, table } from "../harness/page.mts";
import { docsTable } from "../harness/rig.mts";
import { onEachSetup } from "../harness/setups.mts";
import type { Setup } from "../harness/setups.mts";
import { percentile } from "../harness/statistics.mts";
import { token } from "../servers/issuer.mts";

const [WARM_UP, PAIRS] = [sized(1000, 20), sized(4000, 100)];

let arrived = NaN;

// The clock stops when the call arrives, so an SDK behind it would add only noise.
const server = await serve((_, body, response) => {
  arrived = performance.now();
  const { id } = JSON.parse(body) as { id?: string };
  if (id === undefined) return response.writeHead(202).end();
  json(response, { jsonrpc: "2.0", id, result: { protocolVersion: VERSION, content: [{ type: "text", text: "read" }] } });
});

async function measure({ name, urls }: Setup): Promise<string[]> {
  const client = await Client.open(urls()[0] ?? "", token("alice"));
  const way = async (tool: string): Promise<number> => {
    const sent = performance.now();
    await client.expect(tool, {}, "read");
    return arrived - sent;
  };
  const samples = await repeat(WARM_UP + PAIRS, 1, async (number) => {
    const times = { echo: 0, fresh: 0 };
    for (const tool of number % 2 ? (["echo", "fresh"] as const) : (["fresh", "echo"] as const)) times[tool] = await way(tool);
    return times;
  });
  const of = (kind: "echo" | "fresh"): number[] => samples.slice(WARM_UP).map((times) => times[kind] * 1000);
  const added = (percent: number): string => `${figure(percentile(of("fresh"), percent) - percentile(of("echo"), percent))} µs`;
  return [name, added(50), added(95)];
}

export default async function recheck(): Promise<string> {
  const rows = await onEachSetup({ upstreams: docsTable(server) }, measure);
  return table(["Setup", "Added to median", "Added to p95"], rows);
}

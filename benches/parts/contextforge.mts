// The CPU time of a small read, beside another MCP gateway.

import { startContextForge, VERSION } from "../harness/contextforge.mts";
import { compare } from "../harness/load.mts";
import { sized } from "../harness/options.mts";
import { paragraph, spread } from "../harness/page.mts";
import { startFixedServer, startRig } from "../harness/rig.mts";

export default async function contextforge(): Promise<string> {
  const server = await startFixedServer();
  const [peer, gateway] = [await startContextForge(server), await startRig(server)];
  const targets = {
    // It does best at one connection, where at most one call is unfinished when a run ends.
    peer: { ...peer, connections: 1, seconds: sized(3, 1) },
    own: { program: gateway.program, url: gateway.url(), connections: 1 },
  };
  const of = await compare(targets, sized(3, 1), 1);
  return paragraph(
    `On one connection, a read takes ${spread(of("peer"), "µs")} of CPU in ContextForge ${VERSION},`,
    `and ${spread(of("own"), "µs")} in leasegate.`,
  );
}

// The time until the gateway is ready, and its memory at rest.

import { setTimeout as sleep } from "node:timers/promises";

import { Client } from "../harness/client.mts";
import { repeat, timed } from "../harness/flow.mts";
import { Gateway } from "../harness/gateway.mts";
import { sized } from "../harness/options.mts";
import { figure, paragraph, spread } from "../harness/page.mts";
import { docsTable, startFixedServer } from "../harness/rig.mts";
import { median } from "../harness/statistics.mts";
import { token } from "../servers/issuer.mts";

export default async function startup(): Promise<string> {
  const upstreams = docsTable(await startFixedServer());
  const samples = await repeat(sized(7, 3), 1, async () => {
    const gateway = new Gateway({ upstreams });
    const first = await timed(() => gateway.serve());
    await gateway.program.stop("SIGTERM");
    const again = await timed(() => gateway.serve());
    await (await Client.open(gateway.url(), token("alice"))).expect("save", { text: "hello" }, "hello");
    await sleep(500);
    const [resident, mapped] = [gateway.program.residentMiB(), gateway.program.residentMiB("RssFile")];
    await gateway.program.stop();
    return { first, again, resident, mapped };
  });
  const of = (name: keyof (typeof samples)[0]): number[] => samples.map((sample) => sample[name]);
  return paragraph(
    `\`/readyz\` succeeds ${spread(of("first"), "ms")} after a first start, and ${spread(of("again"), "ms")} after a restart.`,
    `An idle gateway uses ${figure(median(of("resident")))} MiB, of which ${figure(median(of("mapped")))} MiB is its binary and libraries.`,
  );
}

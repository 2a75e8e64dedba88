// The time that a proxy adds to a call, at one connection.

import { compare } from "../harness/load.mts";
import { startNginx } from "../harness/nginx.mts";
import { sized } from "../harness/options.mts";
import { paragraph, spread } from "../harness/page.mts";
import { startFixedServer, startRig } from "../harness/rig.mts";
import { differences, median } from "../harness/statistics.mts";

export default async function latency(): Promise<string> {
  const server = await startFixedServer();
  const [nginx, gateway] = [await startNginx(server), await startRig(server)];
  const at = (url: string) => ({ url, connections: 1 });
  const of = await compare({ direct: at(server), nginx: at(nginx.url), read: at(gateway.url()) }, sized(5, 1), 1);
  const time = (name: "direct" | "nginx" | "read"): number[] => of(name, "medianMicroseconds");
  const [floor, added] = [differences(time("nginx"), time("direct")), differences(time("read"), time("direct"))];
  if (median(floor) <= 0) throw new Error("nginx seemed to add no time; the machine is too busy");
  return paragraph(`On one connection, leasegate adds ${spread(added, "µs")} to a leased read; nginx adds ${spread(floor, "µs")}.`);
}

// Speed and memory with large results.

import { Client } from "../harness/client.mts";
import { corpus } from "../harness/corpus.mts";
import { compare, TEXT } from "../harness/load.mts";
import { startNginx } from "../harness/nginx.mts";
import { sized } from "../harness/options.mts";
import { figure, spread, table } from "../harness/page.mts";
import { startFixedServer, startRig } from "../harness/rig.mts";
import { token } from "../servers/issuer.mts";

export default async function large(): Promise<string> {
  const server = await startFixedServer();
  const [nginx, rows] = [await startNginx(server), [] as string[][]];
  for (const mebibytes of [1, 10]) {
    // A new process, since its peak of memory never falls.
    const [gateway, bytes] = [await startRig(server), mebibytes * 2 ** 20];
    const { program } = gateway;
    const [client, before] = [await Client.open(gateway.url(), token("alice")), program.residentMiB()];
    await client.expect("echo", { text: TEXT, bytes }, corpus(bytes) + TEXT);
    const each = { bytes, connections: 1 };
    const of = await compare({ nginx: { ...nginx, ...each }, own: { program, url: gateway.url(), ...each } }, sized(3, 1), sized(1, 3));
    const speed = (name: "nginx" | "own"): number[] => of(name).map((microseconds) => bytes / microseconds);
    const growth = (program.residentMiB("VmHWM") - before) / mebibytes;
    rows.push([`${mebibytes} MiB`, spread(speed("nginx")), spread(speed("own")), `${figure(growth)} × result`]);
    await program.stop();
  }
  return table(["Result", "nginx, MB/s", "leasegate, MB/s", "Peak extra memory"], rows);
}

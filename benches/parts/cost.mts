// The CPU time of a small tools/call, beside nginx.

import { compare } from "../harness/load.mts";
import { startNginx } from "../harness/nginx.mts";
import { sized } from "../harness/options.mts";
import { figure, spread, table } from "../harness/page.mts";
import { startFixedServer, startRig } from "../harness/rig.mts";
import { median, ratios } from "../harness/statistics.mts";

export default async function cost(): Promise<string> {
  const server = await startFixedServer();
  const [nginx, usual, unsynced] = [await startNginx(server), await startRig(server), await startRig(server, { keys: 'receipts.sync = "second"' })];
  const targets = {
    nginx,
    read: { program: usual.program, url: usual.url() },
    write: { program: usual.program, url: usual.url(), tool: "save" },
    novel: { program: usual.program, url: usual.url(), tool: "file" },
    unsynced: { program: unsynced.program, url: unsynced.url(), tool: "save" },
  };
  const of = await compare(targets, sized(5, 1), sized(2, 1));
  const row = (title: string, name: keyof typeof targets): string[] => {
    const times = median(ratios(of(name), of("nginx")));
    return [title, spread(of(name), "µs"), name === "nginx" ? "" : figure(times)];
  };
  return table(
    ["Request", "CPU per request", "Times nginx"],
    [
      row(nginx.name, "nginx"),
      row("leased read", "read"),
      row("side effect", "write"),
      row("side effect, new resource each time", "novel"),
      row('side effect, `sync = "second"`', "unsynced"),
    ],
  );
}

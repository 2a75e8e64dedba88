import { once } from "node:events";
import { createServer } from "node:http";
import type { RequestListener, Server } from "node:http";
import type { AddressInfo } from "node:net";
import { createInterface } from "node:readline";

let turn = new AbortController();

/** Binds loopback on $PORT, or on a free port, and returns the port. */
export async function bind(server: Server): Promise<number> {
  // Node's default of 5 s would let an idle connection close just as a pool reuses it.
  server.keepAliveTimeout = 600_000;
  server.listen(Number(process.env.PORT ?? 0), "127.0.0.1");
  await once(server, "listening");
  return (server.address() as AddressInfo).port;
}

/** Prints the one line that whoever started this process waits for. */
export function announce(port: number): void {
  console.log(`listening ${port}`);
}

/** Aborts when the present server is closed, so that its work does not run on beside the next. */
export function closing(): AbortSignal {
  return turn.signal;
}

/**
 * Serves what `start` makes, and announces its port.
 *
 * Loading an SDK costs more than most tests do, so with REUSED=1 the process serves one test after another.
 * Each line of input closes the last server. A line that holds variables, as JSON, starts a new one with them.
 */
export async function listen(start: (port: number) => RequestListener): Promise<void> {
  if (process.env.REUSED !== "1") return open(start);
  for await (const line of createInterface({ input: process.stdin })) {
    turn.abort();
    turn = new AbortController();
    if (line === "") continue;
    Object.assign(process.env, JSON.parse(line));
    await open(start);
  }
  process.exit(0);
}

async function open(start: (port: number) => RequestListener): Promise<void> {
  const server = createServer();
  const port = await bind(server);
  server.on("request", start(port));
  closing().addEventListener("abort", () => server.close().closeAllConnections());
  announce(port);
}

// The four ways in which the measures of enforcement reach a server.

import { sessionRevoked } from "../servers/issuer.mts";
import { startCheck } from "../servers/start-check.mts";
import { Gateway } from "./gateway.mts";
import type { Settings } from "./gateway.mts";
import { progress } from "./options.mts";
import { Redis } from "./redis.mts";

export interface Setup {
  name: string;
  /** None in the two baselines, where every upstream's name leads to the one server. */
  gateways: Gateway[];
  redis?: Redis;
  urls(upstream?: string): string[];
  /** Of several replicas, the second gets the event. */
  revoke(user: string, login?: string): Promise<unknown>;
}

function guarded(name: string, gateways: Gateway[], redis?: Redis): Setup {
  const receiver = (gateways[1] ?? gateways[0]) as Gateway;
  const urls = (upstream?: string): string[] => gateways.map((gateway) => gateway.url(upstream));
  return { name, gateways, redis, urls, revoke: (user, login) => receiver.push(sessionRevoked(user, login)) };
}

export async function oneNode(settings: Settings): Promise<Setup> {
  return guarded("one node", [await Gateway.start(settings)]);
}

export async function threeReplicas(settings: Settings, { news = true } = {}): Promise<Setup> {
  const redis = await Redis.start({ news });
  return guarded("three replicas", await redis.gateways(3, settings), redis);
}

export async function stop({ gateways }: Setup): Promise<void> {
  await Promise.all(gateways.map((gateway) => gateway.program.stop()));
}

/** Without a `server`, the baselines are left out. */
export async function onEachSetup<T>(settings: Settings, measure: (setup: Setup) => Promise<T>, server?: string): Promise<T[]> {
  const revoked = new Set<string>();
  const baseline = (name: string, url: string): Setup => ({ name, gateways: [], urls: () => [url], revoke: async (user) => revoked.add(user) });
  const baselines = server ? [baseline("no gateway", server), baseline("check at the start", await startCheck(server, revoked))] : [];
  const results = [];
  for (const start of [...baselines.map((setup) => () => setup), () => oneNode(settings), () => threeReplicas(settings)]) {
    const setup = await start();
    progress(setup.name);
    results.push(await measure(setup));
    await stop(setup);
  }
  return results;
}

// Load from wrk, and what it costs the proxy.

import assert from "node:assert/strict";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

import { token } from "../servers/issuer.mts";
import { Client } from "./client.mts";
import { alternate } from "./flow.mts";
import { progress } from "./options.mts";
import { LOAD_CORE, need, run } from "./program.mts";
import type { Program } from "./program.mts";

export const TEXT = "there and back";

export interface Target {
  url: string;
  /** Whose CPU time counts. */
  program?: Program;
  tool?: string;
  token?: string;
  /** A file of callers who take turns, as `call.lua` describes it. */
  people?: string;
  connections?: number;
  /** The size of the result, if it is to be large. */
  bytes?: number;
  /** For a proxy that needs longer runs than the others. */
  seconds?: number;
}

export interface Sample {
  cpuMicroseconds: number;
  perSecond: number;
  medianMicroseconds: number;
}

export async function load(target: Target, seconds: number): Promise<Sample> {
  need("wrk");
  const { url, program, tool = "echo", connections = 32, bytes = 0 } = target;
  // A session of its own, since request ids start again and the last run left some in flight.
  const client = await Client.open(url, target.token ?? token("alice"));
  const cpu = (): number => program?.cpuMicroseconds() ?? NaN;
  const before = cpu();
  const { stdout, stderr } = await run([
    ...[...LOAD_CORE, "wrk", "--threads=1", `--connections=${connections}`, `--duration=${seconds}s`, "--timeout=30s"],
    ...["--script", join(import.meta.dirname, "call.lua"), url, "--", tool, client.token, client.session ?? "", TEXT, `${bytes}`],
    ...(target.people ? [target.people] : []),
  ]);
  // Work that lags behind the answers, such as writing receipts, is part of the cost.
  for (let last = -1, waits = 0; program && last !== cpu() && waits < 20; waits++) {
    last = cpu();
    await sleep(100);
  }
  const [good = 0, bad, elapsed = NaN, medianMicroseconds = NaN] = stdout.trim().split("\n").at(-1)?.split(" ").map(Number) ?? [];
  assert(good > 0 && bad === 0, `${tool} at ${url}: ${good} good answers, ${bad} bad or missing\n${stderr}`);
  return { cpuMicroseconds: (cpu() - before) / good, perSecond: good / elapsed, medianMicroseconds };
}

/** Warms each target up, and then gives each figure of each, round by round. */
export async function compare<Name extends string>(
  targets: Record<Name, Target>,
  rounds: number,
  seconds: number,
): Promise<(name: Name, figure?: keyof Sample) => number[]> {
  progress("warming up");
  for (const target of Object.values<Target>(targets)) await load(target, 1);
  const samples = await alternate(rounds, targets, (target: Target) => load(target, target.seconds ?? seconds));
  return (name, figure = "cpuMicroseconds") => samples[name].map((sample) => sample[figure]);
}

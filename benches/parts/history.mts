// How long an auditor waits for one person's or one resource's history, among ten million receipts.

import assert from "node:assert/strict";
import { readdirSync, statSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";

import { Client } from "../harness/client.mts";
import { repeat, timed, until } from "../harness/flow.mts";
import type { Gateway } from "../harness/gateway.mts";
import { load } from "../harness/load.mts";
import { progress, sized } from "../harness/options.mts";
import { figure, paragraph, spread, table } from "../harness/page.mts";
import { newFolder } from "../harness/program.mts";
import { startFixedServer, startRig } from "../harness/rig.mts";
import { sum } from "../harness/statistics.mts";
import { token } from "../servers/issuer.mts";

const [CALLS, SECONDS, ROUNDS] = [sized(10_000_000, 2000), sized(20, 1), 5];
/** The first people make one call in each turn, and the busy ones the rest. */
const [ORDINARY, BUSY, TURN] = [50, sized(250, 10), sized(10_000, 100)];

/** Each question is about another person or document in each round. */
const QUESTIONS: Record<string, (number: number) => string[]> = {
  "A person's newest 100 calls": (number) => ["search", `--principal=person ${number}`, "--newest", "--limit=100"],
  "All of a person's calls": (number) => ["search", `--principal=person ${number}`],
  "The same, with names and rules": (number) => ["search", `--principal=person ${number}`, "--reveal"],
  "All calls on a document": (number) => ["search", `--resource=document:${number}`],
  "Who touched a document": (number) => ["who", `document:${number}`],
  "A busy person's newest 100 calls": (number) => ["search", `--principal=person ${number + ORDINARY - 5}`, "--newest", "--limit=100"],
  "All of a busy person's calls": (number) => ["search", `--principal=person ${number + ORDINARY - 5}`],
  "Usage by person": () => ["usage", "--by=principal"],
};

export default async function history(): Promise<string> {
  const state = resolve(process.env.RECEIPTS ?? newFolder(), "state");
  const gateway = await startRig(await startFixedServer(), { under: undefined, state });
  const calls = await fill(gateway);
  const files = (end: string): string[] => {
    const folder = join(state, "receipts");
    return readdirSync(folder).flatMap((name) => (name.endsWith(end) ? [join(folder, name)] : []));
  };
  await until("the closed segments are indexed", () => files(".index").length + 1 >= files(".key").length, 600);

  const rows = [];
  for (const [question, words] of Object.entries(QUESTIONS)) {
    progress(question);
    const [times, lines]: [number[], number[]] = [[], []];
    for (let round = 0; round < ROUNDS; round++) {
      const ask = async (): Promise<void> => {
        const { stdout } = await gateway.command("receipts", ...words(1 + rows.length + round));
        lines.push(stdout.split("\n").filter((line) => !/^(TIME|PRINCIPAL|$)/.test(line)).length);
        assert(!/^No/.test(stdout) && lines.at(-1), stdout);
      };
      times.push(await timed(ask));
    }
    rows.push([question, figure(Math.max(...lines)), spread(times, "ms")]);
  }
  const perCall = (end: string): string => figure(sum(files(end).map((file) => statSync(file).size)) / calls);
  const sizes = `A call takes ${perCall(".zst")} bytes in the compressed segments, and ${perCall(".index")} in their indexes.`;
  const about = paragraph(`${figure(ORDINARY + BUSY)} people made ${figure(calls)} calls in turn, each on a document of their own.`, sizes);
  return `${about}\n\n${table(["Command's question", "Rows", "Time"], rows)}`;
}

/** No two calls of an ordinary person share a block, which is the index's worst case. */
async function fill(gateway: Gateway): Promise<number> {
  const open = (number: number): Promise<Client> => Client.open(gateway.url(), token(`person ${number + 1}`));
  const people = join(gateway.folder, "people");
  const lines = (await repeat(ORDINARY + BUSY, 16, open)).map((client, at) => `${client.token} ${client.session} ${at + 1}\n`);
  const turn = Array.from({ length: TURN }, (_, at) => lines[at < ORDINARY ? at : ORDINARY + (at % BUSY)]);
  writeFileSync(people, turn.join(""));
  const { stdout } = await gateway.command("receipts", "usage", "--by=upstream", "--json");
  let calls = sum((JSON.parse(stdout) as { usage: { calls: number }[] }).usage.map((row) => row.calls));
  while (calls < CALLS) {
    calls += SECONDS * (await load({ url: gateway.url(), tool: "report", people }, SECONDS)).perSecond;
    progress(`${figure(calls)} calls`);
  }
  return calls;
}

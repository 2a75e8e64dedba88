// A tenant that floods, in a process of its own. It reads its plan from a file, and prints its counts.

import { readFileSync } from "node:fs";
import { request } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";

export interface Flood {
  /** How many requests it has open at once. */
  lanes: number;
  /** A request's arguments; without any it lists tools. */
  call?: object;
  tool?: string;
  /** Adds an argument of so many bytes, as one text or as tiny values. */
  padding?: { bytes: number; isTiny?: boolean };
  leavesUnread?: boolean;
}

export interface Plan extends Flood {
  url: string;
  tokens: string[];
}

const plan = JSON.parse(readFileSync(process.argv[2] ?? "", "utf8")) as Plan;
const { bytes = 0, isTiny } = plan.padding ?? {};
const padding = Buffer.from(isTiny ? `[${"0,".repeat(bytes / 2)}0]` : `"${"word ".repeat(bytes / 5)}"`);
const counts = { done: 0, refused: 0, failed: 0 };
let lastId = 0;

function parts(): (string | Buffer)[] {
  const start = `{"jsonrpc":"2.0","id":${++lastId},"method":`;
  if (!plan.call) return [`${start}"tools/list"}`];
  // Each call names other resources, so that no lease answers it.
  const given = JSON.stringify(plan.call).replaceAll("#", `${lastId}`);
  return [`${start}"tools/call","params":{"name":"${plan.tool ?? "echo"}","arguments":${given.slice(0, -1)},"padding":`, padding, "}}}"];
}

function ask(token: string): Promise<keyof typeof counts> {
  const body = parts();
  const length = body.reduce((total, part) => total + Buffer.byteLength(part), 0);
  const accept = "application/json, text/event-stream";
  const headers = { accept, authorization: `Bearer ${token}`, "content-type": "application/json", "content-length": length };
  return new Promise((resolve) => {
    const sent = request(plan.url, { method: "POST", headers }, (response) => {
      response.on("error", () => resolve("failed"));
      if (plan.leavesUnread && response.statusCode === 200) return;
      let start = "";
      response.on("data", (chunk: Buffer) => (start ||= chunk.toString("utf8", 0, 300)));
      response.on("end", () => {
        const isRefused = response.statusCode === 429 || start.includes('"verdict":"retry"');
        const outcome = start.includes('"result"') ? "done" : isRefused ? "refused" : "failed";
        if (outcome === "failed") console.error(`first failure ${start}`);
        resolve(outcome);
      });
    });
    sent.on("error", () => resolve("refused"));
    for (const part of body) sent.write(part);
    sent.end();
  });
}

setInterval(() => console.log(`counts ${JSON.stringify(counts)}`), 250);
for (let lane = 0; lane < plan.lanes; lane++) {
  void (async () => {
    for (;;) {
      const outcome = await ask(plan.tokens[lane % plan.tokens.length] ?? "");
      counts[outcome]++;
      if (outcome !== "done") await sleep(1000);
    }
  })();
}

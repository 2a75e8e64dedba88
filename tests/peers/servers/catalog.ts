// What both TypeScript servers offer, so that one test can run against either revision.

import { existsSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";

import { z } from "zod";

import { closing } from "../listen.ts";

type Content = { type: "text"; text: string } | { type: "resource_link"; uri: string; name: string };
export type Answer = { content: Content[] };

export const HOUR_MS = 3_600_000;
export const POLL_INTERVAL_MS = 50;

export function answer(text: string): Answer {
  return { content: [{ type: "text", text }] };
}

interface PlainTool {
  config: { inputSchema: z.ZodObject; annotations?: { readOnlyHint: boolean } };
  run: (args: unknown) => Answer;
}

function plainTool<Shape extends z.ZodRawShape>(
  shape: Shape,
  run: (args: z.output<z.ZodObject<Shape>>) => string,
  annotations?: { readOnlyHint: boolean },
): PlainTool {
  const inputSchema = z.object(shape);
  return { config: { inputSchema, annotations }, run: (args) => answer(run(inputSchema.parse(args))) };
}

/** The tools that need nothing from an SDK. */
export const plainTools: Record<string, PlainTool> = {
  echo: plainTool({ text: z.string() }, ({ text }) => text, { readOnlyHint: true }),
  save: plainTool({ doc: z.string(), text: z.string() }, () => "saved"),
  pay: plainTool({ amount: z.number() }, ({ amount }) => `paid ${amount}`),
  environment: plainTool({}, () => JSON.stringify({ env: process.env, pid: process.pid })),
  big: plainTool({ bytes: z.int().min(0) }, ({ bytes }) => "x".repeat(bytes)),
};

export const holdInput = z.object({ gate: z.string() });
export const reportInput = z.object({ doc: z.string(), gate: z.string().optional(), link: z.string().optional() });

export const question = {
  message: "What is your name?",
  requestedSchema: {
    type: "object" as const,
    properties: { name: { type: "string" as const } },
    required: ["name"],
  },
};

export const documents = ["plan", "payroll"].map((name) => {
  const uri = `doc://${name}`;
  return { name, uri, read: () => ({ contents: [{ uri, mimeType: "text/plain", text: `contents of ${name}` }] }) };
});

export const prompts = ["greeting", "secret_prompt"].map((name) => ({
  name,
  get: () => ({ messages: [{ role: "user" as const, content: { type: "text" as const, text: `text of ${name}` } }] }),
}));

/** Reports progress if asked to, then waits for the gate. */
export async function hold(
  gate: string,
  progressToken: string | number | undefined,
  notify: (notification: ReturnType<typeof progress>) => Promise<void>,
): Promise<Answer> {
  if (progressToken !== undefined) await notify(progress(progressToken));
  await opened(gate);
  return answer("held result");
}

/** Ignores cancellation, as real work often does. */
export async function report({ doc, gate, link }: z.output<typeof reportInput>): Promise<Answer> {
  if (gate !== undefined) await opened(gate);
  const result = answer(`report on ${doc}`);
  if (link !== undefined) result.content.push({ type: "resource_link", uri: link, name: "attachment" });
  return result;
}

/** Runs a task's work. Stores throw when a cancelled or expired task finishes, which must not end the process. */
export function inBackground(work: () => Promise<void>): void {
  work().catch((error: unknown) => console.error(`task ended early: ${String(error)}`));
}

function progress(progressToken: string | number) {
  return { method: "notifications/progress" as const, params: { progressToken, progress: 1, total: 2, message: "holding" } };
}

/** A test opens a gate by creating the file, so that it decides when work ends without sleeping. */
export async function opened(gate: string): Promise<void> {
  const closed = closing();
  while (!existsSync(gate)) {
    await sleep(10);
    closed.throwIfAborted();
  }
}

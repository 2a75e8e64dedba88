// Both transports, with every incoming message recorded before an SDK sees it.

import { appendFileSync } from "node:fs";
import type { IncomingHttpHeaders, IncomingMessage, ServerResponse } from "node:http";
import { createInterface } from "node:readline";
import { PassThrough } from "node:stream";
import type { Readable } from "node:stream";
import { text } from "node:stream/consumers";

import { listen } from "../listen.ts";

export interface Transports {
  stdio(input: Readable): unknown;
  http(request: IncomingMessage, response: ServerResponse, body: unknown): Promise<void>;
}

/** Serves the transport that the command line names. `start` makes a server that remembers nothing. */
export async function serve(start: () => Transports): Promise<void> {
  switch (process.argv[2]) {
    case "stdio":
      await start().stdio(recordedStdin());
      break;
    case "http":
      await listen(() => {
        const [transports, log] = [start(), process.env.RECEIVED];
        return (request, response) => {
          route(transports, log, request, response).catch((error: unknown) => {
            console.error(error);
            response.destroy();
          });
        };
      });
      break;
    default:
      console.error(`usage: ${process.argv[1]} stdio|http`);
      process.exit(2);
  }
}

/** Answers a request that never reaches an SDK. */
export function refuse(response: ServerResponse, status: number, code: number, message: string): void {
  response.writeHead(status, { "content-type": "application/json" });
  response.end(JSON.stringify({ jsonrpc: "2.0", id: null, error: { code, message } }));
}

async function route(transports: Transports, log: string | undefined, request: IncomingMessage, response: ServerResponse): Promise<void> {
  if (request.url?.split("?")[0] !== "/mcp") {
    response.writeHead(404).end();
    return;
  }
  let body: unknown;
  if (request.method === "POST") {
    body = record(log, request.headers, await text(request));
    if (body === undefined) {
      refuse(response, 400, -32700, "Parse error");
      return;
    }
  }
  await transports.http(request, response, body);
}

function recordedStdin(): Readable {
  const input = new PassThrough();
  createInterface({ input: process.stdin })
    .on("line", (line) => {
      record(process.env.RECEIVED, {}, line);
      input.write(`${line}\n`);
    })
    // A task's timers would otherwise keep this process alive long after a failed test.
    .on("close", () => setTimeout(() => process.exit(0), 100));
  return input;
}

/** Appends a message to `log` and returns it parsed, or undefined if it is not JSON. */
function record(log: string | undefined, headers: IncomingHttpHeaders, json: string): unknown {
  let message: unknown;
  try {
    message = JSON.parse(json);
  } catch {
    return undefined;
  }
  if (log) {
    // The text goes in as it came, so that a test can see whether a number was rewritten.
    const oneLine = json.replace(/[\r\n]/g, " ");
    const entry = `{"headers":${JSON.stringify(headers)},"message":${oneLine},"pid":${process.pid}}\n`;
    appendFileSync(log, entry);
  }
  return message;
}

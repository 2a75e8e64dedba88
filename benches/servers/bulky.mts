// A server for a loud tenant. `shape` and `bytes` choose its answer, and `hang` means that it gives none.

import { announce } from "../../tests/peers/listen.ts";
import { corpus } from "../harness/corpus.mts";
import { json, serve } from "../harness/http.mts";
import { SECRET } from "../harness/secret.mts";

interface Message {
  id?: string | number;
  method: string;
  params?: { arguments?: { shape?: string; bytes?: number; hang?: boolean } };
}

const inputSchema = { type: "object", properties: { text: { type: "string" }, docs: { type: "array", items: { type: "string" } } } };
const names = ["echo", "many", ...Array.from({ length: Number(process.argv[2]) - 2 }, (_, number) => `tool_${number}`)];
const description = corpus(200);
const list = Buffer.from(JSON.stringify({ tools: names.map((name) => ({ name, description, inputSchema })) }));
const results = new Map<string, Buffer>();

function result(shape: string, bytes: number): Buffer {
  const make = (): string =>
    shape === "zeros"
      ? `{"content":[],"structuredContent":{"values":[${"0,".repeat(bytes / 2)}0],"key":"${SECRET}"}}`
      : JSON.stringify({ content: [{ type: "text", text: corpus(bytes) + (shape === "secret" ? ` ${SECRET}` : "") }] });
  const made = results.get(shape + bytes) ?? Buffer.from(make());
  results.set(shape + bytes, made);
  return made;
}

const base = await serve((request, body, response) => {
  if (request.method !== "POST") return response.writeHead(405).end();
  // Parsing a large request would take the CPU that is being measured.
  const { id, method, params } = JSON.parse(body.length < 4096 ? body : body.replace(/,"padding":.*/s, "}}}")) as Message;
  const { shape = "text", bytes = 0, hang } = params?.arguments ?? {};
  if (id === undefined) return response.writeHead(202, { "content-length": 0 }).end();
  if (hang) return;
  if (method === "initialize") return json(response, { jsonrpc: "2.0", id, result: { protocolVersion: "2025-11-25", capabilities: {} } });
  const [start, middle] = [`{"jsonrpc":"2.0","id":${JSON.stringify(id)},"result":`, method === "tools/list" ? list : result(shape, bytes)];
  const streams = shape === "event";
  response.setHeader("content-type", streams ? "text/event-stream" : "application/json");
  if (!streams) response.setHeader("content-length", start.length + middle.length + 1);
  response.write(streams ? `data: ${start}` : start);
  response.write(middle);
  response.end(streams ? "}\n\n" : "}");
});
announce(Number(new URL(base).port));

// The least that passes for an MCP server of revision 2025-11-25, so that the proxy is what gets measured.
// Each tool answers with its `text`, after so many `bytes` of the corpus, unless it is told to `hang`.

import { randomUUID } from "node:crypto";

import { announce } from "../../tests/peers/listen.ts";
import { corpus } from "../harness/corpus.mts";
import { json, serve } from "../harness/http.mts";

interface Message {
  id?: string | number;
  method: string;
  params?: { arguments?: { text?: string; bytes?: number; hang?: boolean } };
}

const inputSchema = { type: "object", properties: { text: { type: "string" }, doc: { type: "string" } }, required: ["text"] };
const largeTexts = new Map<number, Buffer>();

function outcome({ method, params }: Message): object {
  switch (method) {
    case "tools/call":
      return { result: { content: [{ type: "text", text: params?.arguments?.text }] } };
    case "tools/list":
      return { result: { tools: ["echo", "fresh", "save", "file"].map((name) => ({ name, inputSchema })) } };
    case "initialize":
      return {
        result: { protocolVersion: "2025-11-25", capabilities: { tools: {} }, serverInfo: { name: "bench", version: "1.0.0" } },
      };
    default:
      return { error: { code: -32601, message: "Method not found" } };
  }
}

function large(id: Message["id"], text: string, bytes: number): Buffer[] {
  const middle = largeTexts.get(bytes) ?? Buffer.from(JSON.stringify(corpus(bytes) + text));
  largeTexts.set(bytes, middle);
  return [Buffer.from(`{"jsonrpc":"2.0","id":${JSON.stringify(id)},"result":{"content":[{"type":"text","text":`), middle, Buffer.from("}]}}")];
}

const base = await serve((request, body, response) => {
  if (request.method !== "POST") return response.writeHead(405).end();
  const message = JSON.parse(body) as Message;
  const { text = "", bytes, hang } = message.params?.arguments ?? {};
  if (message.id === undefined) return response.writeHead(202, { "content-length": 0 }).end();
  if (hang) return;
  if (message.method === "initialize") response.setHeader("mcp-session-id", randomUUID());
  if (!bytes) return json(response, { jsonrpc: "2.0", id: message.id, ...outcome(message) });
  response.setHeader("content-type", "application/json").end(Buffer.concat(large(message.id, text, bytes)));
});
announce(Number(new URL(base).port));

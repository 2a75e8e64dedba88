// A stdio MCP server on the TypeScript SDK whose tool commits before it writes. See docs/guides/fences.md.

import { DatabaseSync } from "node:sqlite";

import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StdioServerTransport } from "@modelcontextprotocol/sdk/server/stdio.js";
import { z } from "zod";

/** Throws unless the gateway allows the write now. */
async function commit(permit: unknown): Promise<number> {
  const answer = await fetch(`${process.env.LEASEGATE_URL}/permits/commit`, {
    method: "POST",
    headers: { authorization: `Bearer ${permit}` },
    body: JSON.stringify({ action: "write" }),
  });
  if (!answer.ok) throw new Error(`the commit was refused: ${await answer.text()}`);
  return z.object({ fencing_number: z.number() }).parse(await answer.json()).fencing_number;
}

const notes = new DatabaseSync("notes.db");
notes.exec("CREATE TABLE IF NOT EXISTS notes (doc PRIMARY KEY, text, number)");
// A write that was granted earlier, and is late, replaces no newer one.
const save = notes.prepare(
  "INSERT INTO notes VALUES (:doc, :text, :number) ON CONFLICT DO UPDATE SET text = :text, number = :number WHERE number < :number",
);

const server = new McpServer({ name: "notes", version: "1.0.0" });
server.registerTool("save", { inputSchema: { doc: z.string(), text: z.string() } }, async ({ doc, text }, extra) => {
  // Over HTTP it is `extra.requestInfo?.headers["leasegate-permit"]`.
  const number = await commit(extra._meta?.["leasegate/permit"]);
  return { content: [{ type: "text", text: save.run({ doc, text, number }).changes ? "saved" : "superseded" }] };
});
await server.connect(new StdioServerTransport());

// An MCP server of revision 2026-07-28 with the tasks extension, on version 2 of the TypeScript SDK.
//
// Usage: stateless.ts stdio|http

import { toNodeHandler } from "@modelcontextprotocol/node";
import { createMcpHandler, inputRequired, McpServer } from "@modelcontextprotocol/server";
import type { ServerContext } from "@modelcontextprotocol/server";
import { InMemoryTaskStore, TasksExtension } from "@modelcontextprotocol/server/ext/tasks";
import type { TaskHandle } from "@modelcontextprotocol/server/ext/tasks";
import { serveStdio, StdioServerTransport } from "@modelcontextprotocol/server/stdio";

import * as catalog from "./catalog.ts";
import * as deeds from "./deeds.ts";
import { serve } from "./serve.ts";

const REQUEST_STATE = "asked-for-name";

// The most generous hint there is, so that tests can see the gateway narrow it.
const cacheHint = { ttlMs: catalog.HOUR_MS, cacheScope: "public" } as const;
const cacheHints = {
  "server/discover": cacheHint,
  "tools/list": cacheHint,
  "prompts/list": cacheHint,
  "resources/list": cacheHint,
  "resources/templates/list": cacheHint,
  "resources/read": cacheHint,
};
const inputRequests = { name: inputRequired.elicit(catalog.question) };

function build(store: InMemoryTaskStore): McpServer {
  const tasks = new TasksExtension(store, { defaultTtlMs: catalog.HOUR_MS, defaultPollIntervalMs: catalog.POLL_INTERVAL_MS });
  const mcp = new McpServer({ name: "stateless", version: "1.0.0" }, { extensions: [tasks], cacheHints });
  for (const [name, { config, run }] of Object.entries(catalog.plainTools)) mcp.registerTool(name, config, run);
  for (const { name, uri, read } of catalog.documents) mcp.registerResource(name, uri, {}, read);
  for (const { name, get } of catalog.prompts) mcp.registerPrompt(name, {}, get);

  async function startTask(context: ServerContext, work: (task: TaskHandle) => Promise<catalog.Answer>) {
    const created = await tasks.create(context);
    const task = store.handle(created.taskId);
    catalog.inBackground(async () => task.complete(await work(task)));
    return created;
  }

  mcp.registerTool("hold", { inputSchema: catalog.holdInput }, ({ gate }, { mcpReq }) =>
    catalog.hold(gate, mcpReq._meta?.progressToken, mcpReq.notify),
  );
  mcp.registerTool("ask", {}, ({ mcpReq }) => {
    const state = mcpReq.requestState();
    // Asking again would hide a proxy that failed to restore the state.
    if (state !== undefined && state !== REQUEST_STATE) throw new Error("requestState came back changed");
    if (state !== undefined && mcpReq.inputResponses?.name !== undefined) return catalog.answer("thanks");
    return inputRequired({ inputRequests, requestState: REQUEST_STATE });
  });
  mcp.registerTool("report", { inputSchema: catalog.reportInput }, (args, context) =>
    startTask(context, async (task) => {
      const result = await catalog.report(args);
      await task.status(`finished ${args.doc}`);
      return result;
    }),
  );
  mcp.registerTool("ask_task", {}, (context) =>
    startTask(context, async (task) => {
      await task.requireInput(inputRequests);
      return catalog.answer("thanks");
    }),
  );
  if (process.env.WORKER === "1") {
    const permitOf = ({ http, mcpReq }: ServerContext) => http?.req?.headers.get("leasegate-permit") ?? mcpReq._meta?.["leasegate/permit"];
    mcp.registerTool("work", { inputSchema: deeds.input }, (args, context) => deeds.work(args, permitOf(context)));
    mcp.registerTool("work_task", { inputSchema: deeds.input }, (args, context) =>
      startTask(context, () => deeds.work(args, permitOf(context))),
    );
  }
  return mcp;
}

await serve(() => {
  const store = new InMemoryTaskStore();
  return {
    stdio: (input) => serveStdio(() => build(store), { transport: new StdioServerTransport(input) }),
    http: toNodeHandler(createMcpHandler(() => build(store))),
  };
});

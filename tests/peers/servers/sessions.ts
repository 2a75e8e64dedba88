// An MCP server of revision 2025-11-25, on version 1 of the TypeScript SDK.
//
// Usage: sessions.ts stdio|http
// JSON=1 answers with plain JSON, not event streams. STATELESS=1 keeps no sessions.

import { randomUUID } from "node:crypto";
import type { IncomingMessage, ServerResponse } from "node:http";

import { InMemoryTaskMessageQueue, InMemoryTaskStore } from "@modelcontextprotocol/sdk/experimental/tasks";
import type { TaskRequestHandlerExtra } from "@modelcontextprotocol/sdk/experimental/tasks";
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StdioServerTransport } from "@modelcontextprotocol/sdk/server/stdio.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import { isInitializeRequest } from "@modelcontextprotocol/sdk/types.js";
import type { CallToolResult } from "@modelcontextprotocol/sdk/types.js";

import { closing } from "../listen.ts";
import * as catalog from "./catalog.ts";
import * as deeds from "./deeds.ts";
import { eventStore } from "./events.ts";
import { refuse, serve } from "./serve.ts";

const enableJsonResponse = process.env.JSON === "1";

interface State {
  taskStore: InMemoryTaskStore;
  taskMessageQueue: InMemoryTaskMessageQueue;
  sessions: Map<string, StreamableHTTPServerTransport>;
}

function build({ taskStore, taskMessageQueue }: State): McpServer {
  const mcp = new McpServer(
    { name: "sessions", version: "1.0.0" },
    { capabilities: { tasks: { list: {}, cancel: {}, requests: { tools: { call: {} } } } }, taskStore, taskMessageQueue },
  );
  for (const [name, { config, run }] of Object.entries(catalog.plainTools)) mcp.registerTool(name, config, run);
  for (const { name, uri, read } of catalog.documents) mcp.registerResource(name, uri, {}, read);
  for (const { name, get } of catalog.prompts) mcp.registerPrompt(name, {}, get);

  mcp.registerTool("hold", { inputSchema: catalog.holdInput }, ({ gate }, extra) =>
    catalog.hold(gate, extra._meta?.progressToken, extra.sendNotification),
  );
  mcp.registerTool("ask", {}, async (extra) => {
    await mcp.server.elicitInput(catalog.question, { relatedRequestId: extra.requestId });
    return catalog.answer("thanks");
  });
  addTaskTools(mcp, taskStore);
  return mcp;
}

function permitOf(extra: Pick<TaskRequestHandlerExtra, "requestInfo" | "_meta">): unknown {
  return extra.requestInfo?.headers["leasegate-permit"] ?? extra._meta?.["leasegate/permit"];
}

function addTaskTools(mcp: McpServer, taskStore: InMemoryTaskStore): void {
  const timing = (ttl: number | null | undefined) => ({ ttl: ttl ?? catalog.HOUR_MS, pollInterval: catalog.POLL_INTERVAL_MS });
  const readers = {
    getTask: (_: unknown, extra: TaskRequestHandlerExtra) => extra.taskStore.getTask(extra.taskId),
    getTaskResult: async (_: unknown, extra: TaskRequestHandlerExtra) =>
      (await extra.taskStore.getTaskResult(extra.taskId)) as CallToolResult,
  };

  mcp.experimental.tasks.registerToolTask(
    "report",
    { inputSchema: catalog.reportInput.shape, execution: { taskSupport: "optional" } },
    {
      ...readers,
      async createTask(args, extra) {
        const task = await extra.taskStore.createTask(timing(extra.taskRequestedTtl));
        catalog.inBackground(async () => {
          const result = await catalog.report(args);
          // The request's view of the store also notifies, which throws once the connection is gone.
          await taskStore.updateTaskStatus(task.taskId, "working", `finished ${args.doc}`);
          await extra.taskStore.storeTaskResult(task.taskId, "completed", result);
        });
        // The store hands out its own record, which the work above may change before it is sent.
        return { task: { ...task } };
      },
    },
  );

  if (process.env.WORKER === "1") {
    mcp.registerTool("work", { inputSchema: deeds.input }, (args, extra) => deeds.work(args, permitOf(extra)));
    mcp.experimental.tasks.registerToolTask(
      "work_task",
      { inputSchema: deeds.input.shape, execution: { taskSupport: "required" } },
      {
        ...readers,
        async createTask(args, extra) {
          const task = { ...(await extra.taskStore.createTask(timing(extra.taskRequestedTtl))) };
          catalog.inBackground(async () =>
            extra.taskStore.storeTaskResult(task.taskId, "completed", await deeds.work(args, permitOf(extra))),
          );
          return { task };
        },
      },
    );
  }

  mcp.experimental.tasks.registerToolTask(
    "ask_task",
    { inputSchema: {}, execution: { taskSupport: "required" } },
    {
      ...readers,
      async createTask(_, extra) {
        const task = { ...(await extra.taskStore.createTask(timing(extra.taskRequestedTtl))) };
        catalog.inBackground(async () => {
          await extra.taskStore.updateTaskStatus(task.taskId, "input_required");
          await mcp.server.elicitInput(catalog.question, { relatedTask: { taskId: task.taskId } });
          await extra.taskStore.storeTaskResult(task.taskId, "completed", catalog.answer("thanks"));
        });
        return { task };
      },
    },
  );
}

async function withSessions(state: State, request: IncomingMessage, response: ServerResponse, body: unknown): Promise<void> {
  const { sessions } = state;
  const id = request.headers["mcp-session-id"];
  if (typeof id === "string") {
    const transport = sessions.get(id);
    if (!transport) return refuse(response, 404, -32001, "Session not found");
    return transport.handleRequest(request, response, body);
  }
  if (!isInitializeRequest(body)) return refuse(response, 400, -32000, "A session id is required");
  const transport: StreamableHTTPServerTransport = new StreamableHTTPServerTransport({
    enableJsonResponse,
    eventStore: eventStore(),
    sessionIdGenerator: randomUUID,
    onsessioninitialized: (opened) => void sessions.set(opened, transport),
    onsessionclosed: (closed) => void sessions.delete(closed),
  });
  await build(state).connect(transport);
  await transport.handleRequest(request, response, body);
}

async function withoutSessions(state: State, request: IncomingMessage, response: ServerResponse, body: unknown): Promise<void> {
  if (request.method !== "POST") return refuse(response, 405, -32000, "Method not allowed");
  const mcp = build(state);
  const transport = new StreamableHTTPServerTransport({ enableJsonResponse });
  response.on("close", () => void mcp.close());
  await mcp.connect(transport);
  await transport.handleRequest(request, response, body);
}

await serve(() => {
  const state: State = { taskStore: new InMemoryTaskStore(), taskMessageQueue: new InMemoryTaskMessageQueue(), sessions: new Map() };
  // The SDK polls the store for as long as a task is in it.
  closing().addEventListener("abort", () => state.taskStore.cleanup());
  return {
    stdio: (input) => build(state).connect(new StdioServerTransport(input)),
    http: (process.env.STATELESS === "1" ? withoutSessions : withSessions).bind(undefined, state),
  };
});

// All that stands around the gateway, in one process so that every time is read from one clock:
// an issuer that also sends signals, a policy engine, and a server whose tasks never finish.

import { generateKeyPairSync, randomUUID, sign } from "node:crypto";
import { EventEmitter } from "node:events";
import { createServer } from "node:http";
import type { ServerResponse } from "node:http";
import { text } from "node:stream/consumers";

import { bind } from "../../tests/peers/listen.ts";

export const AUDIENCE = "https://bench.example";

interface Message {
  id: string;
  method: string;
  params: { name?: string; taskId?: string; arguments?: { doc?: string; text?: string } };
}

const { privateKey, publicKey } = generateKeyPairSync("ec", { namedCurve: "P-256" });

export class World {
  base = "";
  /** Emits the id of each task that the server is told to cancel. A task's id is its `doc`. */
  readonly cancels = new EventEmitter().setMaxListeners(0);
  readonly cancelled: string[] = [];
  /** The users whom the engine denies, and the opaque tokens that are no longer active. */
  readonly denied = new Set<string>();
  readonly inactive = new Set<string>();
  engineIsDown = false;
  /** When each question about a task came to the engine. */
  asked: number[] = [];

  static async start(): Promise<World> {
    const world = new World();
    const server = createServer((request, response) => {
      void text(request).then((body) => world.serve(request.url ?? "", body, response));
    });
    world.base = `http://127.0.0.1:${await bind(server.unref())}`;
    return world;
  }

  token(user: string): string {
    return this.signed("at+jwt", { sub: user, sid: `session of ${user}`, exp: Date.now() / 1000 + 3600 });
  }

  sessionRevoked(user: string): string {
    const session = { format: "opaque", id: `session of ${user}` };
    const sub_id = { format: "complex", user: { format: "iss_sub", iss: this.base, sub: user }, session };
    const events = { "https://schemas.openid.net/secevent/caep/event-type/session-revoked": {} };
    return this.signed("secevent+jwt", { sub_id, events });
  }

  private signed(typ: string, claims: object): string {
    const own = { iss: this.base, aud: AUDIENCE, iat: Math.floor(Date.now() / 1000), jti: randomUUID() };
    const parts = [{ alg: "ES256", typ }, { ...own, ...claims }];
    const input = parts.map((part) => Buffer.from(JSON.stringify(part)).toString("base64url")).join(".");
    return `${input}.${sign("sha256", Buffer.from(input), { key: privateKey, dsaEncoding: "ieee-p1363" }).toString("base64url")}`;
  }

  private serve(path: string, body: string, response: ServerResponse): void {
    const json = (answer: object): void => void response.setHeader("content-type", "application/json").end(JSON.stringify(answer));
    if (path === "/mcp") {
      const message = JSON.parse(body) as Message;
      if (message.method !== "subscriptions/listen") return json({ jsonrpc: "2.0", id: message.id, result: this.result(message) });
      return void response.setHeader("content-type", "text/event-stream").write(": open\n\n");
    }
    if (path === "/engine") {
      if (body.includes('"report"')) this.asked.push(performance.now());
      if (this.engineIsDown) return void response.writeHead(503).end();
      const { subject, evaluations } = JSON.parse(body) as { subject: { id: string }; evaluations?: object[] };
      const answer = { decision: !this.denied.has(subject.id) };
      return json(evaluations ? { evaluations: evaluations.map(() => answer) } : answer);
    }
    if (path === "/introspect") {
      const token = new URLSearchParams(body).get("token") ?? "";
      return json({ active: !this.inactive.has(token), sub: token, aud: AUDIENCE });
    }
    if (path === "/jwks") return json({ keys: [publicKey.export({ format: "jwk" })] });
    if (path === "/.well-known/openid-configuration") return json({ issuer: this.base, jwks_uri: `${this.base}/jwks` });
    response.writeHead(404).end();
  }

  private result({ method, params }: Message): object {
    if (params.name === "save") return { resultType: "complete", content: [{ type: "text", text: "saved" }] };
    if (method === "tasks/cancel") {
      this.cancelled.push(params.taskId ?? "");
      this.cancels.emit(params.taskId ?? "");
      return { resultType: "complete" };
    }
    const createdAt = "2026-01-05T00:00:00Z";
    const task = { taskId: params.taskId ?? params.arguments?.doc, status: "working", createdAt, lastUpdatedAt: createdAt, ttlMs: 86_400_000 };
    return { resultType: method === "tools/call" ? "task" : "complete", ...task };
  }
}

// The servers, gateways and files of one act, in a folder of their own.

import { once } from "node:events";
import { existsSync, mkdirSync, mkdtempSync, readFileSync, rmSync } from "node:fs";
import { createServer } from "node:net";
import type { AddressInfo } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";

import { Gateway } from "./gateway.ts";
import type { Limits } from "./gateway.ts";
import { findProgram, Program } from "./programs.ts";

export const serverCommand = (name: string, transport: string) => [process.execPath, join(import.meta.dirname, `../servers/${name}.ts`), transport];

export class Stage {
  readonly #binary: string;
  readonly #folder = mkdtempSync(join(tmpdir(), "leasegate-console-"));
  readonly #programs: Program[] = [];

  constructor(binary: string) {
    this.#binary = binary;
  }

  get log(): string {
    return this.#programs.map(({ log }) => log).join("\n");
  }

  /** Work that waits for this file runs until a scene makes it. */
  gate(name = "never"): string {
    return join(this.#folder, `${name}.gate`);
  }

  /** Every message that the HTTP servers have received, as lines of JSON. */
  received(): string {
    const path = join(this.#folder, "received");
    return existsSync(path) ? readFileSync(path, "utf8") : "";
  }

  #run(command: string[], ready: RegExp, folder = this.#folder): Program {
    const program = new Program(command, folder, ready);
    this.#programs.push(program);
    return program;
  }

  async server(port = "0"): Promise<{ url: string; port: string; program: Program }> {
    const program = this.#run(["env", `PORT=${port}`, "RECEIVED=received", ...serverCommand("stateless", "http")], /listening (\d+)\n/);
    const [, bound = ""] = await program.ready;
    return { url: `http://127.0.0.1:${bound}/mcp`, port: bound, program };
  }

  /** An identity provider, its table of the config, and a way to get its tokens. */
  async issuer(): Promise<{ config: string; token: (claims: object) => Promise<string> }> {
    const [, port = ""] = await this.#run([process.execPath, join(import.meta.dirname, "../issuer.ts")], /listening (\d+)\n/).ready;
    const [url, resource] = [`http://127.0.0.1:${port}`, "https://mcp.example.com"];
    const token = async (claims: object) => {
      const body = new URLSearchParams({ grant_type: "client_credentials", scope: "mcp", resource, claims: JSON.stringify(claims) });
      const answer = await fetch(`${url}/token`, { method: "POST", headers: { authorization: `Basic ${btoa("agent:secret")}` }, body });
      return ((await answer.json()) as { access_token: string }).access_token;
    };
    return { config: `[[issuers]]\nurl = "${url}"\naudience = "${resource}"\n`, token };
  }

  /** Redis, and the lines of a replica's config. */
  async redis(): Promise<{ config: string; program: Program }> {
    // Redis cannot choose a port itself, and another test may take this one first.
    for (let attempt = 1; ; attempt++) {
      const probe = createServer().listen(0, "127.0.0.1");
      await once(probe, "listening");
      const { port } = probe.address() as AddressInfo;
      await once(probe.close(), "close");
      const program = this.#run([findProgram("REDIS_SERVER", "redis-server"), "--bind", "127.0.0.1", "--port", String(port), "--save", ""], /Ready to accept/);
      try {
        await program.ready;
        return { config: `secret = "${"0123456789abcdef".repeat(4)}"\nstore.redis = "redis://127.0.0.1:${port}"\n`, program };
      } catch (error) {
        if (attempt === 3) throw error;
      }
    }
  }

  /** `config` follows the lines that every gateway has, so it may begin with top-level keys. */
  async gateway(config: string, policy: string, limits?: Limits): Promise<Gateway> {
    const folder = join(this.#folder, `gateway-${this.#programs.length}`);
    mkdirSync(join(folder, "policies"), { recursive: true });
    const gateway = new Gateway(folder);
    gateway.configure(config, limits);
    gateway.setPolicy(policy);
    await gateway.attach(this.#run([this.#binary, "serve", "--config", "leasegate.toml"], Gateway.READY, folder));
    return gateway;
  }

  async remove(): Promise<void> {
    await Promise.all(this.#programs.map((program) => program.kill()));
    rmSync(this.#folder, { recursive: true, force: true, maxRetries: 5 });
  }
}

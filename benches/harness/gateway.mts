// The gateway under measurement.

import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";

import { AUDIENCE, ISSUER } from "../servers/issuer.mts";
import { post, statusOf } from "./http.mts";
import { newFolder, Program, run } from "./program.mts";

export const BINARY = process.env.LEASEGATE ?? "";

export const POLICY = `
permit (principal, action in [Action::"read", Action::"disclose"], resource);
permit (principal in Group::"writers", action == Action::"write", resource);
forbid (principal, action, resource == Resource::"document:payroll");`;

export interface Settings {
  /** The upstreams' tables. */
  upstreams: string;
  /** Top-level keys, dotted. */
  keys?: string;
  /** More keys for the issuer. */
  issuer?: string;
  policy?: string;
  /** The state folder, if it is to outlast the gateway's own. */
  state?: string;
  under?: string[];
}

export class Gateway {
  readonly folder = newFolder();
  program!: Program;
  base = "";
  private adminBase = "";
  private edits = 0;
  private readonly settings: Settings;

  constructor(settings: Settings) {
    this.settings = settings;
    mkdirSync(join(this.folder, "policies"));
    this.editPolicy();
    writeFileSync(
      join(this.folder, "leasegate.toml"),
      `listen = "127.0.0.1:0"
       state_dir = ${JSON.stringify(settings.state ?? "state")}
       admin.listen = "127.0.0.1:0"
       policy.dir = "policies"
       ${settings.keys ?? ""}
       [[issuers]]
       url = "${ISSUER}"
       audience = "${AUDIENCE}"
       ${settings.issuer ?? "signals = true"}
       ${settings.upstreams}`,
    );
  }

  static start(settings: Settings): Promise<Gateway> {
    return new Gateway(settings).serve();
  }

  async serve(): Promise<this> {
    this.program = new Program([BINARY, "serve"], { cwd: this.folder, under: this.settings.under });
    this.adminBase = await this.program.says(/Admin +(http:\S+)\n/);
    this.base = await this.program.says(/MCP +(http:\/\/[^/]+)/);
    await this.program.ready(async () => (await statusOf(`${this.base}/readyz`)) === 200);
    return this;
  }

  url(upstream = "docs"): string {
    return `${this.base}/${upstream}/mcp`;
  }

  /** Ends every lease, and changes no verdict. */
  editPolicy(): void {
    writeFileSync(join(this.folder, "policies/all.cedar"), `// ${this.edits++}\n${this.settings.policy ?? POLICY}`);
  }

  push(event: string): Promise<string> {
    return post(`${this.base}/ssf/events`, { "content-type": "application/secevent+jwt" }, event);
  }

  admin(path: string, body: object = {}): Promise<string> {
    const authorization = `Bearer ${readFileSync(join(this.folder, "state/admin-token"), "utf8").trim()}`;
    return post(`${this.adminBase}/v1/${path}`, { authorization, "content-type": "application/json" }, JSON.stringify(body));
  }

  command(...words: string[]): ReturnType<typeof run> {
    return run([BINARY, ...words], this.folder);
  }
}

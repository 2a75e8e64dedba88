// How long an access review takes, among 10,000 people and 1,000 tools.

import assert from "node:assert/strict";
import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";

import { repeat, timed } from "../harness/flow.mts";
import { Gateway } from "../harness/gateway.mts";
import { progress, sized } from "../harness/options.mts";
import { figure, paragraph, spread, table } from "../harness/page.mts";

const [PEOPLE, TOOLS, GROUPS, UPSTREAMS, ROUNDS] = [sized(10_000, 100), sized(1000, 100), sized(200, 20), 20, sized(3, 1)];

const range = (length: number): number[] => Array.from({ length }, (_, at) => at);

/** Everyone may use every tool, or each tool and each repository is for one group. */
const POLICIES: Record<string, string[]> = {
  "Everyone, everything": ["permit (principal, action, resource);"],
  "A rule for each tool": [
    ...range(TOOLS).map((tool) => `permit (principal in Group::"g${tool % GROUPS}", action, resource == Tool::"t${tool}");`),
    'permit (principal, action, resource in Class::"repo");',
    ...range(GROUPS).map((group) => `forbid (principal, action, resource == Resource::"repo:r${group}") unless { principal in Group::"g${group}" };`),
  ],
};

const QUESTIONS: Record<string, string[]> = {
  "What can this person do?": ["--principal=p7"],
  "Who can write to this repository?": ["--resource=repo:r7", "--action=write"],
  "Who can write to a repository that no rule names?": ["--resource=repo:other", "--action=write"],
  "What would one more `forbid` change?": ["--policy=next", "--fail-on=never"],
};

/** Two tools in three write, and name a repository. */
function upstreams(): string {
  const tool = (at: number): string => `t${at} = { ${at % 3 ? 'resources = [{ class = "repo", at = "/repo" }]' : 'effect = "read"'} }`;
  const tools = (upstream: number): string[] => range(TOOLS).filter((at) => at % UPSTREAMS === upstream).map(tool);
  return range(UPSTREAMS).map((at) => `[upstreams.u${at}]\nurl = "http://127.0.0.1:9/mcp"\n[upstreams.u${at}.tools]\n${tools(at).join("\n")}`).join("\n");
}

export default async function access(): Promise<string> {
  const rows = Object.keys(QUESTIONS).map((question) => [question]);
  for (const [name, rules] of Object.entries(POLICIES)) {
    progress(name);
    const gateway = await Gateway.start({ upstreams: upstreams(), policy: rules.join("\n") });
    const groups = (at: number): string[] => [at, Math.floor(at / GROUPS), at * 7 + 3].map((group) => `g${group % GROUPS}`);
    await repeat(PEOPLE, 16, (at) => gateway.admin("keys", { principal: `p${at}`, groups: [...new Set(groups(at))] }));
    mkdirSync(join(gateway.folder, "next"));
    writeFileSync(join(gateway.folder, "next/all.cedar"), [...rules, 'forbid (principal, action, resource == Resource::"repo:other");'].join("\n"));

    for (const [at, words] of Object.values(QUESTIONS).entries()) {
      const times = [];
      for (let round = 0; round < ROUNDS; round++) {
        // The gateway keeps its analysis of a policy for the next question, so each gets a new policy.
        gateway.editPolicy();
        await gateway.admin("reload");
        const ask = async (): Promise<void> => {
          const { stdout } = await gateway.command("access", ...words);
          assert(/allow|depends/.test(stdout), stdout);
        };
        times.push(await timed(ask));
      }
      rows[at]?.push(spread(times, "ms"));
    }
    await gateway.program.stop();
  }
  const about = `${figure(PEOPLE)} keys are each in up to three of ${figure(GROUPS)} groups.`;
  const tools = `${figure(UPSTREAMS)} upstreams have ${figure(TOOLS)} tools, of which two in three write to a repository.`;
  return `${paragraph(about, tools)}\n\n${table(["Question", ...Object.keys(POLICIES)], rows)}`;
}

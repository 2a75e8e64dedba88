// Uses the console in a browser, as its operators would, against real gateways and MCP servers.
//
// Usage: console.ts BINARY chromium|firefox [--act NAME]... [--screenshots DIR]
// The browser and Redis are $CHROMIUM, $FIREFOX and $REDIS_SERVER, or else are found on PATH.

import assert from "node:assert/strict";
import { resolve } from "node:path";
import { parseArgs } from "node:util";

import { Browser } from "./console/browser.ts";
import { access } from "./console/scenes/access.ts";
import { approvals } from "./console/scenes/approvals.ts";
import { audit } from "./console/scenes/audit.ts";
import { fleet } from "./console/scenes/fleet.ts";
import { keys } from "./console/scenes/keys.ts";
import { onboarding } from "./console/scenes/onboarding.ts";
import { quarantine } from "./console/scenes/quarantine.ts";
import { tour } from "./console/scenes/tour.ts";
import { work } from "./console/scenes/work.ts";
import { Stage } from "./console/stage.ts";
import type { Act } from "./console/steps.ts";

const ACTS: Record<string, Act> = { tour, approvals, quarantine, audit, work, fleet, keys, onboarding, access };

const { positionals: [binary, engine], values } = parseArgs({
  allowPositionals: true,
  options: { act: { type: "string", multiple: true, default: Object.keys(ACTS) }, screenshots: { type: "string" } },
});
if (binary === undefined || (engine !== "chromium" && engine !== "firefox") || !values.act.every((name) => name in ACTS)) {
  console.error(`usage: console.ts BINARY chromium|firefox [--act ${Object.keys(ACTS).join("|")}]... [--screenshots DIR]`);
  process.exit(2);
}

const browser = await Browser.launch(engine, values.screenshots);
try {
  for (const [, act] of Object.entries(ACTS).filter(([name]) => values.act.includes(name))) {
    const stage = new Stage(resolve(binary));
    try {
      for (const [name, play] of Object.entries(await act(stage, browser))) {
        console.log(name);
        browser.expected = undefined;
        await play();
        assert.deepEqual(browser.problems, []);
      }
    } catch (error) {
      process.exitCode = 1;
      console.error(error, "\nThe browser's problems:", browser.problems, "\nIts pages:", await browser.describe(), "\nThe log:", stage.log);
    } finally {
      await browser.reset();
      await stage.remove();
    }
  }
} finally {
  await browser.close();
}

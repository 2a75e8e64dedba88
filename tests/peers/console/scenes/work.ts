// Running work, tasks and the health of their servers.

import assert from "node:assert/strict";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createServer } from "node:http";

import { docs, PERMIT_ALL } from "../gateway.ts";
import { serverCommand } from "../stage.ts";
import { button, dialog, fits, go, link, MARKUP, press, rows, see, tabTo, timed, until, visit } from "../steps.ts";
import type { Act } from "../steps.ts";

const TASKS = 55;

export const work: Act = async (stage, browser) => {
  let server = await stage.server();
  const local = `[upstreams.local]\ncommand = ${JSON.stringify(serverCommand("sessions", "stdio"))}\n`;
  const gateway = await stage.gateway(docs(server.url) + local, PERMIT_ALL);
  const [alice, bob] = [await gateway.agent("alice", "report-bot"), await gateway.agent("bob", "assistant")];
  const page = await browser.signIn(gateway, "dana");
  const docsAre = (status: string, ...texts: (string | RegExp)[]) =>
    rows(page, "docs", ...texts).filter({ has: page.getByText(status, { exact: true }) }).waitFor();

  return {
    async "running calls are listed, and the one that is ended is the one that stops"() {
      const [hers, his] = [alice.call("hold", { gate: stage.gate("calls") }), bob.call("hold", { gate: stage.gate("calls") })];
      await until("both have reached the server", () => stage.received().match(/calls\.gate/g)?.length === 2);
      await bob.openSession("local");
      await go(page, "Running");
      for (const texts of [["hold", "alice"], ["hold", "bob"], ["session", "bob"], ["process", /pid \d+/]]) await rows(page, ...texts).waitFor();
      await fits(browser, page, "running");
      await tabTo(button(rows(page, "hold", "alice"), "End…"));
      await press(page, "Enter");
      await see(dialog(page), "report-bot");
      await page.keyboard.type("it loops");
      await fits(browser, page, "end");
      await press(page, "Tab", "Enter");
      await rows(page, "hold", "alice").waitFor({ state: "detached" });
      writeFileSync(stage.gate("calls"), "");
      assert.doesNotMatch(await hers, /held result/);
      assert.match(await his, /held result/);
      await visit(page, "decisions?show=events&reveal=true");
      await rows(page, "ended by operator", "by dana", "it loops").waitFor();
    },

    async "a session and a process can be ended"() {
      const session = await alice.openSession("local");
      assert.match(await session.ping(), /^HTTP 200/);
      await visit(page, "running?kind=session");
      await button(rows(page, "alice"), "End…").click();
      await button(page, "End the session").click();
      await see(page, "The session has ended.");
      assert.match(await session.ping(), /^HTTP 404/);
      await link(page, "Processes").click();
      const row = rows(page, "pid", "bob");
      const pid = Number(/pid (\d+)/.exec(await row.innerText())?.[1]);
      const exists = () => Promise.resolve().then(() => process.kill(pid, 0)).catch(() => false);
      assert.ok(await exists());
      await button(row, "End…").click();
      await button(page, "End the process").click();
      await until("the process is gone", async () => !(await exists()));
    },

    async "a drain turns new work away, says what is left until that has finished, and can be ended"() {
      const call = alice.call("hold", { gate: stage.gate("drain") });
      await until("it has reached the server", () => stage.received().includes("drain.gate"));
      await go(page, "Upstreams");
      await button(rows(page, "docs"), "Drain…").click();
      await page.keyboard.type(`version 2 ${MARKUP}`);
      await press(page, "Tab", "Enter");
      const progress = page.getByRole("region", { name: "Drain of docs" });
      for (const text of ["docs is draining", "Left: 1 call.", timed("Begun by dana at"), `version 2 ${MARKUP}`]) await see(progress, text);
      await see(page.getByRole("navigation"), "draining");
      assert.doesNotMatch(await bob.call("save", { doc: "during-the-drain", text: "" }), /saved/);
      assert.doesNotMatch(stage.received(), /during-the-drain/);
      await fits(browser, page, "draining");

      const own = await browser.signIn(gateway, "heidi");
      await go(own, "Upstreams");
      await see(own, "docs is draining");
      assert.doesNotMatch(await own.getByRole("main").innerText(), /Resume…|Drain…|dana|version 2/);
      await own.context().close();

      writeFileSync(stage.gate("drain"), "");
      assert.match(await call, /held result/);
      await see(progress, "Nothing is running on it.");
      await button(rows(page, "docs", "drained"), "Resume…").click();
      await button(page, "Resume").click();
      await progress.waitFor({ state: "detached" });
      assert.match(await bob.call("save", { doc: "after-the-drain", text: "" }), /saved/);
      await visit(page, "decisions?show=events&reveal=true");
      await rows(page, "drain started", "by dana", "version 2", "docs").waitFor();
      await rows(page, "drain ended", "by dana", "docs").waitFor();
    },

    async "tasks are listed from the newest, as their server has them, though nobody polls"() {
      const oldest = await bob.report({ doc: "oldest", gate: stage.gate() });
      for (let number = 4; number < TASKS; number++) await bob.report({ doc: `part-${number}` });
      const finished = await alice.report({ doc: "forecast" });
      const asking = await alice.start("ask_task", {});
      const working = await alice.report({ doc: "budget", gate: stage.gate() });
      await go(page, "Tasks");
      await rows(page).first().filter({ hasText: working.slice(-8) }).filter({ hasText: timed("working as of") }).waitFor();
      await rows(page, finished.slice(-8), "completed").waitFor();
      await rows(page, asking.slice(-8), "input required").waitFor();
      await fits(browser, page, "tasks");
      await button(page, "Next").click();
      await rows(page, oldest.slice(-8)).waitFor();
      await see(page, `51 to ${TASKS}`);
    },

    async "a server that is frozen, dead or answers 503 is failing, and the page says since when"() {
      await go(page, "Upstreams");
      await docsAre("ok");
      server.program.freeze();
      await docsAre("failing", timed("since"));
      await fits(browser, page, "upstreams");
      server.program.thaw();
      await docsAre("ok");
      await server.program.kill();
      await docsAre("failing", timed("since"));

      const body = JSON.stringify({ jsonrpc: "2.0", id: 1, error: { code: -32603, message: "overloaded" } });
      const overloaded = createServer((_, response) => response.writeHead(503, { "content-type": "application/json" }).end(body));
      await once(overloaded.listen(Number(server.port), "127.0.0.1").unref(), "listening");
      await alice.call("save", { doc: "notes", text: "" });
      await docsAre("failing", "503");
      overloaded.close().closeAllConnections();
      await once(overloaded, "close");
    },

    async "a task that its server has forgotten is lost"() {
      server = await stage.server(server.port);
      await visit(page, "tasks?search=alice");
      await rows(page, "lost", "report").first().getByRole("link").first().click();
      await see(page, "Its server no longer knows this task.");
    },
  };
};

// What an auditor finds: calls as rows, explanations, changes and usage.

import assert from "node:assert/strict";

import { docs, PERMIT_ALL } from "../gateway.ts";
import { button, close, dialog, fits, go, link, MARKUP, press, rows, see, tabTo, timed, until, visit } from "../steps.ts";
import type { Act } from "../steps.ts";

const POLICY = `${PERMIT_ALL}
forbid (principal, action, resource == Resource::"document:board-minutes");

forbid (principal, action == Action::"write", resource == Resource::"document:board-minutes");
`;
const NEW_RULE = `forbid (principal, action, resource == Resource::"document:forecast")\nunless { principal.name == ${JSON.stringify(MARKUP)} };\n`;

export const audit: Act = async (stage, browser) => {
  const upstream = docs((await stage.server()).url);
  const gateway = await stage.gateway(upstream, POLICY);
  const [alice, bob] = [await gateway.agent("alice", "report-bot"), await gateway.agent("bob", "assistant")];
  const carol = await gateway.agent("carol", "assistant", { tenant: "globex" });
  const page = await browser.signIn(gateway, "frank");
  const receiptOf = (refusal: string) => /"receipt":"([^"]+)"/.exec(refusal)?.[1] ?? assert.fail(refusal);

  return {
    async "a call is one row, with its outcome, duration, facts and approver"() {
      const id = /"id":"([\da-f-]{36})"/.exec(await alice.call("pay", { amount: 499.99 }))?.[1];
      await gateway.api("POST", `approvals/${id}/approve`, { reason: "a damaged parcel" }, "erin");
      assert.match(await alice.call("pay", { amount: 499.99 }), /paid/);
      await bob.call("save", { doc: "notes" });
      await bob.list();
      await page.getByLabel("Show names").check();
      const paid = rows(page, "succeeded", /\d m?s/, "pay", "amount 499.99", "alice", "approved by erin");
      await paid.waitFor();
      await rows(page, "failed", "save", "bob").waitFor();
      await paid.getByRole("button").first().click();
      await see(dialog(page), timed("Approved by erin at"));
      await see(dialog(page), "a damaged parcel");
      await fits(browser, page, "receipt");
      await close(page);
    },

    async "a list is told from a call, and can be left out"() {
      await rows(page, "list of tools", /\d+ items/).waitFor();
      await page.getByLabel("Show", { exact: true }).selectOption("tools");
      await rows(page, "list of tools").waitFor({ state: "detached" });
      await rows(page, "succeeded", "pay").waitFor();
    },

    async "a task's polls are folded under its row, and open by keyboard"() {
      const task = await alice.report({ doc: "payroll" });
      await until("it has finished", async () => /report on payroll/.test(await alice.poll(task)));
      for (let polls = 0; polls < 12; polls++) await alice.poll(task);
      await carol.call("save", { doc: "payroll", text: "" });
      await visit(page, "decisions?reveal=true");
      const call = rows(page, "succeeded", "report", /\d\d polls/);
      await call.waitFor();
      assert.equal(await rows(page, "report", "document:payroll").count(), 1);
      await call.getByRole("button").first().focus();
      await press(page, "Tab", "Enter");
      const polls = page.locator("tr.under").filter({ hasText: "poll" });
      await polls.nth(11).waitFor();
      await fits(browser, page, "folded");
      await polls.first().click();
      await see(dialog(page), task);
      await close(page);
      await call.getByRole("button", { expanded: true }).click();
      assert.equal(await page.locator("tr.under").count(), 0);
      await fits(browser, page, "decisions");
    },

    async "a refusal's message leads to its receipt, which shows every rule that forbade"() {
      const refusal = await bob.call("save", { doc: "board-minutes", text: "" });
      const message = /"(?:message|text)":"([^"]+)"/.exec(refusal)?.[1] ?? assert.fail(refusal);
      await visit(page, "decisions");
      await page.getByLabel("Receipt id").fill(message);
      await press(page, "Enter");
      for (const text of [receiptOf(refusal), "main.cedar:3", "main.cedar:5"]) await see(dialog(page), text);
      await close(page);
    },

    async "an amount with too many decimals is explained by its argument and the limit"() {
      await visit(page, `decisions/${receiptOf(await alice.call("pay", { amount: 499.999999 }))}`);
      await see(dialog(page).locator(".explanation"), /amount.*(four|4) (decimal )?(places|decimals)/);
      await close(page);
    },

    async "a search for a name with a stray space is refused, unless it is meant"() {
      browser.expected = /status of 400/;
      await visit(page, "decisions?tool=pay+");
      await see(page.getByRole("alert"), "exact");
      await page.getByLabel("Exact names").check();
      await see(page, "No receipt matches");
      await visit(page, "decisions?tool=pay");
    },

    async "Day and From narrow each other"() {
      const time = await rows(page, "succeeded", "pay").locator("time").first().getAttribute("datetime");
      const day = new Date(time ?? "").toLocaleDateString("sv", { timeZone: "Europe/Berlin" });
      await visit(page, `decisions?day=${day}&since=2020-03-01T00:00`);
      await rows(page, "succeeded", "pay").waitFor();
      await visit(page, "decisions?day=2099-03-03&since=2020-03-01T00:00");
      await see(page, "No receipt matches");
      await visit(page, `decisions?day=2020-03-03&since=${day}T00:00`);
      await see(page, "These times leave nothing to search");
    },

    async "a change of policy shows its rules, and each task that it stopped shows the denial"() {
      const tasks = [await bob.report({ doc: "forecast", gate: stage.gate() }), await bob.report({ doc: "forecast", gate: stage.gate() })];
      gateway.setPolicy(POLICY + NEW_RULE);
      await visit(page, "decisions?show=events&reveal=true");
      await rows(page, "policy changed", "main.cedar", "1 rule added, 0 removed").last().waitFor();
      await visit(page, "decisions?event=policy_changed");
      await rows(page, "Open it to see what changed").first().click();
      await see(dialog(page).locator("figure.added"), /document:forecast.*<img src=x/s);
      assert.equal(await dialog(page).locator("img").count(), 0);
      await fits(browser, page, "change");
      for (const task of tasks) {
        await visit(page, `tasks/${task}`);
        await see(page, "policy stopped allowing it");
        await rows(page, "deny", "recheck").first().waitFor();
        await see(page.locator(`.lane[data-key="Lease"]`), "ended");
      }
    },

    async "a change of config shows who made it, and each setting before and after"() {
      gateway.configure(upstream.replace(`hold = { effect = "read" }`, `hold = { effect = "write" }`));
      await gateway.api("POST", "reload");
      await visit(page, "decisions?event=config_changed");
      await rows(page, "config changed").first().click();
      await see(dialog(page), timed("by dana at"));
      await dialog(page).getByRole("row").filter({ hasText: /tools\.hold.*read.*write/ }).waitFor();
      await fits(browser, page, "config");
      await close(page);
    },

    async "usage is counted by tool, tenant, agent, upstream and person, and plotted by day"() {
      await go(page, "Usage");
      const figures = async (label: string) => (await rows(page).filter({ has: link(page, label) }).locator("td").allInnerTexts()).slice(1, 6).map(Number);
      await rows(page, "save").waitFor();
      assert.deepEqual(await figures("save"), [3, 0, 2, 0, 1]);
      await page.locator(".plot .day rect.bad").first().waitFor();
      await fits(browser, page, "usage");
      const groups = { Tenant: ["globex", 1], Agent: ["report-bot", 4], Upstream: ["docs", 9], Person: ["bob", 4] } as const;
      for (const [group, [label, calls]] of Object.entries(groups)) {
        await link(page.getByRole("main"), group).click();
        await page.getByRole("heading", { name: `By ${group}` }).waitFor();
        assert.equal((await figures(label))[0], calls, group);
      }
    },

    async "who read a document is a list of people, each once"() {
      await alice.report({ doc: "payroll" });
      await press(page, "/");
      await page.keyboard.type("document:payroll\n");
      await see(page, "2 people had a call on document:payroll allowed");
      assert.deepEqual((await rows(page).getByRole("link").allInnerTexts()).sort(), ["Access", "Access", "alice", "carol"]);
      await fits(browser, page, "readers");
      await tabTo(link(page, "carol"));
      await press(page, "Enter");
      await rows(page, "save", "document:payroll", "carol").waitFor();
      assert.equal(await rows(page, "alice").count(), 0);
    },

    async "operators' looks are listed apart, and push no decision off the page"() {
      await visit(page, "decisions?reveal=true");
      await rows(page, "save", "carol").waitFor();
      const look = (name: string) => gateway.api("GET", `receipts?principal=${name}&limit=1`);
      // More than a page of them, while the feed is live and before it opens.
      await Promise.all(Array.from({ length: 120 }, (_, number) => look(`nobody-${number}`)));
      await bob.call("save", { doc: "after-the-looks", text: "" });
      for (const reload of [false, true]) {
        if (reload) await page.reload();
        await rows(page, "after-the-looks").waitFor();
        await rows(page, "save", "carol").waitFor();
        assert.equal(await rows(page, /searched|revealed/).count(), 0);
      }
      await look("the-last");
      await link(page, "listed apart").click();
      await rows(page, "searched", "principal the-last", "by dana").waitFor();
      assert.equal(await rows(page, /save|key created/).count(), 0);
      await fits(browser, page, "looks");
      await visit(page, "decisions?operator=frank");
      await rows(page, "revealed").first().waitFor();
    },

    async "a tenant's operator sees the usage of their tenant alone, and a viewer no names"() {
      const own = await browser.signIn(gateway, "heidi");
      await visit(own, "usage?by=principal");
      await rows(own, "alice").waitFor();
      assert.doesNotMatch(await own.locator("body").innerText(), /carol|globex|Fleet/);
      await own.context().close();
      const viewer = await browser.signIn(gateway, "grace");
      await visit(viewer, "usage?by=principal");
      await rows(viewer, "save").waitFor();
      assert.doesNotMatch(await viewer.getByRole("main").innerText(), /alice|Person|Who read/);
      assert.equal(await button(viewer, "Show names").count(), 0);
    },
  };
};

// Two replicas on one Redis, and revoking when things go wrong.

import assert from "node:assert/strict";

import { docs, PERMIT_ALL } from "../gateway.ts";
import { button, close, dialog, fits, go, link, press, rows, see, tabTo, timed, until, visit } from "../steps.ts";
import type { Act } from "../steps.ts";

const NOTES = { doc: "notes", text: "" };

export const fleet: Act = async (stage, browser) => {
  const [server, redis] = await Promise.all([stage.server(), stage.redis()]);
  const config = `${redis.config}lease.duration = "2s"\nsinks = [{ name = "archive", url = "file:archive.jsonl" }]\n${docs(server.url)}`;
  const [here, there] = [await stage.gateway(config, PERMIT_ALL), await stage.gateway(config, PERMIT_ALL)];
  const { replica: other } = await there.api<{ replica: string }>("GET", "me");
  await until("the replicas know each other", async () => (await here.api<{ replicas: object[] }>("GET", "replicas")).replicas.length === 2);
  const [alice, bob, rogue] = [await there.agent("alice", "report-bot"), await here.agent("bob", "assistant"), await here.agent("mallory", "rogue-bot")];
  const page = await browser.signIn(here, "dana");

  async function preview(field: string, name: string): Promise<void> {
    await press(page, "r");
    await dialog(page).getByLabel(field, { exact: true }).fill(name);
    await press(page, "Enter");
  }

  return {
    async "a task of another replica has its lease and its checkpoints"() {
      const task = await alice.report({ doc: "payroll", gate: stage.gate() });
      await visit(page, `tasks/${task}`);
      await see(page.locator(".record"), other);
      const lane = (label: string) => page.locator(`.lane[data-key="${label}"]`);
      await lane("Protected read").locator(".mark").first().waitFor();
      await rows(page, "recheck").first().waitFor();
      await see(lane("Lease"), timed("ends"));
    },

    async "a revocation counts the calls of another replica, and is listed with who, when and why"() {
      const call = alice.call("hold", { gate: stage.gate("call") });
      await until("it has reached the server", () => stage.received().includes("call.gate"));
      await go(page, "Running");
      await rows(page, "hold", "alice", other).waitFor();
      await preview("Principal", "alice");
      await see(dialog(page), "1 call will be cancelled");
      await page.getByLabel("Reason").fill("a stolen laptop\nticket 77");
      await fits(browser, page, "revoke");
      await button(page, "Revoke now").click();
      await see(dialog(page), "1 call cancelled");
      assert.doesNotMatch(await call, /held result/);
      await link(page, "See the revocations in force").click();
      const row = rows(page, "principal alice", timed("Revoked by dana at"));
      assert.equal(await row.locator("blockquote").innerText(), "a stolen laptop\nticket 77");
    },

    async "a name with a space at its end is not taken for the name, and is shown for what it is"() {
      browser.expected = /status of 400/;
      await preview("Agent", "rogue-bot ");
      await dialog(page).getByRole("alert").waitFor();
      assert.equal(await dialog(page).getByRole("button", { name: /^Revoke/ }).count(), 0);
      await button(page, "Take the name as typed").click();
      await see(dialog(page), "agent rogue-bot\\u{0020} will be refused");
      await dialog(page).getByLabel("Agent", { exact: true }).fill("rogue-bot");
      await press(page, "Enter");
      await see(dialog(page), "agent rogue-bot will be refused");
      assert.match(await rogue.call("save", NOTES), /saved/);
      await button(page, "Revoke now").click();
      await see(dialog(page), "Revoked.");
      assert.match(await rogue.call("save", NOTES), /^HTTP 401/);
      await close(page);
      await visit(page, "revocations");
      await rows(page, "rogue-bot").waitFor();
      await fits(browser, page, "revocations");
    },

    async "a tenant's operator sees a revocation of their user that names no tenant, and cannot lift it"() {
      await here.agent("carol", "assistant", { tenant: "globex" });
      await here.api("POST", "revocations", { principal: "carol" });
      const own = await browser.signIn(here, "heidi");
      await go(own, "Revocations");
      await rows(own, "principal alice", "Only an admin of all tenants").waitFor();
      assert.doesNotMatch(await own.getByRole("main").innerText(), /carol|stolen|Lift…/);
      await own.context().close();
    },

    async "the keyboard revokes while Redis is frozen, and the page says how old it is"() {
      browser.expected = /status of 503/;
      await go(page, "Tasks");
      await rows(page, "alice").waitFor();
      assert.match(await bob.call("save", NOTES), /saved/);
      redis.program.freeze();
      await see(page.locator(".banners"), timed("This is what was known at"));
      await preview("Principal", "bob");
      await tabTo(dialog(page).getByRole("button", { name: /^Revoke/ }));
      await see(dialog(page), "Incomplete.");
      await press(page, "Enter");
      await see(dialog(page), "In force at this replica, but not confirmed.");
      await fits(browser, page, "frozen");
      redis.program.thaw();
      await page.locator(".banners .notice").waitFor({ state: "detached" });
      await until("a repeat succeeds", async () => {
        await press(page, "Enter");
        return dialog(page).getByText("Revoked.").isVisible();
      });
      assert.match(await bob.call("save", NOTES), /^HTTP 401/);
      assert.equal((await there.api<{ total: number }>("GET", "revocations?search=bob")).total, 1);
      await close(page);
    },

    async "every page of the whole fleet names a replica that has stopped"() {
      browser.expected = /status of 503/;
      const warning = page.locator(".notice").filter({ hasText: `Replica ${other} did not answer` });
      await visit(page, "decisions?reveal=true");
      await rows(page, "document:payroll", "alice").waitFor();
      await warning.waitFor({ state: "detached" });
      await there.program.kill();
      await warning.waitFor();
      await fits(browser, page, "missing");
      for (const name of ["Tasks", "Upstreams", "Running", "Usage"]) {
        await go(page, name);
        await warning.waitFor();
      }
      await preview("Principal", "nobody");
      await dialog(page).locator(warning).waitFor();
      await link(dialog(page), "See why").click();
      await rows(page, other, "unreachable").waitFor();
      await rows(page, "archive").waitFor();
      await fits(browser, page, "fleet");
    },
  };
};

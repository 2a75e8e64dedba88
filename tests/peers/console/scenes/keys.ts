// Keys that change: finding, rotating, updating and revoking them.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";

import { docs } from "../gateway.ts";
import { button, close, dialog, fits, go, hasFocus, link, MARKUP, press, rows, see, tabTo, timed, until, visit } from "../steps.ts";
import type { Act } from "../steps.ts";

const NOTES = { doc: "notes", text: "" };
const POLICY = `permit (principal in Group::"writers", action, resource);
permit (principal in Group::"readers", action in [Action::"read", Action::"disclose"], resource);
`;

export const keys: Act = async (stage, browser) => {
  const gateway = await stage.gateway(docs((await stage.server()).url), POLICY);
  let alice = await gateway.agent("alice", "report-bot", { groups: ["writers"], purpose: "quarterly close" });
  const bob = await gateway.agent("bob", "assistant", { groups: ["writers", "staff"], expires_in: "60d" });
  const carol = await gateway.agent("carol", "assistant", { groups: ["readers"], expires_in: "60d", tenant: "globex" });
  await gateway.agent(`${MARKUP}mallory`, "<b>bot</b>", { groups: [`${MARKUP}\u202E`], expires_in: "60d" });
  const page = await browser.signIn(gateway, "dana");
  let report: string;
  const secret = () => page.getByRole("region", { name: "The key" }).innerText();
  const keyOf = async (principal: string) => (await gateway.keysOf(principal))[0] ?? assert.fail(principal);

  async function open(principal: string, action: string): Promise<void> {
    await visit(page, `keys/${(await keyOf(principal)).id}`);
    await button(page, action).click();
  }

  return {
    async "the list has each key's groups, last use and end, and filters by them"() {
      assert.match(await alice.call("save", NOTES), /saved/);
      await go(page, "Keys");
      const lastUse = (principal: string) => rows(page, principal).locator(`[data-label="Last use"]`);
      await lastUse("alice").locator("time").waitFor();
      assert.equal(await lastUse("bob").innerText(), "never");
      await rows(page, "alice", "report-bot", "quarterly close", "writers", "active", "in 8 h").waitFor();
      await rows(page, `${MARKUP}mallory`, "<b>bot</b>", "\\u{202E}").waitFor();
      assert.equal(await page.locator("main :is(img, b)").count(), 0);
      await fits(browser, page, "keys");

      const lists = (...principals: string[]) => until(`only ${principals.join()}`, async () => (await rows(page).locator("strong").allInnerTexts()).join() === principals.join());
      await page.getByLabel("Ending").selectOption("1d");
      await lists("alice");
      await page.getByLabel("Used").selectOption("30d");
      await see(page, "Nothing matches");
      await visit(page, "keys?group=writers");
      await lists("bob", "alice");
      await link(page, "Clear").click();
      await press(page, "/");
      await page.keyboard.type("GLOB\n");
      await lists("carol");
    },

    async "a rotation keeps the key's work and its old secret for the overlap"() {
      const task = await alice.report({ doc: "forecast", gate: stage.gate("rotation") });
      await visit(page, "keys");
      await tabTo(rows(page, "alice").getByRole("link").first());
      await press(page, "Enter");
      await tabTo(button(page, "Rotate…"));
      await press(page, "Enter");
      await page.getByLabel("Reason").fill("the yearly change");
      await fits(browser, page, "rotate");
      await button(page, "Rotate").click();
      await see(dialog(page), /The old secret works until .*in 60 min/);
      const renewed = gateway.bearing(await secret());
      await fits(browser, page, "rotated");
      assert.match(await alice.call("save", NOTES), /saved/);
      writeFileSync(stage.gate("rotation"), "");
      await until("the new secret gets the task's result", async () => /report on forecast/.test(await renewed.poll(task)));
      alice = renewed;
    },

    async "the secret outlasts Esc, a refresh of the list and Back, until it is copied"() {
      const shown = await secret();
      await press(page, "Escape", "Escape", "Escape");
      await gateway.agent("newcomer", "assistant");
      await see(page, "1 new: update");
      await page.goBack();
      await until("the card has gone", async () => (await page.locator("dialog").count()) === 1);
      await button(page, "Done").click();
      await see(dialog(page).getByRole("alert"), "You have not copied the key.");
      assert.equal(await secret(), shown);
      await button(page, "Copy").click();
      await see(dialog(page), "Copied.");
      await button(page, "Done").click();
      await page.locator("dialog").waitFor({ state: "detached" });
      assert.ok(!(await page.content()).includes(shown));
      await press(page, "/", "Control+v");
      assert.equal(await page.getByLabel("Filter").inputValue(), shown);
    },

    async "the card says that the old secret is still in use, and a rotation without an overlap ends it"() {
      await visit(page, `keys/${(await keyOf("alice")).id}`);
      await see(dialog(page), timed("A client last used it at"));
      await fits(browser, page, "key");
      await button(page, "Rotate…").click();
      await page.getByLabel("The old secret").selectOption("0s");
      await button(page, "Rotate").click();
      await see(dialog(page), "The old secret has ended.");
      assert.match(await alice.call("save", NOTES), /^HTTP 401/);
      assert.match(await gateway.bearing(await secret()).call("save", NOTES), /saved/);
      await button(page, "Done").click();
      await button(page, "Close anyway").click();
      await until("the focus is back", () => hasFocus(button(page, "Rotate…")));
    },

    async "a demotion shows the work that it stopped, and keeps what another operator added meanwhile"() {
      const task = await bob.report({ doc: "budget", gate: stage.gate() });
      const call = bob.call("hold", { gate: stage.gate("call") });
      await until("it has reached the server", () => stage.received().includes("call.gate"));
      await open("bob", "Change…");
      await see(dialog(page), "Running now: 1 task and 1 call.");
      await button(page, "Save").click();
      await see(dialog(page).getByRole("alert"), "Change the groups, the scopes or the end first.");
      await gateway.api("PATCH", `keys/${(await keyOf("bob")).id}`, { add_groups: ["oncall"] });
      await page.getByLabel("writers").uncheck();
      await page.getByLabel("Add groups").fill(` alumni, "CN=Sales, OU=Berlin",`);
      await dialog(page).getByLabel("Scopes").fill("mcp");
      await page.getByLabel("Ends").selectOption("date");
      await page.getByLabel("Last day").fill("2099-06-30");
      await page.getByLabel("Reason").fill("moved to sales");
      await fits(browser, page, "change-key");
      assert.match(await bob.call("save", NOTES), /saved/);
      await button(page, "Save").click();
      await see(dialog(page), "The change is in force.");
      await see(dialog(page), "Stopped so far: 2 of 2.");
      assert.doesNotMatch(await call, /held result/);
      await fits(browser, page, "changed-key");
      assert.doesNotMatch(await bob.call("save", { doc: "after-the-demotion", text: "" }), /saved/);
      assert.doesNotMatch(stage.received(), /after-the-demotion/);
      const { groups, scopes, expires_at } = await keyOf("bob");
      assert.deepEqual([groups.toSorted(), scopes], [["CN=Sales, OU=Berlin", "alumni", "oncall", "staff"], ["mcp"]]);
      assert.ok(Math.abs(Date.parse(expires_at ?? "") - Date.parse("2099-07-01T00:00Z")) <= 1000, expires_at ?? "");
      await dialog(page).getByRole("link", { name: task.slice(-8) }).click();
      await see(page, "Its result is withheld.");
    },

    async "an end in the past is refused with the form kept, and taking the end away stops nothing"() {
      browser.expected = /status of 400/;
      report = await carol.report({ doc: "budget", gate: stage.gate() });
      await open("carol", "Change…");
      await see(dialog(page), "Running now: 1 task.");
      await page.getByLabel("Ends").selectOption("date");
      await page.getByLabel("Last day").fill("2020-03-03");
      await button(page, "Save").click();
      await dialog(page).getByRole("alert").waitFor();
      assert.equal(await page.getByLabel("Last day").inputValue(), "2020-03-03");
      await page.getByLabel("Ends").selectOption("never");
      await button(page, "Save").click();
      await see(dialog(page), "Stopped so far: 0 of 1.");
      assert.equal((await keyOf("carol")).expires_at, null);
    },

    async "revoking a key is previewed, and leaves nothing to do with it"() {
      await open("carol", "Revoke key…");
      await see(dialog(page), "1 task will be cancelled");
      assert.match(await carol.poll(report), /"working"/);
      await fits(browser, page, "revoke-key");
      await button(page, "Revoke the key").click();
      await see(dialog(page), "1 task cancelled");
      assert.match(await carol.poll(report), /^HTTP 401/);
      await button(page, "Done").click();
      await close(page);
      await visit(page, "keys?status=revoked");
      await rows(page, "carol", "revoked").getByRole("link").click();
      await see(dialog(page), "Key id");
      assert.deepEqual(await dialog(page).getByRole("button").allInnerTexts(), ["Close"]);
    },

    async "a key's history says what changed, who changed it and why"() {
      await visit(page, `keys/${(await keyOf("bob")).id}`);
      await link(page, "Its history").click();
      await rows(page, "key created").waitFor();
      await visit(page, "decisions?show=events&reveal=true");
      await rows(page, "key rotated", "Old secret ends", "alice", "by dana", "the yearly change").waitFor();
      const demotion = rows(page, "key updated", /added.*alumni.*removed writers/, "bob", "moved to sales");
      await demotion.waitFor();
      await fits(browser, page, "key-events");
      await demotion.getByRole("button").click();
      await dialog(page).getByRole("row").filter({ hasText: /Groups.*writers.*alumni/ }).waitFor();
      await fits(browser, page, "key-event");
      await link(page, "The key").click();
      await see(dialog(page), "CN=Sales, OU=Berlin");
    },

    async "a secret outlasts the operator's sign-in, and nothing else does"() {
      browser.expected = /status of 401/;
      await button(page, "Rotate…").click();
      await button(page, "Rotate").click();
      const shown = await secret();
      await page.evaluate(() => sessionStorage.setItem("leasegate.credential", "expired"));
      await see(page, "no longer accepted");
      assert.equal(await secret(), shown);
      assert.equal(await page.getByText(/alice|CN=Sales/).count(), 0);
    },
  };
};

// Making keys: one at a time, from a file, and as a tenant's admin.

import assert from "node:assert/strict";

import type { Page } from "playwright-core";

import { docs } from "../gateway.ts";
import { button, dialog, fits, go, hasFocus, MARKUP, press, rows, see, tabTo, until } from "../steps.ts";
import type { Act } from "../steps.ts";

const NOTES = { doc: "notes", text: "" };
const PEOPLE = 25;
const POLICY = `permit (principal in Group::"engineering", action, resource);
permit (principal in Group::"finance", action, resource);
`;

/** As a spreadsheet saves it in much of Europe. */
const sheet = (...lines: string[]) => Buffer.from(`\uFEFF${lines.join("\r\n")}\r\n`);

export const onboarding: Act = async (stage, browser) => {
  const gateway = await stage.gateway(docs((await stage.server()).url), POLICY, { heidi: `key_groups = ["engineering", "support"]` });
  await gateway.agent("carol", "assistant", { tenant: "globex", groups: ["finance"] });
  const page = await browser.signIn(gateway, "dana");
  const secretOn = (own: Page) => own.getByRole("region", { name: "The key" }).innerText();
  const choose = (own: Page, buffer: Buffer) => own.locator("[type=file]").setInputFiles({ name: "people.csv", mimeType: "text/csv", buffer });
  const problem = (own: Page, text: RegExp) => dialog(own).getByRole("row").filter({ hasText: text }).waitFor();
  const keyCount = async () => (await gateway.api<{ keys: object[] }>("GET", "keys")).keys.length;

  async function leave(own: Page): Promise<void> {
    await button(own, "Done").click();
    await button(own, "Close anyway").click();
    await own.locator("dialog").waitFor({ state: "detached" });
  }

  return {
    async "an unknown tenant or group is questioned before the key is made"() {
      await go(page, "Keys");
      await tabTo(button(page, "New key…"));
      await press(page, "Enter");
      await page.keyboard.type("alice ");
      await dialog(page).getByLabel("Tenant").fill("amce");
      await dialog(page).getByLabel("Groups").fill("enginering");
      await press(page, "Enter");
      await see(dialog(page), /amce.*"acme"\?$/);
      await see(dialog(page), /enginering.*engineering/);
      await fits(browser, page, "new-key");
      assert.deepEqual(await gateway.keysOf("alice"), []);

      await dialog(page).getByLabel("Tenant").fill("acme");
      assert.equal(await button(page, "Make it with these names").count(), 0);
      await dialog(page).getByLabel("Groups").fill("engineering");
      await page.getByLabel("Ends").selectOption("30d");
      await button(page, "Make the key").click();
      await see(dialog(page), "in 30 days");
      assert.ok(await hasFocus(button(page, "Copy")));
      await press(page, "Escape", "Escape");
      assert.match(await gateway.bearing(await secretOn(page)).call("save", NOTES), /saved/);
      assert.equal((await gateway.keysOf("alice")).length, 1);
      await fits(browser, page, "made-key");
      await leave(page);
      await rows(page, "alice", "engineering").waitFor();
    },

    async "a name that is meant can be confirmed"() {
      await button(page, "New key…").click();
      await page.keyboard.type("dave");
      await dialog(page).getByLabel("Tenant").fill("initech");
      await press(page, "Enter");
      await button(page, "Make it with these names").click();
      await see(dialog(page), "It identifies dave (initech)");
      await leave(page);
      assert.equal((await gateway.keysOf("dave")).length, 1);
    },

    async "a file's problems are listed by row, and none of its keys is made"() {
      const before = await keyCount();
      await button(page, "Import…").click();
      await choose(page, sheet("Principal;Tenant;Groups;Expires", "erik;acme;engineering;", ";acme;finance;", `fay;acme;finance;"${MARKUP.replaceAll('"', '""')}"`));
      await see(dialog(page), "2 problems, so no key is made.");
      await problem(page, /^3.*principal/i);
      await problem(page, /^4Expires/i);
      assert.equal(await dialog(page).locator("img").count(), 0);
      assert.equal(await dialog(page).getByRole("button", { name: /^Make/ }).count(), 0);
      await fits(browser, page, "import-errors");
      await choose(page, Buffer.alloc(3 * 1024 * 1024, "a"));
      await see(dialog(page).getByRole("alert"), "This file has 3.0 MiB, and 1.0 MiB fit.");
      assert.equal(await keyCount(), before);
    },

    async "a file's other columns, dates and known people are settled in its dry run"() {
      const before = await keyCount();
      const people = Array.from({ length: PEOPLE }, (_, number) => `zoë-${number};acme;${number === 7 ? "finanse" : "engineering"};03/04/2099;Room ${number}`);
      await choose(page, sheet("Principal;Tenant;Groups;Expires;Desk", "alice;acme;engineering;;", ...people));
      await button(page, "Ignore this column").waitFor();
      await fits(browser, page, "import-choices");
      assert.doesNotMatch(await dialog(page).innerText(), /--\w/);
      await button(page, "Ignore this column").click();
      await page.getByLabel("Order of dates").selectOption("dmy");
      await page.getByLabel("Rows whose key exists").selectOption("skip");
      for (const text of [`This file would make ${PEOPLE} keys.`, "Row 2: skipped", /row 10.*finanse|finanse.*row 10/i]) await see(dialog(page), text);
      await problem(page, /zoë-24.*engineering.*2099-04-03/);
      await fits(browser, page, "import");
      assert.equal(await keyCount(), before);
    },

    async "the new keys come as a download, which Esc does not lose, and they work"() {
      const before = await keyCount();
      await button(page, `Make ${PEOPLE} keys with these names`).dblclick();
      await see(dialog(page), `${PEOPLE} keys are made.`);
      await press(page, "Escape", "Escape");
      await fits(browser, page, "imported");
      await button(page, "Download the keys").click();
      await until("the file is saved", () => browser.downloaded().length === 1);
      const [header = [], ...lines] = browser.downloaded().join("").trim().split(/\r?\n/).map((line) => line.split(/[,;]/));
      const agentOf = (name: string) => gateway.bearing(lines.find((line) => line.includes(name))?.[header.indexOf("key")] ?? assert.fail(name));
      assert.equal(lines.length, PEOPLE);
      assert.match(await agentOf("zoë-24").call("save", NOTES), /saved/);
      assert.doesNotMatch(await agentOf("zoë-7").call("save", NOTES), /saved|^HTTP 401/);
      assert.equal(await keyCount(), before + PEOPLE);
      await button(page, "Done").click();
      await page.mouse.move(0, 0);
      await rows(page, "zoë-24").waitFor();
    },

    async "a tenant's admin sees their tenant's keys, and is offered only the groups that they were given"() {
      const own = await browser.signIn(gateway, "heidi");
      const offered = async () => (await dialog(own).locator("fieldset label").allInnerTexts()).map((label) => label.trim());
      await go(own, "Keys");
      await rows(own, "alice").waitFor();
      assert.doesNotMatch(await own.getByRole("main").innerText(), /carol|dave|globex/);
      await button(own, "New key…").click();
      await own.keyboard.type("gus");
      assert.deepEqual(await offered(), ["engineering", "support"]);
      assert.equal(await dialog(own).getByRole("textbox", { name: /groups|scopes/i }).count(), 0);
      assert.ok(!(await dialog(own).getByLabel("Tenant").isEditable()));
      await own.getByLabel("engineering").check();
      await fits(browser, own, "new-key-tenant");
      await button(own, "Make the key").click();
      const gus = gateway.bearing(await secretOn(own));
      assert.match(await gus.call("save", NOTES), /saved/);
      await leave(own);

      await button(own, "Import…").click();
      await choose(own, sheet("principal,groups", "hal,engineering", "ida,finance"));
      await problem(own, /^3.*finance/);
      await press(own, "Escape");
      await own.mouse.move(0, 0);
      await rows(own, "gus").getByRole("link").first().click();
      await button(own, "Change…").click();
      assert.deepEqual(await offered(), ["engineering", "support"]);
      await own.getByLabel("engineering").uncheck();
      await own.getByLabel("support").check();
      await button(own, "Save").click();
      await see(dialog(own), "The change is in force.");
      assert.doesNotMatch(await gus.call("save", NOTES), /saved/);
      assert.deepEqual((await gateway.keysOf("gus")).map(({ groups }) => groups), [["support"]]);
      await button(own, "Done").click();
      await button(own, "Rotate…").waitFor();
      await gateway.api("PATCH", `keys/${(await gateway.keysOf("gus"))[0]?.id}`, { add_groups: ["finance"] });
      await see(dialog(own), "groups or scopes that you were not given");
      assert.equal(await button(own, "Rotate…").count(), 0);
    },
  };
};

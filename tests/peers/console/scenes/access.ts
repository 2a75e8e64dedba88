// Who can do what, and what observe mode would have refused.

import assert from "node:assert/strict";

import { docs } from "../gateway.ts";
import { button, close, dialog, fits, go, link, MARKUP, press, rows, see, tabTo, timed, visit } from "../steps.ts";
import type { Act } from "../steps.ts";

const CROWD = 60;
const PAYROLL = { doc: "payroll", text: "" };
const POLICY = `permit (principal, action in [Action::"read", Action::"disclose"], resource);

permit (principal in Group::"finance", action, resource);

permit (principal in Group::"staff", action == Action::"write", resource == Resource::"document:notes");

permit (principal in Group::"staff", action == Action::"write", resource == Tool::"save");

forbid (principal in Group::"staff", action, resource == Tool::"get_salaries");
`;

export const access: Act = async (stage, browser) => {
  const [{ url }, issuer] = await Promise.all([stage.server(), stage.issuer()]);
  const wiki = `[upstreams.wiki]\nurl = "${url}"\nmode = "observe"\ntools.save = { resources = [{ class = "page", at = "/doc" }] }\n`;
  // It never lists its tools, so its pattern stands for them.
  const ledger = `[upstreams.ledger]\ncommand = [${JSON.stringify(process.execPath)}, "-e", "0"]\ntools."get_*".effect = "read"\n`;
  const gateway = await stage.gateway(docs(url) + ledger + wiki + issuer.config, POLICY);
  const alice = await gateway.agent("alice", "report-bot", { groups: ["finance"], purpose: "quarterly close" });
  const bob = await gateway.agent("bob", "assistant", { groups: ["staff"] });
  const carol = await gateway.agent("carol", "assistant", { groups: ["finance"], tenant: "globex" });
  const mallory = await gateway.agent(`${MARKUP}mallory `, "<b>bot</b>");
  const tom = gateway.bearing(await issuer.token({ sub: "tom", tenant: "acme", groups: ["finance"] }));
  const page = await browser.signIn(gateway, "frank");
  const tool = (name: string, ...texts: (string | RegExp)[]) => rows(page, "docs", ...texts).filter({ has: page.getByText(name, { exact: true }) });
  const people = async (own = page) => [...new Set(await rows(own).locator("a.person").allInnerTexts())].sort();

  return {
    async "what a person can do has each verdict with its rule, and is what their calls get"() {
      await go(page, "Access");
      await press(page, "/");
      await page.keyboard.type("alice\n");
      await tool("pay", "write", "approval").waitFor();
      await tool("Connecting", "allow").waitFor();
      await see(page, /Incomplete\..*no token is on record/);
      await see(page.locator(".credential"), /Key \w{8}.*quarterly close.*groups finance/);
      assert.match(page.url(), /#\/access\?.*principal=alice/);
      await fits(browser, page, "access");
      await tabTo(button(tool("save", "write", "allow"), "main.cedar:3"));
      await press(page, "Enter");
      await see(dialog(page), `permit (principal in Group::"finance"`);
      await fits(browser, page, "access-rule");
      await close(page);
      assert.match(await alice.call("save", PAYROLL), /saved/);

      await visit(page, "access?principal=bob");
      await tool("save", "write", "depends", "on which resource the call names", "main.cedar:5").waitFor();
      await rows(page, "wiki observe", "write", "would deny").first().waitFor();
      await rows(page, "get_*", "except get_salaries", "ledger").waitFor();
      assert.equal(await tool("pay", "write").count(), 0);
      await fits(browser, page, "access-depends");
      assert.match(await bob.call("save", { doc: "notes", text: "" }), /saved/);
      assert.doesNotMatch(await bob.call("save", PAYROLL), /saved/);
    },

    async "who can write a resource includes a token's holder, with when they were last seen"() {
      assert.match(await tom.call("save", PAYROLL), /saved/);
      await link(page, "Who can do this?").click();
      await page.getByLabel("Resource").fill("document:payroll");
      await page.getByLabel("Action").selectOption("write");
      await rows(page, "tom", "Token of http://127.0.0.1", timed("groups finance as last seen at"), "allow", "main.cedar:3").waitFor();
      assert.deepEqual(await people(), ["alice", "carol", "tom"]);
      await fits(browser, page, "access-who");
      await page.reload();
      await page.getByLabel("Resource").fill("document:notes");
      assert.equal(await page.getByLabel("Action").inputValue(), "write");
      await press(page, "Enter");
      await rows(page, "bob", "allow", "main.cedar:5").waitFor();
      await visit(page, "access?tool=pay&upstream=docs&action=write");
      await rows(page, "alice", "pay", "approval").waitFor();
      assert.deepEqual(await people(), ["alice", "carol", "tom"]);
    },

    async "a person's name and a key's row lead to what they can do, even with markup and a stray space"() {
      await mallory.report({ doc: "notes", gate: stage.gate() });
      await go(page, "Tasks");
      await rows(page).getByRole("link", { name: "mallory" }).click();
      await tool("report", "read", "allow").waitFor();
      await see(page.getByRole("heading", { level: 2 }), `${MARKUP}mallory\\u{0020}`);
      assert.equal(await page.locator("main :is(img, b)").count(), 0);
      await go(page, "Keys");
      await link(rows(page, "bob"), "What it can do").click();
      await tool("save", "depends").first().waitFor();
      await page.getByRole("link", { name: /^Key \w{8}$/ }).click();
      await see(dialog(page), "bob");
      await close(page);
    },

    async "an empty answer says why, and a class that does not exist is refused"() {
      browser.expected = /status of 400/;
      const { id } = await gateway.api<{ id: string }>("POST", "revocations", { principal: "carol" });
      await visit(page, "access?principal=carol");
      await see(page, "Nothing found");
      await see(page.locator("main .notice.info"), /revo/);
      await fits(browser, page, "access-none");
      assert.match(await carol.call("save", PAYROLL), /^HTTP 401/);
      await gateway.api("DELETE", `revocations/${id}`);
      await button(page, "Search").click();
      await tool("save", "write", "allow").waitFor();
      await visit(page, "access?resource=documnet:payroll");
      await see(page.getByRole("alert"), "document, page");
      assert.equal(await page.getByText(/Nobody can|Nothing found/).count(), 0);
      await page.getByLabel("Resource").fill("document:payroll");
      await press(page, "Enter");
      await rows(page, "carol", "write").waitFor();
    },

    async "a tenant's operator gets their tenant alone, and a viewer no page and no link"() {
      const own = await browser.signIn(gateway, "heidi");
      await visit(own, "access?resource=document:payroll&action=write");
      await button(rows(own, "alice"), "main.cedar:3").click();
      await see(dialog(own), "Only an auditor of all tenants");
      assert.deepEqual(await people(own), ["alice", "tom"]);
      await own.context().close();
      const viewer = await browser.signIn(gateway, "grace");
      await go(viewer, "Tasks");
      await rows(viewer, "mallory").waitFor();
      assert.equal(await viewer.locator(`a[href*="access"], a[href*="refusals"]`).count(), 0);
      await visit(viewer, "access?principal=alice");
      await see(viewer, "This page is for auditors");
      await viewer.context().close();
    },

    async "would-be refusals are counted by person and tool, and lead to their receipts"() {
      await link(page, "count it by person").click();
      await see(page, "No would-be refusals");
      for (const agent of [bob, bob, bob, mallory, alice]) assert.match(await agent.call("save", PAYROLL, "wiki"), /saved/);
      await button(page, "Search").click();
      await see(page, "4 calls of 2 people");
      await rows(page).first().filter({ hasText: /bob.*save.*on wiki.*3 denied/ }).waitFor();
      await rows(page, `${MARKUP}mallory`, "1 denied").waitFor();
      assert.equal(await rows(page, "alice").count(), 0);
      await fits(browser, page, "refusals");
      await rows(page, "bob").getByRole("button").click();
      await see(dialog(page), "page:payroll");
      await close(page);
    },

    async "a long answer comes in pages, and each question is on record"() {
      for (let number = 0; number < CROWD; number++) await gateway.agent(`clerk-${number}`, "assistant", { groups: ["finance"] });
      await visit(page, "access?resource=document:payroll&action=write");
      await see(page, `1 to 50 of ${CROWD + 3}`);
      const first = await people();
      await button(page, "Next").click();
      await see(page, `51 to ${CROWD + 3} of`);
      assert.equal(new Set([...first, ...(await people())]).size, CROWD + 3);
      await visit(page, "decisions?show=looks&reveal=true");
      await rows(page, "access reviewed", "principal alice", "by frank").first().waitFor();
      await fits(browser, page, "access-events");
    },
  };
};

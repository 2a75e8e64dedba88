// A day at one gateway, with every role.

import assert from "node:assert/strict";

import type { Page } from "playwright-core";

import type { Agent } from "../agent.ts";
import { docs, keyOf, PERMIT_ALL } from "../gateway.ts";
import { button, close, dialog, fits, go, hasFocus, MARKUP, press, rows, see, tabTo, timed, visit } from "../steps.ts";
import type { Act } from "../steps.ts";

// In two parts, so that no scanner takes this file for a leak.
const SECRET = ["AKIA", "QWERTYUIOPASDFGH"].join("");
const PAYROLL = { doc: "payroll" };

const POLICY = `${PERMIT_ALL}
forbid (principal, action, resource == Resource::"document:board-minutes");

@approval
forbid (principal, action, resource == Resource::"document:payroll");
`;

function config(url: string): string {
  return `lease.duration = "5s"
${docs(url)}
[upstreams.wiki]
url = "${url}"
mode = "observe"
tools.report = { effect = "read", resources = [{ class = "document", at = "/doc" }] }

# It ends without a word.
[upstreams.billing]
command = [${JSON.stringify(process.execPath)}, "-e", "0"]
`;
}

export const tour: Act = async (stage, browser) => {
  const { url } = await stage.server();
  const gateway = await stage.gateway(config(url), POLICY);
  let admin: Page, alice: Agent, bob: Agent, task: string;

  return {
    async "a wrong key is refused, and a right one stays in its tab"() {
      admin = await browser.open(gateway);
      browser.expected = /status of 401/;
      await admin.getByLabel("Operator key or token").fill("wrong");
      await button(admin, "Sign in").click();
      await see(admin.getByRole("alert"), "does not accept");
      assert.equal(await admin.evaluate(() => sessionStorage.length), 0);
      await fits(browser, admin, "sign-in");
      await admin.getByLabel("Operator key or token").fill(keyOf("dana"));
      await button(admin, "Sign in").click();
      await see(admin, "dana admin");
      await admin.reload();
      await see(admin, "dana admin");
      assert.deepEqual(await admin.evaluate(() => [localStorage.length, document.cookie]), [0, ""]);
    },

    async "empty pages say what would fill them"() {
      const pages = { Tasks: "No tasks", Running: "Nothing is running", Usage: "No calls", Approvals: "Nothing is waiting", Quarantine: "Nothing is in quarantine", Revocations: "No revocation is in force", Keys: "No keys", Access: "Name a person" };
      for (const [name, text] of Object.entries(pages)) {
        await go(admin, name);
        await see(admin, text);
      }
      await fits(browser, admin, "empty");
    },

    async "decisions arrive live, and can be filtered and explained"() {
      await go(admin, "Decisions");
      await rows(admin, "policy changed").waitFor();
      [alice, bob] = [await gateway.agent("alice", "report-bot", { purpose: "quarterly close" }), await gateway.agent("bob", "assistant", { purpose: "salary review" })];
      task = await alice.report({ doc: "forecast", gate: stage.gate() });
      await alice.call("save", { doc: "notes", text: "draft" });
      await bob.call("report", { doc: "board-minutes" });
      await rows(admin, "succeeded", "save").waitFor();
      await admin.getByLabel("Outcome").selectOption("refused");
      await rows(admin, "succeeded").first().waitFor({ state: "detached" });
      await rows(admin, "refused", "report").click();
      await see(dialog(admin), "main.cedar:3");
      await button(admin, "Show names").click();
      await see(dialog(admin), "document:board-minutes");
      await close(admin);
      await admin.goBack();
      await rows(admin, "succeeded", "save").waitFor();
      assert.equal(await admin.getByLabel("Outcome").inputValue(), "");
    },

    async "observe mode shows in the banner, decisions, tasks and upstreams, beside their health"() {
      await bob.report({ doc: "board-minutes", gate: stage.gate() }, "wiki");
      await bob.call("pay", { amount: 1 }, "billing");
      await see(admin, "Observe mode on wiki");
      await admin.getByRole("link", { name: "See what it would refuse" }).click();
      await rows(admin, "save").waitFor({ state: "detached" });
      await rows(admin, "would deny", "wiki observe").first().waitFor();
      await go(admin, "Tasks");
      await rows(admin, "bob", "wiki observe").waitFor();
      await go(admin, "Upstreams");
      for (const texts of [["wiki", "observe"], ["docs", "ok", "enforce"], ["billing", "failing"]]) await rows(admin, ...texts).waitFor();
    },

    async "an approver approves a request, and sees every digit of another"() {
      assert.doesNotMatch(await bob.call("report", PAYROLL), /taskId/);
      await alice.call("pay", `{"account":9007199254740993}`);
      const page = await browser.signIn(gateway, "erin");
      await go(page, "Approvals");
      await rows(page, "bob").click();
      await see(page.getByRole("region", { name: "Arguments" }), `"doc": "payroll"`);
      await page.getByLabel("Reason").fill("ticket 4411");
      await button(page, "Approve").click();
      await see(dialog(page), "1 use");
      await bob.report(PAYROLL);
      await close(page);

      await rows(page, "alice").click();
      await see(page.getByRole("region", { name: "Arguments" }), "9007199254740993");
      await page.getByLabel("Reason").fill("too much");
      await button(page, "Deny").click();
      await see(dialog(page), timed("Denied by erin at"));
      await close(page);
      assert.equal(await page.getByRole("button", { name: "Revoke" }).count(), 0);
      await page.context().close();
    },

    async "an auditor finds who read payroll on a day, and who approved it"() {
      const page = await browser.signIn(gateway, "frank");
      const time = await rows(page, "approval used").locator("time").getAttribute("datetime");
      const day = new Date(time ?? "").toLocaleDateString("sv", { timeZone: "Europe/Berlin" });
      await page.getByLabel("Resource").fill("document:payroll");
      await page.getByLabel("Day").fill("2020-03-03");
      await page.getByLabel("Show names").check();
      await see(page, "No receipt matches");
      await page.getByLabel("Day").fill(day);
      await button(page, "Search").click();
      await rows(page, "report", "document:payroll", "bob", "approved by erin").first().waitFor();
      assert.equal(await rows(page, "alice").count(), 0);
      await fits(browser, page, "audit");

      // As when a token expires.
      browser.expected = /status of 401/;
      await page.evaluate(() => sessionStorage.setItem("leasegate.credential", "expired"));
      await see(page, "no longer accepted");
      assert.equal(await page.getByText("bob").count(), 0);
      await page.context().close();
    },

    async "markup stays text, and what is invisible or redacted is marked"() {
      const mallory = await gateway.agent(`${MARKUP}mallory`, "<b>bot</b>", { purpose: "pay\u202Efdp.exe" });
      await mallory.call("pay", { amount: 1, to: `${MARKUP}\u200B\u{E0041}`, key: SECRET, memo: `${"lorem ipsum ".repeat(5000)}the last words` });
      await mallory.report({ doc: MARKUP, gate: stage.gate() });
      await go(admin, "Approvals");
      await rows(admin, `${MARKUP}mallory`).getByRole("link").first().click();
      const request = dialog(admin);
      for (const text of [`${MARKUP}mallory`, "<b>bot</b>", "pay\\u{202E}fdp.exe", "\\u{200B}\\u{E0041}", "ipsum the last words", "Secrets are redacted"]) await see(request, text);
      assert.match((await request.locator("mark").allInnerTexts()).sort().join(" "), /^\[redacted:aws-key\]$/);
      await fits(browser, admin, "markup");
      const isInert = async () => {
        assert.equal(await admin.locator(":is(main, dialog) :is(img, b)").count(), 0);
        assert.doesNotMatch(await admin.locator("body").innerText(), new RegExp(`\u202E|\u200B|${SECRET}`));
      };
      await isInert();
      await close(admin);
      await go(admin, "Tasks");
      await rows(admin, `${MARKUP}mallory`).getByRole("link").first().click();
      await see(admin, `document:${MARKUP}`);
      await isInert();
      await button(admin, "Cancel task…").click();
      await see(dialog(admin), `${MARKUP}mallory`);
      await isInert();
      await button(admin, "Cancel the task").click();
      await see(admin, "an operator cancelled it");
      await button(admin, "Who did it?").click();
      await see(dialog(admin), timed("by dana at"));
      await close(admin);
    },

    async "a viewer is offered no action"() {
      await bob.call("echo", { text: MARKUP });
      const page = await browser.signIn(gateway, "grace");
      const offersNothing = async () => {
        const labels = await page.getByRole("button").allInnerTexts();
        assert.deepEqual(labels.filter((label) => /Revoke|Approve|Deny|Cancel|Read|Declassify|Discard|Lift|End|names|New|Import|Rotate|Change|Drain/.test(label)), []);
      };
      assert.equal(await page.getByLabel(/Principal|Resource|Show names/).count(), 0);
      await rows(page, "refused").first().click();
      await see(dialog(page), "Receipt id");
      await offersNothing();
      await close(page);
      await page.keyboard.press("r");
      assert.equal(await dialog(page).count(), 0);
      for (const [name, text] of [["Approvals", "Only an approver can see"], ["Quarantine", "Result id"], ["Keys", "Key id"]] as const) {
        await go(page, name);
        await rows(page).first().click();
        await see(dialog(page), text);
        await offersNothing();
        await close(page);
      }
      await go(page, "Upstreams");
      await rows(page, "docs").waitFor();
      await offersNothing();
      await go(page, "Tasks");
      await rows(page, "alice").waitFor();
      await offersNothing();
      await rows(page, "alice").getByRole("link").click();
      await see(page, "Lease record");
      await offersNothing();
      await button(page, "Sign out").click();
      await button(page, "Sign in").waitFor();
      assert.equal(await page.evaluate(() => sessionStorage.length), 0);
      await page.context().close();
    },

    async "revoking a principal is previewed, and leads to the cancelled task's receipt"() {
      await button(admin.getByRole("complementary"), "Revoke…").click();
      const principal = dialog(admin).getByLabel("Principal");
      await principal.fill("alcie");
      await principal.press("Enter");
      await see(dialog(admin), "check its spelling");
      await principal.fill("alice");
      assert.equal(await button(admin, "Revoke now").count(), 0);
      await button(admin, "Preview").click();
      await see(dialog(admin), "1 task will be cancelled");
      assert.match(await alice.poll(task), /"working"/);
      await button(admin, "Revoke now").click();
      await see(dialog(admin), "1 task cancelled");
      assert.match(await alice.poll(task), /^HTTP 401/);

      await dialog(admin).getByRole("link", { name: task.slice(-8) }).click();
      await see(admin, "its caller was revoked");
      const cancelled = rows(admin, "cancelled", "cause: revoked");
      await cancelled.waitFor();
      const lane = (label: string) => admin.locator(`.lane[data-key="${label}"]`);
      for (const clock of ["TTL", "Credential", "Lease", "Revision"]) await lane(clock).locator(".bar").first().waitFor();
      for (const marked of ["Protected read", "Events"]) await lane(marked).locator(".mark").first().waitFor();
      await fits(browser, admin, "task");
      await cancelled.click();
      await see(dialog(admin), task);
      await button(admin, "Show names").click();
      await see(dialog(admin), "alice");
      await close(admin);
    },

    async "lifting lets the principal back in, and revives nothing"() {
      await go(admin, "Revocations");
      await rows(admin, "principal alice").waitFor();
      await button(admin, "Lift…").click();
      await see(dialog(admin), timed("Revoked by dana at"));
      await button(admin, "Lift").click();
      await see(admin, "Lifted.");
      await admin.mouse.move(0, 0);
      await see(admin, "No revocation is in force");
      assert.match(await alice.poll(task), /^HTTP 200.*"cancelled"/s);
    },

    async "the keyboard alone opens a receipt, filters and revokes"() {
      await press(admin, "1");
      await rows(admin, "lifted").waitFor();
      await press(admin, "j", "j", "k");
      const row = admin.locator(`tr[data-key="${await admin.locator("tr:focus-within").getAttribute("data-key")}"]`);
      await bob.call("save", { doc: "board-minutes", text: "" });
      await rows(admin, "refused", "save").waitFor();
      await press(admin, "Enter");
      await see(dialog(admin), "Receipt id");
      await close(admin);
      assert.ok(await hasFocus(row.getByRole("button").first()));
      await press(admin, "/");
      assert.ok(await hasFocus(admin.getByLabel("Principal")));
      await press(admin, "Escape", "?");
      await see(dialog(admin), "Next, previous row");
      await close(admin);
      await press(admin, "r");
      await admin.keyboard.type("bob\n");
      await tabTo(button(admin, "Revoke now"));
      await press(admin, "Enter");
      await see(dialog(admin), "Revoked.");
      await close(admin);
      assert.match(await bob.call("save", { doc: "notes", text: "" }), /^HTTP 401/);
    },

    async "the theme follows the system, unless one is chosen"() {
      const theme = () => admin.evaluate(() => (Number(/\d+/.exec(getComputedStyle(document.body).backgroundColor)) < 128 ? "dark" : "light"));
      const other = browser.systemTheme === "dark" ? "light" : "dark";
      assert.equal(await theme(), browser.systemTheme);
      await admin.getByLabel("Theme").selectOption(other);
      await visit(admin, `tasks/${task}`);
      await admin.reload();
      await rows(admin, "cause: revoked").waitFor();
      assert.equal(await theme(), other);
    },

    async "the sidebar gives the days of room for receipts, and a banner warns of few"() {
      const daysOn = async (page: Page, pattern: RegExp) => Number(pattern.exec(await page.getByText(pattern).innerText())?.[1]);
      const { receipts_days_left } = await gateway.api<{ receipts_days_left: number }>("GET", "me");
      assert.ok(receipts_days_left >= 14, "the disk is nearly full");
      assert.ok((await daysOn(admin, /Receipts: (?:over )?(\d+) days left/)) >= 14);
      assert.equal(await admin.getByText("Room for receipts").count(), 0);

      const cramped = await stage.gateway(`receipts.max_size = "200 KiB"\n${docs(url)}`, PERMIT_ALL);
      const carol = await cramped.agent("carol", "assistant");
      for (let calls = 0; calls < 20; calls++) await carol.call("save", { doc: `notes-${calls}`, text: "" });
      const page = await browser.signIn(cramped, "grace");
      assert.ok((await daysOn(page, /Room for receipts: (\d+) days? left/)) < 14);
      assert.ok((await daysOn(page, /Receipts: (\d+) days? left/)) < 14);
      await page.context().close();
    },

    async "a gateway that is slow or does not answer is reported, with the age of what is shown"() {
      browser.expected = /net::ERR_/;
      const banners = admin.locator(".banners");
      gateway.program.freeze();
      await see(banners, timed("The gateway is slow to answer. .* known at"));
      gateway.program.thaw();
      await banners.getByText("slow to answer").waitFor({ state: "detached" });
      await gateway.program.kill();
      await see(banners, timed("The gateway is not answering. This is what was known at"));
      await see(admin, "its caller was revoked");
      await fits(browser, admin, "down");
      await button(admin, "Revoke caller…").click();
      await see(dialog(admin).getByRole("alert"), "did not answer");
      await button(admin, "Revoke without a preview").click();
      await see(dialog(admin).getByRole("alert"), "may or may not have taken effect");
    },
  };
};

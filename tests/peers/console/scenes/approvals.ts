// A long queue of approvals.

import assert from "node:assert/strict";

import { docs, PERMIT_ALL } from "../gateway.ts";
import { button, close, dialog, fits, go, hasFocus, isOnScreen, link, onPhone, press, rows, see, tabTo, timed, until, visit } from "../steps.ts";
import type { Act } from "../steps.ts";

const REQUESTS = 56;
const REASON = "ticket 4411\nchecked  with finance";

export const approvals: Act = async (stage, browser) => {
  const { url } = await stage.server();
  const gateway = await stage.gateway(`${docs(url)}[upstreams.shop]\nurl = "${url}"\ntools.pay.approval = true\n`, PERMIT_ALL, { ivan: `upstreams = ["shop"]` });
  const agents = await Promise.all(["alice", "bob", "carol", "dave"].map((name) => gateway.agent(name, "refund-bot")));
  const pay = (number: number) => (agents[number % agents.length] ?? assert.fail()).call("pay", { amount: 1000 + number + 0.5, order: `order-${number}` });
  for (let number = 1; number <= REQUESTS; number++) await pay(number);
  const page = await browser.signIn(gateway, "erin");
  const reason = page.getByLabel("Reason");
  const listed = async (order: string) => {
    type Listed = { approvals: { id: string; status: string; decided_at: string; expires_at: string }[] };
    return (await gateway.api<Listed>("GET", `approvals?search=${order}`)).approvals[0] ?? assert.fail(order);
  };

  return {
    async "a long queue has ids, amounts and times, and pages and filters"() {
      await go(page, "Approvals");
      await see(page, `1 to 50 of ${REQUESTS}`);
      await rows(page, (await listed("order-27")).id.slice(-8), "amount 1027.5", /\d\d:\d\d:\d\d/).waitFor();
      await fits(browser, page, "approvals");
      await button(page, "Next").click();
      await see(page, `51 to ${REQUESTS} of ${REQUESTS}`);
      assert.equal(await rows(page).count(), REQUESTS - 50);
      await button(page, "Previous").click();
      await see(page, "1 to 50");
      await press(page, "/");
      await page.keyboard.type("1053.5\n");
      await see(page, "1 to 1 of 1");
      await rows(page, "order-53").waitFor();
      await link(page, "Clear").click();
    },

    async "the 27th request opens on the screen and next in the order of Tab, and Esc returns to its row"() {
      const row = rows(page, "order-27").getByRole("link");
      const opens = async () => {
        await row.scrollIntoViewIfNeeded();
        await row.focus();
        await press(page, "Enter");
        await see(dialog(page).getByRole("region", { name: "Arguments" }), "order-27");
        assert.ok(await isOnScreen(dialog(page).getByRole("heading", { name: "pay" })));
        assert.ok((await tabTo(reason)) <= 3);
        await close(page);
        assert.ok((await hasFocus(row)) && (await isOnScreen(row)));
      };
      await opens();
      await onPhone(page, opens);
    },

    async "a refresh and going back keep the whole of a half-filled form"() {
      await rows(page, "order-27").click();
      await reason.pressSequentially("ticket 44");
      await page.getByLabel("Valid for").selectOption("5m");
      await page.getByLabel("Uses").selectOption("2");
      await reason.focus();
      await pay(REQUESTS + 1);
      await see(page, `of ${REQUESTS + 1}`);
      assert.ok(await hasFocus(reason));
      await link(dialog(page), "Its receipts").click();
      await rows(page, "approval requested").waitFor();
      await page.goBack();
      const values = await Promise.all([reason, page.getByLabel("Valid for"), page.getByLabel("Uses")].map((field) => field.inputValue()));
      assert.deepEqual(values, ["ticket 44", "5m", "2"]);
      await fits(browser, page, "approval");
    },

    async "a reason that is blank or too long is refused in plain words"() {
      for (const [typed, problem] of [[" \n", "Write a reason first."], ["é".repeat(600), "too long: it takes 1,200 bytes, and 1,024 fit"]] as const) {
        await reason.fill(typed);
        await button(page, "Approve").click();
        await see(dialog(page).getByRole("alert"), problem);
      }
      assert.equal((await listed("order-27")).status, "pending");
    },

    async "an approval by keyboard says who gave it, when and why"() {
      await reason.fill(REASON);
      await tabTo(button(page, "Approve"));
      await press(page, "Enter");
      await see(dialog(page), timed("Approved by erin at"));
      assert.equal(await dialog(page).locator("blockquote").innerText(), REASON);
      await see(dialog(page), "2 uses");
      const { decided_at, expires_at } = await listed("order-27");
      assert.equal(Math.round((Date.parse(expires_at) - Date.parse(decided_at)) / 60_000), 5);
      assert.match(await pay(27), /paid 1027.5/);
      assert.doesNotMatch(await pay(28), /paid/);
      await close(page);
    },

    async "rows stay where they are while the pointer is on them"() {
      await visit(page, "approvals?search=refund-bot");
      const third = page.locator("tbody tr").nth(2);
      await third.hover();
      const before = await third.boundingBox();
      await gateway.api("POST", `approvals/${await rows(page).first().getAttribute("data-key")}/deny`, { reason: "a duplicate" });
      const update = button(page, "1 new, 1 gone: update");
      await update.waitFor();
      assert.deepEqual(await rows(page, `"order-3"`).boundingBox(), before);
      await update.click();
      await until("the rows move up", async () => /order-4/.test(await third.innerText()));
    },

    async "a request that another operator denies meanwhile says so, and keeps what was typed"() {
      await rows(page, "order-30").click();
      await reason.fill("asking finance");
      await gateway.api("POST", `approvals/${(await listed("order-30")).id}/deny`, { reason: "too much" });
      await see(dialog(page), "no longer pending: it is denied");
      await see(dialog(page), timed("Denied by dana at"));
      assert.equal(await reason.inputValue(), "asking finance");
      assert.ok(await button(page, "Approve").isDisabled());
      await visit(page, "approvals?all=true&search=carol");
      await rows(page, "denied", timed("Denied by dana at"), "too much").waitFor();
      await fits(browser, page, "approvals-all");
    },

    async "nobody is offered the approval of their own call"() {
      await (await gateway.agent("erin", "assistant")).call("pay", { amount: 7 });
      await visit(page, "approvals?search=erin");
      await rows(page, "erin").click();
      await see(dialog(page), "You made this call yourself");
      assert.ok(await button(page, "Approve").isDisabled());
      assert.ok(await button(page, "Deny").isEnabled());
    },

    async "whoever made a key is told why they cannot approve its request"() {
      const maker = await browser.signIn(gateway, "dana");
      await visit(maker, "approvals?search=order-31");
      await rows(maker, "You issued its key").getByRole("link").first().click();
      await see(dialog(maker), /You cannot approve it\..*key/);
      assert.ok(await button(maker, "Approve").isDisabled());
      await fits(browser, maker, "approval-own-key");
      await maker.context().close();
      await visit(page, `approvals/${(await listed("order-31")).id}`);
      assert.ok(await button(page, "Approve").isEnabled());
    },

    async "an approver of one upstream decides its requests, and is told so on the others"() {
      const buy = () => (agents[0] ?? assert.fail()).call("pay", { amount: 12 }, "shop");
      await buy();
      const limited = await browser.signIn(gateway, "ivan");
      await link(limited, "Approvals 1").waitFor();
      await visit(limited, "approvals?search=bob");
      await rows(limited, "Not your upstream").first().click();
      await see(dialog(limited), "You cannot decide it");
      assert.doesNotMatch(await dialog(limited).innerText(), /order-|Approve|Deny/);
      await fits(browser, limited, "approval-other-upstream");
      await visit(limited, "approvals?search=shop");
      await rows(limited, "on shop").click();
      await limited.getByLabel("Reason").fill("in the budget");
      await button(limited, "Approve").click();
      await see(dialog(limited), timed("Approved by ivan at"));
      assert.match(await buy(), /paid 12/);
    },
  };
};

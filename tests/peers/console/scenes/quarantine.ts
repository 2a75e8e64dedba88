// Withheld results.

import assert from "node:assert/strict";

import type { Agent } from "../agent.ts";
import { docs, PERMIT_ALL } from "../gateway.ts";
import { button, close, dialog, fits, go, isOnScreen, MARKUP, onPhone, press, rows, see, tabTo, timed, until, visit } from "../steps.ts";
import type { Act } from "../steps.ts";

const POLICY = `${PERMIT_ALL}forbid (principal, action == Action::"disclose", resource == Resource::"document:merger");\n`;

export const quarantine: Act = async (stage, browser) => {
  const { url } = await stage.server();
  const upstream = docs(url);
  const gateway = await stage.gateway(`${upstream}[upstreams.shop]\nurl = "${url}"\n`, POLICY, { ivan: `upstreams = ["shop"]` });
  const [alice, bob] = [await gateway.agent("alice", "report-bot"), await gateway.agent("bob", "assistant")];
  const page = await browser.signIn(gateway, "erin");
  const result = page.getByRole("region", { name: "Result" });

  async function withhold(agent: Agent, text: string): Promise<{ id: string; uri: string }> {
    const [uri, id = ""] = /leasegate:\/\/quarantine\/([\w-]+)/.exec(await agent.call("echo", { text })) ?? assert.fail("nothing was withheld");
    return { id, uri };
  }

  async function withholdTask(agent: Agent): Promise<string> {
    const task = await agent.report({ doc: "merger" });
    await until("the result is withheld", async () => /quarantine/.test(await agent.poll(task)));
    return task;
  }

  async function read(id: string): Promise<void> {
    await visit(page, `quarantine/${id}`);
    await button(page, "Read").click();
    await result.and(page.locator(`[aria-busy="false"]`)).waitFor();
  }

  async function declassify(reason: string): Promise<void> {
    await page.getByLabel("Reason").fill(reason);
    await button(page, "Declassify").click();
    await dialog(page).getByText("declassified", { exact: true }).waitFor();
  }

  const first = await withhold(alice, `third quarter ${MARKUP}`);

  return {
    async "only the result that was read is released, though another arrives meanwhile"() {
      await go(page, "Quarantine");
      await rows(page, first.id.slice(-8), /\d\d:\d\d:\d\d/).click();
      await see(dialog(page), first.id);
      assert.equal(await button(page, "Declassify").count(), 0);
      await button(page, "Read").click();
      await see(result, "third quarter <img src=x");
      assert.equal(await dialog(page).locator("img").count(), 0);
      await page.getByLabel("Reason").fill("already published");
      await fits(browser, page, "withheld");
      await button(page, "Declassify").scrollIntoViewIfNeeded();
      const place = (await button(page, "Declassify").boundingBox()) ?? assert.fail("no button");
      const second = await withhold(alice, "not yet read");
      await see(page, "1 new");
      assert.doesNotMatch(await alice.read(first.uri), /third quarter/);
      await page.mouse.click(place.x + place.width / 2, place.y + place.height / 2);
      await see(dialog(page), timed("Declassified by erin at"));
      assert.match(await alice.read(first.uri), /third quarter/);
      assert.doesNotMatch(await alice.read(second.uri), /not yet read/);
      await close(page);
      await rows(page, timed("Declassified by erin at"), "already published").waitFor();
      await fits(browser, page, "quarantine");
    },

    async "a declassification that a revocation ended says so, and can be given again"() {
      const { id } = await gateway.api<{ id: string }>("POST", "revocations", { principal: "alice" });
      await gateway.api("DELETE", `revocations/${id}`);
      assert.doesNotMatch(await alice.read(first.uri), /third quarter/);
      await read(first.id);
      await see(dialog(page), "A later revocation of its owner ended that.");
      await declassify("she is back");
      assert.match(await alice.read(first.uri), /third quarter/);
    },

    async "a long text is shown whole, with its spaces and line breaks, and never in one piece"() {
      const text = `${"two  spaces,\tand {a: [bracket]} in a line\n".repeat(4000)}${"a word ".repeat(9000)}${"x".repeat(56_000)} the last words`;
      const { id } = await withhold(bob, text);
      // Whatever the machine's speed, work that is done in small steps lets the page answer in between.
      const steps = await page.evaluateHandle(() => {
        const lengths: number[] = [];
        new MutationObserver(() => lengths.push(document.querySelector("pre")?.textContent.length ?? 0)).observe(document.body, { childList: true, subtree: true });
        return lengths;
      });
      await read(id);
      const shown = (await result.textContent()) ?? "";
      assert.ok(shown.includes(JSON.stringify(text).replaceAll("\\n", "\\n\n")), "the text is changed");
      const lengths = await steps.jsonValue();
      assert.ok(lengths.every((length, at) => length - (lengths[at - 1] ?? 0) < 50_000), String(lengths));
      await fits(browser, page, "long");
    },

    async "a text of over a million characters says that there is more, and shows it when asked"() {
      await read((await withhold(await gateway.agent("carol", "assistant"), `${"y".repeat(1_100_000)} the last words`)).id);
      await see(dialog(page), "You are not seeing all of it.");
      const hasEnd = () => result.evaluate((element) => element.textContent.includes("the last words"));
      assert.equal(await hasEnd(), false);
      await button(page, "Show more").click();
      await until("the end is shown", hasEnd);
      assert.equal(await dialog(page).locator(".notice").count(), 0);
    },

    async "a discarded result stays away when its owner polls, and a phone reaches the buttons"() {
      const task = await withholdTask(bob);
      await onPhone(page, async () => {
        await visit(page, "quarantine");
        await rows(page, "report", "bob").click();
        for (const name of ["Read", "Discard…"]) assert.ok(await isOnScreen(button(page, name)), name);
        await tabTo(button(page, "Discard…"));
        await press(page, "Enter");
        await see(dialog(page), timed("withheld at"));
        await page.keyboard.type("not for anyone");
        await press(page, "Tab", "Enter");
        await page.locator("dialog").first().waitFor({ state: "detached" });
      });
      assert.doesNotMatch(await bob.poll(task), /report on merger/);
      await visit(page, "quarantine?search=bob");
      await rows(page, "echo", "bob").waitFor();
      assert.equal(await rows(page).count(), 1);
    },

    async "an approver cannot read their own result"() {
      const { id } = await withhold(await gateway.agent("erin", "assistant"), "her own");
      await visit(page, `quarantine/${id}`);
      await see(dialog(page), "your own result");
      assert.equal(await page.getByRole("button", { name: /^(Read|Declassify)$/ }).count(), 0);
    },

    async "nor can the maker of its key, and an approver of another upstream cannot discard it either"() {
      const { id } = await withhold(alice, "for erin to read");
      const offers = { dana: ["made or rotated", "Discard…"], ivan: ["other upstreams"], erin: ["Your look", "Read", "Discard…"] } as const;
      for (const operator of ["dana", "ivan", "erin"] as const) {
        const [why, ...offered] = offers[operator];
        const own = await browser.signIn(gateway, operator);
        await visit(own, `quarantine/${id}`);
        await see(dialog(own), why);
        assert.deepEqual(await dialog(own).locator("form button").allInnerTexts(), offered);
        await own.context().close();
      }
    },

    async "a result whose task is past its TTL is shown as expired, and cannot be declassified"() {
      const brief = await stage.gateway(`limits.task_ttl = "8s"\n${upstream}`, POLICY);
      const task = await withholdTask(await brief.agent("bob", "assistant"));
      const own = await browser.signIn(brief, "erin");
      await visit(own, "quarantine?status=expired");
      await rows(own, "expired", "report").click();
      await see(dialog(own), task);
      await button(own, "Read").click();
      await see(dialog(own), "report on merger");
      await dialog(own).locator(".notice.warn").waitFor();
      assert.equal(await button(own, "Declassify").count(), 0);
    },
  };
};

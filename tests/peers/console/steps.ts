// What the scenes have in common.

import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

import type { Locator, Page } from "playwright-core";

import { DESKTOP, PATIENCE_MS, PHONE } from "./browser.ts";
import type { Browser } from "./browser.ts";
import type { Stage } from "./stage.ts";

/** An act sets its own stage. Its scenes run in order, and each may build on those before it. */
export type Act = (stage: Stage, browser: Browser) => Promise<Record<string, () => Promise<void>>>;

export const MARKUP = `<img src=x onerror="document.title='ran'">`;
export const CLOCK = String.raw`(\d{4}-\d\d-\d\d )?\d\d:\d\d:\d\d`;

export const see = (within: Page | Locator, text: string | RegExp) => within.getByText(text).first().waitFor();
export const button = (within: Page | Locator, name: string) => within.getByRole("button", { name, exact: true });
export const link = (within: Page | Locator, name: string) => within.getByRole("link", { name, exact: true });
export const dialog = (page: Page) => page.getByRole("dialog").last();
export const hasFocus = (locator: Locator) => locator.evaluate((element) => element === document.activeElement);
export const timed = (before: string) => new RegExp(`${before} ${CLOCK}`);

/** The rows that hold all of the texts, without those that have left their list. */
export function rows(page: Page, ...texts: (string | RegExp)[]): Locator {
  return texts.reduce((found, hasText) => found.filter({ hasText }), page.locator("main tbody tr:not(.gone)"));
}

export async function go(page: Page, name: string): Promise<void> {
  await page.getByRole("navigation").getByRole("link", { name }).click();
  await page.getByRole("heading", { name, exact: true }).waitFor();
}

/** Goes to what follows `#/` in the address, and waits until the console has drawn it. */
export function visit(page: Page, path: string): Promise<void> {
  return page.evaluate((hash) => new Promise<void>((resolve) => {
    addEventListener("hashchange", () => resolve(), { once: true });
    if (location.hash === hash) dispatchEvent(new HashChangeEvent("hashchange"));
    else location.hash = hash;
  }), `#/${path}`);
}

export async function press(page: Page, ...keys: string[]): Promise<void> {
  for (const key of keys) await page.keyboard.press(key);
}

/** Presses Tab until the control has the focus, and returns how often. */
export async function tabTo(control: Locator): Promise<number> {
  await control.waitFor();
  for (let presses = 0; presses < 40; presses++) {
    if (await hasFocus(control)) return presses;
    await press(control.page(), "Tab");
  }
  return assert.fail(`Tab does not reach ${String(control)}`);
}

export async function close(page: Page): Promise<void> {
  await press(page, "Escape");
  await page.locator("dialog").waitFor({ state: "detached" });
}

export async function until(what: string, holds: () => boolean | Promise<boolean>): Promise<void> {
  for (const deadline = Date.now() + PATIENCE_MS; !(await holds()); await sleep(50)) assert.ok(Date.now() < deadline, `never: ${what}`);
}

export function isOnScreen(locator: Locator): Promise<boolean> {
  return locator.evaluate((element) => {
    const { left, right, top, bottom } = element.getBoundingClientRect();
    return left >= 0 && top >= 0 && right <= innerWidth && bottom <= innerHeight && right > left;
  });
}

export async function onPhone(page: Page, play: () => Promise<void>): Promise<void> {
  await page.setViewportSize(PHONE);
  await play();
  await page.setViewportSize(DESKTOP);
}

/** Takes a picture at both widths, and checks that on a phone nothing has to be scrolled sideways. */
export async function fits(browser: Browser, page: Page, name: string): Promise<void> {
  await browser.screenshot(page, name);
  await onPhone(page, async () => {
    await browser.screenshot(page, `${name}-phone`);
    const wide = await page.locator("html, dialog, .table, pre").evaluateAll((all) => all.filter((own) => own.scrollWidth > own.clientWidth).map((own) => own.localName));
    assert.deepEqual(wide, []);
  });
}

// A stock browser, watched for errors and for requests that leave the console's origin.

import { createHash } from "node:crypto";
import { mkdtempSync, readdirSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

import { chromium, firefox } from "playwright-core";
import type { Browser as Launched, Page } from "playwright-core";

import { keyOf } from "./gateway.ts";
import type { Gateway, Operator } from "./gateway.ts";
import { findProgram } from "./programs.ts";

export const PATIENCE_MS = 60_000;
export const DESKTOP = { width: 1280, height: 800 };
export const PHONE = { width: 390, height: 800 };
// For a screenshot in Firefox, Playwright adds the style `body {}`, which the console's policy blocks.
const SCREENSHOT_STYLE = createHash("sha256").update("body {}").digest("base64");

export type Engine = "chromium" | "firefox";

function launch(engine: Engine, downloadsPath: string): Promise<Launched> {
  if (engine === "firefox") {
    // This channel speaks WebDriver BiDi, which needs no patched build. It cannot emulate a theme.
    const executablePath = findProgram("FIREFOX", "firefox", "firefox-esr");
    return firefox.launch({ channel: "moz-firefox", executablePath, downloadsPath, firefoxUserPrefs: { "layout.css.prefers-color-scheme.content-override": 0 } });
  }
  const args = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"];
  return chromium.launch({ executablePath: findProgram("CHROMIUM", "chromium", "chromium-browser", "google-chrome"), downloadsPath, args });
}

export class Browser {
  readonly problems: string[] = [];
  /** The two browsers differ in this, so that every scene is played in both themes. */
  readonly systemTheme: "light" | "dark";
  /** Chromium logs each request that fails. A scene that causes some says here which. */
  expected: RegExp | undefined;
  readonly #launched: Launched;
  readonly #screenshots: string | undefined;
  readonly #downloads: string;

  private constructor(launched: Launched, engine: Engine, screenshots: string | undefined, downloads: string) {
    this.#launched = launched;
    this.#downloads = downloads;
    this.systemTheme = engine === "firefox" ? "dark" : "light";
    this.#screenshots = screenshots;
  }

  static async launch(engine: Engine, screenshots: string | undefined): Promise<Browser> {
    const downloads = mkdtempSync(join(tmpdir(), "leasegate-downloads-"));
    return new Browser(await launch(engine, downloads), engine, screenshots, downloads);
  }

  /** The sign-in page, in a profile of its own. */
  async open({ admin }: Gateway): Promise<Page> {
    // Not UTC, so that a day's filter has to convert.
    const context = await this.#launched.newContext({ viewport: DESKTOP, timezoneId: "Europe/Berlin", locale: "en-GB", colorScheme: this.systemTheme });
    context.setDefaultTimeout(PATIENCE_MS);
    context.on("request", (request) => {
      if (new URL(request.url()).origin !== admin) this.problems.push(`a request for ${request.url()}`);
    });
    // A breach of the content security policy comes as one of these two.
    context.on("weberror", (event) => {
      const { message, stack } = event.error();
      if (!message.includes(SCREENSHOT_STYLE)) this.problems.push(`${message} ${stack}`);
    });
    context.on("console", (message) => {
      const text = `${message.text()} at ${message.location().url}`;
      if (message.type() === "error" && !this.expected?.test(text)) this.problems.push(text);
    });
    const page = await context.newPage();
    await page.goto(admin);
    return page;
  }

  async signIn(gateway: Gateway, operator: Operator): Promise<Page> {
    const page = await this.open(gateway);
    await page.getByLabel("Operator key or token").fill(keyOf(operator));
    await page.keyboard.press("Enter");
    await page.getByRole("heading", { name: "Decisions", exact: true }).waitFor();
    return page;
  }

  async screenshot(page: Page, name: string): Promise<void> {
    if (this.#screenshots) await page.screenshot({ path: join(this.#screenshots, `${name}.png`) });
  }

  /** The text of each file that has been saved. Playwright has no event for what a page saves in Firefox. */
  downloaded(): string[] {
    const whole = readdirSync(this.#downloads).filter((name) => !/\.(part|crdownload)$/.test(name));
    return whole.map((name) => readFileSync(join(this.#downloads, name), "utf8")).filter(Boolean);
  }

  /** The text of every open page, to explain a failure. */
  describe(): Promise<string[]> {
    const pages = this.#launched.contexts().flatMap((context) => context.pages());
    return Promise.all(pages.map((page) => page.locator("body").innerText().then((text) => text.slice(0, 5000), String)));
  }

  /** Closes every page, and forgets its problems. */
  async reset(): Promise<void> {
    for (const context of this.#launched.contexts()) await context.close();
    this.problems.length = 0;
  }

  async close(): Promise<void> {
    await this.#launched.close();
    rmSync(this.#downloads, { recursive: true, force: true });
  }
}

// Chromium, watched for errors and for requests that leave the console's origin.

import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";

import { chromium } from "playwright-core";
import type { Browser as Chromium, Page } from "playwright-core";

import { keyOf } from "./gateway.ts";
import type { Operator } from "./gateway.ts";

const PATIENCE_MS = 60_000;

function findChromium(): string {
  const folders = (process.env.PATH ?? "").split(delimiter);
  const onPath = ["chromium", "chromium-browser", "google-chrome"].flatMap((name) => folders.map((folder) => join(folder, name)));
  const found = process.env.CHROMIUM || onPath.find(existsSync);
  if (!found) throw new Error("Chromium is not on PATH; install it, or set CHROMIUM to the program");
  return found;
}

export class Browser {
  readonly problems: string[] = [];
  /** Chromium logs each request that fails. A scene that causes some says here which. */
  expected: RegExp | undefined;
  readonly #chromium: Chromium;
  readonly #origin: string;
  readonly #screenshots: string | undefined;

  private constructor(launched: Chromium, origin: string, screenshots: string | undefined) {
    this.#chromium = launched;
    this.#origin = origin;
    this.#screenshots = screenshots;
  }

  static async launch(origin: string, screenshots: string | undefined): Promise<Browser> {
    const args = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"];
    return new Browser(await chromium.launch({ executablePath: findChromium(), args }), origin, screenshots);
  }

  /** The sign-in page, in a profile of its own. */
  async open(): Promise<Page> {
    // Not UTC, so that a day's filter has to convert.
    const context = await this.#chromium.newContext({ viewport: { width: 1280, height: 800 }, timezoneId: "Europe/Berlin", locale: "en-GB" });
    context.setDefaultTimeout(PATIENCE_MS);
    context.on("request", (request) => {
      if (new URL(request.url()).origin !== this.#origin) this.problems.push(`a request for ${request.url()}`);
    });
    context.on("weberror", (error) => this.problems.push(String(error.error().stack)));
    // A breach of the content security policy is logged here too.
    context.on("console", (message) => {
      const text = `${message.text()} at ${message.location().url}`;
      if (message.type() === "error" && !this.expected?.test(text)) this.problems.push(text);
    });
    const page = await context.newPage();
    await page.goto(this.#origin);
    return page;
  }

  async signIn(operator: Operator): Promise<Page> {
    const page = await this.open();
    await page.getByLabel("Operator key or token").fill(keyOf(operator));
    await page.keyboard.press("Enter");
    await page.getByRole("heading", { name: "Decisions", exact: true }).waitFor();
    return page;
  }

  async screenshot(page: Page, name: string): Promise<void> {
    if (this.#screenshots) await page.screenshot({ path: join(this.#screenshots, `${name}.png`) });
  }

  /** The text of every open page, to explain a failure. */
  describe(): Promise<string[]> {
    const pages = this.#chromium.contexts().flatMap((context) => context.pages());
    return Promise.all(pages.map((page) => page.locator("body").innerText().catch(String)));
  }

  close(): Promise<void> {
    return this.#chromium.close();
  }
}

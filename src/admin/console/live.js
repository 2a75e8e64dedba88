// Keeps something fresh by asking again, one request at a time.

/** @import { Child } from "./dom.js" */

/**
 * @typedef {object} View A page of the console.
 * @property {() => Promise<void>} load Fetches what it shows. It is called again and again.
 * @property {() => Child} render
 * @property {(id: string) => void} [open] Opens the item that the address names, over the page.
 *
 * @typedef {object} Host What a page may ask of the console around it.
 * @property {() => void} paint Draws it again.
 * @property {() => void} refresh Loads it again now.
 */

const PAUSE_MS = 2000;
// A slow answer lengthens the pause, so that open consoles do not add to a gateway's trouble.
const PAUSE_PER_MS_TAKEN = 4;
const LONGEST_PAUSE_MS = 15_000;
const LATE_MS = 5000;

export class Poll {
  /** @type {unknown} Why the last load failed. */
  error;
  /** @type {number | undefined} When one last succeeded. */
  loadedAt;
  /** Whether a load has taken so long that what is shown may be out of date. */
  isLate = false;
  #load;
  #done;
  #timer = 0;
  #running = false;
  #again = false;
  #stopped = false;

  /**
   * @param {() => Promise<void>} load
   * @param {() => void} done Called after each load, whether or not it failed, and when one is late.
   */
  constructor(load, done) {
    this.#load = load;
    this.#done = done;
  }

  async now() {
    if (this.#stopped) return;
    // A load that is under way may have read the state from before an action.
    this.#again = this.#running;
    if (this.#running) return;
    clearTimeout(this.#timer);
    this.#running = true;
    const began = Date.now();
    this.#timer = setTimeout(() => {
      this.isLate = this.loadedAt !== undefined;
      this.#done();
    }, LATE_MS);
    try {
      await this.#load();
      this.error = undefined;
      this.loadedAt = Date.now();
    } catch (error) {
      this.error = error;
    }
    clearTimeout(this.#timer);
    this.#running = this.isLate = false;
    if (this.#stopped) return;
    const pause = Math.min(LONGEST_PAUSE_MS, Math.max(PAUSE_MS, (Date.now() - began) * PAUSE_PER_MS_TAKEN));
    this.#timer = setTimeout(() => this.#resume(), this.#again ? 0 : pause);
    this.#done();
  }

  /** A hidden tab rests until it is shown again. */
  #resume() {
    if (document.hidden) document.addEventListener("visibilitychange", () => this.now(), { once: true });
    else void this.now();
  }

  stop() {
    this.#stopped = true;
    clearTimeout(this.#timer);
  }
}

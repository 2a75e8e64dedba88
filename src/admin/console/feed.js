// The receipts that match a search, newest first. A page can be short or empty and still have a `next`.

import { get } from "./api.js";
import { Action } from "./dialog.js";
import { h } from "./dom.js";
import { failure } from "./notices.js";
import { button } from "./widgets.js";

/** @import { Coverage, Receipt, ReceiptPage } from "./types.js" */

const PAGE_LENGTH = 100;
const MOST_ROWS = 500;
// A search that finds little stops after this long, and the operator can let it go on.
const SEARCH_MS = 10_000;

/** It grows at both ends. */
export class Feed {
  /** @type {Receipt[] | undefined} */
  rows;
  /** @type {string | null} */
  next = null;
  /** @type {Coverage} A replica that missed any page stays missing, until the search starts over. */
  coverage = {};
  /** When the newest rows were last read. */
  readAt = 0;
  /** The share of the receipts that has been searched. */
  #searched = 0;
  #searching = false;
  /** The size of all receipts when the newest were last read. */
  #bytes = 0;
  /** @type {Set<string>} The newest receipts as last read, with those that are left out. */
  #newest = new Set();
  #query;
  #isWanted;
  #paint;
  #action;

  /**
   * @param {Record<string, string | undefined>} query
   * @param {() => void} paint Shows a long search's progress.
   * @param {(receipt: Receipt) => boolean} [isWanted] What the API has no filter for.
   */
  constructor(query, paint, isWanted = () => true) {
    this.#query = query;
    this.#isWanted = isWanted;
    this.#paint = paint;
    this.#action = new Action(paint);
  }

  /** @param {string | null} after */
  async #page(after) {
    /** @type {ReceiptPage} */
    const page = await get("receipts", { ...this.#query, order: "newest", limit: String(PAGE_LENGTH), after });
    const readAt = Date.now();
    if (!after) this.readAt = readAt;
    const receipts = page.receipts.filter(this.#isWanted).map((receipt) => ({ ...receipt, readAt }));
    return { ...page, receipts, ids: page.receipts.map(({ id }) => id), oldest: page.receipts.at(-1)?.time };
  }

  /** @param {ReceiptPage} page */
  #cover({ replicas }) {
    const missing = [...new Set([...(this.coverage.replicas?.missing ?? []), ...replicas.missing])];
    this.coverage = { replicas: { searched: replicas.searched.filter((name) => !missing.includes(name)), missing } };
  }

  /**
   * @param {Receipt[]} rows
   * @param {ReceiptPage} page
   */
  #append(rows, page) {
    const known = new Set(rows.map(({ id }) => id));
    this.rows = [...rows, ...page.receipts.filter(({ id }) => !known.has(id))];
    this.next = page.next;
    this.#searched = page.progress.done / (page.progress.total || 1);
    this.#cover(page);
    return this.rows.length;
  }

  /** Searches further back. */
  async older() {
    if (this.#searching) return;
    const wanted = (this.rows?.length ?? 0) + PAGE_LENGTH;
    const deadline = Date.now() + SEARCH_MS;
    this.#searching = true;
    try {
      for (;;) {
        const page = await this.#page(this.next);
        if (!this.rows) [this.#bytes, this.#newest] = [page.progress.total, new Set(page.ids)];
        if (this.#append(this.rows ?? [], page) >= wanted || !page.next || Date.now() > deadline) break;
        this.#paint();
      }
    } finally {
      this.#searching = false;
    }
  }

  /**
   * Takes in what is new or has changed. If that would leave a gap or too many rows, it starts over.
   * @param {boolean} keep Rather than start over, change nothing and return false.
   */
  async newer(keep) {
    if (!this.rows) return this.older().then(() => true);
    const page = await this.#page(null);
    if (this.#searching) return true;
    const known = new Set(this.rows.map(({ id }) => id));
    const fresh = page.receipts.filter(({ id }) => !known.has(id)).length;
    // A page with no known row still joins on if it has read all that was written since the last.
    const { done, total } = page.progress;
    const joins = page.ids.some((id) => known.has(id) || this.#newest.has(id)) || (page.ids.length < PAGE_LENGTH && done >= total - this.#bytes);
    const fits = fresh === 0 || this.rows.length < MOST_ROWS;
    const hasReturned = this.coverage.replicas?.missing.some((name) => page.replicas.searched.includes(name));
    if (page.next && joins && fits && !hasReturned) {
      const [listed, { oldest }] = [new Set(page.ids), page];
      this.rows = [...page.receipts, ...this.rows.filter(({ id, time }) => !listed.has(id) && (!oldest || time <= oldest))];
      this.#cover(page);
    } else if (page.next && keep) {
      return false;
    } else {
      this.coverage = {};
      this.#append([], page);
      if (page.next && page.receipts.length < page.ids.length / 2) await this.older();
    }
    [this.#bytes, this.#newest] = [total, new Set(page.ids)];
    return true;
  }

  /**
   * Says how far back the rows reach, and lets the search go further.
   * @param {() => void} [before]
   */
  footer(before) {
    const older = () => this.#action.run(async () => {
      before?.();
      await this.older();
    });
    return [
      failure(this.#action.error),
      this.next && h("p", { class: "more" }, `${Math.floor(this.#searched * 100)}% of the receipts searched.`,
        button(this.#searching ? "Searching…" : "Search further back", older, this.#action.props)),
    ];
  }
}

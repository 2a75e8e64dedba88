// One of the API's lists, a page at a time.

import { get } from "./api.js";
import { h } from "./dom.js";
import { number } from "./format.js";
import { coverage } from "./notices.js";
import { row, table } from "./table.js";
import { button, loading, muted } from "./widgets.js";

/** @import { Child } from "./dom.js" */
/** @import { Host } from "./live.js" */
/** @import { Coverage } from "./types.js" */

/** @typedef {Coverage & { next: string | null, total?: number, sessions_since?: string, uses_since?: string | null }} Envelope */

export const PAGE_LENGTH = 50;
const LONGEST_PAGE = 1000;
// A filter that finds little stops after this long, and the operator can go on to the next page.
const SEARCH_MS = 5000;

/**
 * @param {{ first: number, length: number, total?: number }} shown `first` counts from 0.
 * @param {{ previous: (() => void) | false, next: (() => void) | false }} turn
 * @param {Child} [note]
 */
export function pager({ first, length, total }, { previous, next }, note) {
  const range = length ? `${number(first + 1)} to ${number(first + length)}` : "None on this page";
  /** @type {(label: string, go: (() => void) | false) => Child} */
  const step = (label, go) => button(label, go || (() => {}), { class: "small", "data-key": label, "aria-disabled": !go && "true" });
  return h("div", { class: "pager" },
    h("span", {}, muted(range, total === undefined ? next && ", and more" : ` of ${number(total)}`), note),
    (previous || next) && h("span", { class: "actions" }, step("Previous", previous), step("Next", next)));
}

/** Pages through rows that are all loaded. */
export class Pages {
  #first = 0;
  #paint;

  /** @param {() => void} paint */
  constructor(paint) {
    this.#paint = paint;
  }

  /**
   * @template T
   * @param {T[]} rows
   * @param {(page: T[], first: number) => Child} draw
   * @param {number} [total] If there are more than those that are loaded.
   */
  render(rows, draw, total = rows.length) {
    const first = this.#first;
    const page = rows.slice(first, first + PAGE_LENGTH);
    /** @param {number} to */
    const turn = (to) => to >= 0 && to < rows.length && (() => {
      this.#first = to;
      this.#paint();
    });
    return [pager({ first, length: page.length, total }, { previous: turn(first - PAGE_LENGTH), next: turn(first + PAGE_LENGTH) }), draw(page, first)];
  }
}

/** @template {{ id: string } | { task: string }} T */
export class List {
  /** @type {T[] | undefined} */
  items;
  /** @type {Envelope} */
  answer = { next: null };
  /** @type {T[]} The rows as they are drawn, which lag behind `items` while the operator aims at one. */
  #drawn = [];
  /** @type {{ after: string | null, first: number }[]} Where each page up to this one begins. */
  #trail = [{ after: null, first: 0 }];
  #name;
  #query;
  #host;

  /**
   * @param {string} name Its path, which is also the member that holds the items.
   * @param {Record<string, string | undefined>} query
   * @param {Host} host
   */
  constructor(name, query, host) {
    this.#name = name;
    this.#query = query;
    this.#host = host;
  }

  async load() {
    const start = this.#trail.at(-1);
    const deadline = Date.now() + SEARCH_MS;
    /** @type {T[]} */
    const items = [];
    /** @type {Envelope} */
    let answer = { next: start?.after ?? null };
    // A page can be short or empty before the end, so each further request looks through more.
    for (let limit = PAGE_LENGTH; ; limit = Math.min(LONGEST_PAGE, limit * 2)) {
      answer = await get(this.#name, { ...this.#query, limit: String(limit), after: answer.next });
      items.push(...Reflect.get(answer, this.#name));
      if (!answer.next || items.length >= PAGE_LENGTH / 2 || Date.now() > deadline) break;
    }
    if (start !== this.#trail.at(-1)) return;
    const isAimedAt = this.items && document.querySelector(".table:hover, dialog[open]");
    const fresh = new Map(items.map((item) => [keyOf(item), item]));
    this.#drawn = isAimedAt && this.#drawn.length ? this.#drawn.map((item) => fresh.get(keyOf(item)) ?? item) : items;
    [this.items, this.answer] = [items, answer];
  }

  /** @param {{ after: string | null, first: number }[]} trail */
  #turn(trail) {
    [this.#trail, this.items] = [trail, undefined];
    this.#host.refresh();
  }

  /**
   * @param {string[]} columns
   * @param {(item: T) => Child[]} cells
   * @param {Child} nothing What stands in for an empty list.
   */
  render(columns, cells, nothing) {
    const { next, total } = this.answer;
    const trail = this.#trail;
    const first = trail.at(-1)?.first ?? 0;
    const items = this.items ?? this.#drawn;
    if (!this.#drawn.length && !this.items) return loading();
    if (!this.#drawn.length && !next && trail.length === 1) return [coverage(this.answer), nothing];

    const listed = new Set(items.map(keyOf));
    const gone = this.#drawn.filter((item) => !listed.has(keyOf(item)));
    const arrived = items.length - (this.#drawn.length - gone.length);
    const update = () => {
      this.#drawn = items;
      this.#host.paint();
    };
    const changes = [arrived && `${arrived} new`, gone.length && `${gone.length} gone`].filter(Boolean).join(", ");
    const isLoaded = this.items !== undefined;
    return [
      coverage(this.answer),
      pager({ first, length: items.length, total }, {
        previous: trail.length > 1 && (() => isLoaded && this.#turn(trail.slice(0, -1))),
        next: next !== null && (() => isLoaded && this.#turn([...trail, { after: next, first: first + items.length }])),
      }, changes && [muted(" · "), button(`${changes}: update`, update, { class: "link" })]),
      isLoaded ? table(columns, this.#drawn.map((item) => row(keyOf(item), cells(item), gone.includes(item) ? { class: "gone", inert: true } : {}))) : loading(),
    ];
  }
}

/** @param {{ id: string } | { task: string }} item */
function keyOf(item) {
  return "id" in item ? item.id : item.task;
}

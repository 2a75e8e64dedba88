// The work that runs under a key. A change of the key does not wait for the rechecks that it
// causes, so what becomes of the work is followed afterwards.

import { find, get, messageOf } from "./api.js";
import { h } from "./dom.js";
import { count, number, short, words } from "./format.js";
import { coverage, notice, sentence } from "./notices.js";
import { href } from "./route.js";
import { badge, code, muted, name } from "./widgets.js";

/** @import { Coverage, Key, ReceiptPage, Running, Task } from "./types.js" */

/** @typedef {{ id: string, kind: "task" | "call", tool: string | null, since: string, state: string, cause?: string }} Work */

/** Each takes a request at every refresh. */
const MOST_FOLLOWED = 20;
const UNDER_WAY = ["working", "input_required", "running", "unknown"];
const STOPPED = ["cancelled", "withheld"];
// A call's first receipt is a little older than its entry among the running work.
const LOOK_BACK_MS = 3600 * 1000;

/**
 * @param {Work} work
 * @returns {Promise<Work>}
 */
async function followed(work) {
  if (!UNDER_WAY.includes(work.state)) return work;
  if (work.kind === "task") {
    /** @type {Task | null} */
    const task = await find(`tasks/${work.id}`);
    return { ...work, state: task?.status ?? "expired", cause: task?.cancel?.cause };
  }
  /** @type {ReceiptPage} */
  const { receipts } = await get("receipts", { task: work.id, rows: "calls", since: new Date(Date.parse(work.since) - LOOK_BACK_MS).toISOString() });
  return { ...work, state: receipts.find(({ outcome }) => outcome)?.outcome ?? work.state };
}

export class KeyWork {
  /** @type {Work[] | undefined} */
  #work;
  /** @type {Coverage} */
  #coverage = {};
  #hasMore = false;
  #isHeld = false;
  #key;

  /** @param {Key} key */
  constructor(key) {
    this.#key = key;
  }

  /** @param {boolean} isHeld While it is, the list stays as it is, and only the states in it change. */
  hold(isHeld) {
    this.#isHeld = isHeld;
  }

  async load() {
    if (this.#isHeld && this.#work) {
      this.#work.splice(0, MOST_FOLLOWED, ...(await Promise.all(this.#work.slice(0, MOST_FOLLOWED).map(followed))));
      return;
    }
    const { id, principal, tenant } = this.#key;
    const caller = { principal, tenant, exact: "true" };
    /** @type {(Coverage & { next: string | null, tasks?: Task[], running?: Running[] })[]} */
    const pages = await Promise.all([get("tasks", { ...caller, status: "working" }), get("tasks", { ...caller, status: "input_required" }), get("running", { ...caller, kind: "call" })]);
    if (this.#isHeld && this.#work) return;
    this.#work = pages.flatMap(({ tasks = [], running = [] }) => /** @type {Work[]} */ ([
      ...tasks.filter(({ session }) => session === id).map((own) => ({ id: own.task, kind: "task", tool: own.tool, since: own.created_at, state: own.status })),
      ...running.filter(({ session, task }) => session === id && !task).map((own) => ({ id: own.id, kind: "call", tool: own.tool ?? own.method, since: own.started_at, state: "running" })),
    ]));
    this.#hasMore = pages.some(({ next }) => next);
    this.#coverage = pages.find(({ replicas }) => replicas?.missing.length) ?? {};
  }

  /** What a change would put to policy again. */
  before() {
    const amounts = ["task", "call"].map((kind) => ({ kind, amount: this.#work?.filter((own) => own.kind === kind).length ?? 0 })).filter(({ amount }) => amount);
    return amounts.length > 0 && `Running now: ${amounts.map(({ kind, amount }) => count(amount, kind)).join(" and ")}. `;
  }

  /** @param {unknown} error Why the last load failed. */
  after(error) {
    const work = this.#work?.slice(0, MOST_FOLLOWED);
    const stopped = work?.filter(({ state }) => STOPPED.includes(state)).length;
    /** @param {Work} own */
    const line = ({ id, kind, tool, state, cause }) => h("li", { "data-key": id },
      h("a", { href: kind === "task" ? href(`tasks/${id}`) : href("decisions", { task: id }) }, name(tool ?? kind), " ", code(short(id))), " ", badge(state), cause && muted(` cause: ${words(cause)}`));
    return h("div", { class: "stack", "data-key": "work" },
      error !== undefined && notice("warn", h("strong", {}, "Its work cannot be followed now. "), sentence(messageOf(error))),
      coverage(this.#coverage),
      h("p", { role: "status" }, work && (work.length ? [h("strong", {}, `Stopped so far: ${stopped} of ${number(work.length)}. `), "Work that policy still allows goes on."] : "No work was running under this key.")),
      work?.length ? h("ul", { class: "effects" }, work.map(line)) : null,
      (this.#hasMore || (this.#work?.length ?? 0) > MOST_FOLLOWED) && notice("info", "More work was running than is followed here. ",
        h("a", { href: href("decisions", { session: this.#key.id, outcome: "cancelled" }) }, "See all that was cancelled")));
  }
}

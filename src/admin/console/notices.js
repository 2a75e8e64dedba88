// Messages, and what tells the operator that a page is incomplete or out of date.

import { ApiError, messageOf, session } from "./api.js";
import { h } from "./dom.js";
import { capital } from "./format.js";
import { href } from "./route.js";
import { at, button, code, prose, when } from "./widgets.js";

/** @import { Child } from "./dom.js" */
/** @import { Poll } from "./live.js" */
/** @import { Coverage } from "./types.js" */

/**
 * @param {"good" | "bad" | "warn" | "info" | "observe"} kind
 * @param {...Child} children
 */
export function notice(kind, ...children) {
  return h("p", { class: `notice ${kind}`, role: kind === "bad" && "alert" }, children);
}

/**
 * One of the gateway's messages, which are in lower case and put names in backticks.
 * @param {string} text
 */
export function sentence(text) {
  return capital(text).replace(/(?<![.?])$/, ".").split(/`([^`\n]+)`/).map((part, index) => (index % 2 ? code(part) : prose(part)));
}

/** @param {{ warnings: string[] }} answer */
export function warnings(answer) {
  return answer.warnings.map((warning) => notice("warn", sentence(warning)));
}

/**
 * A search of the receipts cannot see what their retention has removed.
 * @param {string | null} completeSince
 * @param {string} [since] The start of the period that was asked for.
 */
export function removedBefore(completeSince, since) {
  return completeSince && (!since || Date.parse(since) < Date.parse(completeSince)) &&
    notice("warn", h("strong", {}, "Incomplete. "), "Some receipts have been removed from before ", when(completeSince), ".");
}

/** @param {unknown} error */
export function failure(error) {
  return error !== undefined && notice("bad", sentence(messageOf(error)));
}

/**
 * What an answer lacks.
 * @param {Coverage} answer
 */
export function coverage({ replicas, gaps = [] }) {
  const { searched = [], missing = [] } = replicas ?? {};
  const [noun, whose] = missing.length === 1 ? ["Replica", "its"] : ["Replicas", "their"];
  return [
    missing.length > 0 && notice("warn", h("strong", {}, "Incomplete. "), `${noun} `, missing.map((name, index) => [index > 0 && ", ", code(name)]),
      ` did not answer, so ${whose} part is missing here. ${searched.length} of ${searched.length + missing.length} answered. `,
      !session.me?.tenant && h("a", { href: href("fleet") }, "See why")),
    gaps.map((gap) => notice("warn", h("strong", {}, "Incomplete. "), sentence(gap))),
  ];
}

/**
 * Says how old what is shown is, if the last attempt to refresh it failed or is late.
 * @param {Poll[]} polls
 */
export function staleness(polls) {
  const poll = polls.find(({ error }) => error !== undefined) ?? polls.find(({ isLate }) => isLate);
  if (!poll) return null;
  const { error, loadedAt } = poll;
  const age = loadedAt && [poll === polls[0] ? "This is" : "The counts and banners are", " what was known at ", at(loadedAt), ". "];
  if (error === undefined) return notice("warn", h("strong", {}, "The gateway is slow to answer. "), age);
  const isSilent = error instanceof ApiError && error.status === 0;
  const isMistake = error instanceof ApiError && error.status >= 400 && error.status < 500;
  return notice("bad", isSilent ? h("strong", {}, "The gateway is not answering.") : sentence(messageOf(error)), " ", age,
    !isMistake && ["The console keeps trying. ", button("Try now", () => polls.forEach((own) => own.now()), { class: "link" })]);
}

// The health of each upstream, and draining one.

import { get, may, send, session } from "./api.js";
import { confirm, toast } from "./dialog.js";
import { h } from "./dom.js";
import { capital, count } from "./format.js";
import { coverage, notice } from "./notices.js";
import { checkedReason, decided, reasonField } from "./reason.js";
import { href } from "./route.js";
import { aside, row, table } from "./table.js";
import { badge, button, code, empty, heading, loading, muted, observeTag, prose, stamp, when } from "./widgets.js";

/** @import { Host, View } from "./live.js" */
/** @import { Route } from "./route.js" */
/** @import { Coverage, Drain, Upstream } from "./types.js" */

/** @returns {Promise<Coverage & { upstreams: Upstream[] }>} */
export const loadUpstreams = () => get("upstreams");

/** An upstream serves every tenant. */
const mayDrain = () => may("manage") && !session.me?.tenant;

/** @param {Drain} drain */
function left({ left: { calls, rounds, tasks, processes } }) {
  return [
    calls && count(calls, "call"),
    rounds && `${count(rounds, "call")} waiting for input`,
    tasks && count(tasks, "task"),
    processes && count(processes, "process", "processes"),
  ].filter(Boolean).join(", ");
}

/** @param {Upstream} server */
function progress({ name, drain }) {
  return drain && h("section", { class: "card stack", "data-key": name, "aria-label": `Drain of ${name}` },
    h("p", { role: "status" }, h("strong", {}, `${name} is ${drain.state}. `), "It takes no new work. ",
      left(drain) ? `Left: ${left(drain)}.` : drain.state === "drained" && "Nothing is running on it."),
    drain.unkept_results > 0 && notice("warn", `Only the server has the ${drain.unkept_results === 1 ? "result" : "results"} of ${count(drain.unkept_results, "finished task")}. A restart may lose what has not been fetched.`),
    decided("Begun", { by: drain.operator, at: drain.since, reason: drain.reason }),
    drain.state === "draining" && h("p", { class: "actions links" },
      h("a", { href: href("running", { search: name }) }, "See what is running"), drain.left.tasks > 0 && h("a", { href: href("tasks", { search: name, status: "working" }) }, "See the tasks")));
}

/**
 * @param {Upstream} server
 * @param {Host} host
 */
function toggle({ name, drain }, host) {
  const verb = drain ? "resume" : "drain";
  const body = [
    h("p", {}, drain ? "It takes new work again, at every replica." : "New work is turned away at every replica until you resume, and its callers are told to retry. Work that is running goes on to its end."),
    reasonField({ autofocus: true }),
  ];
  confirm({ title: `${capital(verb)} ${name}?`, body, verb: capital(verb), danger: !drain }, async ({ reason }) => {
    /** @type {Coverage} */
    const { replicas } = await send("POST", `upstreams/${verb}`, { name, reason: checkedReason(reason) });
    toast(drain ? `${name} takes work again.` : `${name} takes no new work.`, replicas?.missing.length ? ` Not confirmed by ${replicas.missing.join(", ")}.` : null);
    host.refresh();
  });
}

/**
 * @param {Upstream} server
 * @param {Host} host
 */
function line(server, host) {
  const modes = { enforce: "enforce", observe: observeTag(), public: ["public ", muted("no policy")] };
  return row(server.name, [
    [h("a", { href: href("decisions", { upstream: server.name }), "data-row": true, title: "Its decisions" }, h("strong", {}, server.name)), aside(server.transport)],
    [badge(server.status), server.drain && [" ", badge(server.drain.state)], server.failing_since && aside("since ", when(server.failing_since)),
      server.failing_at.length > 0 && aside("at ", server.failing_at.map((replica, at) => [at > 0 && ", ", code(replica)]))],
    modes[server.mode],
    server.calls ? h("a", { href: href("running", { kind: "call", search: server.name }) }, server.calls) : 0,
    server.streams,
    server.last_answer_at ? stamp(server.last_answer_at) : muted("none"),
    server.last_failure_at ? [when(server.last_failure_at), aside(prose(server.last_failure ?? ""))] : muted("none"),
    ...(mayDrain() ? [button(server.drain ? "Resume…" : "Drain…", () => toggle(server, host), { class: "small" })] : []),
  ]);
}

/**
 * @param {Route} _route
 * @param {Host} host
 * @returns {View}
 */
export function upstreams(_route, host) {
  /** @type {Awaited<ReturnType<typeof loadUpstreams>> | undefined} */
  let answer;
  const columns = ["Upstream", "Status", "Mode", "Running calls", "Open streams", "Last answer", "Last failure", ...(mayDrain() ? ["Actions"] : [])];
  return {
    async load() {
      answer = await loadUpstreams();
    },
    render: () => [
      heading("Upstreams", "Each server's health at every replica. One that has been used and is quiet gets a ping."),
      answer && coverage(answer),
      !answer ? loading() : answer.upstreams.length ? table(columns, answer.upstreams.map((server) => line(server, host))) : empty("No upstreams", "None is configured that you may see."),
      answer?.upstreams.map(progress),
    ],
  };
}

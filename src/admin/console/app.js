// Starts the console, and shows the page that the address names.

import { access } from "./access.js";
import { forgetCredential, get, hasCredential, may, session } from "./api.js";
import { approvals } from "./approvals.js";
import { decisions } from "./decisions.js";
import { dismissAll, hasPinned, paintDialogs } from "./dialog.js";
import { focus, morph } from "./dom.js";
import { fleet } from "./fleet.js";
import { capital, number } from "./format.js";
import { onKey } from "./keyboard.js";
import { keys } from "./keys.js";
import { Poll } from "./live.js";
import { quarantine } from "./quarantine.js";
import { refusals } from "./refusals.js";
import { revocations } from "./revocations.js";
import { current, href } from "./route.js";
import { running } from "./running.js";
import { shell } from "./shell.js";
import { showSignIn } from "./signin.js";
import { task } from "./task.js";
import { tasks } from "./tasks.js";
import { applyTheme } from "./theme.js";
import { loadUpstreams, upstreams } from "./upstreams.js";
import { usage } from "./usage.js";
import { loading } from "./widgets.js";

/** @import { Host, View } from "./live.js" */
/** @import { Route } from "./route.js" */

/** @type {Map<string, (route: Route, host: Host) => View>} */
const PAGES = new Map(Object.entries({
  decisions,
  /** @type {(route: Route, host: Host) => View} */
  tasks: (route, host) => (route.id ? task(route.id, host) : tasks(route, host)),
  approvals,
  quarantine,
  revocations,
  upstreams,
  running,
  /** @type {(route: Route, host: Host) => View} */
  usage: (route, host) => (route.query.show === "refusals" && may("audit") ? refusals(route, host) : usage(route, host)),
  keys,
  access,
  fleet,
}));

/** @param {string} page */
const isOffered = (page) => (page === "fleet" ? !session.me?.tenant : page !== "access" || may("audit"));

const root = document.getElementById("app") ?? document.body;
let [waiting, failing] = [0, 0];
/** @type {string | undefined} */
let drain;
/** @type {Poll | undefined} */
let status;
/** @type {{ page: string, id?: string, address: string, view: View, poll: Poll } | undefined} */
let shown;

async function loadStatus() {
  session.me = await get("me");
  // The pages must not wait for these, or fail with them.
  if (!shown) navigate();
  /** @type {Promise<{ total: number }[]>} An approver of some upstreams is called only to their requests. */
  const pending = Promise.all((session.me?.upstreams ?? [undefined]).map((upstream) => get("approvals", { upstream, status: "pending", limit: "1" })));
  const [servers, requests] = await Promise.all([loadUpstreams(), pending]);
  // A server is expected to be down while it is upgraded.
  failing = servers.upstreams.filter((server) => server.status === "failing" && !server.drain).length;
  drain = ["draining", "drained"].find((state) => servers.upstreams.some((server) => server.drain?.state === state));
  waiting = requests.reduce((sum, { total }) => sum + total, 0);
}

function paint() {
  if (!status) return;
  /** @type {Record<string, string | undefined>} */
  const attention = { approvals: waiting ? number(waiting) : undefined, upstreams: failing ? `${failing} failing` : drain };
  const pages = [...PAGES.keys()].filter(isOffered).map((page) => ({ page, attention: attention[page] }));
  const polls = shown ? [shown.poll, status] : [status];
  document.title = `${waiting ? `(${waiting}) ` : ""}${capital(shown?.page ?? "console")} · leasegate`;
  morph(root, shell({ pages, current: shown?.page ?? "", polls }, shown ? shown.view.render() : loading()));
  paintDialogs();
}

function refresh() {
  void status?.now();
  void shown?.poll.now();
}

function navigate() {
  if (!session.me) return;
  const asked = current();
  const route = PAGES.has(asked.page) ? asked : { page: "decisions", id: undefined, query: {} };
  const isOtherPage = shown?.page !== route.page;
  const address = href(route.page, route.query);
  dismissAll();
  // An item opens over its list, which keeps its page, its scrolling and its focus.
  if (shown?.view.open && shown.address === address && (route.id || shown.id)) {
    shown.id = route.id;
    if (route.id && !hasPinned()) shown.view.open(route.id);
    return;
  }
  shown?.poll.stop();
  const view = (PAGES.get(route.page) ?? decisions)(route, { paint, refresh });
  shown = { page: route.page, id: route.id, address, view, poll: new Poll(view.load, paint) };
  paint();
  // A field that was typed in no longer follows its attribute, as it must after Back or Clear.
  for (const form of document.forms) if (form.matches(".filters")) form.reset();
  document.querySelector("details[data-in-use]")?.setAttribute("open", "");
  if (isOtherPage || document.activeElement === document.body) {
    focus("main");
    scrollTo(0, 0);
  }
  if (route.id && !hasPinned()) view.open?.(route.id);
  void shown.poll.now();
}

function start() {
  status = new Poll(loadStatus, paint);
  paint();
  void status.now();
}

session.onRefused = () => {
  status?.stop();
  shown?.poll.stop();
  status = shown = undefined;
  forgetCredential();
  dismissAll();
  // Whoever signs in next must see nothing that was loaded before.
  showSignIn(root, () => location.reload(), "Your key or token is no longer accepted. Sign in again.");
};

applyTheme();
addEventListener("hashchange", navigate);
addEventListener("keydown", onKey);
addEventListener("beforeunload", (event) => {
  if (hasPinned()) event.preventDefault();
});
if (hasCredential()) start();
else showSignIn(root, start);

// The dialog that makes a key. The gateway's questions about its names come first.

import { send, session } from "./api.js";
import { Dialog } from "./dialog.js";
import { h, withFields } from "./dom.js";
import { capital } from "./format.js";
import { chosenEnd, endFields, grantFacts, NameSet, questions } from "./keyfields.js";
import { failure, notice, warnings } from "./notices.js";
import { Handover } from "./secret.js";
import { aside } from "./table.js";
import { button, code, facts, input, name, plainWho } from "./widgets.js";

/** @import { Props } from "./dom.js" */
/** @import { Fields } from "./keyfields.js" */
/** @import { Host } from "./live.js" */
/** @import { IssuedKey, Question } from "./types.js" */

/**
 * @param {"principal" | "agent" | "purpose"} field
 * @param {string[] | null | undefined} patterns Those that a tenant's admin is limited to.
 * @param {Props} props
 */
function nameField(field, patterns, props) {
  if (patterns?.length === 0 && field !== "principal") return null;
  return h("div", { "data-key": field }, input(capital(field), field, props),
    patterns && aside("Must match ", patterns.map((pattern, at) => [at > 0 && " or ", code(pattern)])));
}

/** @param {Host} host */
export function openNewKey(host) {
  const { tenant: ownTenant, key_limits: limits } = session.me ?? {};
  const [groups, scopes] = [new NameSet("groups"), new NameSet("scopes")];
  /** @type {Fields} */
  let typed = {};
  /** @type {{ wanted: object, asked: Question[] } | undefined} */
  let doubted;
  let edits = 0;

  /** @param {object} wanted */
  async function make(wanted) {
    /** @type {IssuedKey} */
    const made = await handover.ask(() => send("POST", "keys", wanted));
    handover.showKey(made.key, () => [
      notice("good", h("strong", {}, "The key is made. "), "It identifies ", plainWho(made), "."),
      facts([["Purpose", name(made.purpose)], ...grantFacts(made)]),
      warnings(made),
    ]);
    host.refresh();
  }

  const onsubmit = withFields((fields) => dialog.action.run(async () => {
    const [principal, tenant, agent, purpose] = ["principal", "tenant", "agent", "purpose"].map((field) => fields[field]?.trim() || undefined);
    if (!principal) throw new Error("Name the principal first");
    const wanted = { principal, tenant: ownTenant ?? tenant, agent, purpose, groups: groups.chosen(fields), scopes: scopes.chosen(fields), ...chosenEnd(fields) };
    const before = edits;
    /** @type {{ questions: Question[] }} */
    const { questions: asked } = await send("POST", "keys", { ...wanted, dry_run: true });
    if (edits !== before || !dialog.element.open) return;
    if (asked.length) doubted = { wanted, asked };
    else await make(wanted);
  }));

  // Only what was questioned can be confirmed, so an edit takes the button away.
  const oninput = withFields((fields) => {
    edits += 1;
    typed = fields;
    doubted = dialog.action.error = undefined;
    dialog.paint();
  });

  const confirm = () => dialog.action.run(async () => doubted && make(doubted.wanted));

  const form = () => h("form", { class: "stack", onsubmit, oninput },
    h("div", { class: "columns" },
      nameField("principal", limits?.principals, { required: true, autofocus: true, placeholder: "A person or a service" }),
      input("Tenant", "tenant", { value: ownTenant, readonly: Boolean(ownTenant), placeholder: "Optional" }),
      nameField("agent", limits?.agents, { placeholder: "Optional" }),
      nameField("purpose", limits?.purposes, { placeholder: "Optional" })),
    groups.render(),
    scopes.render(),
    endFields(typed),
    h("div", { class: "stack", "data-key": "questions", role: "status" },
      doubted && [questions(doubted.asked), h("p", {}, "No key is made yet. Correct the names, or confirm that they are meant.")]),
    failure(dialog.action.error),
    h("div", { class: "actions" },
      h("button", { class: "primary", ...dialog.action.props }, "Make the key"),
      doubted && button("Make it with these names", confirm, { class: "risky", ...dialog.action.props })));

  /** @type {Dialog} */
  const dialog = new Dialog("New key", () => handover.render() ?? form(), "wide");
  const handover = new Handover(dialog);
  dialog.open();
}

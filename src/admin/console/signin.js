// The sign-in page.

import { ApiError, signIn } from "./api.js";
import { Action } from "./dialog.js";
import { focus, h, morph, withFields } from "./dom.js";
import { failure, notice } from "./notices.js";
import { code, input } from "./widgets.js";

/**
 * @param {Element} root
 * @param {() => void} signedIn
 * @param {string} [why] The reason for being here again.
 */
export function showSignIn(root, signedIn, why) {
  let done = false;
  const action = new Action(() => done || paint());
  const onsubmit = withFields(({ credential = "" }) =>
    action.run(async () => {
      await signIn(credential.trim().replace(/^Bearer /i, ""));
      done = true;
      signedIn();
    }),
  );

  function paint() {
    const isWrong = action.error instanceof ApiError && action.error.status === 401;
    const wrong = notice("bad", "The gateway does not accept this key or token. An agent's key does not work here.");
    morph(root, h("main", { class: "signin" },
      h("form", { class: "card stack", onsubmit },
        h("h1", { class: "brand" }, h("img", { src: "console/icon.svg", alt: "" }), "leasegate"),
        why && action.error === undefined && notice("warn", why),
        input("Operator key or token", "credential", { type: "password", required: true }),
        isWrong ? wrong : failure(action.error),
        h("button", { class: "primary", ...action.props }, "Sign in"),
        h("p", { class: "muted" }, "It is kept in this tab only. The admin token works too; by default it is in ", code(".leasegate/admin-token"), "."),
      ),
    ));
  }

  document.title = "Sign in · leasegate";
  paint();
  focus("input", root);
}

// Buttons that change something: each asks first, shows a refusal in place, and says what happened.

import { visible } from "./format.js";
import { el, notice } from "./parts.js";

let toastTimer;

function toast(text) {
  const region = document.querySelector("#toast");
  region.textContent = visible(text);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => region.replaceChildren(), 6000);
}

/** `perform` is given the values of `fields()`, and returns the sentence to show. */
export function action(label, { title, about, fields = () => [], danger = false, perform }) {
  const tone = danger ? "danger" : "";

  function ask() {
    const refusal = el("div", { role: "alert", hidden: true });
    const confirm = el(`button.primary.${tone}`, label);
    const back = el("button", { type: "button", onclick: () => dialog.close() }, "Back");
    const form = el("form.stack", el("h2", title), el("p.muted", about), fields(), refusal, el("div.actions", back, confirm));
    const dialog = el("dialog", { "aria-label": visible(title), onclose: () => dialog.remove() }, form);
    form.onsubmit = async (event) => {
      event.preventDefault();
      if (confirm.ariaBusy) return;
      confirm.ariaBusy = "true";
      try {
        toast(await perform(Object.fromEntries(new FormData(form))));
        dialog.close();
        dispatchEvent(new Event("refresh"));
      } catch (error) {
        refusal.replaceChildren(notice("bad", "That did not work", error.message));
        refusal.hidden = false;
      } finally {
        confirm.ariaBusy = null;
      }
    };
    document.body.append(dialog);
    dialog.showModal();
  }

  return el(`button.${tone}`, { type: "button", "data-about": title, onclick: ask }, label);
}

// Buttons that change something. Each says first what will happen, and then what did.

import { visible } from "./format.js";
import { el, notice, typed } from "./parts.js";
import { patch } from "./patch.js";

const TOAST_MS = 8000;
const SAFE_TO_REPEAT = "Trying again is safe: it takes effect only once.";

// Dialogs whose request may have taken effect. Their buttons open them again, so that a repeat keeps its id.
const unsettled = new Map();
let toastTimer;

function toast(text) {
  const region = document.querySelector("#toast");
  region.textContent = visible(text);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => region.replaceChildren(), TOAST_MS);
}

export const closeDialogs = () => document.querySelectorAll("dialog").forEach((dialog) => dialog.close());

/** What one person typed must not wait for the next who signs in. */
export function forgetDialogs() {
  closeDialogs();
  unsettled.clear();
}

// `randomUUID` is missing from pages that are served over plain HTTP.
const newId = () => Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");

/**
 * A button that opens a dialog. `plan(id)` reads the facts as they are then, and resolves to:
 * - `about`: what will happen, and `fields`: the form's controls;
 * - `preview(values)`: what those values will do, shown as they are typed;
 * - `perform(values)`: does it, and gives a sentence for a toast, or elements to keep in the dialog.
 *   With no `perform` there is nothing to confirm;
 * - `confirm`: the words on its button, and `repeating`: a warning, if a repeat can take effect again.
 * `id` is the same for every request of one dialog.
 */
export function action(label, { title, danger = false, small = false, plan }) {
  const tone = danger ? "danger" : "";
  const onclick = () => (unsettled.get(location.hash + title) ?? dialogFor(label, title, tone, plan))();
  const attributes = { type: "button", "data-key": title, "aria-haspopup": "dialog", "aria-description": visible(title), onclick };
  return el(`button.${tone}.${small ? "small" : ""}`, attributes, label);
}

/** Builds a dialog, and returns the function that opens it. */
function dialogFor(label, title, tone, makePlan) {
  const place = location.hash + title;
  const body = el("fieldset.stack", { "aria-busy": true }, el("p.muted", "Checking…"));
  const preview = el("div.stack", { "aria-live": "polite" });
  const report = el("div.stack", { role: "alert" });
  const back = el("button", { type: "button", onclick: () => busy || dialog.close() }, "Back");
  const anew = el("button", { type: "button", hidden: true, onclick: startOver }, "Start over");
  const confirm = el(`button.primary.${tone}`, { hidden: true });
  const form = el("form.stack", el("h2", title), body, preview, report, el("div.actions", back, anew, confirm));
  const dialog = el("dialog", { "aria-label": visible(title), onclose: () => dialog.open || dialog.remove() }, form);
  const say = (...content) => patch(report, el("div", content));
  let plan, values, busy = false, unsure = false;

  function open() {
    if (dialog.open) return;
    document.body.append(dialog);
    dialog.showModal();
  }

  function startOver() {
    if (busy) return;
    unsettled.delete(place);
    dialog.close();
    dialogFor(label, title, tone, makePlan)();
  }

  async function prepare() {
    try {
      plan = await makePlan(newId());
      body.replaceChildren(...el("div", [plan.about].flat().map(paragraph), plan.fields).childNodes);
      confirm.textContent = plan.confirm ?? label;
      confirm.hidden = !plan.perform;
      form.oninput = () => patch(preview, el("div", plan.preview?.(typed(form))));
      form.oninput();
      (body.querySelector("[autofocus]") ?? body.querySelector("input, select, textarea"))?.focus();
    } catch (error) {
      body.replaceChildren();
      say(notice("bad", "Nothing was changed", error.message));
    }
    body.ariaBusy = null;
  }

  function succeed(outcome) {
    unsettled.delete(place);
    if (typeof outcome === "string") {
      dialog.close();
      return toast(outcome);
    }
    open();
    say(outcome);
    for (const part of [body, preview, anew, confirm]) part.hidden = true;
    back.textContent = "Close";
    back.focus();
  }

  function fail(error) {
    open();
    // A refusal of a repeat says nothing about the request before it.
    unsure ||= Boolean(error.unsure);
    if (!unsure) return say(notice("bad", "Nothing was changed", error.message));
    unsettled.set(place, open);
    say(notice("warn", "It may have taken effect", error.message, el("p", plan.repeating ?? SAFE_TO_REPEAT)));
    [back.textContent, confirm.textContent, anew.hidden] = ["Close", "Try again", false];
  }

  form.onsubmit = async (event) => {
    event.preventDefault();
    if (busy || confirm.hidden) return;
    // The server keeps the first request with an id, so a repeat must not seem to send anything else.
    if (!unsure) values = typed(form);
    const editing = document.activeElement;
    confirm.focus();
    [busy, body.disabled, confirm.ariaBusy, back.ariaDisabled] = [true, true, "true", "true"];
    say(el("p.muted", "Waiting for the answer. It cannot be called back now."));
    try {
      succeed(await plan.perform(values));
    } catch (error) {
      fail(error);
    }
    [busy, body.disabled, confirm.ariaBusy, back.ariaDisabled] = [false, unsure, null, null];
    if (dialog.open && body.contains(editing)) editing.focus();
    dispatchEvent(new Event("refresh"));
  };
  // A browser may close it all the same, as on a second Escape or on going back. Then a failure opens it again.
  dialog.oncancel = (event) => void (busy && event.preventDefault());
  dialog.onkeydown = (event) => void (busy && event.key === "Escape" && event.preventDefault());
  prepare();
  return open;
}

const paragraph = (part) => (part instanceof Node ? part : part && el("p", part));

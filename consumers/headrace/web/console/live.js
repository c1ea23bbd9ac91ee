// The part of a page that keeps itself up to date, and the warning at the top when it cannot.

import { clock } from "./format.js";
import { el, empty, notice } from "./parts.js";
import { patch } from "./patch.js";

const REFRESH_MS = 3000;
// A request that hangs gives no error, so age alone makes figures old.
const OLD_MS = 7000;
const LONGEST_PRESS_MS = 20_000;
// On a touch screen the click comes a moment after the finger lifts.
const CLICK_MS = 100;

const warning = document.querySelector("#warning");

// Nothing may move while a pointer is down, or its click would miss.
let released = Promise.resolve();
addEventListener("pointerdown", (event) => {
  if (event.button !== 0) return;
  released = new Promise((resolve) => {
    const signal = AbortSignal.timeout(LONGEST_PRESS_MS);
    signal.onabort = resolve;
    for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => setTimeout(resolve, CLICK_MS), { signal });
  });
});

function warn(content) {
  patch(warning, el("div", content));
  document.body.classList.toggle("old", Boolean(content));
}

function wouldLoseSelection(shown, fresh) {
  const { isCollapsed, anchorNode, focusNode } = getSelection();
  const goes = (node) => shown.contains(node) && !fresh.textContent.includes(node.textContent);
  return !isCollapsed && [anchorNode, focusNode].some(goes);
}

/** Shows what `load` resolves to until `signal` aborts. After an error the last good content stays, marked as old. */
export function live(signal, load) {
  const region = el("div.stack", { "aria-busy": true }, el("p.muted", "Loading…"));
  let timer, shownAt, trouble, latest = 0;

  function show(fresh) {
    patch(region, fresh);
    region.ariaBusy = null;
  }

  function judge() {
    if (signal.aborted) return;
    const cause = trouble ?? (Date.now() - shownAt > OLD_MS && "The server has not answered since. Still trying…");
    warn(shownAt && cause && notice("warn", `Out of date: this page is from ${clock(shownAt)}`, cause));
  }

  function accept(fresh) {
    if (wouldLoseSelection(region, fresh)) {
      trouble = "The text that you selected has changed. Clear the selection to go on.";
      return;
    }
    show(fresh);
    [shownAt, trouble] = [Date.now(), null];
  }

  function fail(error) {
    if (error.status === 401) dispatchEvent(new Event("signed-out"));
    else if (error.status === 404) accept(el("div", el("div.card", empty("Not found", error.message))));
    else if (shownAt) trouble = error.message;
    else show(el("div", el("div", { role: "alert" }, notice("bad", "This page cannot be shown", error.message))));
  }

  async function refresh() {
    clearTimeout(timer);
    if (document.hidden && shownAt) return;
    const turn = ++latest;
    const settle = await load().then(
      (nodes) => () => accept(el("div", nodes)),
      (error) => () => fail(error),
    );
    await released;
    if (signal.aborted || turn !== latest) return;
    timer = setTimeout(refresh, REFRESH_MS);
    settle();
    judge();
  }

  const watch = setInterval(() => released.then(judge), 1000);
  addEventListener("refresh", refresh, { signal });
  document.addEventListener("visibilitychange", refresh, { signal });
  signal.addEventListener("abort", () => {
    clearTimeout(timer);
    clearInterval(watch);
    warn(null);
  });
  refresh();
  return region;
}

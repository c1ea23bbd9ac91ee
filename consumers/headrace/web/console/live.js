// A region that keeps itself up to date without taking the focus or a selection away.

import { el, empty, notice } from "./parts.js";

const REFRESH_MS = 3000;
const identity = (node) => node.dataset.about ?? node.getAttribute("href") ?? node.textContent;

/** Shows what `load` resolves to until `signal` aborts. After an error the last good content stays, marked as old. */
export function live(signal, load) {
  const trouble = el("div", { role: "alert", hidden: true });
  let content = el("div.stack", { "aria-busy": true }, el("p.muted", "Loading…"));
  let timer, latest = 0, loaded = false;

  function replace(fresh) {
    if (fresh.isEqualNode(content)) return;
    const focused = content.contains(document.activeElement) && identity(document.activeElement);
    const scrolled = [...content.querySelectorAll("pre")].map((block) => block.scrollTop);
    content.replaceWith(fresh);
    fresh.querySelectorAll("pre").forEach((block, index) => block.scrollTo(0, scrolled[index] ?? 0));
    content = fresh;
    const controls = focused ? [...fresh.querySelectorAll("a, button, [tabindex]")] : [];
    controls.find((node) => identity(node) === focused)?.focus({ preventScroll: true });
  }

  function inUse() {
    const selection = getSelection();
    const selecting = !selection.isCollapsed && content.contains(selection.anchorNode);
    return document.hidden || selecting || document.querySelector("dialog[open]");
  }

  async function refresh() {
    clearTimeout(timer);
    const turn = ++latest;
    const stale = () => signal.aborted || turn !== latest;
    try {
      if (!loaded || !inUse()) {
        const nodes = await load();
        if (stale()) return;
        if (!loaded || !inUse()) replace(el("div.stack", nodes));
        loaded = true;
        trouble.hidden = true;
      }
    } catch (error) {
      if (stale()) return;
      if (error.status === 401) return dispatchEvent(new Event("signed-out"));
      report(error);
    }
    timer = setTimeout(refresh, REFRESH_MS);
  }

  function report(error) {
    trouble.hidden = error.status === 404;
    if (error.status === 404) return replace(el("div.card", empty("Not found", error.message)));
    const title = loaded ? "This page is out of date. Trying again…" : "This page cannot be shown";
    const fresh = notice("bad", title, error.message);
    if (!fresh.isEqualNode(trouble.firstChild)) trouble.replaceChildren(fresh);
    if (!loaded) replace(el("div"));
  }

  addEventListener("refresh", refresh, { signal });
  document.addEventListener("visibilitychange", refresh, { signal });
  signal.addEventListener("abort", () => clearTimeout(timer));
  const region = el("div.stack", trouble, content);
  refresh();
  return region;
}

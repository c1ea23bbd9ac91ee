// The frame: signing in, the theme, and which page the address names.

import { get, key } from "./api.js";
import { deadLetters } from "./pages/dead-letters.js";
import { locks } from "./pages/locks.js";
import { overview } from "./pages/overview.js";
import { run } from "./pages/run.js";
import { runs } from "./pages/runs.js";
import { workflows } from "./pages/workflows.js";
import { workspaces } from "./pages/workspaces.js";
import { el, empty, field, href, notice } from "./parts.js";

const PAGES = {
  overview: { title: "Overview", show: overview, operators: true },
  runs: { title: "Runs", show: runs },
  run: { title: "Run", show: run, under: "runs" },
  workflows: { title: "Workflows", show: workflows },
  workspaces: { title: "Workspaces", show: workspaces },
  locks: { title: "Locks", show: locks },
  "dead-letters": { title: "Dead letters", show: deadLetters, operators: true },
};
const THEMES = ["auto", "light", "dark"];
const THEME = "headrace.theme";
const RETRY_MS = 3000;

const [main, nav, account] = ["main", "nav", "#account"].map((selector) => document.querySelector(selector));
let caller, leaving;

function route() {
  if (!caller) return;
  leaving?.abort();
  leaving = new AbortController();
  const allowed = Object.entries(PAGES).filter(([, page]) => !page.operators || caller.workspace === null);
  const [named, search] = location.hash.slice(2).split("?");
  const [name, page] = (named ? allowed.find(([each]) => each === named) : allowed[0]) ?? [];
  const entry = ([each, { title, under }]) =>
    !under && el("a", { href: href(each), "aria-current": each === (page?.under ?? name) && "page" }, title);
  nav.replaceChildren(...allowed.map(entry).filter(Boolean));
  document.title = `${page?.title ?? "Not found"} · Headrace`;
  const parameters = Object.fromEntries(new URLSearchParams(search));
  const content = page?.show({ parameters, caller, signal: leaving.signal });
  main.replaceChildren(el("div.stack", content ?? empty("No such page", "It may need an operator's key.")));
}

async function enter() {
  leaving?.abort();
  caller = undefined;
  nav.replaceChildren();
  try {
    caller = await get("/caller");
    route();
  } catch (error) {
    if (error.status === 401) askForKey(key.get() && error.message);
    else {
      main.replaceChildren(notice("bad", "The console cannot start. Trying again…", error.message));
      setTimeout(enter, RETRY_MS);
    }
  }
  showAccount();
}

function askForKey(refusal) {
  key.forget();
  const pattern = "\\s*[!-~]+\\s*";
  const input = el("input", { type: "password", required: true, pattern, autocomplete: "current-password" });
  const onsubmit = (event) => {
    event.preventDefault();
    key.set(input.value.trim());
    enter();
  };
  const advice = ["This server needs a key. Make one with ", el("code", "headrace keys create --operator"), "."];
  const refused = refusal && el("div", { role: "alert" }, notice("bad", refusal));
  const parts = [el("h1", "Sign in"), el("p.muted", advice), refused, field("API key", input)];
  main.replaceChildren(el("form.card.stack.sign-in", { onsubmit }, parts, el("button.primary", "Sign in")));
  input.focus();
}

function showAccount() {
  const theme = el("button", { type: "button" });
  const apply = (name) => {
    localStorage.setItem(THEME, name);
    document.documentElement.dataset.theme = name;
    theme.textContent = `Theme: ${name}`;
  };
  theme.onclick = () => {
    apply(THEMES[(THEMES.indexOf(localStorage.getItem(THEME)) + 1) % THEMES.length]);
    dispatchEvent(new Event("refresh"));
  };
  apply(localStorage.getItem(THEME) ?? THEMES[0]);
  const signOut = () => {
    key.forget();
    enter();
  };
  const scope = caller?.workspace ? `Workspace ${caller.workspace}` : "Operator";
  const who = caller && el("small", caller.key_id ? scope : "No keys: this machine only");
  const leave = caller?.key_id && el("button", { type: "button", onclick: signOut }, "Sign out");
  account.replaceChildren(...[who, theme, leave].filter(Boolean));
}

document.querySelector("#skip").onclick = () => main.focus();
addEventListener("signed-out", enter);
addEventListener("hashchange", () => {
  document.querySelector("dialog")?.close();
  route();
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
enter();

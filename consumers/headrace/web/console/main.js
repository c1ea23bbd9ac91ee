// The frame: signing in, the theme, and which page the address names.

import { closeDialogs, forgetDialogs } from "./actions.js";
import { get, key } from "./api.js";
import { named } from "./format.js";
import { deadLetters } from "./pages/dead-letters.js";
import { flow } from "./pages/flow.js";
import { flowEditor } from "./pages/flow-editor.js";
import { flows } from "./pages/flows.js";
import { forms } from "./pages/forms.js";
import { locks } from "./pages/locks.js";
import { overview } from "./pages/overview.js";
import { run } from "./pages/run.js";
import { runs } from "./pages/runs.js";
import { secrets } from "./pages/secrets.js";
import { stepLimits } from "./pages/step-limits.js";
import { workflows } from "./pages/workflows.js";
import { workspace } from "./pages/workspace.js";
import { workspaces } from "./pages/workspaces.js";
import { el, empty, field, href, notice } from "./parts.js";

// `takes` lists the parameters of a page's address, and `lists` those of them that may be repeated.
const PAGES = {
  overview: { title: "Overview", show: overview, takes: ["lane"], operators: true },
  runs: {
    title: "Runs",
    show: runs,
    takes: ["workspace", "workflow", "status", "error_code", "tag", "id", "cursor"],
    lists: ["tag"],
  },
  run: { title: "Run", show: run, takes: ["workspace", "id"], under: "runs" },
  workflows: { title: "Workflows", show: workflows, takes: ["workspace", "search", "cursor"] },
  flows: { title: "Flows", show: flows, takes: ["workspace"] },
  flow: { title: "Flow", show: flow, takes: ["workspace", "name", "version", "against"], under: "flows", manages: true },
  "flow-editor": { title: "Editor", show: flowEditor, takes: ["workspace", "name"], under: "flows", manages: true },
  forms: { title: "Open forms", show: forms, takes: ["workspace", "assignee", "cursor"], under: "flows", manages: true },
  secrets: { title: "Secrets", show: secrets, takes: ["workspace"], under: "flows", manages: true },
  workspaces: { title: "Workspaces", show: workspaces, takes: ["search", "sort", "cursor"] },
  workspace: { title: "Workspace", show: workspace, takes: ["workspace"], under: "workspaces" },
  "step-limits": { title: "Step limits", show: stepLimits, takes: ["name"], operators: true },
  locks: { title: "Locks", show: locks, takes: ["workspace", "cursor"] },
  "dead-letters": { title: "Dead letters", show: deadLetters, takes: ["code", "workspace", "cursor"], operators: true },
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
  const allowed = Object.entries(PAGES).filter(([, page]) => (!page.operators || caller.workspace === null) && (!page.manages || caller.manage));
  const [, asked, search] = location.hash.slice(2).match(/([^?]*)(.*)/s);
  const [name, page] = (asked ? allowed.find(([each]) => each === asked) : allowed[0]) ?? [];
  const entry = ([each, { title, under }]) =>
    !under && el("a", { href: href(each), "aria-current": each === (page?.under ?? name) && "page" }, title);
  nav.replaceChildren(...allowed.map(entry).filter(Boolean));
  document.title = `${page?.title ?? "Not found"} · Headrace`;
  main.replaceChildren(el("div.stack", page ? content(page, search) : empty("No such page", "It may need an operator's key, or one made with --manage.")));
}

function content({ show, takes, lists = [] }, search) {
  const [parameters, ignored] = [{}, []];
  for (const [name, value] of new URLSearchParams(search)) {
    if (!value) continue;
    if (lists.includes(name)) (parameters[name] ??= []).push(value);
    else if (takes.includes(name) && !(name in parameters)) parameters[name] = value;
    else ignored.push(`${name}=${value}`);
  }
  if (caller.workspace && (parameters.workspace ?? caller.workspace) !== caller.workspace) {
    return empty("Another workspace", `This key reaches only ${named(caller.workspace)}, and not ${named(parameters.workspace)}.`);
  }
  return [
    ignored.length > 0 && notice("warn", `Ignored in the address: ${ignored.join(", ")}`, `This page takes ${takes.join(", ")}.`),
    show({ parameters, caller, signal: leaving.signal }),
  ];
}

async function enter() {
  leaving?.abort();
  caller = undefined;
  forgetDialogs();
  nav.replaceChildren();
  try {
    caller = await get("/caller");
    caller.manage ||= caller.workspace === null;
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
  closeDialogs();
  route();
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
enter();

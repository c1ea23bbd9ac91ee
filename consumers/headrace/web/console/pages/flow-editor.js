// Writing a flow: its text with the mistakes marked, its diagram, a trial, and publishing.

import { action } from "../actions.js";
import { ask, get, within, YAML } from "../api.js";
import { diagram, isMap } from "../flows/diagram.js";
import { draftKey, readDraft, removeDraft, saveDraft } from "../flows/drafts.js";
import { publishAction } from "../flows/flow-actions.js";
import { flowOrNull, trail, workspaceOf } from "../flows/frame.js";
import { pathDiagram } from "../flows/path.js";
import { textBox } from "../flows/text-box.js";
import { trialForm } from "../flows/trial.js";
import { plural } from "../format.js";
import * as ui from "../parts.js";
import { patch } from "../patch.js";

const { el } = ui;
const PAUSE_MS = 350;
const RETRY_MS = 3000;
const FIRST_TEXT = `name: my-flow
input:
  amount: {type: number}
steps:
  - id: review
    if: input.amount > 1000
    form:
      title: Approve \${{ input.amount }}?
      fields: {approved: {type: boolean}}
  - if: steps.review != null && !steps.review.approved
    stop: {result: declined}
  - id: gross
    set: \${{ input.amount * 1.19 }}
result: \${{ steps.gross }}
`;

export function flowEditor({ parameters, caller, signal }) {
  const [workspace, name] = [workspaceOf(parameters, caller), parameters.name ?? ""];
  const region = el("div.stack", el("p.muted", "Loading…"));
  const show = (...content) => signal.aborted || region.replaceChildren(...el("div", content).childNodes);

  async function open() {
    try {
      const flow = name ? await flowOrNull(workspace, name) : null;
      if (name && !flow && !readDraft(workspace, name)) return show(ui.empty(`There is no flow ${name}`, ui.link("Choose one from the list", "flows")));
      if (!signal.aborted) show(editor(workspace, name, flow, signal));
    } catch (error) {
      if (error.status === 401) return dispatchEvent(new Event("signed-out"));
      show(ui.notice("bad", "The flow cannot be read. Trying again…", error.message));
      if (!signal.aborted) setTimeout(open, RETRY_MS);
    }
  }

  open();
  return region;
}

function editor(workspace, name, flow, signal) {
  const original = flow?.shown.text ?? FIRST_TEXT;
  const box = textBox("The flow, as YAML or JSON", changed);
  const trial = trialForm(workspace, { draft: checkNow, show: showTrial, onchange: save });
  const [verdict, drawing] = [el("div.verdict", { id: "verdict", "aria-live": "polite" }), el("div")];
  const [saved, warnings, offers] = [el("span"), el("div.stack.warnings"), el("div")];
  // The latest check that was answered, the latest document that could be read, and the latest trial.
  let checked, document, tried, based, timer, isSaved = true;

  function restore() {
    const draft = readDraft(workspace, name);
    [box.text, trial.samples, based] = [draft?.text ?? original, draft?.samples, draft ? draft.based : flow?.version];
    showSaved(draft);
    checkNow();
  }

  function save() {
    const { samples } = trial;
    const isDraft = box.text !== original || Object.values(samples).some(Boolean);
    if (!isDraft) removeDraft(workspace, name);
    isSaved = !isDraft || saveDraft(workspace, name, { text: box.text, samples, based });
    showSaved(isDraft);
  }

  function showSaved(isDraft) {
    saved.textContent = !isDraft ? "No changes" : isSaved ? "Draft saved in this browser" : "Not saved";
    const isBehind = isDraft && flow && based !== flow.version;
    patch(warnings, el(
      "div",
      !isSaved && ui.notice("bad", "The draft is not saved", "This browser has no room for it. Publish it, or copy it, before you leave."),
      isBehind && ui.notice("warn", `Version ${flow.version} has come into force since this draft was begun`, "Publishing shows what it would change."),
    ));
  }

  function changed() {
    save();
    clearTimeout(timer);
    verdict.ariaBusy = "true";
    timer = setTimeout(checkNow, PAUSE_MS);
  }

  async function checkNow() {
    clearTimeout(timer);
    const { text } = box;
    const failed = (error) => ({ trouble: error.message, status: error.status, mistakes: [] });
    const answer = { text, name, based, ...(await ask(within(workspace, "/flow-check"), text, YAML).catch(failed)) };
    if (signal.aborted || text !== box.text) return answer;
    if (answer.status === 401 && isSaved) dispatchEvent(new Event("signed-out"));
    if (answer.status === 0 || answer.status >= 500) timer = setTimeout(checkNow, RETRY_MS);
    [checked, document, verdict.ariaBusy] = [answer, isMap(answer.document) ? answer.document : document, null];
    box.mark(answer.mistakes.map((each) => each.line ?? 1));
    patch(verdict, el("div", verdictOf(answer, box.goTo)));
    draw();
    return answer;
  }

  function showTrial(result) {
    tried = result;
    draw();
  }

  function draw() {
    const isTried = tried?.text === box.text;
    const note = isTried ? "The trial's path: open a step for its values" : document !== checked?.document && "As it last could be read";
    const content = isTried ? pathDiagram(tried, tried.status) : document && diagram(document, (place) => mistakeMarks(checked.mistakes, place));
    patch(drawing, el("div", ui.card("Diagram", document && note, content || ui.empty("Nothing to draw yet", "A flow has a name and steps."))));
  }

  function published(its, text) {
    // Another tab may have gone on with the draft.
    if (readDraft(workspace, name)?.text === text) removeDraft(workspace, name);
    isSaved = true;
    location.hash = ui.href("flow", { workspace, name: its });
  }

  const discard = () => ({
    about: flow ? `The text goes back to version ${flow.version}, and the samples are cleared.` : "The text and the samples are cleared.",
    perform() {
      removeDraft(workspace, name);
      isSaved = true;
      restore();
      return "Discarded the draft";
    },
  });

  // Tabs that edit one flow share its draft, so that neither overwrites the other's.
  addEventListener("storage", (event) => event.key === draftKey(workspace, name) && event.newValue && restore(), { signal });
  addEventListener("beforeunload", (event) => void (isSaved || event.preventDefault()), { signal });
  signal.addEventListener("abort", () => clearTimeout(timer));
  box.node.addEventListener("keydown", (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && trial.form.requestSubmit());
  namesFor(workspace).then((names) => offers.append(names));
  restore();

  const actions = [action("Discard", { title: "Discard the draft?", danger: true, plan: discard }), publishAction(workspace, checkNow, published)];
  const back = flow && [" / ", ui.link(name, "flow", { workspace, name })];
  const writing = el("div.stack", ui.card("Text", saved, box.node, verdict, offers), ui.card("Trial", "Nothing outside is reached or changed", trial.form));
  return [ui.heading(name ? `Edit ${name}` : "New flow", [trail(workspace), back], actions), warnings, el("div.columns.from-top", writing, drawing)];
}

function verdictOf({ mistakes, trouble }, goTo) {
  if (trouble) return ui.notice("warn", "It cannot be checked now", trouble);
  if (!mistakes.length) return ui.badge("good", "No mistakes");
  const item = ({ line, message }) => el("li", el("button", { type: "button", onclick: () => goTo(line ?? 1) }, el("b", `Line ${line ?? 1}`), " ", message));
  return [ui.badge("bad", plural(mistakes.length, "mistake")), el("ul", mistakes.map(item))];
}

/** A mistake belongs to the innermost step around it. */
function mistakeMarks(mistakes, place) {
  const isWithin = /\.(steps|notify|parallel\.[^[]*)\[\d+\]/;
  const own = mistakes.filter((each) => each.place.startsWith(place) && !isWithin.test(each.place.slice(place.length)));
  return own.length ? { state: "failed", badge: el("span.badges", ui.badge("bad", plural(own.length, "mistake"))) } : {};
}

/** It is only a help, so the editor does without a list that cannot be read. */
async function namesFor(workspace) {
  const [offers, flows, secrets] = await Promise.all(["/flow-offers", "/flows", "/secrets"].map((list) => get(within(workspace, list)).catch(() => ({}))));
  const names = (page) => page.items?.map((each) => each.name) ?? [];
  const lists = { Worksheets: offers.worksheets, "Steps to call": offers.steps, "Sub-processes": [...names(flows), ...(offers.workflows ?? [])], Secrets: names(secrets) };
  const line = ([title, all]) => el("p", el("small", title), all?.length ? ui.commas(all.map((each) => el("code", each))) : "None");
  return el("details.names", el("summary", "Names that it can use"), Object.entries(lists).map(line));
}

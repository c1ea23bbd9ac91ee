// Drafts, kept in this browser from the first key on. A flow that is not published yet has the empty name.

const PREFIX = "headrace.draft:";
export const draftKey = (workspace, name) => PREFIX + JSON.stringify([workspace, name]);

/** It has `text`, `samples`, the version that it is `based` on, and when it was `changed`. */
export const readDraft = (workspace, name) => JSON.parse(localStorage.getItem(draftKey(workspace, name)));
export const removeDraft = (workspace, name) => localStorage.removeItem(draftKey(workspace, name));

/** False if the browser has no room. */
export function saveDraft(workspace, name, draft) {
  try {
    localStorage.setItem(draftKey(workspace, name), JSON.stringify({ ...draft, changed: new Date() }));
    return true;
  } catch {
    return false;
  }
}

export function draftsOf(workspace) {
  const all = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX)).map((key) => JSON.parse(key.slice(PREFIX.length)));
  return all.filter(([its]) => its === workspace).map(([, name]) => ({ name, ...readDraft(workspace, name) }));
}

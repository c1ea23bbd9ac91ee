// Changes what is on the page into what a refresh made, keeping every node that is still there.
// So a press, the focus, a selection and a scrolled block outlive the refresh.
// Libraries for this copy `style` as an attribute, which the content security policy forbids.

const CONTROLS = "a, button, summary, [tabindex]";

// A row or a button with a key never turns into another one.
const identity = (node) =>
  node instanceof Element ? `${node.tagName} ${node.dataset.key ?? node.getAttribute("href") ?? node.classList[0]}` : "";

/** Gives `shown` the children of `fresh`. If the focused control goes, the nearest one that is left takes over. */
export function patch(shown, fresh) {
  const around = [];
  for (let node = document.activeElement; shown.contains(node); node = node.parentNode) around.push(node);
  patchChildren(shown, fresh);
  if (!around.length || document.activeElement === around[0]) return;
  const left = around.filter((node) => node.isConnected);
  const nearest = left.map((node) => (node.matches(CONTROLS) ? node : node.querySelector(CONTROLS))).find(Boolean);
  (nearest ?? document.querySelector("main")).focus({ preventScroll: true });
}

function patchChildren(shown, fresh) {
  const spare = Map.groupBy(shown.childNodes, identity);
  const wanted = [...fresh.childNodes].map((node) => {
    const kept = spare.get(identity(node))?.shift();
    return kept ? patchNode(kept, node) : node;
  });
  // Removing comes first, so that the nodes that stay need not be moved.
  for (const node of [...spare.values()].flat()) node.remove();
  let next = shown.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else shown.insertBefore(node, next);
  }
}

function patchNode(shown, fresh) {
  if (!(shown instanceof Element)) {
    if (shown.data !== fresh.data) shown.data = fresh.data;
    return shown;
  }
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    // The reader decides what is unfolded.
    if (name === "open" || value === shown.getAttribute(name)) continue;
    if (name === "style") shown.style.cssText = fresh.style.cssText;
    else if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
  shown.onclick = fresh.onclick;
  // A custom element keeps its own content.
  if (!shown.localName.includes("-")) patchChildren(shown, fresh);
  return shown;
}

// Brings part of the page up to date in place, so that a selection, the focus, open folds and
// the place being read all stay.

// Returns false where something selected was left as it is, and so is out of date.
export function updateInPlace(target, fresh) {
  const selection = getSelection();
  const range = selection.isCollapsed ? null : selection.getRangeAt(0);
  const focused = target.contains(document.activeElement) ? document.activeElement : null;
  const isSelected = (node) => range?.intersectsNode(node);
  let isWhole = true;

  function updateNode(node, wanted) {
    if (node.isEqualNode(wanted)) return;
    if (node.nodeType !== Node.ELEMENT_NODE) {
      if (isSelected(node)) isWhole = false;
      else node.nodeValue = wanted.nodeValue;
      return;
    }
    for (const { name } of [...node.attributes]) {
      if (name !== "open" && !wanted.hasAttribute(name)) node.removeAttribute(name);
    }
    for (const { name, value } of wanted.attributes) {
      if (node.getAttribute(name) !== value) node.setAttribute(name, value);
    }
    updateChildren(node, wanted);
  }

  function updateChildren(parent, wanted) {
    const spare = new Map();
    for (const node of parent.childNodes) {
      if (!spare.has(keyOf(node))) spare.set(keyOf(node), []);
      spare.get(keyOf(node)).push(node);
    }
    const nodes = [...wanted.childNodes].map((child) => {
      const match = spare.get(keyOf(child))?.shift();
      if (match) updateNode(match, child);
      return match ?? child;
    });
    for (const node of [...spare.values()].flat()) {
      if (isSelected(node)) isWhole = false;
      else node.remove();
    }
    // A node loses its selection and its focus if it is moved, so the others move around it.
    let next = parent.firstChild;
    for (const node of nodes) {
      const isHeld = node.parentNode === parent && (isSelected(node) || node.contains(focused));
      const isAhead = next?.compareDocumentPosition(node) & Node.DOCUMENT_POSITION_FOLLOWING;
      if (node === next || (isHeld && isAhead)) next = node.nextSibling;
      else parent.insertBefore(node, next);
    }
  }

  const anchor = range ?? focused;
  const top = anchor?.getBoundingClientRect().top;
  updateChildren(target, fresh);
  const after = anchor?.getBoundingClientRect();
  if (top >= 0 && top < innerHeight && after.height) scrollBy(0, after.top - top);
  return isWhole;
}

// The first class says what a node is. Later ones, such as a finding's severity, may change,
// as may the header's only one.
const keyOf = (node) =>
  node.nodeName === "HEADER" || `${node.nodeName} ${node.dataset?.key ?? node.classList?.[0]}`;

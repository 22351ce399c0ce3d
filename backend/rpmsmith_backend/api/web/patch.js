// Changes a tree to match another, and keeps each node that is in both. The focus, the selection, a click in
// progress and the scroll positions belong to nodes, so they survive. An element is matched by its id, and
// otherwise by its position among the siblings that have none.

export function patchElement(element, template) {
  for (const { name } of [...element.attributes]) {
    if (!template.hasAttribute(name) && name !== "open") element.removeAttribute(name);
  }
  for (const { name, value } of template.attributes) {
    if (element.getAttribute(name) !== value && name !== "open") element.setAttribute(name, value);
  }
  if (!element.dataset.source) patchChildren(element, template); // log.js fills the log pane
}

function indexChildren(parent) {
  const counts = new Map();
  return new Map(
    [...parent.childNodes].map((node) => {
      const key = `${node.nodeName}#${node.id ?? ""}`;
      counts.set(key, (counts.get(key) ?? 0) + 1);
      return [`${counts.get(key)} ${key}`, node];
    }),
  );
}

function patchChildren(parent, template) {
  const nodes = indexChildren(parent);
  const expectedNodes = indexChildren(template);
  for (const [key, node] of nodes) if (!expectedNodes.has(key)) node.remove();
  // Moving an element resets its state, so text that is in its way is moved instead, when its turn comes.
  let previous = null;
  for (const [key, expected] of expectedNodes) {
    const node = nodes.get(key) ?? expected;
    if (node.nodeType === Node.TEXT_NODE) {
      if (node.data !== expected.data) node.data = expected.data;
    } else if (node !== expected) {
      patchElement(node, expected);
    }
    let next = previous ? previous.nextSibling : parent.firstChild;
    if (node.nodeType === Node.ELEMENT_NODE && node !== expected) {
      while (next && next.nodeType !== Node.ELEMENT_NODE) next = next.nextSibling;
    }
    if (next !== node) parent.insertBefore(node, next);
    previous = node;
  }
}

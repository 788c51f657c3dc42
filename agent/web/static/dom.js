// DOM helpers. Text is inserted as text nodes, never as markup.

const MESSAGE_TIMEOUT_MS = 12_000; // A message describes only the time at which it was shown.
const messageTimers = new Map();

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Skips unchanged text, so that a screen reader does not repeat it.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function setTextOrHide(node, text) {
  setText(node, text);
  node.hidden = !text;
}

// Keyed reconciliation: an item whose key is unchanged keeps its node, and with it the focus and any text selection.
export function renderList(list, items, createNode, getKey = JSON.stringify) {
  const oldNodes = new Map([...list.children].map((node) => [node.renderKey, node]));
  const nodes = items.map((item) => {
    const renderKey = getKey(item);
    return oldNodes.get(renderKey) ?? Object.assign(createNode(item), { renderKey });
  });
  for (const node of [...list.children]) if (!nodes.includes(node)) node.remove();
  for (const [index, node] of nodes.entries()) {
    if (list.children[index] !== node) list.insertBefore(node, list.children[index]);
  }
}

export function showMessage(text, id = "message") {
  setTextOrHide(getElement(id), text);
  clearTimeout(messageTimers.get(id));
  messageTimers.set(id, setTimeout(setTextOrHide, MESSAGE_TIMEOUT_MS, getElement(id), ""));
}

export const showError = (text, id = "error") => setTextOrHide(getElement(id), text);
export const clearError = (id = "error") => showError("", id);

// Wraps an event handler so that an exception is shown in the element `errorId`.
export const withErrorReporting = (handler, errorId) => async (event) => {
  if (event?.currentTarget?.ariaDisabled === "true") return; // Unlike `disabled`, this state keeps the focus.
  clearError(errorId);
  try {
    await handler(event);
  } catch (error) {
    showError(error.message, errorId);
  }
};

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

// The taught narrations, and the latest learned ones.

import { sendJson } from "./api.js";
import { createElement, getElement, renderList, withErrorReporting } from "./dom.js";
import { state, subscribe } from "./store.js";

function createTaughtItem({ text, examples }) {
  const onclick = withErrorReporting(async () => {
    if (confirm(`Remove “${text}” and its examples?`)) await sendJson("DELETE", "/api/taught", { text });
  }, "vocabulary-error");
  const removeButton = createElement("button", { onclick, ariaLabel: `Remove ${text}` }, "×");
  return createElement("li", { title: `${examples} example${examples === 1 ? "" : "s"}` }, text, removeButton);
}

subscribe(() => {
  renderList(getElement("taught"), state.taught.toReversed(), createTaughtItem);
  renderList(getElement("learned"), state.learned.toReversed(), ({ text, scene }) =>
    createElement("li", { title: scene }, text),
  );
});

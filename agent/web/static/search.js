// Search of the journal. A result opens its row in the timeline.

import { sendJson } from "./api.js";
import { createElement, getElement, renderList, setTextOrHide } from "./dom.js";
import * as format from "./format.js";
import { getCameraName, selectTimeRange, state, subscribe } from "./store.js";

const PAGE_SIZE = 20;
const MAX_RESULTS = 1000;
const form = getElement("search");
const resultList = getElement("search-results");
const moreButton = getElement("search-more");
let activeQuery = null; // A response to any other query is stale.
let historyVersion = 0;

function createResultRow(row) {
  const { text, camera, start, end, certainty, matched_by } = row;
  const [startTime, endTime] = format.getRowTimes(row);
  const match = matched_by === "image" && "matched by appearance";
  const lines = [
    format.joinDetails(format.formatTime(startTime), format.formatDuration(end - start), camera),
    format.joinDetails(format.formatRowConfidence(row), match, format.formatFilePosition(row)),
  ];
  const button = createElement(
    "button",
    { title: row.file ?? "", onclick: () => selectTimeRange([startTime, endTime], camera) },
    createElement("span", { className: "text" }, certainty === "possibly" ? `Possibly: ${text}` : text),
    ...lines.map((line) => createElement("small", { className: "muted" }, line)),
  );
  return createElement("li", {}, button);
}

function renderResults(rows, message) {
  const firstNewIndex = document.activeElement === moreButton ? resultList.children.length : -1;
  renderList(resultList, rows.slice(0, activeQuery?.limit), createResultRow);
  resultList.children[firstNewIndex]?.firstChild.focus();
  setTextOrHide(getElement("search-message"), message);
  moreButton.hidden = !(rows.length > activeQuery?.limit);
}

async function runSearch(query) {
  activeQuery = query;
  if (!query) return renderResults([], "");
  try {
    const limit = Math.min(query.limit + 1, MAX_RESULTS); // The extra row shows whether there are more.
    const response = await sendJson("POST", "/api/search", { ...query, limit, time_zone: format.TIME_ZONE });
    const rows = await response.json();
    const limitMessage =
      rows.length === MAX_RESULTS ? `These are the best ${MAX_RESULTS}. Choose a time for others.` : "";
    if (activeQuery === query) renderResults(rows, rows.length ? limitMessage : "Nothing in the journal matches that.");
  } catch (error) {
    if (activeQuery === query) renderResults([], error.message);
  }
}

form.onsubmit = (event) => {
  event.preventDefault();
  const { text, since, scope } = form.elements;
  runSearch({
    text: text.value,
    since: since.value || null,
    camera: scope.value ? getCameraName() : null,
    limit: PAGE_SIZE,
  });
};
moreButton.onclick = () => runSearch({ ...activeQuery, limit: 2 * activeQuery.limit });
form.elements.text.oninput = ({ target }) => {
  if (!target.value) runSearch(null);
};
for (const filter of form.querySelectorAll("select")) {
  filter.onchange = () => {
    if (activeQuery) form.requestSubmit();
  };
}

subscribe(() => {
  form.querySelector("button").disabled = !(state.connected && state.ready);
  if (historyVersion !== state.historyVersion) renderResults([], ""); // They may have been erased.
  if (!state.connected || !state.ready) return;
  const camera = activeQuery?.camera && getCameraName();
  if (activeQuery && (historyVersion !== state.historyVersion || camera !== activeQuery.camera)) {
    runSearch({ ...activeQuery, camera });
  }
  historyVersion = state.historyVersion;
});

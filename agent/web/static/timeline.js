// One page of the selected day's narrations, newest first.
// `state.position` selects the page: its rows start before `until`, or follow `cursor`. After a jump from a search
// result or an activity, the rows from `targetStart` on are highlighted.

import {
  buildDayPath,
  fetchNarrations,
  findEarlierDay,
  findLaterDay,
  handleClick,
  hasEarlierDay,
  hasLaterDay,
} from "./day.js";
import { createElement, getElement, renderList } from "./dom.js";
import { deleteRow, openCorrectionDialog } from "./editing.js";
import * as format from "./format.js";
import { watchResource } from "./resource.js";
import * as store from "./store.js";

const { getCameraName, getDayRange, getJournalCamera, getSelectedCamera, selectDay, state, subscribe } = store;
const PAGE_SIZE = 30;
const timeline = getElement("timeline");
let page = { narrations: [], cursor: null };
let renderedPosition;

function getPagePath() {
  const { until = getDayRange().until, cursor } = state.position;
  return buildDayPath("/api/narrations", { until: new Date(until), cursor, limit: PAGE_SIZE });
}

const isLatestPage = () => Object.keys(state.position).length === 0;
const getSelectedDay = () => format.formatDay(getDayRange().since);

async function showEarlierPage() {
  if (page.cursor) selectDay(getSelectedDay(), { cursor: page.cursor });
  else selectDay(await findEarlierDay());
}

async function showLaterPage() {
  const since = page.narrations.length && new Date(format.getRowTimes(page.narrations[0])[1] + 1);
  const canHaveLaterRows = !isLatestPage() && since && since < getDayRange().until;
  let rows = canHaveLaterRows ? await fetchNarrations({ since, order: "oldest", limit: PAGE_SIZE + 1 }) : [];
  if (!rows.length && hasLaterDay()) {
    selectDay(await findLaterDay());
    rows = await fetchNarrations({ order: "oldest", limit: PAGE_SIZE + 1 });
  }
  selectDay(getSelectedDay(), rows.length > PAGE_SIZE ? { until: format.getRowTimes(rows.at(-1))[0] } : {});
}

function createAction(name, row, handler) {
  const ariaLabel = `${name} “${row.text}” at ${format.formatTimeOfDay(format.getRowTimes(row)[0])}`;
  return createElement("button", {
    className: name.toLowerCase(),
    title: name,
    ariaLabel,
    onclick: () => handler(row),
  });
}

function createActions(row) {
  return [createAction("Correct", row, openCorrectionDialog), createAction("Delete", row, deleteRow)];
}

// The demo is not journalled, so its rows are those that the event stream has sent.
function getRows() {
  const isJournalled = !state.journalCameras || getJournalCamera();
  return isJournalled ? page.narrations : state.streamedRows.filter(({ camera }) => camera === getCameraName());
}

function createRow(row) {
  const [start, end] = format.getRowTimes(row).map(format.formatTimeOfDay);
  const duration = row.isOpen ? "now" : format.formatDuration(row.end - row.start);
  const details = format.joinDetails(format.formatRowConfidence(row), format.formatFilePosition(row));
  return createElement(
    "li",
    { className: row.isOpen ? "open" : "" },
    createElement(
      "span",
      { className: "times muted" },
      row.isOpen ? start : `${start}–${end}`,
      createElement("span", { className: "duration" }, duration),
    ),
    createElement(
      "p",
      {},
      createElement("span", { className: "text" }, row.text),
      createElement("small", { className: "muted", title: row.file ?? "" }, details),
    ),
    createElement("span", { className: "actions" }, ...(row.isStreamed ? [] : createActions(row))),
  );
}

function renderRows() {
  const openId = state.connected && getSelectedCamera()?.narration?.id;
  const rows = getRows().map((row) => ({ ...row, isOpen: row.id === openId }));
  const focusedRow = document.activeElement.closest("#timeline li");
  const focusedIndex = [...timeline.children].indexOf(focusedRow);
  renderList(timeline, rows, createRow);
  for (const [index, row] of rows.entries()) {
    const [start, end] = format.getRowTimes(row);
    timeline.children[index].classList.toggle("target", (start + end) / 2 >= renderedPosition?.targetStart);
  }
  if (focusedRow && !focusedRow.isConnected) {
    (timeline.children[focusedIndex]?.querySelector("button") ?? timeline).focus({ preventScroll: true });
  }
  getElement("earlier").ariaDisabled = !page.cursor && !hasEarlierDay();
  getElement("later").ariaDisabled = isLatestPage() && !hasLaterDay();
}

// After paging or a jump, scrolls to the first row.
function revealFirstRow() {
  const firstRow = timeline.firstElementChild;
  const hasTarget = "targetStart" in state.position;
  if (document.activeElement.closest(".pager")) firstRow?.scrollIntoView({ block: "nearest" });
  if (hasTarget && !document.activeElement.closest(".lanes")) {
    // A lane keeps the focus, for its next occurrence.
    timeline.focus({ preventScroll: true });
    firstRow?.scrollIntoView({ block: "center" });
  }
}

handleClick("earlier", showEarlierPage);
handleClick("later", showLaterPage);
subscribe(renderRows);
watchResource(
  getPagePath,
  () => [state.narrationVersion, state.position],
  (body) => {
    page = body ?? { narrations: [], cursor: null };
    const hasMoved = renderedPosition !== state.position;
    renderedPosition = state.position;
    renderRows();
    if (hasMoved) revealFirstRow();
  },
);

// The day's activities on a time axis: one lane for each, with its total.

import { buildDayPath } from "./day.js";
import { createElement, getElement, renderList, setText } from "./dom.js";
import { deleteRow } from "./editing.js";
import { formatDuration, formatTimeOfDay, getRowTimes, joinDetails } from "./format.js";
import { watchResource } from "./resource.js";
import { getDayRange, selectTimeRange, state } from "./store.js";

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const TRACK_WIDTH = 1000;
const TICK_INTERVALS_MS = [1, 2, 5, 10, 15, 30, 60, 120, 180, 240, 360].map((minutes) => minutes * 60_000);
const MAX_INTERVAL_COUNT = 6;
const COLLAPSED_LANE_COUNT = 8;
const GAP_LABELS = new Map([
  ["(no activity)", "No activity"],
  ["(silence)", "Silence"],
]); // Rows of the report.
const expandButton = getElement("all-lanes");
let lanes = new Map(); // By activity id, longest total first.
let axis, selectedId;

// Returns the shortest axis with round ticks that covers the times from `first` to `last`.
function createAxis(first, last) {
  const midnight = getDayRange().since.getTime();
  const candidates = TICK_INTERVALS_MS.map((interval) => {
    const start = midnight + Math.floor((first - midnight) / interval) * interval;
    const intervalCount = Math.max(1, Math.ceil((last - start) / interval));
    return { start, interval, intervalCount, length: interval * intervalCount };
  });
  return candidates.find(({ intervalCount }) => intervalCount <= MAX_INTERVAL_COUNT);
}

function renderAxis() {
  const ticks = Array.from({ length: axis.intervalCount + 1 }, (_, index) => {
    const tick = createElement("span", {}, formatTimeOfDay(axis.start + index * axis.interval).slice(0, 5));
    tick.style.left = `${(100 * index) / axis.intervalCount}%`;
    return tick;
  });
  getElement("axis").replaceChildren(...ticks);
  getElement("lanes").style.setProperty("--interval-count", axis.intervalCount);
}

// A click selects the occurrence nearest to the pointer. From the keyboard, each press selects the next one.
function selectOccurrence(activity, { currentTarget, clientX, detail }) {
  const { rows, spans } = lanes.get(activity);
  const { left, width } = currentTarget.querySelector("svg").getBoundingClientRect();
  const pointerTime = axis.start + (axis.length * (clientX - left)) / width;
  const getDistance = ([start, end]) => Math.max(start - pointerTime, pointerTime - end);
  const nextIndex = (rows.findIndex(({ id }) => id === selectedId) + 1) % rows.length;
  const index = detail ? spans.indexOf(spans.toSorted((a, b) => getDistance(a) - getDistance(b))[0]) : nextIndex;
  selectedId = rows[index].id;
  selectTimeRange(spans[index]);
  renderOccurrence();
}

const getSelectedRow = () => [...lanes.values()].flatMap(({ rows }) => rows).find(({ id }) => id === selectedId);

function renderOccurrence() {
  const row = getSelectedRow();
  getElement("occurrence").hidden = !row;
  if (!row) return;
  const times = getRowTimes(row).map(formatTimeOfDay).join("–");
  setText(getElement("occurrence-text"), joinDetails(row.text, times, formatDuration(row.end - row.start)));
}

function createLane(activity) {
  const track = document.createElementNS(SVG_NAMESPACE, "svg");
  const attributes = {
    class: "track",
    viewBox: `0 0 ${TRACK_WIDTH} 1`,
    preserveAspectRatio: "none",
    "aria-hidden": true,
  };
  for (const [name, value] of Object.entries(attributes)) track.setAttribute(name, value);
  track.append(document.createElementNS(SVG_NAMESPACE, "path"));
  // A hash, so that an activity has the same colour on every day.
  const hue = [...activity].reduce((hash, character) => (hash * 31 + character.codePointAt(0)) % 360, 0);
  track.style.setProperty("--hue", hue);
  const properties = { className: "lane", value: activity, onclick: (event) => selectOccurrence(activity, event) };
  const children = [createElement("span", {}), track, createElement("span", { className: "muted" })];
  return createElement("li", {}, createElement("button", properties, ...children));
}

function renderLane(button) {
  const { seconds, rows, spans } = lanes.get(button.value);
  const [labelNode, track, totalNode] = button.children;
  const toX = (time) => ((TRACK_WIDTH * (time - axis.start)) / axis.length).toFixed(1);
  track.firstChild.setAttribute(
    "d",
    spans.map(([start, end]) => `M${toX(start)} 0H${toX(end)}V1H${toX(start)}z`).join(""),
  );
  setText(labelNode, rows.at(-1).text);
  setText(totalNode, formatDuration(seconds));
  const [first, last] = [spans[0][0], spans.at(-1)[1]].map(formatTimeOfDay);
  button.title = `${spans.length === 1 ? "Once" : `${spans.length} times`} from ${first} to ${last}`;
}

function renderLanes() {
  const isExpanded = expandButton.ariaExpanded === "true";
  const list = getElement("lanes");
  renderList(list, [...lanes.keys()].slice(0, isExpanded ? undefined : COLLAPSED_LANE_COUNT), createLane);
  for (const button of list.querySelectorAll("button")) renderLane(button);
  expandButton.hidden = lanes.size <= COLLAPSED_LANE_COUNT;
  setText(expandButton, isExpanded ? "Show fewer" : `Show all ${lanes.size}`);
}

function renderActivities(body) {
  const { since, until } = getDayRange();
  const clampToDay = (time) => Math.min(Math.max(time, since), until);
  const rowsByActivity = Map.groupBy(body?.activities ?? [], ({ activity }) => activity);
  lanes = new Map();
  for (const { name, seconds } of body?.totals ?? []) {
    const rows = rowsByActivity.get(name);
    if (rows) lanes.set(name, { seconds, rows, spans: rows.map((row) => getRowTimes(row).map(clampToDay)) });
  }
  const gaps = (body?.totals ?? []).filter(({ name }) => GAP_LABELS.has(name));
  setText(
    getElement("gaps"),
    joinDetails(...gaps.map(({ name, seconds }) => `${GAP_LABELS.get(name)}: ${formatDuration(seconds)}`)),
  );
  getElement("activities").hidden = !lanes.size;
  if (lanes.size) {
    const spanLists = [...lanes.values()].map(({ spans }) => spans);
    axis = createAxis(
      Math.min(...spanLists.map((spans) => spans[0][0])),
      Math.max(...spanLists.map((spans) => spans.at(-1)[1])),
    );
    renderAxis();
  }
  renderLanes();
  renderOccurrence();
}

getElement("delete-occurrence").onclick = () => deleteRow(getSelectedRow());
expandButton.onclick = () => {
  expandButton.ariaExpanded = expandButton.ariaExpanded !== "true";
  renderLanes();
};
watchResource(
  () => buildDayPath("/api/activities"),
  () => state.activityVersion,
  renderActivities,
);

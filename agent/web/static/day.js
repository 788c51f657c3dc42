// The day picker, and the download of the day's report.

import { buildPath, getJson, sendRequest } from "./api.js";
import { clearError, createElement, getElement, setText, withErrorReporting } from "./dom.js";
import { formatDay, formatDayTitle, getRowTimes, TIME_ZONE } from "./format.js";
import { watchResource } from "./resource.js";
import * as store from "./store.js";

const { getCameraName, getDayRange, getJournalCamera, selectDay, state } = store;
const dayInput = getElement("day");

export const hasEarlierDay = () => new Date(getJournalCamera()?.first) < getDayRange().since;
export const hasLaterDay = () => new Date(getJournalCamera()?.last) > getDayRange().until;

// Returns the path of `resource` for the selected camera and day, or null if the journal has nothing from the camera.
export function buildDayPath(resource, parameters) {
  return getJournalCamera() ? buildPath(resource, { camera: getCameraName(), ...getDayRange(), ...parameters }) : null;
}

export async function fetchNarrations(parameters) {
  const { narrations } = await getJson(buildDayPath("/api/narrations", parameters));
  return narrations;
}

export async function findEarlierDay() {
  const until = getDayRange().since;
  const [row] = await fetchNarrations({ since: null, until, limit: 1 });
  return formatDay(row ? Math.min(getRowTimes(row)[1], until - 1) : getJournalCamera().first);
}

export async function findLaterDay() {
  const since = getDayRange().until;
  const until = new Date(getJournalCamera().last); // A camera with a wrong clock can have rows in the future.
  const [row] = await fetchNarrations({ since, until, limit: 1, order: "oldest" });
  return formatDay(row ? Math.max(getRowTimes(row)[0], since) : until);
}

async function downloadReport() {
  const response = await sendRequest(
    buildDayPath("/api/report", { by: "segment", format: "csv", time_zone: TIME_ZONE }),
  );
  const href = URL.createObjectURL(await response.blob());
  createElement("a", { href, download: `${getCameraName()}-${formatDay(getDayRange().since)}.csv` }).click();
  URL.revokeObjectURL(href);
}

export function handleClick(id, handler) {
  getElement(id).onclick = withErrorReporting(handler, "review-error");
}

handleClick("previous-day", async () => selectDay(await findEarlierDay()));
handleClick("next-day", async () => selectDay(await findLaterDay()));
handleClick("latest-day", () => selectDay(null));
handleClick("export", downloadReport);
dayInput.onchange = () => dayInput.validity.valid && selectDay(dayInput.value);

store.watch(
  () => [getCameraName(), getDayRange(), formatDay(Date.now())],
  () => {
    const { since } = getDayRange();
    clearError("review-error");
    setText(getElement("day-title"), formatDayTitle(since));
    if (dayInput.value !== formatDay(since)) dayInput.value = formatDay(since); // An assignment interrupts typing.
  },
);

store.subscribe(() => {
  getElement("previous-day").ariaDisabled = !hasEarlierDay();
  getElement("export").ariaDisabled = !getJournalCamera();
  getElement("next-day").ariaDisabled = !hasLaterDay();
  setText(getElement("latest-day"), store.getLatestDay() === formatDay(Date.now()) ? "Today" : "Latest");
});

watchResource(
  () => "/api/journal/cameras",
  () => (getJournalCamera() ? state.activityVersion : [state.activityVersion, state.narrationVersion]),
  (cameras) => cameras && store.updateState({ journalCameras: cameras }),
);

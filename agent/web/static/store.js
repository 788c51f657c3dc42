// The page's state. Views register with `subscribe` or `watch`, and are called after an update.
// The selection is in the URL's fragment, so it survives a reload and works with bookmarks and the Back button.

import { formatDay } from "./format.js";

const subscribers = [];

export const state = {
  connected: null, // Null until the first connection attempt completes.
  rejectionReason: "", // The agent's response, if it rejected the last connection attempt.
  ready: false,
  cameras: [], // The cameras of this agent.
  journalCameras: null, // The cameras in the journal, most recent first. Null until they are loaded.
  taught: [],
  learned: [],
  streamedRows: [], // The latest narrations from the event stream, newest first, for a camera that is not journalled.
  publishingCameraName: null, // The camera to which this device publishes video.
  historyVersion: 0, // Incremented when past events change, as they do after an erasure.
  activityVersion: 0, // Incremented when the journal may have new activities.
  narrationVersion: 0, // Incremented when the journal may have new narrations.
  ...readSelection(),
};

function readSelection() {
  const fragment = new URLSearchParams(location.hash.slice(1));
  const day = fragment.get("day");
  return {
    selectedCameraName: fragment.get("camera"),
    selectedDay: formatDay(`${day}T00:00`) === day ? day : null, // Null follows the camera's latest day.
    position: {}, // The timeline's page. {} is the day's latest rows; see timeline.js.
  };
}

export function getCameraName() {
  const names = [...state.cameras, ...(state.journalCameras ?? [])].map(({ name }) => name);
  const isValid = !state.journalCameras || names.includes(state.selectedCameraName);
  return (isValid && state.selectedCameraName) || names[0];
}

// Each returns undefined unless the selected camera is in that list.
export const getSelectedCamera = () => state.cameras.find(({ name }) => name === getCameraName());
export const getJournalCamera = () => state.journalCameras?.find(({ name }) => name === getCameraName());

export function getLatestDay() {
  return formatDay((!getSelectedCamera()?.live && getJournalCamera()?.last) || Date.now());
}

// Returns the selected day's local midnights, which are 23 or 25 hours apart on a day when the clocks change.
export function getDayRange() {
  const since = new Date(`${state.selectedDay ?? getLatestDay()}T00:00`);
  return { since, until: new Date(since.getFullYear(), since.getMonth(), since.getDate() + 1) };
}

export function selectDay(day, position = {}, camera = getCameraName()) {
  const fragment = `#${new URLSearchParams({ ...(camera && { camera }), ...(day && { day }) })}`;
  if (fragment !== location.hash) history.pushState(null, "", fragment);
  updateState({ ...readSelection(), position });
}

export const selectCamera = (name) => selectDay(null, {}, name);

// Shows and highlights the rows of `camera` between two times in Unix milliseconds.
export function selectTimeRange([start, end], camera) {
  const until = Math.max(start + 1, end);
  selectDay(formatDay(until - 1), { until, targetStart: start }, camera);
}

export const subscribe = (subscriber) => subscribers.push(subscriber);

// Calls `callback` whenever the result of `getValue` changes.
export function watch(getValue, callback) {
  let previousJson;
  subscribe(() => {
    const json = JSON.stringify(getValue());
    if (json === previousJson) return;
    previousJson = json;
    callback();
  });
}

export function updateState(changes) {
  Object.assign(state, changes);
  for (const subscriber of subscribers) subscriber();
}

export const invalidateHistory = () => updateState({ historyVersion: state.historyVersion + 1 });

addEventListener("popstate", () => updateState(readSelection()));

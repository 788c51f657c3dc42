// Updates the store from the agent's server-sent events, and reconnects for as long as the page is open.
// It uses `fetch`, because EventSource can neither send the session header nor report why it was rejected.

import { createSession, HttpError, sendRequest } from "./api.js";
import { clearError } from "./dom.js";
import { getCameraName, invalidateHistory, state, updateState } from "./store.js";

const HEARTBEAT_TIMEOUT_MS = 10_000; // The agent sends its state every two seconds.
const RECONNECT_DELAY_MS = 2_000;
const REFRESH_THROTTLE_MS = 500;
const POLL_INTERVAL_MS = 10_000; // Other processes write to the journal too, and open activities grow.
const MAX_STREAMED_ROWS = 30;
const pendingVersions = new Set();

// Increments `state[name]` after a delay, so that a burst of events causes one reload.
function scheduleRefresh(name) {
  if (pendingVersions.has(name)) return;
  pendingVersions.add(name);
  setTimeout(() => {
    pendingVersions.delete(name);
    updateState({ [name]: state[name] + 1 });
  }, REFRESH_THROTTLE_MS);
}

// An end event replaces the row of its start event.
function addStreamedRow(event) {
  const end = event.end ?? event.start;
  const startRow = state.streamedRows.find(({ id }) => id === event.id);
  const row = { ...event, time: (startRow ?? event).time, ended: event.time, end, isStreamed: true };
  const otherRows = state.streamedRows.filter((other) => other !== startRow);
  updateState({ streamedRows: [row, ...otherRows].slice(0, MAX_STREAMED_ROWS) });
}

const MESSAGE_HANDLERS = {
  history() {
    updateState({ streamedRows: [] }); // They may have been erased.
    invalidateHistory();
  },
  event(event) {
    const { type, camera } = event;
    if (type === "start" || type === "end") addStreamedRow(event);
    if (camera !== getCameraName()) return;
    if (type === "start" || type === "end") scheduleRefresh("narrationVersion");
    if (type.startsWith("activity_")) scheduleRefresh("activityVersion");
  },
  state(agentState) {
    // An error from before the reconnection is stale.
    if (state.connected === false) ["error", "review-error", "vocabulary-error"].forEach((id) => clearError(id));
    updateState({ ...agentState, connected: true });
  },
};

let activeController, timer;

function restartTimer(callback, milliseconds) {
  clearTimeout(timer);
  timer = setTimeout(callback, milliseconds);
}

// Yields [name, data] for each message, which the agent writes as one `event:` line and one `data:` line.
async function* readMessages(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let incompleteMessage = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const messages = (incompleteMessage + chunk.value).split("\n\n");
    incompleteMessage = messages.pop();
    for (const message of messages) {
      const [name, data] = message.split("\n").map((line) => line.slice(line.indexOf(" ") + 1));
      yield [name, JSON.parse(data)];
    }
  }
}

async function connect() {
  activeController?.abort();
  const controller = new AbortController();
  activeController = controller;
  const resetHeartbeatTimer = () => restartTimer(() => controller.abort(), HEARTBEAT_TIMEOUT_MS);
  let rejectionReason = "";
  try {
    resetHeartbeatTimer();
    await createSession();
    // A browser allows only six connections to a host, so a hidden tab releases its connection.
    if (document.hidden) return;
    const response = await sendRequest("/api/events", { signal: controller.signal });
    for await (const [name, data] of readMessages(response)) {
      resetHeartbeatTimer();
      MESSAGE_HANDLERS[name](data);
    }
  } catch (error) {
    if (error instanceof HttpError) rejectionReason = error.message;
    else if (error.name !== "AbortError") console.error(error);
  }
  if (controller !== activeController) return;
  restartTimer(connect, RECONNECT_DELAY_MS);
  updateState({ connected: false, rejectionReason });
}

setInterval(
  () => document.hidden || ["narrationVersion", "activityVersion"].forEach(scheduleRefresh),
  POLL_INTERVAL_MS,
);
document.addEventListener("visibilitychange", connect);
connect();

// The camera picker, the status indicator and the current narration.

import { createElement, getElement, renderList, setText, showError } from "./dom.js";
import { formatConfidence, joinDetails } from "./format.js";
import { getCameraName, getSelectedCamera, selectCamera, state, subscribe } from "./store.js";

// For each status: the indicator's label, and the text shown while there is no frame.
const STATUS_TEXTS = {
  loading: ["Connecting", ""],
  disconnected: ["No connection", ""],
  starting: ["Starting", "The model is loading. The very first start takes some minutes."],
  recorded: ["Journal only", ""],
  connecting: ["Waiting", "Waiting for the camera."],
  offline: ["Offline", "The camera is offline. Narration resumes when it reconnects."],
  finished: ["Finished", "The file has ended."],
  paused: ["Paused", "Paused. No video is analysed or stored."],
  online: ["Live", ""],
};
const PUBLISH_HINT = "Press “Use this camera” and this device becomes the camera.";
const recordedSelect = getElement("recorded-cameras");

const getCameraStatus = ({ status, live }) => (status === "offline" && !live ? "finished" : status);

function getStatus() {
  if (!state.connected) return state.connected === null ? "loading" : "disconnected";
  if (!state.ready) return "starting";
  return getSelectedCamera() ? getCameraStatus(getSelectedCamera()) : "recorded";
}

function createCameraTab(name) {
  const statusLabel = createElement("small", { className: "muted" });
  return createElement("button", { value: name, onclick: () => selectCamera(name) }, name, " ", statusLabel);
}

const createCameraOption = (value) => createElement("option", { value, disabled: !value }, value || "In the journal…");

// This agent's cameras are tabs. The others in the journal, which may be hundreds of imported files, are options.
function renderCameraPicker() {
  const tabs = getElement("cameras");
  const names = state.cameras.map(({ name }) => name);
  const recordedNames = (state.journalCameras ?? []).map(({ name }) => name).filter((name) => !names.includes(name));
  renderList(tabs, names.length + recordedNames.length > 1 ? names : [], createCameraTab);
  for (const [index, tab] of [...tabs.children].entries()) {
    tab.ariaPressed = tab.value === getCameraName();
    setText(tab.lastChild, state.connected ? STATUS_TEXTS[getCameraStatus(state.cameras[index])][0] : "");
  }
  renderList(recordedSelect, ["", ...recordedNames], createCameraOption);
  const value = recordedNames.includes(getCameraName()) ? getCameraName() : "";
  if (recordedSelect.selectedOptions[0]?.value !== value) recordedSelect.value = value; // An assignment disturbs an open list.
  recordedSelect.classList.toggle("selected", Boolean(value));
  recordedSelect.hidden = !recordedNames.length;
}

function renderStatus() {
  const camera = getSelectedCamera();
  const status = getStatus();
  const [label, description] = STATUS_TEXTS[status];
  const canPublish = camera?.whip && ["connecting", "offline"].includes(status);
  const isOnlyCamera = state.connected && camera && !getElement("cameras").children.length;
  getElement("status").dataset.status = status;
  getElement("live-view").hidden = !camera && !state.publishingCameraName;
  setText(getElement("status"), isOnlyCamera ? joinDetails(camera.name, label) : label);
  setText(getElement("placeholder"), canPublish ? PUBLISH_HINT : description);
  const connectionError = state.rejectionReason || "The agent does not respond. Reconnecting.";
  showError(status === "disconnected" ? connectionError : "", "connection-error");
}

function renderNarration() {
  const narration = state.connected ? getSelectedCamera()?.narration : null;
  setText(getElement("narration"), narration?.text ?? "");
  setText(
    getElement("narration-details"),
    narration ? joinDetails(formatConfidence(narration.confidence), narration.scene) : "",
  );
}

recordedSelect.onchange = () => selectCamera(recordedSelect.value);
subscribe(renderCameraPicker);
subscribe(renderStatus);
subscribe(renderNarration);

// Publishes this device's camera by WHIP, and reconnects when the connection fails.

import { getJson } from "./api.js";
import { clearError, getElement, setText, showError, sleep, withErrorReporting } from "./dom.js";
import { getSelectedCamera, state, subscribe, updateState } from "./store.js";
import { WhipSession } from "./whip.js";

const RECONNECT_DELAY_MS = 1_500;
const CAMERA_ERROR_MESSAGES = {
  NotAllowedError: "Camera permission was denied. Allow it in the browser's settings for this page.",
  NotFoundError: "This device has no camera.",
  NotReadableError: "The camera is in use by another app.",
};

const [publishButton, flipButton, preview] = ["publish", "flip", "preview"].map(getElement);
let facingMode = "environment";
// While publishing: { track, session, wakeLock }. After each await, a function checks that its publisher is still this.
let activePublisher = null;

async function openCamera(publisher) {
  if (!navigator.mediaDevices) throw new Error("A browser allows camera access only over HTTPS or on localhost.");
  publisher.track?.stop(); // Many phones cannot have both cameras open.
  // The model's input is small, so a higher resolution would only drain the battery.
  const video = { facingMode, width: 640, height: 480, frameRate: 15 };
  const stream = await navigator.mediaDevices.getUserMedia({ video }).catch((error) => {
    throw new Error(CAMERA_ERROR_MESSAGES[error.name] ?? error.message);
  });
  [publisher.track] = stream.getTracks();
  if (publisher !== activePublisher) return publisher.track.stop();
  publisher.track.onended = () => stopPublishing("The camera was disconnected.");
  preview.srcObject = stream;
  await publisher.session?.replaceTrack(publisher.track);
}

async function acquireWakeLock() {
  const publisher = activePublisher;
  if (!publisher || document.hidden) return;
  publisher.wakeLock = await navigator.wakeLock?.request().catch(() => null);
  if (publisher !== activePublisher) publisher.wakeLock?.release();
}

async function isCameraOnline(name) {
  const agentState = await getJson("/api/state").catch(() => null);
  return agentState?.cameras.some((camera) => camera.name === name && camera.status === "online");
}

async function startPublishing({ name, whip }) {
  const publisher = {};
  activePublisher = publisher;
  updateState({ publishingCameraName: name });
  try {
    await openCamera(publisher);
    acquireWakeLock();
    while (publisher === activePublisher) await runSession(publisher, name, whip);
  } catch (error) {
    if (publisher === activePublisher) stopPublishing(error.message);
  }
}

// Runs one WHIP session to its end. Returns if the caller should reconnect, and throws if it should not.
async function runSession(publisher, cameraName, endpoint) {
  const session = new WhipSession();
  publisher.session = session;
  let reason = "The connection to the agent was lost.";
  let wasClosedByAgent;
  try {
    await session.replaceTrack(publisher.track);
    await session.run(endpoint, () => clearError());
    if (!session.hasConnected) reason = "Video does not reach the agent. Is a firewall blocking UDP?";
  } catch (error) {
    if (error.status < 500) throw error; // A client error would recur on a retry.
    reason = error.message;
  } finally {
    publisher.session = null;
    wasClosedByAgent = await session.close();
  }
  if (publisher !== activePublisher) return;
  showError(`${reason} Reconnecting.`);
  await sleep(RECONNECT_DELAY_MS);
  // Two devices that both kept reconnecting would replace each other's session indefinitely.
  if (wasClosedByAgent && (await isCameraOnline(cameraName))) {
    throw new Error("Another device is now publishing to this camera.");
  }
}

function stopPublishing(errorMessage = "") {
  activePublisher?.session?.close();
  activePublisher?.track?.stop();
  activePublisher?.wakeLock?.release();
  activePublisher = null;
  preview.srcObject = null;
  showError(errorMessage);
  updateState({ publishingCameraName: null });
}

publishButton.onclick = withErrorReporting(() =>
  activePublisher ? stopPublishing() : startPublishing(getSelectedCamera()),
);
flipButton.onclick = () => {
  facingMode = facingMode === "user" ? "environment" : "user";
  openCamera(activePublisher).catch((error) => stopPublishing(error.message));
};
document.addEventListener("visibilitychange", acquireWakeLock);
addEventListener("pagehide", () => stopPublishing());

subscribe(() => {
  const camera = getSelectedCamera();
  const isPublishingSelected = activePublisher && state.publishingCameraName === camera?.name;
  publishButton.hidden = !(activePublisher || camera?.whip);
  publishButton.classList.toggle("primary", !activePublisher);
  setText(publishButton, activePublisher ? "Stop camera" : "Use this camera");
  flipButton.hidden = !isPublishingSelected;
  preview.hidden = !isPublishingSelected || camera.status === "paused";
});

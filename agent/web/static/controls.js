// The pause button and the query buttons.

import { getCameraPath, sendJson } from "./api.js";
import { clearError, getElement, setText, showMessage, withErrorReporting } from "./dom.js";
import { getSelectedCamera, state, subscribe } from "./store.js";

const DETAIL_TIMEOUT_MS = 900_000; // The first request builds a model.
const pauseButton = getElement("pause");
const queryButtons = [...getElement("queries").children];
let renderedCameraName;

pauseButton.onclick = withErrorReporting(() => {
  const { name, status } = getSelectedCamera();
  return sendJson("PUT", getCameraPath(name, "enabled"), { enabled: status === "paused" });
});

for (const button of queryButtons) {
  button.onclick = withErrorReporting(async () => {
    const { query, label } = button.dataset;
    const { name } = getSelectedCamera();
    const isGenerated = query === "detail";
    if (isGenerated) showMessage("Generating. The first answer takes some minutes.");
    const signal = isGenerated ? AbortSignal.timeout(DETAIL_TIMEOUT_MS) : undefined;
    const response = await sendJson("POST", getCameraPath(name, "ask"), { query }, { signal });
    const { text } = await response.json();
    if (name !== getSelectedCamera()?.name) return;
    showMessage(text ? `${label}: ${text}` : "Nothing has been narrated yet.");
  });
}

subscribe(() => {
  const { name, status, live } = getSelectedCamera() ?? {};
  if (name !== renderedCameraName) clearError();
  if (name !== renderedCameraName || !state.connected) showMessage("");
  renderedCameraName = name;
  pauseButton.hidden = !live;
  pauseButton.disabled = !state.connected;
  setText(pauseButton, status === "paused" ? "Resume" : "Pause");
  for (const button of queryButtons) button.disabled = !(state.connected && state.ready && status === "online");
});

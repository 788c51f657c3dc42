// The teaching form.

import { getCameraPath, sendJson, TEACH_TIMEOUT_MS } from "./api.js";
import { getElement, setText, showMessage, withErrorReporting } from "./dom.js";
import { getSelectedCamera, state, subscribe } from "./store.js";

const form = getElement("teach");
const submitButton = form.querySelector("button");
let isRequestPending = false;

form.onsubmit = withErrorReporting(async (event) => {
  event.preventDefault();
  isRequestPending = true;
  renderSubmitButton();
  try {
    const path = getCameraPath(getSelectedCamera().name, "teach");
    const signal = AbortSignal.timeout(TEACH_TIMEOUT_MS);
    const submittedText = form.elements.text.value;
    const response = await sendJson("POST", path, { text: submittedText }, { signal });
    const { text } = await response.json();
    if (form.elements.text.value === submittedText) form.reset(); // Keeps text typed during the request.
    showMessage(`Taught: ${text}. Teach it again from other angles to improve recognition.`);
  } finally {
    isRequestPending = false;
    renderSubmitButton();
  }
});

function renderSubmitButton() {
  const canTeach = state.connected && state.ready && getSelectedCamera()?.status === "online";
  submitButton.disabled = isRequestPending || !canTeach;
  setText(submitButton, isRequestPending ? "Teaching…" : "Teach");
}

subscribe(renderSubmitButton);

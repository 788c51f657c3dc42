// Correcting and deleting a row of the journal.

import { sendJson, sendRequest, TEACH_TIMEOUT_MS } from "./api.js";
import { clearError, getElement, setText, showMessage, withErrorReporting } from "./dom.js";
import { formatFilePosition, formatTime, getRowTimes, joinDetails } from "./format.js";
import { invalidateHistory } from "./store.js";

const dialog = getElement("correction-dialog");
const form = getElement("correction");
const { text: textInput, teach: teachInput, save: saveButton, cancel: cancelButton } = form.elements;
let editedRow;

const getRowPath = ({ id, activity }) => `/api/${activity ? "activities" : "narrations"}/${encodeURIComponent(id)}`;
const formatStartTime = (row) => formatTime(getRowTimes(row)[0]);

export async function deleteRow(row) {
  if (!confirm(`Delete “${row.text}” at ${formatStartTime(row)}? This cannot be undone.`)) return;
  try {
    await sendRequest(getRowPath(row), { method: "DELETE", signal: AbortSignal.timeout(TEACH_TIMEOUT_MS) });
    showMessage(`The ${row.activity ? "activity" : "narration"} is deleted.`, "review-message");
  } catch (error) {
    showMessage(error.message, "review-message");
  }
  invalidateHistory();
}

export function openCorrectionDialog(row) {
  editedRow = row;
  textInput.value = row.text;
  teachInput.checked = true;
  setText(getElement("correction-row"), joinDetails(formatStartTime(row), row.camera, formatFilePosition(row)));
  clearError("correction-error");
  renderSaveButton(false);
  dialog.showModal();
  textInput.select();
}

function renderSaveButton(isPending) {
  saveButton.ariaDisabled = isPending;
  setText(saveButton, isPending ? "Saving…" : "Save");
}

cancelButton.onclick = () => dialog.close();
form.onsubmit = withErrorReporting(async (event) => {
  event.preventDefault();
  if (saveButton.ariaDisabled === "true") return;
  const row = editedRow;
  renderSaveButton(true);
  try {
    const body = { text: textInput.value, teach: teachInput.checked };
    const response = await sendJson("PATCH", getRowPath(row), body, { signal: AbortSignal.timeout(TEACH_TIMEOUT_MS) });
    const { text, taught, warning } = await response.json();
    if (editedRow === row) dialog.close(); // The user may have opened another row meanwhile.
    showMessage(`Corrected${taught ? " and taught" : ""}: ${text}. ${warning ?? ""}`, "review-message");
    invalidateHistory();
  } catch (error) {
    if (editedRow === row && dialog.open) throw error;
    showMessage(error.message, "review-message");
  } finally {
    if (editedRow === row) renderSaveButton(false);
  }
}, "correction-error");

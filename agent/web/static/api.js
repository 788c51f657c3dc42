// HTTP requests to the agent. authentication.py explains the session key.

const REQUEST_TIMEOUT_MS = 20_000;
export const TEACH_TIMEOUT_MS = 150_000; // Embedding new text is slow on a small device.
const SESSION_STORAGE_KEY = "session";

export class HttpError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// Like `fetch`, but with the session key and a timeout, and throws HttpError for an error status.
export async function sendRequest(path, options = {}) {
  const headers = { "X-Narrator-Session": localStorage.getItem(SESSION_STORAGE_KEY) ?? "", ...options.headers };
  const signal = options.signal ?? AbortSignal.timeout(REQUEST_TIMEOUT_MS);
  const response = await fetch(path, { ...options, headers, signal }).catch(() => {
    throw new Error("The agent does not respond.");
  });
  if (!response.ok) throw new HttpError(response.status, await response.text());
  return response;
}

export const getJson = async (path) => (await sendRequest(path)).json();

// Omits null and undefined parameters, and writes a Date in ISO 8601.
export function buildPath(path, parameters) {
  const entries = Object.entries(parameters).filter(([, value]) => value != null);
  return `${path}?${new URLSearchParams(entries.map(([name, value]) => [name, value.toISOString?.() ?? value]))}`;
}

export function sendJson(method, path, body, options) {
  const headers = { "Content-Type": "application/json" };
  return sendRequest(path, { method, headers, body: JSON.stringify(body), ...options });
}

// Moves the session key from the sign-in cookie to localStorage, which other ports of this host cannot read.
export async function createSession() {
  const response = await sendRequest("/api/session", { method: "POST" });
  const { key } = await response.json();
  localStorage.setItem(SESSION_STORAGE_KEY, key);
}

export const getCameraPath = (name, resource) => `/api/cameras/${encodeURIComponent(name)}/${resource}`;

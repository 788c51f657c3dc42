// Keeps a view current with a JSON resource of the agent.

import { getJson } from "./api.js";
import { clearError, showError } from "./dom.js";
import { state, subscribe } from "./store.js";

// Calls `render` with the resource at `getPath()`, or with null if there is no path or the request fails.
// It reloads when the path, `getVersion()` or the history changes. Requests never overlap.
export function watchResource(getPath, getVersion, render) {
  let isLoading = false;
  let hasFailed = false;
  let loadedKey;

  async function loadResource() {
    if (isLoading || !state.connected) return;
    const path = getPath();
    const key = JSON.stringify([path, getVersion(), state.historyVersion]);
    if (key === loadedKey) return;
    loadedKey = key;
    isLoading = true;
    const [body, error] = await Promise.resolve(path && getJson(path)).then(
      (body) => [body],
      (error) => [null, error],
    );
    isLoading = false;
    if (error) showError(error.message, "review-error");
    else if (hasFailed) clearError("review-error");
    hasFailed = Boolean(error);
    if (path === getPath()) render(body ?? null);
    else loadedKey = undefined;
    loadResource();
  }

  subscribe(loadResource);
}

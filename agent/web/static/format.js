// Formatting of times, durations and journal rows, in the browser's time zone.

export const TIME_ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;

const padNumber = (value, length = 2) => String(value).padStart(length, "0");
const getYearFormat = (date) => (date.getFullYear() === new Date().getFullYear() ? undefined : "numeric");

// YYYY-MM-DD, the value of a date input.
export function formatDay(time) {
  const date = new Date(time);
  return `${padNumber(date.getFullYear(), 4)}-${padNumber(date.getMonth() + 1)}-${padNumber(date.getDate())}`;
}

export function formatDayTitle(date) {
  const title = date.toLocaleDateString([], {
    weekday: "long",
    year: getYearFormat(date),
    month: "long",
    day: "numeric",
  });
  return formatDay(date) === formatDay(Date.now()) ? "Today" : title;
}

// HH:MM:SS in every locale.
export const formatTimeOfDay = (time) => new Date(time).toTimeString().slice(0, 8);

// Includes the date unless it is today, and the year unless it is this year.
export function formatTime(time) {
  const date = new Date(time);
  const dateText = date.toLocaleDateString([], { year: getYearFormat(date), month: "short", day: "numeric" });
  return formatDay(date) === formatDay(Date.now()) ? formatTimeOfDay(date) : `${dateText} ${formatTimeOfDay(date)}`;
}

export function formatDuration(seconds) {
  if (seconds < 99.5) return `${Math.max(1, Math.round(seconds))} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${padNumber(minutes % 60)} min`;
}

export const formatConfidence = (confidence) => `${Math.round(confidence * 100)}% confidence`;
export const joinDetails = (...details) => details.filter(Boolean).join(" · ");

// The confidence is that of the original text, so a corrected row has none.
export function formatRowConfidence({ corrected, confidence }) {
  return corrected ? "corrected" : confidence != null && formatConfidence(confidence);
}

// "GX010042.MP4 at 1:02:03" for a row of an imported file, and otherwise undefined.
export function formatFilePosition({ file, file_offset, start }) {
  const seconds = Math.floor(file_offset ?? start);
  const offset = `${Math.floor(seconds / 3600)}:${padNumber(Math.floor(seconds / 60) % 60)}:${padNumber(seconds % 60)}`;
  return file && `${file.split("/").at(-1)}\u00a0at\u00a0${offset}`;
}

// The start and end of a journal row in Unix milliseconds: the filming time for a file, else the time of narration.
export function getRowTimes({ time, ended, recorded_at, start, end }) {
  const startTime = Date.parse(recorded_at ?? time);
  return [startTime, recorded_at ? startTime + Math.round((end - start) * 1000) : Date.parse(ended)];
}

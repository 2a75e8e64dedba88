// Times, sizes and the API's identifiers, as people read them.

/** @param {number} number */
const two = (number) => String(number).padStart(2, "0");

/** @param {string | number} time */
export function day(time) {
  const date = new Date(time);
  return `${date.getFullYear()}-${two(date.getMonth() + 1)}-${two(date.getDate())}`;
}

/** @param {string | number} time */
export function clock(time) {
  const date = new Date(time);
  return `${two(date.getHours())}:${two(date.getMinutes())}:${two(date.getSeconds())}`;
}

/**
 * Local time, with the day unless that is today.
 * @param {string | number} time
 */
export function moment(time) {
  return day(time) === day(Date.now()) ? clock(time) : `${day(time)} ${clock(time)}`;
}

export const ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;

/** @param {number} ms */
export function duration(ms) {
  const seconds = Math.round(ms / 1000);
  if (seconds < 90) return `${seconds} s`;
  if (seconds < 90 * 60) return `${Math.round(seconds / 60)} min`;
  if (seconds < 48 * 3600) return `${Math.round(seconds / 3600)} h`;
  const days = Math.round(seconds / 86400);
  return days < 2 * 365 ? `${days} days` : `${Math.round(days / 365.25)} years`;
}

/**
 * How long a call took, which can be far less than a second.
 * @param {number} ms
 */
export function elapsed(ms) {
  return ms < 1000 ? `${ms} ms` : ms < 10_000 ? `${(ms / 1000).toFixed(1)} s` : duration(ms);
}

/** @param {string} time */
export function relative(time) {
  const ahead = Date.parse(time) - Date.now();
  if (Math.abs(ahead) < 1000) return "just now";
  return ahead > 0 ? `in ${duration(ahead)}` : `${duration(-ahead)} ago`;
}

/** @param {number} bytes */
export function size(bytes) {
  if (bytes < 1024) return `${bytes} B`;
  return bytes < 1024 ** 2 ? `${(bytes / 1024).toFixed(1)} KiB` : `${(bytes / 1024 ** 2).toFixed(1)} MiB`;
}

/** @param {number} amount */
export function number(amount) {
  return amount.toLocaleString("en");
}

/**
 * @param {number} amount
 * @param {string} noun
 * @param {string} [plural]
 */
export function count(amount, noun, plural = `${noun}s`) {
  return `${number(amount)} ${amount === 1 ? noun : plural}`;
}

/** @param {string} identifier */
export function words(identifier) {
  return identifier.replaceAll("_", " ");
}

/** @param {string} text */
export function capital(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

/**
 * The end of an id, since ids that were made together begin alike.
 * @param {string} id
 */
export function short(id) {
  return id.slice(-8);
}

// The admin API, and the operator who is signed in to it.

/** @import { Me, Right } from "./types.js" */

// In sessionStorage it ends with the tab, and unlike a cookie it is never sent unasked.
const STORED = "leasegate.credential";
const PATIENCE_MS = 30_000;

export class ApiError extends Error {
  /**
   * @param {number} status 0 if no answer came.
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const session = {
  /** @type {Me | undefined} */
  me: undefined,
  /** Called when the gateway stops accepting the credential. */
  onRefused() {},
};

/** @param {Right} right */
export function may(right) {
  return session.me?.rights.includes(right) ?? false;
}

export function hasCredential() {
  return sessionStorage.getItem(STORED) !== null;
}

export function forgetCredential() {
  sessionStorage.removeItem(STORED);
  session.me = undefined;
}

/**
 * Keeps the credential only if the gateway accepts it.
 * @param {string} credential
 */
export async function signIn(credential) {
  if (!/^[ -~]+$/.test(credential)) throw new ApiError(401, "no header can hold it");
  await request(credential, "GET", "me");
  sessionStorage.setItem(STORED, credential);
}

/**
 * @param {string} path
 * @param {Record<string, string | null | undefined>} query What is empty is left out.
 */
export function withQuery(path, query) {
  const search = String(new URLSearchParams(Object.entries(query).flatMap(([name, value]) => (value ? [[name, value]] : []))));
  return search ? `${path}?${search}` : path;
}

/**
 * @template T
 * @param {string} path Below `v1/`.
 * @param {Record<string, string | null | undefined>} [query]
 * @returns {Promise<T>}
 */
export function get(path, query = {}) {
  return send("GET", withQuery(path, query));
}

/**
 * @template T
 * @param {string} path Below `v1/`.
 * @returns {Promise<T | null>} Null if there is no such item.
 */
export function find(path) {
  return get(path).catch((error) => {
    if (error instanceof ApiError && error.status === 404) return null;
    throw error;
  });
}

/**
 * @template T
 * @param {string} method
 * @param {string} path Below `v1/`.
 * @param {object} [body]
 * @returns {Promise<T>}
 */
export async function send(method, path, body) {
  const credential = sessionStorage.getItem(STORED) ?? "";
  try {
    return await request(credential, method, path, body);
  } catch (error) {
    if (error instanceof ApiError && error.status === 401 && credential === sessionStorage.getItem(STORED)) session.onRefused();
    throw error;
  }
}

/**
 * @param {string} credential
 * @param {string} method
 * @param {string} path
 * @param {object} [body]
 */
async function request(credential, method, path, body) {
  // Relative, since a proxy may put a prefix in front.
  const response = await fetch(`v1/${path}`, {
    method,
    headers: { authorization: `Bearer ${credential}`, ...(body && { "content-type": "application/json" }) },
    body: JSON.stringify(body),
    cache: "no-store",
    signal: AbortSignal.timeout(PATIENCE_MS),
  }).catch(() => undefined);
  const answer = await response?.json().catch(() => undefined);
  if (response && answer && response.ok) return answer;
  if (response && typeof answer?.error === "string") throw new ApiError(response.status, answer.error);
  if (response && !response.ok && response.status < 500) throw new ApiError(response.status, `the answer was HTTP ${response.status}`);
  const doubt = method === "GET" ? "" : ", so this may or may not have taken effect";
  throw new ApiError(0, `the gateway did not answer${doubt}`);
}

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}

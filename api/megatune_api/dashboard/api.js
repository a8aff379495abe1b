// Calls to the service. Addresses are relative, so the dashboard also works under a proxy's path prefix.

import * as json from "./json.js";
import { apiKey, dropKey } from "./session.js";

export const JOBS = "fine_tuning/jobs";
export const CHECKPOINTS = "fine_tuning/checkpoints";
export const EXPORTS = "fine_tuning/exports";
export const EVALUATIONS = "evaluations";
export const FILES = "files";

export const pathOf = (resource, ...rest) => [resource, ...rest.map(encodeURIComponent)].join("/");

/** `status` is 0 when no answer came. `param` names the request's field at fault. */
export class ApiError extends Error {
  constructor(message, status, { param, code } = {}) {
    super(message);
    Object.assign(this, { status, param, code });
  }

  get isTransient() {
    return this.status === 0 || this.status === 429 || this.status >= 500;
  }
}

export const get = async (path, params) => json.parse(await getText(path, params));
export const getText = (path, params) => textOf(send("GET", path, { params }));
export const getStream = async (path) => (await send("GET", path)).body;
export const post = async (path, body, headers) =>
  json.parse(await textOf(send("POST", path, { body, headers })));
export const remove = (path) => send("DELETE", path);
export const tryKey = (key) => send("GET", "project", { key });

/** Like `get`, but null for something that has been deleted. */
export const getIfPresent = (path) =>
  get(path).catch((error) => (error.status === 404 ? null : Promise.reject(error)));

/** The newest `count` items of a list, and whether there are more. */
export async function newest(path, count, params = {}) {
  const items = [];
  let page;
  do {
    const limit = Math.min(count - items.length, 100);
    page = await get(path, { ...params, limit, after: items.at(-1)?.id });
    items.push(...page.data);
  } while (page.has_more && items.length < count);
  return { items, hasMore: page.has_more };
}

/** Save a file through a signed link, so the browser streams it to disk: 200 GB could never pass through a page. */
export async function download(path) {
  try {
    // The browser does not tell a page that a download was refused, so try the request here first.
    await (await getStream(path)).cancel();
    const link = await post("links", { path: `/v1/${path}` });
    Object.assign(document.createElement("a"), { href: `.${link.url}`, download: "" }).click();
  } catch (error) {
    throw new Error(`The download could not start. ${error.message}`);
  }
}

function noAnswer() {
  throw new ApiError("The service does not answer.", 0);
}

const textOf = async (response) => (await response).text().catch(noAnswer);

async function send(method, path, { params = {}, body, headers, key = apiKey() } = {}) {
  const query = new URLSearchParams(Object.entries(params).filter(([, value]) => value != null));
  headers = { ...headers, Authorization: `Bearer ${key}` };
  if (body && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = json.stringify(body);
  }
  const response = await fetch(`v1/${path}${query.size ? `?${query}` : ""}`, { method, headers, body }).catch(
    noAnswer,
  );
  if (response.ok) return response;

  if (response.status === 401) dropKey(key);
  const { error } = await response.json().catch(() => ({}));
  throw new ApiError(error?.message ?? `The service answered ${response.status}.`, response.status, error);
}

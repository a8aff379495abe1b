// Calls to the service. Addresses are relative, so the dashboard also works under a proxy's path prefix.

import { apiKey, signOut } from "./session.js";

export const JOBS = "fine_tuning/jobs";
export const jobPath = (id, ...rest) => [JOBS, encodeURIComponent(id), ...rest].join("/");

/** `status` is 0 when no answer came. `param` names the request's field at fault. */
export class ApiError extends Error {
  constructor(message, status, param) {
    super(message);
    Object.assign(this, { status, param });
  }

  get isTransient() {
    return this.status === 0 || this.status === 429 || this.status >= 500;
  }
}

function address(path, params = {}) {
  const query = new URLSearchParams(Object.entries(params).filter(([, value]) => value != null));
  return `v1/${path}${query.size ? `?${query}` : ""}`;
}

export const get = async (path, params) => (await send("GET", address(path, params))).json();
export const post = async (path, body) => (await send("POST", address(path), { body })).json();
export const remove = async (path) => (await send("DELETE", address(path))).json();
export const tryKey = (key) => send("GET", address(JOBS, { limit: 1 }), { key });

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
  const link = await post("links", { path: `/v1/${path}` });
  Object.assign(document.createElement("a"), { href: `.${link.url}`, download: "" }).click();
}

async function send(method, url, { body, key } = {}) {
  const headers = { Authorization: `Bearer ${key ?? apiKey()}` };
  if (body && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const response = await fetch(url, { method, headers, body }).catch(() => {
    throw new ApiError("The service does not answer.", 0);
  });
  if (response.ok) return response;

  if (response.status === 401 && !key && apiKey()) signOut("The service no longer accepts your key.");
  const { error } = await response.json().catch(() => ({}));
  throw new ApiError(
    error?.message ?? `The service answered ${response.status}.`,
    response.status,
    error?.param,
  );
}

// Numbers and times as people read them.

const formatter = (options) => new Intl.NumberFormat("en", options).format;
const threeDigits = formatter({ maximumSignificantDigits: 3 });
const fourDigits = formatter({ maximumSignificantDigits: 4 });

export const whole = formatter({ maximumFractionDigits: 0 });
export const compact = formatter({ notation: "compact", maximumSignificantDigits: 3 });

export const scientific = (value) => (value ? Number(value.toPrecision(3)).toExponential() : "0");

export function number(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e9)) return scientific(value);
  return size >= 1000 ? whole(value) : fourDigits(value);
}

export function bytes(count) {
  const power = Math.min(Math.floor(Math.log10(Math.max(count, 1)) / 3), 4);
  return `${threeDigits(count / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function duration(seconds) {
  const total = Math.max(Math.round(seconds), 0);
  const [minutes, hours, days] = [60, 3600, 86400].map((unit) => Math.floor(total / unit));
  if (days) return `${days}d ${hours % 24}h`;
  if (hours) return `${hours}h ${minutes % 60}m`;
  return minutes ? `${minutes}m ${total % 60}s` : `${total}s`;
}

export const now = () => Date.now() / 1000;

export function ago(timestamp) {
  const seconds = now() - timestamp;
  return seconds < 60 ? "just now" : `${duration(seconds).split(" ")[0]} ago`;
}

export const moment = (timestamp) =>
  new Date(timestamp * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

export const clock = (timestamp) =>
  new Date(timestamp * 1000).toLocaleTimeString(undefined, { hour12: false });

export const sentence = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");

export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

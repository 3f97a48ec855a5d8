// How figures read. The same as in the terminal, with a digit more where a table has room.

const MISSING = "–";
const EXACT_DB = 140;

const tenths = (value) => (value === null ? MISSING : value.toFixed(1).replace("-0.0", "0.0"));

function decibels(value) {
  if (value === null) return MISSING;
  return value >= EXACT_DB ? "exact" : `${tenths(value)} dB`;
}

function percent(share) {
  if (share === null) return MISSING;
  if (share > 0 && share < 0.0005) return "<0.1%";
  return `${(100 * share).toFixed(share > 0 && share < 0.0995 ? 1 : 0)}%`;
}

function number(value) {
  const magnitude = Math.abs(value);
  if (magnitude >= 1e7 || (magnitude > 0 && magnitude < 1e-4)) return value.toExponential(1);
  return value.toLocaleString("en", { maximumSignificantDigits: 3 });
}

function sizeUnit(bytes) {
  const power = [3, 2].find((each) => bytes >= 1024 ** each) ?? 1;
  return { bytes: 1024 ** power, name: ["KB", "MB", "GB"][power - 1] };
}

function size(bytes) {
  const unit = sizeUnit(bytes);
  return `${tenths(bytes / unit.bytes)} ${unit.name}`;
}

const moment = (seconds) =>
  new Date(1000 * seconds).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Keeps both ends: the block's number is near the start, and the layer's own name at the end. */
const shortened = (name, most) =>
  name.length > most ? `${name.slice(0, 0.7 * most)}…${name.slice(-0.3 * most)}` : name;

import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";

const LICENCE = /^(licen[cs]e|copying)/i;
const OTHER_NOTICE = /^(notice|third.?party)/i;

/** Writes THIRD-PARTY-NOTICES.txt from the bundled packages' own files. */
export function writeNotices(npmFolders, libs) {
  const distributions = readdirSync(libs).filter((name) => name.endsWith(".dist-info"));
  const notices = [
    ...npmFolders.map(npmNotice),
    ...distributions.map((name) => pythonNotice(join(libs, name))),
    read(libs, "qdqlint/page/vendor/THIRD-PARTY-NOTICES.txt"),
  ];
  writeFileSync("THIRD-PARTY-NOTICES.txt", notices.join("\n---\n\n"));
}

function npmNotice(folder) {
  const { name, version } = JSON.parse(read(folder, "package.json"));
  return notice(`${name} ${version}`, folder, readdirSync(folder));
}

function pythonNotice(folder) {
  const files = readdirSync(folder, { recursive: true }).filter((file) => file !== "licenses");
  return notice(basename(folder, ".dist-info").replace("-", " "), folder, files);
}

function notice(title, folder, files) {
  const named = (pattern) => files.filter((file) => pattern.test(basename(file)));
  if (!named(LICENCE).length) {
    throw new Error(`${title} has no licence file to ship.`);
  }
  return [title, ...[...named(LICENCE), ...named(OTHER_NOTICE)].map((file) => read(folder, file))].join("\n\n");
}

function read(folder, file) {
  return readFileSync(join(folder, file), "utf8");
}

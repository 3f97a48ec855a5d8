// Builds dist/: the client as one file, and the licences of the packages in it.
import { copyFileSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { build } from "esbuild";

function licenceNotice(folder) {
  const { name, version } = JSON.parse(readFileSync(join(folder, "package.json"), "utf8"));
  const licence = readdirSync(folder).find((file) => /^licen[cs]e/i.test(file));
  if (!licence) {
    throw new Error(`${name} has no licence file to ship.`);
  }
  return `${name} ${version}\n\n${readFileSync(join(folder, licence), "utf8")}`;
}

const { metafile } = await build({
  entryPoints: ["src/extension.ts"],
  outfile: "dist/extension.js",
  bundle: true,
  external: ["vscode"],
  platform: "node",
  target: "node20",
  metafile: true,
});

const packageFolders = new Set(
  Object.keys(metafile.inputs).flatMap((file) => file.match(/^.*node_modules\/(?:@[^/]+\/)?[^/]+/) ?? []),
);
writeFileSync("dist/third-party-licences.txt", [...packageFolders].map(licenceNotice).join("\n\n---\n\n"));
copyFileSync("../LICENSE", "LICENSE");

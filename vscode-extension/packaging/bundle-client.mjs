import { rmSync } from "node:fs";
import { build } from "esbuild";

/** Builds dist/: the client as one file. Returns the folders of the packages in it. */
export async function bundleClient() {
  rmSync("dist", { recursive: true, force: true });
  const { metafile } = await build({
    entryPoints: ["src/extension.ts"],
    outfile: "dist/extension.js",
    bundle: true,
    external: ["vscode"],
    platform: "node",
    target: "node20",
    metafile: true,
  });
  const inputs = Object.keys(metafile.inputs);
  return [...new Set(inputs.flatMap((file) => file.match(/^.*node_modules\/(?:@[^/]+\/)?[^/]+/) ?? []))];
}

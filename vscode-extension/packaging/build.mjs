// Builds all that goes into the VSIX.
import { copyFileSync } from "node:fs";
import { bundleClient } from "./bundle-client.mjs";
import { bundleServer } from "./bundle-server.mjs";
import { writeNotices } from "./notices.mjs";

writeNotices(await bundleClient(), bundleServer());
copyFileSync("../LICENSE", "LICENSE");

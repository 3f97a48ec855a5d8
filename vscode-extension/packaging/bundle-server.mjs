import { execFileSync } from "node:child_process";
import { copyFileSync, cpSync, readdirSync, rmSync } from "node:fs";
import { basename, join } from "node:path";
import process from "node:process";

const LIBS = "bundled/libs";
const python = process.platform === "win32" ? "python" : "python3";

const SESSION = [
  { id: 1, method: "initialize", params: { capabilities: {} } },
  { id: 2, method: "shutdown" },
  { method: "exit" },
];

function framed(message) {
  const body = JSON.stringify({ jsonrpc: "2.0", ...message });
  return `Content-Length: ${body.length}\r\n\r\n${body}`;
}

/** Builds bundled/: the server, for any platform and any Python from 3.10 on. Returns its libraries' folder. */
export function bundleServer() {
  rmSync("bundled", { recursive: true, force: true });

  // msgpack has no pure wheel. A fixed platform gives every builder the same files, which we then strip.
  execFileSync(
    python,
    [
      ...["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile", "--no-deps"],
      ...["--only-binary=:all:", "--python-version=3.10", "--platform=manylinux2014_x86_64"],
      ...["--target", LIBS, "--requirement", "server/requirements.txt"],
    ],
    { stdio: "inherit" },
  );
  for (const file of readdirSync(LIBS, { recursive: true })) {
    if (file.endsWith(".so")) {
      rmSync(join(LIBS, file));
    }
  }

  cpSync("../lsp_server/qdqlint", join(LIBS, "qdqlint"), {
    recursive: true,
    filter: (source) => basename(source) !== "__pycache__",
  });
  copyFileSync("server/serve.py", "bundled/serve.py");

  // Without site-packages (-S), an import that the bundle lacks fails here and not for a user.
  execFileSync(python, ["-I", "-S", "-B", "bundled/serve.py"], {
    input: SESSION.map(framed).join(""),
    stdio: ["pipe", "ignore", "inherit"],
    timeout: 60_000,
  });
  return LIBS;
}

// Builds bundled/: the server and its dependencies, for any platform and any Python from 3.10 on.
import { execFileSync } from "node:child_process";
import { copyFileSync, cpSync, readdirSync, rmSync } from "node:fs";
import { basename, join } from "node:path";
import process from "node:process";

const LIBS = "bundled/libs";
const python = process.platform === "win32" ? "python" : "python3";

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
  input: "",
  stdio: ["pipe", "ignore", "inherit"],
  timeout: 60_000,
});

import { execFile } from "node:child_process";
import { existsSync } from "node:fs";
import * as path from "node:path";
import { promisify } from "node:util";
import { type Environments, selectedPython } from "./pythonExtension";
import { configuredPython, firstFolder } from "./settings";

const IS_WINDOWS = process.platform === "win32";
const VENV_PYTHON = IS_WINDOWS ? ".venv/Scripts/python.exe" : ".venv/bin/python";
const VERSION_TIMEOUT_MS = 30_000;

export interface Interpreter {
  command: string;
  origin: string;
  remedy: string;
}

export async function findInterpreter(environments: Environments | undefined): Promise<Interpreter> {
  const configured = configuredPython();
  if (configured) {
    return { command: configured, origin: "the setting qdqlint.python", remedy: "Correct that setting." };
  }
  const selected = environments && (await selectedPython(environments));
  if (selected) {
    const remedy = 'Choose another with "Python: Select Interpreter".';
    return { command: selected, origin: "the Python extension", remedy };
  }
  const remedy = "Set qdqlint.python to the interpreter that runs your scripts.";
  const folder = firstFolder();
  const inVenv = folder && path.join(folder.fsPath, VENV_PYTHON);
  if (inVenv && existsSync(inVenv)) {
    return { command: inVenv, origin: "the workspace's .venv", remedy };
  }
  return { command: IS_WINDOWS ? "python" : "python3", origin: "PATH", remedy };
}

/** Why the server cannot run in this interpreter, and what to do. Undefined if it can. */
export async function interpreterProblem(interpreter: Interpreter): Promise<string | undefined> {
  const { command, origin, remedy } = interpreter;
  const fault = await versionFault(command);
  return fault && `qdqlint needs Python 3.10 or newer, but ${command} (from ${origin}) ${fault}. ${remedy}`;
}

async function versionFault(command: string): Promise<string | undefined> {
  let printed: string;
  try {
    // The folder matters to version managers such as pyenv.
    const options = { cwd: firstFolder()?.fsPath, timeout: VERSION_TIMEOUT_MS };
    const { stdout, stderr } = await promisify(execFile)(command, ["--version"], options);
    printed = stdout + stderr; // Python 2 answers on stderr.
  } catch (error) {
    return (error as NodeJS.ErrnoException).code === "ENOENT" ? "was not found" : "does not run";
  }
  const version = /^Python (\d+)\.(\d+)\S*/m.exec(printed);
  if (!version) {
    return "is not Python";
  }
  const [major, minor] = [Number(version[1]), Number(version[2])];
  return major > 3 || (major === 3 && minor >= 10) ? undefined : `is ${version[0]}`;
}

import { existsSync } from "node:fs";
import { homedir } from "node:os";
import * as path from "node:path";
import * as vscode from "vscode";
import { contributes } from "../package.json";

export const SECTION = "qdqlint";

const NAMES = Object.keys(contributes.configuration.properties).map((id) => id.slice(`${SECTION}.`.length));

export function firstFolder(): vscode.Uri | undefined {
  return vscode.workspace.workspaceFolders?.[0]?.uri;
}

/** Only what the user set, under the server's names: a default would override `pyproject.toml`. */
export function serverSettings(): Record<string, unknown> {
  const entries = NAMES.map((name): [string, unknown] => [
    name.replace(/[A-Z]/g, (capital) => `-${capital.toLowerCase()}`),
    name === "python" && !hasLauncher() ? configuredPython() : userValue(name),
  ]);
  return Object.fromEntries(entries.filter(([, value]) => value !== undefined));
}

export function configuredPython(): string | undefined {
  return pythonOfAnotherMachine() ? undefined : resolvedPython();
}

/** User settings follow the user to every remote machine, and a path in them may not exist there. */
export function pythonOfAnotherMachine(): string | undefined {
  const levels = vscode.workspace.getConfiguration(SECTION, firstFolder()).inspect<string>("python");
  const isWorkspaces = (levels?.workspaceFolderValue ?? levels?.workspaceValue) !== undefined;
  const python = resolvedPython();
  const isAbsent = python !== undefined && path.isAbsolute(python) && !existsSync(python);
  return vscode.env.remoteName && !isWorkspaces && isAbsent ? levels?.globalValue : undefined;
}

/** An absolute path, or a bare name to look up on PATH. With a launcher, the setting is not for this machine. */
function resolvedPython(): string | undefined {
  const value = userValue("python");
  if (typeof value !== "string" || hasLauncher()) {
    return undefined;
  }
  const folder = firstFolder()?.fsPath ?? homedir();
  const python = value.replace("${workspaceFolder}", () => folder).replace(/^~(?=[/\\])/, () => homedir());
  return /[/\\]/.test(python) ? path.resolve(folder, python) : python;
}

function hasLauncher(): boolean {
  const launcher = userValue("launcher");
  return Array.isArray(launcher) && launcher.length > 0 && path.basename(String(launcher[0])) !== "torchrun";
}

function userValue(name: string): unknown {
  const configuration = vscode.workspace.getConfiguration(SECTION, firstFolder());
  const levels = configuration.inspect(name);
  const isSet = (levels?.workspaceFolderValue ?? levels?.workspaceValue ?? levels?.globalValue) !== undefined;
  const value = configuration.get(name);
  // The settings editor leaves "" in a field that was cleared.
  return isSet && value !== null && value !== "" ? value : undefined;
}

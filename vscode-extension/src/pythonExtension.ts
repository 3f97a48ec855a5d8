import { PVSC_EXTENSION_ID, PythonExtension } from "@vscode/python-extension";
import * as vscode from "vscode";
import { firstFolder } from "./settings";

export type Environments = PythonExtension["environments"];

/** Undefined where the Python extension is absent or does not start: we work without it. */
export async function pythonEnvironments(output: vscode.OutputChannel): Promise<Environments | undefined> {
  if (!vscode.extensions.getExtension(PVSC_EXTENSION_ID)) {
    return undefined;
  }
  try {
    return (await PythonExtension.api()).environments;
  } catch (error) {
    output.appendLine(`The Python extension did not start: ${String(error)}`);
    return undefined;
  }
}

export async function selectedPython(environments: Environments): Promise<string | undefined> {
  const selected = environments.getActiveEnvironmentPath(firstFolder());
  return (await environments.resolveEnvironment(selected))?.executable.uri?.fsPath;
}

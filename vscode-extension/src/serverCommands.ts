import * as vscode from "vscode";
import type { ExecuteCommandSignature } from "vscode-languageclient/node";
import { savePythonFiles } from "./documents";
import { ANALYZE, FIX } from "./protocol";

/** Readies a command from a lens or the palette: asks for a missing target, and saves what will run. */
export async function prepareServerCommand(
  command: string,
  args: unknown[],
  send: ExecuteCommandSignature,
): Promise<unknown> {
  if (command !== ANALYZE && command !== FIX) {
    return send(command, args);
  }
  const target = command === FIX && args.length === 1 ? await askTarget() : [];
  return target && (await savePythonFiles()) ? send(command, [...args, ...target]) : undefined;
}

/** The arguments to add: none leaves the target to the server. Undefined if the user backs out. */
async function askTarget(): Promise<number[] | undefined> {
  const answer = await vscode.window.showInputBox({
    title: "qdqlint: Fix to a Target SQNR",
    prompt: "The SQNR, in dB, that the model's output should reach",
    placeHolder: "Leave empty for the SQNR threshold of the settings",
    validateInput: (text) => (Number.isFinite(Number(text)) ? undefined : "Enter a number, such as 30."),
  });
  if (answer === undefined) {
    return undefined;
  }
  return answer.trim() ? [Number(answer)] : [];
}

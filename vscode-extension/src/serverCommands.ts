import * as vscode from "vscode";
import { ErrorCodes, type ExecuteCommandSignature, ResponseError } from "vscode-languageclient/node";
import { savePythonFiles } from "./documents";
import { ANALYZE, FIX, REPORT } from "./protocol";

export const SHOW_REPORT = "qdqlint.showReport";

/** Does the client's part of a command from a lens or the palette. */
export async function runServerCommand(
  command: string,
  args: unknown[],
  send: ExecuteCommandSignature,
): Promise<unknown> {
  if (command === REPORT) {
    return vscode.commands.executeCommand(SHOW_REPORT, ...args);
  }
  const target = command === FIX && args.length === 1 ? await askTarget() : [];
  if (!target || ([ANALYZE, FIX].includes(command) && !(await savePythonFiles()))) {
    return undefined;
  }
  return explainingRefusal(() => send(command, [...args, ...target]));
}

/** A refusal, such as "no results yet", is advice. VS Code would show it as a command that crashed. */
export async function explainingRefusal(request: () => unknown): Promise<unknown> {
  try {
    return await request();
  } catch (error) {
    if (!(error instanceof ResponseError && error.code === ErrorCodes.InvalidParams)) {
      throw error;
    }
    void vscode.window.showWarningMessage(`qdqlint: ${error.message}`);
    return undefined;
  }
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

import * as vscode from "vscode";
import { ErrorCodes, type ExecuteCommandSignature, ResponseError } from "vscode-languageclient/node";
import { saveServedFiles } from "./documents";
import { askGoals } from "./fixGoals";
import { ANALYZE, APPLY_PLAN, FIX, REPORT } from "./protocol";
import { withoutLinks } from "./text";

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
  const goals = command === FIX && args.length === 1 ? await goalArguments() : [];
  if (!goals || ([ANALYZE, APPLY_PLAN, FIX].includes(command) && !(await saveServedFiles()))) {
    return undefined;
  }
  return explainingRefusal((): unknown => send(command, [...args, ...goals]));
}

/** A refusal, such as "no results yet", is advice. VS Code would show it as a command that crashed. */
export async function explainingRefusal<Result>(request: () => Result): Promise<Awaited<Result> | undefined> {
  try {
    return await request();
  } catch (error) {
    if (!(error instanceof ResponseError && error.code === ErrorCodes.InvalidParams)) {
      throw error;
    }
    // Without a button, VS Code shows only the first line of a message.
    void vscode.window.showWarningMessage(`qdqlint: ${withoutLinks(error.message)}`, "Close");
    return undefined;
  }
}

/** The goals come fourth, after two places for targets. Undefined if the user backs out. */
async function goalArguments(): Promise<unknown[] | undefined> {
  const goals = await askGoals();
  return goals && [null, null, goals];
}

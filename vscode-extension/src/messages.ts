import * as vscode from "vscode";
import { MessageType, type ShowMessageParams } from "vscode-languageclient/node";
import { scriptsOf, unsavedFiles } from "./documents";
import { ANALYZE, type ScriptStatus } from "./protocol";

const SAVE_AND_ANALYZE = "Save and Analyze";
const SHOW_OUTPUT = "Show Output";

/** Always with a button: without one, VS Code shows only the first line of a message. */
export async function showServerMessage(
  { type, message }: ShowMessageParams,
  scripts: readonly ScriptStatus[],
  output: vscode.OutputChannel,
): Promise<void> {
  output.appendLine(message);
  // After a fix, the script whose edit waits to be saved.
  const [edited, another] = new Set(unsavedFiles().flatMap(({ uri }) => scriptsOf(uri, scripts)));
  const buttons = edited && !another ? [SAVE_AND_ANALYZE, SHOW_OUTPUT] : [SHOW_OUTPUT];
  const choice = await (type === MessageType.Error
    ? vscode.window.showErrorMessage(message, SHOW_OUTPUT)
    : type === MessageType.Warning
      ? vscode.window.showWarningMessage(message, SHOW_OUTPUT)
      : vscode.window.showInformationMessage(message, ...buttons));
  if (choice === SAVE_AND_ANALYZE) {
    await vscode.commands.executeCommand(ANALYZE, edited?.uri);
  } else if (choice === SHOW_OUTPUT) {
    output.show(true);
  }
}

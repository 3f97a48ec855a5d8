import * as vscode from "vscode";
import type { ExecuteCommandSignature } from "vscode-languageclient/node";

// The language client registers these ids for as long as the server runs.
export const ANALYZE = "qdqlint.analyze";
export const CANCEL = "qdqlint.cancel";
export const FIX = "qdqlint.fix";

/** Readies a command from a lens or the palette: asks for a missing target, and saves the script. */
export async function prepareServerCommand(
  command: string,
  args: unknown[],
  send: ExecuteCommandSignature,
): Promise<unknown> {
  const [script, target] = args;
  if ((command !== ANALYZE && command !== FIX) || typeof script !== "string") {
    return send(command, args);
  }
  if (command === FIX && typeof target !== "number") {
    const targetDb = await askTargetDb();
    return targetDb === undefined ? undefined : prepareServerCommand(command, [script, targetDb], send);
  }
  return (await save(vscode.Uri.parse(script))) ? send(command, args) : undefined;
}

async function askTargetDb(): Promise<number | undefined> {
  const answer = await vscode.window.showInputBox({
    title: "qdqlint: fix",
    prompt: "The SQNR, in dB, that the model's output should reach",
    placeHolder: "30",
    validateInput: (text) =>
      text.trim() && Number.isFinite(Number(text)) ? undefined : "Enter a number, such as 30.",
  });
  return answer === undefined ? undefined : Number(answer);
}

async function save(script: vscode.Uri): Promise<boolean> {
  const document = vscode.workspace.textDocuments.find(({ uri }) => uri.toString() === script.toString());
  return !document?.isDirty || document.save();
}

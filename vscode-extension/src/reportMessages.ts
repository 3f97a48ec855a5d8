// What the report's page asks of the editor.
import * as vscode from "vscode";
import { columnFor } from "./documents";
import { savingEdits } from "./edits";
import { ANALYZE, APPLY_PLAN, LOCATE, type Place } from "./protocol";
import type { Server } from "./server";
import { explainingRefusal } from "./serverCommands";
import { withoutLinks } from "./text";

interface OpenMessage {
  type: "open";
  /** As the text was when the page was made. */
  path: string;
  line: number;
  run?: number;
  layer?: string;
  /** For a link that is not a layer, its place in the text that ran. */
  ran?: { path: string; line: number };
}

export type PageMessage = OpenMessage | { type: "apply"; run: number; plan: unknown } | { type: "analyze" };

export async function answerPage(message: PageMessage, script: string, server: Server): Promise<void> {
  if (!(await server.ensureRunning())) {
    return;
  }
  if (message.type === "analyze") {
    await vscode.commands.executeCommand(ANALYZE, script);
  } else if (message.type === "apply") {
    // The page has shown the diff already, and the run on save turns it into before and after.
    await savingEdits(() => vscode.commands.executeCommand(APPLY_PLAN, script, message.run, message.plan));
  } else {
    const place = await explainingRefusal(() => locate(message, script, server));
    if (place) {
      await open(place);
    }
  }
}

async function locate({ path, line, run, layer, ran }: OpenMessage, script: string, server: Server): Promise<Place> {
  const what = layer === undefined ? ran && [ran] : [run, layer];
  const found = what && (await server.execute<Place | null>(LOCATE, script, ...what));
  return found ?? { uri: vscode.Uri.file(path).toString(), line };
}

/** Leaves the focus in the report, so that the arrow keys go on to the next layer. */
async function open({ uri, line }: Place): Promise<void> {
  const file = vscode.Uri.parse(uri);
  try {
    const document = await vscode.workspace.openTextDocument(file);
    const { range, firstNonWhitespaceCharacterIndex } = document.lineAt(Math.min(line, document.lineCount) - 1);
    // Only its first word: the end of a long line would scroll its start out of sight.
    const start = range.start.translate(0, firstNonWhitespaceCharacterIndex);
    const selection = document.getWordRangeAtPosition(start, /\S+/) ?? range;
    await vscode.window.showTextDocument(document, { viewColumn: columnFor(file), selection, preserveFocus: true });
  } catch (error) {
    void vscode.window.showErrorMessage(withoutLinks(`qdqlint could not open ${file.fsPath}: ${String(error)}`));
  }
}

import * as vscode from "vscode";
import type { Middleware } from "vscode-languageclient/node";

/** A fix for a layer edits the file with the config, which VS Code would leave unsaved in a hidden tab. */
export const revealingEdits: Middleware["provideCodeActions"] = async (document, range, context, token, next) => {
  const actions = await next(document, range, context, token);
  for (const action of actions ?? []) {
    if (action instanceof vscode.CodeAction) {
      const [file, edits] = action.edit?.entries()[0] ?? [];
      if (file && edits && file.fsPath !== document.uri.fsPath) {
        const options = { selection: startOfLast(edits) };
        action.command ??= { title: "Show the edit", command: "vscode.open", arguments: [file, options] };
      }
    }
  }
  return actions;
};

/** Where the last edit will start once all are made. Those above it are mostly imports. */
function startOfLast(edits: vscode.TextEdit[]): vscode.Range {
  const above = [...edits].sort((a, b) => a.range.start.compareTo(b.range.start));
  const last = above.pop()?.range.start.line ?? 0;
  const added = ({ newText, range }: vscode.TextEdit) =>
    newText.split("\n").length - 1 - (range.end.line - range.start.line);
  const line = above.reduce((sum, edit) => sum + added(edit), last);
  return new vscode.Range(line, 0, line, 0);
}

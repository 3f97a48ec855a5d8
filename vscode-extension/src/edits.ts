// A fix often edits another file than the active one, which VS Code would leave unsaved in a hidden tab.
import { existsSync } from "node:fs";
import * as vscode from "vscode";
import {
  type ApplyWorkspaceEditParams,
  type ApplyWorkspaceEditResult,
  type LanguageClient,
  type Middleware,
  TextDocumentEdit,
} from "vscode-languageclient/node";
import { columnFor, isSameFile } from "./documents";

export const SHOW_EDIT = "qdqlint.showEdit";

/** What `showEdit` needs to know of an edit. It is taken before the edit is made. */
interface EditSummary {
  changed?: { file: vscode.Uri; line: number };
  created: vscode.Uri[];
}

let commandsThatSave = 0;

export const showingEdits: Middleware["provideCodeActions"] = async (document, range, context, token, next) => {
  const actions = await next(document, range, context, token);
  for (const action of actions ?? []) {
    if (action instanceof vscode.CodeAction && action.edit) {
      action.command ??= { title: "Show the edit", command: SHOW_EDIT, arguments: [summaryOf(action.edit)] };
    }
  }
  return actions;
};

/** Answers `workspace/applyEdit`. The library's own handler has no place to show the edit. */
export async function applyEdit(
  client: LanguageClient,
  { edit }: ApplyWorkspaceEditParams,
): Promise<ApplyWorkspaceEditResult> {
  const converted = await client.protocol2CodeConverter.asWorkspaceEdit(edit);
  if (edit.documentChanges?.some((change) => TextDocumentEdit.is(change) && isOutdated(change))) {
    return { applied: false, failureReason: "the text has changed since the fix was made" };
  }
  const summary = summaryOf(converted);
  const applied = await vscode.workspace.applyEdit(converted);
  if (applied) {
    await showEdit(summary);
    await save(commandsThatSave > 0 ? converted.entries().map(([file]) => file) : []);
  }
  return { applied };
}

/** Runs a command of the server, and saves the edit that it sends before the server tells the result. */
export async function savingEdits(command: () => Thenable<unknown>): Promise<void> {
  commandsThatSave += 1;
  try {
    await command();
  } finally {
    commandsThatSave -= 1;
  }
}

/** Also saves the new files. They are empty on disk, so a save of the script alone would break it. */
export async function showEdit({ changed, created }: EditSummary): Promise<void> {
  await save(created);
  if (changed) {
    const { file, line } = changed;
    const selection = new vscode.Range(line, 0, line, 0);
    await vscode.window.showTextDocument(file, { viewColumn: columnFor(file), selection });
  }
}

async function save(files: vscode.Uri[]): Promise<void> {
  for (const file of files) {
    await (await vscode.workspace.openTextDocument(file)).save();
  }
}

function isOutdated({ textDocument: { uri, version } }: TextDocumentEdit): boolean {
  const open = vscode.workspace.textDocuments.find((each) => each.uri.scheme === "file" && isSameFile(uri, each.uri));
  return version !== null && open !== undefined && open.version !== version;
}

function summaryOf(edit: vscode.WorkspaceEdit): EditSummary {
  const entries = edit.entries();
  const [file, edits] = entries.find(([each]) => existsSync(each.fsPath)) ?? [];
  return {
    changed: file && edits && { file, line: lineOfLast(edits) },
    created: entries.map(([each]) => each).filter((each) => !existsSync(each.fsPath)),
  };
}

/** Where the last edit will start once all are made. Those above it are mostly imports. */
function lineOfLast(edits: vscode.TextEdit[]): number {
  const above = [...edits].sort((a, b) => a.range.start.compareTo(b.range.start));
  const last = above.pop()?.range.start.line ?? 0;
  const added = ({ newText, range }: vscode.TextEdit) =>
    newText.split("\n").length - 1 - (range.end.line - range.start.line);
  return above.reduce((sum, edit) => sum + added(edit), last);
}

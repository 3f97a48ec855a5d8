import * as vscode from "vscode";
import type { ScriptStatus } from "./protocol";

/** Python files, and the outlines that the server generates. */
const OF_SCRIPTS = [
  { scheme: "file", language: "python" },
  { scheme: "file", language: "qdqlint" },
];

/** A script's recipe may be YAML, and gets diagnostics and quick fixes too. */
export const SERVED = [...OF_SCRIPTS, { scheme: "file", language: "yaml" }];

export function activeFile(): vscode.Uri | undefined {
  const document = vscode.window.activeTextEditor?.document;
  return document && vscode.languages.match(OF_SCRIPTS, document) ? document.uri : undefined;
}

/** The server and VS Code escape the same path differently. */
export function isSameFile(uri: string, file: vscode.Uri | undefined): boolean {
  return vscode.Uri.parse(uri).fsPath === file?.fsPath;
}

/** The script that `file` is, or else all that use it. */
export function scriptsOf(file: vscode.Uri | undefined, scripts: readonly ScriptStatus[]): ScriptStatus[] {
  const itself = scripts.filter(({ uri }) => isSameFile(uri, file));
  return itself.length ? itself : scripts.filter(({ files }) => files.some((uri) => isSameFile(uri, file)));
}

export function unsavedFiles(): vscode.TextDocument[] {
  return vscode.workspace.textDocuments.filter(
    (document) => document.isDirty && vscode.languages.match(SERVED, document),
  );
}

/** A script runs from disk, and any of them may be one that it imports or reads. */
export async function saveServedFiles(): Promise<boolean> {
  return (await Promise.all(unsavedFiles().map((document) => document.save()))).every(Boolean);
}

/** Where to show a file: where it is visible already, and never over the report. */
export function columnFor(file: vscode.Uri): vscode.ViewColumn {
  const visible = vscode.window.visibleTextEditors.find(({ document }) => document.uri.fsPath === file.fsPath);
  const { activeTabGroup, all } = vscode.window.tabGroups;
  const forText = [activeTabGroup, ...all].find(
    ({ activeTab }) => !activeTab || activeTab.input instanceof vscode.TabInputText,
  );
  return visible?.viewColumn ?? forText?.viewColumn ?? vscode.ViewColumn.Beside;
}

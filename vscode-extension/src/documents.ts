import * as path from "node:path";
import * as vscode from "vscode";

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

export function fileName(uri: string): string {
  return path.basename(vscode.Uri.parse(uri).fsPath);
}

/** The server and VS Code escape the same path differently. */
export function isSameFile(uri: string, file: vscode.Uri | undefined): boolean {
  return vscode.Uri.parse(uri).fsPath === file?.fsPath;
}

/** A script runs from disk, and any of them may be one that it imports or reads. */
export async function saveServedFiles(): Promise<boolean> {
  const dirty = vscode.workspace.textDocuments.filter(
    (document) => document.isDirty && vscode.languages.match(SERVED, document),
  );
  return (await Promise.all(dirty.map((document) => document.save()))).every(Boolean);
}

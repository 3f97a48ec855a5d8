import * as vscode from "vscode";
import type { Middleware } from "vscode-languageclient/node";

const TABLE_ROW = /^\| (?!:?--).* \|$/gm;

/** VS Code leaves no room between the columns of a table in a hover, and breaks "16.5 dB" in two. */
export const spacingTables: Middleware["provideHover"] = async (document, position, token, next) => {
  const hover = await next(document, position, token);
  for (const content of hover?.contents ?? []) {
    if (content instanceof vscode.MarkdownString) {
      content.value = content.value.replace(TABLE_ROW, spacedRow);
    }
  }
  return hover;
};

function spacedRow(row: string): string {
  const cells = row.slice("| ".length, -" |".length).split(" | ");
  return `| ${cells.map((cell) => cell.trim().replaceAll(" ", "&nbsp;")).join(" | &nbsp;&nbsp;")} |`;
}

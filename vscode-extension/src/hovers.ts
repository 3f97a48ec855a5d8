import * as vscode from "vscode";
import type { Middleware } from "vscode-languageclient/node";
import { quickFixLink } from "./fixPicker";

const TABLE_ROW = /^\| (?!:?--).* \|$/gm;

export const adaptingHovers: Middleware["provideHover"] = async (document, position, token, next) => {
  const hover = await next(document, position, token);
  const texts = (hover?.contents ?? []).filter((content) => content instanceof vscode.MarkdownString);
  for (const text of texts) {
    text.value = text.value.replace(TABLE_ROW, spacedRow);
  }
  // VS Code's own link comes last, out of sight, and an outline has none.
  if (texts.some(({ value }) => value.includes("quick fix on this line"))) {
    hover?.contents.unshift(quickFixLink(position.line));
  }
  return hover;
};

/** VS Code leaves no room between the columns of a table in a hover, and breaks "16.5 dB" in two. */
function spacedRow(row: string): string {
  const cells = row.slice("| ".length, -" |".length).split(" | ");
  return `| ${cells.map((cell) => cell.trim().replaceAll(" ", "&nbsp;")).join(" | &nbsp;&nbsp;")} |`;
}

import * as vscode from "vscode";
import type { Middleware, StaticFeature } from "vscode-languageclient/node";
import { quickFixLink } from "./outlineFixes";

const TABLE_ROW = /^\| (?!:?--).* \|$/gm;

/** Tells the server that VS Code puts a diagnostic's message in the hover itself. */
export const DIAGNOSTICS_IN_HOVER: StaticFeature = {
  fillClientCapabilities(capabilities) {
    capabilities.experimental = { ...(capabilities.experimental as object), diagnosticsInHover: true };
  },
  initialize: () => undefined,
  clear: () => undefined,
  getState: () => ({ kind: "static" }),
};

export const adaptingHovers: Middleware["provideHover"] = async (document, position, token, next) => {
  const hover = await next(document, position, token);
  for (const content of hover?.contents ?? []) {
    if (content instanceof vscode.MarkdownString) {
      content.value = content.value.replace(TABLE_ROW, spacedRow);
    }
  }
  const link = quickFixLink(document, position.line);
  return link ? new vscode.Hover([link, ...(hover?.contents ?? [])], hover?.range) : hover;
};

/** VS Code leaves no room between the columns of a table in a hover, and breaks "16.5 dB" in two. */
function spacedRow(row: string): string {
  const cells = row.slice("| ".length, -" |".length).split(" | ");
  return `| ${cells.map((cell) => cell.trim().replaceAll(" ", "&nbsp;")).join(" | &nbsp;&nbsp;")} |`;
}

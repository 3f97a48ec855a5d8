import * as vscode from "vscode";
import { SHOW_MENU } from "./commands";
import { activeFile, scriptsOf } from "./documents";
import type { ScriptStatus } from "./protocol";
import type { ReportPanel } from "./reportPanel";
import type { Server } from "./server";
import { withoutIcons } from "./text";

/** Sums up the scripts of the active file or report. The tooltip has all scripts, and a click opens the menu. */
export function registerStatusBar(server: Server, report: ReportPanel): { dispose(): unknown }[] {
  const item = vscode.window.createStatusBarItem("status", vscode.StatusBarAlignment.Left);
  item.name = "qdqlint";
  item.command = SHOW_MENU;

  // It stays while the focus is on something that is no file, such as the output.
  let file: vscode.Uri | undefined;
  const update = () => {
    const { problem, scripts } = server;
    const edited = vscode.window.activeTextEditor?.document.uri;
    if (report.activeScript) {
      file = vscode.Uri.parse(report.activeScript);
    } else if (edited?.scheme === "file") {
      file = edited;
    }
    item.text = problem ? "$(error) qdqlint" : label(scriptsOf(file, scripts));
    item.tooltip = problem ?? tooltip(scripts);
    item.backgroundColor = problem ? new vscode.ThemeColor("statusBarItem.errorBackground") : undefined;
    if (activeFile() || scripts.length || problem) {
      item.show();
    } else {
      item.hide();
    }
  };
  update();
  return [
    item,
    server.onDidChangeStatus(update),
    report.onDidChangeActiveScript(update),
    vscode.window.onDidChangeActiveTextEditor(update),
  ];
}

function label(shown: readonly ScriptStatus[]): string {
  const [first, second] = shown;
  if (!first) {
    return "qdqlint";
  }
  const heading = `qdqlint: ${second ? `${String(shown.length)} scripts` : withoutIcons(first.name)}`;
  if (shown.some(({ running }) => running)) {
    return `$(sync~spin) ${heading}`;
  }
  const errors = shown.reduce((sum, script) => sum + script.errors, 0);
  const warnings = shown.reduce((sum, script) => sum + script.warnings, 0);
  const parts = [
    heading,
    errors > 0 && `$(error) ${String(errors)}`,
    warnings > 0 && `$(warning) ${String(warnings)}`,
    errors + warnings === 0 && shown.some(({ summary }) => summary) && "$(check)",
    shown.some(({ due }) => due) ? "run due" : shown.some(({ stale }) => stale) && "stale",
  ];
  return parts.filter(Boolean).join(" ");
}

// A plain string, so that names in it stay text.
function tooltip(scripts: readonly ScriptStatus[]): string {
  const lines = scripts.map(({ name, running, stale, due, failure, summary }) => {
    const state = running ? "running" : due ? "a run is due" : stale && `stale: ${stale}`;
    return `${name}: ${[summary, state, failure].filter(Boolean).join(" · ") || "no results"}`;
  });
  return lines.join("\n") || "No script has been analyzed yet.";
}

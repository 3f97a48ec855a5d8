import * as vscode from "vscode";
import { SHOW_MENU } from "./commands";
import { activeFile, fileName, isSameFile } from "./documents";
import type { ScriptStatus } from "./protocol";
import type { Server } from "./server";

/** Sums up all scripts, once there are any or a Python file is open. A click opens the menu. */
export function registerStatusBar(server: Server): { dispose(): unknown }[] {
  const item = vscode.window.createStatusBarItem("status", vscode.StatusBarAlignment.Left);
  item.name = "qdqlint";
  item.command = SHOW_MENU;

  const update = () => {
    const { problem, scripts } = server;
    item.text = problem ? "$(error) qdqlint" : label(scripts);
    item.tooltip = problem ?? tooltip(scripts);
    item.backgroundColor = problem ? new vscode.ThemeColor("statusBarItem.errorBackground") : undefined;
    if (activeFile() || scripts.length || problem) {
      item.show();
    } else {
      item.hide();
    }
  };
  update();
  return [item, server.onDidChangeStatus(update), vscode.window.onDidChangeActiveTextEditor(update)];
}

function label(scripts: readonly ScriptStatus[]): string {
  if (scripts.some(({ running }) => running)) {
    return "$(sync~spin) qdqlint";
  }
  const active = scripts.filter(({ uri }) => isSameFile(uri, activeFile()));
  const shown = active.length ? active : scripts;
  const errors = shown.reduce((sum, script) => sum + script.errors, 0);
  const warnings = shown.reduce((sum, script) => sum + script.warnings, 0);
  const parts = [
    "qdqlint",
    errors > 0 && `$(error) ${String(errors)}`,
    warnings > 0 && `$(warning) ${String(warnings)}`,
    errors + warnings === 0 && shown.some(({ summary }) => summary) && "$(check)",
    shown.some(({ stale }) => stale) && "stale",
  ];
  return parts.filter(Boolean).join(" ");
}

// A plain string, so that names in it stay text.
function tooltip(scripts: readonly ScriptStatus[]): string {
  const lines = scripts.map(({ uri, running, stale, summary }) => {
    const state = running ? "running" : stale && `stale: ${stale}`;
    return `${fileName(uri)}: ${[summary, state].filter(Boolean).join(" · ") || "no results"}`;
  });
  return lines.join("\n") || "No script has been analyzed yet.";
}

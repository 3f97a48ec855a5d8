import * as vscode from "vscode";
import { contributes } from "../package.json";
import { activeFile } from "./documents";
import { SHOW_EDIT, showEdit } from "./edits";
import { pickQuickFix, QUICK_FIX } from "./fixPicker";
import { ANALYZE, CANCEL, FIX, OUTLINE } from "./protocol";
import type { ReportPanel } from "./reportPanel";
import type { Server } from "./server";
import { explainingRefusal, SHOW_REPORT } from "./serverCommands";

export const SHOW_MENU = "qdqlint.showMenu";

export function registerCommands(
  server: Server,
  report: ReportPanel,
  output: vscode.OutputChannel,
): vscode.Disposable[] {
  const withFile = (action: (file: string) => Thenable<unknown>) => async (given?: unknown) => {
    // A lens gives a string, and a button in an editor's title gives a URI.
    const isFile = typeof given === "string" || given instanceof vscode.Uri;
    const file = isFile ? given.toString() : (activeFile()?.toString() ?? report.activeScript);
    if (!file) {
      void vscode.window.showInformationMessage("Open the Python file that quantizes your model first.");
    } else if (await server.ensureRunning()) {
      await explainingRefusal(() => action(file));
    }
  };
  const send = (command: string) => withFile((file) => vscode.commands.executeCommand(command, file));

  const commands = {
    "qdqlint.analyzeFile": send(ANALYZE),
    "qdqlint.fixFile": send(FIX),
    "qdqlint.showOutline": send(OUTLINE),
    [SHOW_REPORT]: withFile((file) => report.show(file)),
    "qdqlint.cancelRun": async () => (await server.ensureRunning()) && server.execute(CANCEL),
    "qdqlint.restart": () => server.restart(),
    "qdqlint.showOutput": () => {
      output.show(true);
    },
    [QUICK_FIX]: (line?: unknown) => pickQuickFix(server, line),
    [SHOW_EDIT]: showEdit,
    [SHOW_MENU]: () => showMenu(server),
  };
  return [
    ...Object.entries(commands).map(([id, run]) => vscode.commands.registerCommand(id, run)),
    server.onDidChangeStatus(() => showTitleButtons(server)),
  ];
}

/** In a narrow editor, the summary pushes the other lenses out of sight. */
function showTitleButtons({ scripts }: Server): Thenable<unknown> {
  const files = scripts.filter(({ summary }) => summary).flatMap((script) => script.files);
  const paths = files.map((uri) => vscode.Uri.parse(uri).fsPath);
  return vscode.commands.executeCommand("setContext", "qdqlint.filesWithResults", paths);
}

async function showMenu(server: Server): Promise<void> {
  const applies: Record<string, boolean> = {
    "qdqlint.cancelRun": server.scripts.some(({ running, task }) => running || task),
    [QUICK_FIX]: vscode.window.activeTextEditor?.document.languageId === "qdqlint",
  };
  const items = contributes.commands
    .filter(({ command }) => applies[command] ?? true)
    .map(({ command, title, icon }) => ({ command, label: `${icon} ${title}` }));
  const choice = await vscode.window.showQuickPick(items, { title: "qdqlint", placeHolder: server.problem });
  if (choice) {
    await vscode.commands.executeCommand(choice.command);
  }
}

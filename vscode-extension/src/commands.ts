import * as vscode from "vscode";
import type { Server } from "./server";
import { ANALYZE, CANCEL, FIX } from "./serverCommands";

export function registerPaletteCommands(server: Server, output: vscode.OutputChannel): vscode.Disposable[] {
  return [
    vscode.commands.registerCommand("qdqlint.analyzeFile", () => sendForActiveScript(server, ANALYZE)),
    vscode.commands.registerCommand("qdqlint.fixFile", () => sendForActiveScript(server, FIX)),
    vscode.commands.registerCommand("qdqlint.cancelRun", () => send(server, CANCEL)),
    vscode.commands.registerCommand("qdqlint.restart", () => server.restart()),
    vscode.commands.registerCommand("qdqlint.showOutput", () => {
      output.show();
    }),
  ];
}

async function sendForActiveScript(server: Server, command: string): Promise<void> {
  const document = vscode.window.activeTextEditor?.document;
  if (document?.languageId === "python" && document.uri.scheme === "file") {
    await send(server, command, document.uri.toString());
  } else {
    void vscode.window.showInformationMessage("Open the Python file that quantizes your model first.");
  }
}

async function send(server: Server, command: string, ...args: unknown[]): Promise<void> {
  if (await server.ensureRunning()) {
    await vscode.commands.executeCommand(command, ...args);
  }
}

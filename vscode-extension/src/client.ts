import type * as vscode from "vscode";
import {
  DidChangeConfigurationNotification,
  LanguageClient,
  RevealOutputChannelOn,
} from "vscode-languageclient/node";
import { SERVED } from "./documents";
import { spacingTables } from "./hovers";
import { revealingEdits } from "./quickFixes";
import { runServerCommand } from "./serverCommands";
import { firstFolder, SECTION, serverSettings } from "./settings";

export function createClient(python: string, launcher: string, output: vscode.OutputChannel): LanguageClient {
  return new LanguageClient(
    SECTION,
    "qdqlint",
    // -I keeps the workspace and PYTHONPATH from shadowing a module that the server imports.
    { command: python, args: ["-I", launcher], options: { cwd: firstFolder()?.fsPath } },
    {
      documentSelector: SERVED,
      outputChannel: output,
      revealOutputChannelOn: RevealOutputChannelOn.Never,
      // A function, so that a restart after a crash gets the current settings.
      initializationOptions: () => ({ settings: serverSettings() }),
      middleware: {
        executeCommand: runServerCommand,
        provideCodeActions: revealingEdits,
        provideHover: spacingTables,
      },
    },
  );
}

export function sendSettings(client: LanguageClient): Promise<void> {
  const settings = { [SECTION]: serverSettings() };
  return client.sendNotification(DidChangeConfigurationNotification.type, { settings });
}

import type * as vscode from "vscode";
import {
  ApplyWorkspaceEditRequest,
  DidChangeConfigurationNotification,
  ExecuteCommandRequest,
  LanguageClient,
  RevealOutputChannelOn,
  type StaticFeature,
} from "vscode-languageclient/node";
import { SERVED } from "./documents";
import { applyEdit, showingEdits } from "./edits";
import type { FixProgress } from "./fixProgress";
import { adaptingHovers } from "./hovers";
import { runServerCommand } from "./serverCommands";
import { firstFolder, SECTION, serverSettings } from "./settings";

const EXPERIMENTAL: StaticFeature = {
  fillClientCapabilities(capabilities) {
    capabilities.experimental = {
      // VS Code puts a diagnostic's message in the hover itself.
      diagnosticsInHover: true,
      // It drops a request that takes long as soon as anything changes, and then says that there is no fix.
      promptQuickFixes: true,
    };
  },
  initialize: () => undefined,
  clear: () => undefined,
  getState: () => ({ kind: "static" }),
};

export function createClient(
  python: string,
  launcher: string,
  output: vscode.OutputChannel,
  fixProgress: FixProgress,
): LanguageClient {
  const client: LanguageClient = new LanguageClient(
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
        // Not through the library's `next`, which would log a refusal as an error.
        executeCommand: (name, given: unknown[]) =>
          runServerCommand(name, given, (command, args: unknown[]) =>
            client.sendRequest(ExecuteCommandRequest.type, { command, arguments: args }),
          ),
        handleWorkDoneProgress: fixProgress.handle,
        provideCodeActions: showingEdits,
        provideHover: adaptingHovers,
      },
    },
  );
  client.registerFeature(EXPERIMENTAL);
  client.onRequest(ApplyWorkspaceEditRequest.type, (params) => applyEdit(client, params));
  return client;
}

export function sendSettings(client: LanguageClient): Promise<void> {
  const settings = { [SECTION]: serverSettings() };
  return client.sendNotification(DidChangeConfigurationNotification.type, { settings });
}

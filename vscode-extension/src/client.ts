import type * as vscode from "vscode";
import {
  ApplyWorkspaceEditRequest,
  DidChangeConfigurationNotification,
  ExecuteCommandRequest,
  LanguageClient,
  RevealOutputChannelOn,
  WorkDoneProgressCancelNotification,
} from "vscode-languageclient/node";
import { SERVED } from "./documents";
import { applyEdit, showingEdits } from "./edits";
import { FixProgress } from "./fixProgress";
import { adaptingHovers, DIAGNOSTICS_IN_HOVER } from "./hovers";
import type { ScriptStatus } from "./protocol";
import { runServerCommand } from "./serverCommands";
import { firstFolder, SECTION, serverSettings } from "./settings";

export function createClient(
  python: string,
  launcher: string,
  output: vscode.OutputChannel,
  scripts: () => readonly ScriptStatus[],
): LanguageClient {
  const fixProgress = new FixProgress(
    () => scripts().some(({ task }) => task === "fix"),
    (token) => client.sendNotification(WorkDoneProgressCancelNotification.type, { token }),
  );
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
  client.registerFeature(DIAGNOSTICS_IN_HOVER);
  client.onRequest(ApplyWorkspaceEditRequest.type, (params) => applyEdit(client, params));
  client.onDidChangeState(() => {
    fixProgress.end();
  });
  return client;
}

export function sendSettings(client: LanguageClient): Promise<void> {
  const settings = { [SECTION]: serverSettings() };
  return client.sendNotification(DidChangeConfigurationNotification.type, { settings });
}

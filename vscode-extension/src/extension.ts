import * as vscode from "vscode";
import { registerCommands } from "./commands";
import { pythonEnvironments } from "./pythonExtension";
import { ReportPanel } from "./reportPanel";
import { Server } from "./server";
import { SECTION } from "./settings";
import { registerStatusBar } from "./statusBar";
import { registerWalkthrough } from "./walkthrough";

let server: Server | undefined;

// The manifest keeps VS Code from calling this in an untrusted workspace.
export async function activate(context: vscode.ExtensionContext): Promise<void> {
  const output = vscode.window.createOutputChannel("qdqlint");
  const environments = await pythonEnvironments(output);
  server = new Server(context.asAbsolutePath("bundled/serve.py"), environments, output);
  const report = new ReportPanel(server, output);

  const followInterpreter = () => server?.ensureRunning();
  context.subscriptions.push(
    output,
    report,
    ...registerCommands(server, report, output),
    ...registerStatusBar(server, report),
    ...registerWalkthrough(context, server),
    vscode.workspace.onDidChangeWorkspaceFolders(followInterpreter),
    vscode.workspace.onDidChangeConfiguration((change) => {
      if (change.affectsConfiguration("qdqlint.python")) {
        void followInterpreter();
      }
      if (change.affectsConfiguration(SECTION)) {
        void server?.applySettings();
      }
    }),
  );
  if (environments) {
    context.subscriptions.push(environments.onDidChangeActiveEnvironmentPath(followInterpreter));
  }
  await server.ensureRunning();
}

export async function deactivate(): Promise<void> {
  await server?.stop();
}

import * as vscode from "vscode";
import { registerPaletteCommands } from "./commands";
import { pythonEnvironments } from "./pythonExtension";
import { Server } from "./server";
import { SECTION } from "./settings";

let server: Server | undefined;

// The manifest keeps VS Code from calling this in an untrusted workspace.
export async function activate(context: vscode.ExtensionContext): Promise<void> {
  const output = vscode.window.createOutputChannel("qdqlint");
  const environments = await pythonEnvironments(output);
  server = new Server(context.asAbsolutePath("bundled/serve.py"), environments, output);

  const followInterpreter = () => server?.ensureRunning();
  context.subscriptions.push(
    output,
    ...registerPaletteCommands(server, output),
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

import * as vscode from "vscode";
import { firstFolder, SECTION } from "./settings";

interface Choice extends vscode.QuickPickItem {
  name: () => Thenable<string | undefined> | string;
}

/** Sets `qdqlint.profile` for the workspace. */
export async function selectProfile(): Promise<void> {
  const configuration = vscode.workspace.getConfiguration(SECTION, firstFolder());
  const profiles = configuration.get<Record<string, { script?: string; args?: string[] }>>("profiles", {});
  const choices: Choice[] = [
    ...Object.entries(profiles).map(([name, { script = "", args = [] }]) => ({
      label: name,
      description: [script, ...args].join(" "),
      name: () => name,
    })),
    {
      label: "Another…",
      description: "one that pyproject.toml defines",
      name: () => vscode.window.showInputBox({ prompt: "A name under [tool.qdqlint.profiles]" }),
    },
    { label: "Default", description: "as pyproject.toml says", name: () => "" },
  ];
  const placeHolder = `The profile now: ${configuration.get<string | null>("profile") ?? "default"}`;
  const name = await (await vscode.window.showQuickPick(choices, { placeHolder }))?.name();
  if (name !== undefined) {
    const { Global, Workspace } = vscode.ConfigurationTarget;
    await configuration.update("profile", name || undefined, firstFolder() ? Workspace : Global);
  }
}

// A list of quick fixes for the link in a hover, and for outlines: VS Code opens its own in no read-only file.
import * as vscode from "vscode";
import type { Server } from "./server";
import { withoutIcons } from "./text";

export const QUICK_FIX = "qdqlint.quickFix";

type Item = vscode.QuickPickItem & { action: vscode.CodeAction };

export function quickFixLink(line: number): vscode.MarkdownString {
  const target = `command:${QUICK_FIX}?${encodeURIComponent(JSON.stringify([line]))}`;
  const link = new vscode.MarkdownString(`[$(lightbulb) Quick Fix…](${target})`, true);
  link.isTrusted = { enabledCommands: [QUICK_FIX] };
  return link;
}

/** While the list is open, measurements take the place of its estimates. */
export async function pickQuickFix(server: Server, givenLine?: unknown): Promise<void> {
  const editor = vscode.window.activeTextEditor;
  const provider = editor && server.codeActionProvider(editor.document);
  if (!editor || !provider) {
    return;
  }
  const { document } = editor;
  const line = typeof givenLine === "number" ? givenLine : editor.selection.active.line;
  const [picker, closed] = [vscode.window.createQuickPick<Item>(), new vscode.CancellationTokenSource()];

  const list = async () => {
    const context = {
      triggerKind: vscode.CodeActionTriggerKind.Invoke,
      diagnostics: vscode.languages.getDiagnostics(document.uri).filter(({ range }) => range.start.line === line),
      only: vscode.CodeActionKind.QuickFix,
    };
    const actions = await provider.provideCodeActions(document, document.lineAt(line).range, context, closed.token);
    if (!closed.token.isCancellationRequested) {
      fill(picker, (actions ?? []).filter((each) => each instanceof vscode.CodeAction).map(itemOf));
    }
  };
  const revisions = () => server.scripts.map(({ revision }) => revision).join();
  let listed = revisions();
  const following = server.onDidChangeStatus(async () => {
    if (listed !== revisions()) {
      listed = revisions();
      await list();
    }
  });

  picker.onDidHide(() => {
    closed.cancel();
    following.dispose();
    picker.dispose();
  });
  picker.onDidAccept(() => {
    const action = picker.selectedItems[0]?.action;
    if (action && !action.disabled) {
      picker.hide();
      void apply(action);
    }
  });
  picker.title = "qdqlint: Quick Fix";
  picker.show();
  await list();
}

function fill(picker: vscode.QuickPick<Item>, items: Item[]): void {
  const active = items.filter(({ label }) => label === picker.activeItems[0]?.label);
  picker.items = items;
  picker.activeItems = active.length ? active : items.slice(0, 1);
  picker.placeholder = items.length ? "Choose a fix. It edits your script." : "There is no fix for this line.";
}

/** The effect gets the second line, since one would cut it off. */
function itemOf(action: vscode.CodeAction): Item {
  const [, title = action.title, effect] = /^(.*) \(((?:estimate|output|KL)\b.*)\)$/.exec(action.title) ?? [];
  const detail = action.disabled?.reason ?? effect;
  const icon = action.disabled ? "$(circle-slash)" : "$(lightbulb)";
  return { action, label: `${icon} ${withoutIcons(title)}`, detail: detail && withoutIcons(detail) };
}

async function apply({ edit, command }: vscode.CodeAction): Promise<void> {
  if (edit && !(await vscode.workspace.applyEdit(edit))) {
    void vscode.window.showWarningMessage("qdqlint: VS Code did not apply the edit.");
  } else if (command) {
    await vscode.commands.executeCommand(command.command, ...((command.arguments ?? []) as unknown[]));
  }
}

// An outline is read-only, and there VS Code offers no quick fix, although those of an outline edit the script.
import * as vscode from "vscode";
import type { Server } from "./server";
import { withoutIcons } from "./text";

export const QUICK_FIX = "qdqlint.quickFix";

type Item = vscode.QuickPickItem & { action: vscode.CodeAction };

/** Stands in for the link that VS Code puts in the hover of a diagnostic. */
export function quickFixLink(document: vscode.TextDocument, line: number): vscode.MarkdownString | undefined {
  if (document.languageId !== "qdqlint" || !diagnosticsOn(document, line).length) {
    return undefined;
  }
  const target = `command:${QUICK_FIX}?${encodeURIComponent(JSON.stringify([line]))}`;
  const link = new vscode.MarkdownString(`[$(lightbulb) Quick Fix…](${target})`, true);
  link.isTrusted = { enabledCommands: [QUICK_FIX] };
  return link;
}

/** Lists at once what is known, and again when the server has measured it. */
export async function pickQuickFix(server: Server, givenLine?: unknown): Promise<void> {
  const editor = vscode.window.activeTextEditor;
  const provider = editor && server.codeActionProvider(editor.document);
  if (!editor || !provider) {
    return;
  }
  const { document } = editor;
  const line = typeof givenLine === "number" ? givenLine : editor.selection.active.line;
  const [picker, closed] = [vscode.window.createQuickPick<Item>(), new vscode.CancellationTokenSource()];
  Object.assign(picker, { title: "qdqlint: Quick Fix", placeholder: "Measuring the fixes…", busy: true });
  picker.onDidHide(() => {
    closed.cancel();
    picker.dispose();
  });
  picker.onDidAccept(() => {
    const action = picker.selectedItems[0]?.action;
    if (action && !action.disabled) {
      picker.hide();
      void apply(action);
    }
  });
  picker.show();

  for (const triggerKind of [vscode.CodeActionTriggerKind.Automatic, vscode.CodeActionTriggerKind.Invoke]) {
    const context = { triggerKind, diagnostics: diagnosticsOn(document, line), only: vscode.CodeActionKind.QuickFix };
    const actions = await provider.provideCodeActions(document, document.lineAt(line).range, context, closed.token);
    if (closed.token.isCancellationRequested) {
      return;
    }
    const active = picker.activeItems[0]?.label;
    picker.items = (actions ?? []).filter((each) => each instanceof vscode.CodeAction).map(itemOf);
    const same = picker.items.filter(({ label }) => label === active);
    if (same.length) {
      picker.activeItems = same;
    }
  }
  picker.busy = false;
  picker.placeholder = picker.items.length ? "Choose a fix. It edits your script." : "There is no fix for this line.";
}

function diagnosticsOn(document: vscode.TextDocument, line: number): vscode.Diagnostic[] {
  return vscode.languages.getDiagnostics(document.uri).filter(({ range }) => range.start.line === line);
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

import * as vscode from "vscode";
import { type Report, REPORT } from "./protocol";
import type { Server } from "./server";

interface OpenMessage {
  type: "open";
  path: string;
  line: number;
}

/** Shows the server's report page beside the code, and keeps it up with new results. */
export class ReportPanel implements vscode.Disposable {
  private shown: { panel: vscode.WebviewPanel; file: string } | undefined;
  private readonly subscription: vscode.Disposable;

  constructor(
    private readonly server: Server,
    private readonly output: vscode.OutputChannel,
  ) {
    this.subscription = server.onDidChangeStatus(() => void this.followResults());
  }

  /** The file whose report is shown, while the panel has the focus. */
  get activeFile(): string | undefined {
    return this.shown?.panel.active ? this.shown.file : undefined;
  }

  async show(file: string): Promise<void> {
    const { html } = await this.server.execute<Report>(REPORT, file);
    const panel = this.shown?.panel ?? this.createPanel();
    this.shown = { panel, file };
    panel.webview.html = html;
    panel.reveal();
  }

  dispose(): void {
    this.subscription.dispose();
    this.shown?.panel.dispose();
  }

  private createPanel(): vscode.WebviewPanel {
    const panel = vscode.window.createWebviewPanel(REPORT, "qdqlint Report", vscode.ViewColumn.Beside, {
      enableScripts: true,
      localResourceRoots: [],
    });
    panel.webview.onDidReceiveMessage((message: OpenMessage | { type: undefined }) => {
      if (message.type === "open") {
        void openLine(message, panel);
      }
    });
    panel.onDidDispose(() => (this.shown = undefined));
    return panel;
  }

  private async followResults(): Promise<void> {
    const [shown, { scripts }] = [this.shown, this.server];
    if (!shown || !scripts.length || scripts.some(({ running }) => running)) {
      return;
    }
    try {
      const { html } = await this.server.execute<Report>(REPORT, shown.file);
      if (this.shown === shown) {
        shown.panel.webview.html = html;
      }
    } catch (error) {
      this.output.appendLine(`The report was not updated: ${String(error)}`);
    }
  }
}

async function openLine({ path, line }: OpenMessage, panel: vscode.WebviewPanel): Promise<void> {
  const file = vscode.Uri.file(path);
  const visible = vscode.window.visibleTextEditors.find(({ document }) => document.uri.fsPath === file.fsPath);
  // Never over the report.
  const otherGroup = vscode.window.tabGroups.all.find(({ viewColumn }) => viewColumn !== panel.viewColumn);
  const viewColumn = visible?.viewColumn ?? otherGroup?.viewColumn ?? vscode.ViewColumn.Beside;
  try {
    const document = await vscode.workspace.openTextDocument(file);
    const { range, firstNonWhitespaceCharacterIndex } = document.lineAt(Math.min(line, document.lineCount) - 1);
    const selection = range.with(range.start.translate(0, firstNonWhitespaceCharacterIndex));
    await vscode.window.showTextDocument(document, { viewColumn, selection, preserveFocus: true });
  } catch (error) {
    void vscode.window.showErrorMessage(`qdqlint could not open ${path}: ${String(error)}`);
  }
}

import * as vscode from "vscode";
import { isSameFile, scriptsOf } from "./documents";
import { type Report, REPORT, type ScriptStatus } from "./protocol";
import { answerPage, type PageMessage } from "./reportMessages";
import type { Server } from "./server";
import { explainingRefusal } from "./serverCommands";

const OPTIONS = { enableScripts: true, localResourceRoots: [] };

/** Shows the server's report page beside the code. It follows new results, and the active file. */
export class ReportPanel implements vscode.WebviewPanelSerializer, vscode.Disposable {
  private readonly activeScriptChanged = new vscode.EventEmitter<void>();
  readonly onDidChangeActiveScript = this.activeScriptChanged.event;

  private shown: { panel: vscode.WebviewPanel; script: string } | undefined;
  /** What the last page that was asked for depends on. An answer to an earlier request is dropped. */
  private requested: string | undefined;
  private readonly subscriptions: vscode.Disposable[];

  constructor(
    private readonly server: Server,
    private readonly output: vscode.OutputChannel,
  ) {
    this.subscriptions = [
      server.onDidChangeStatus(() => this.follow()),
      vscode.window.onDidChangeActiveTextEditor(() => this.follow()),
      vscode.window.registerWebviewPanelSerializer(REPORT, this),
    ];
  }

  /** The script whose report is shown, while the panel has the focus. */
  get activeScript(): string | undefined {
    return this.shown?.panel.active ? this.shown.script : undefined;
  }

  async show(file: string): Promise<void> {
    const report = await this.server.execute<Report | null>(REPORT, file);
    if (!report) {
      return; // Several scripts use the file, and the user chose none.
    }
    const panel =
      this.shown?.panel ??
      this.listenTo(vscode.window.createWebviewPanel(REPORT, report.title, vscode.ViewColumn.Beside, OPTIONS));
    this.requested = undefined;
    this.display(panel, report);
    panel.reveal();
  }

  /** After a reload of the window. The page has stored its script beside its view. */
  async deserializeWebviewPanel(panel: vscode.WebviewPanel, state: { script?: string } | undefined): Promise<void> {
    const script = state?.script;
    const canRestore = script && (await this.server.ensureRunning());
    const report = canRestore && (await explainingRefusal(() => this.server.execute<Report>(REPORT, script)));
    if (report && !this.shown) {
      panel.webview.options = OPTIONS;
      this.display(this.listenTo(panel), report);
    } else {
      panel.dispose();
    }
  }

  /** The panel stays, for VS Code to restore. */
  dispose(): void {
    vscode.Disposable.from(...this.subscriptions).dispose();
  }

  private listenTo(panel: vscode.WebviewPanel): vscode.WebviewPanel {
    panel.webview.onDidReceiveMessage(
      (message: PageMessage) => this.shown && answerPage(message, this.shown.script, this.server),
    );
    panel.onDidChangeViewState(() => {
      this.activeScriptChanged.fire();
      void this.follow();
    });
    panel.onDidDispose(() => (this.shown = undefined));
    return panel;
  }

  private display(panel: vscode.WebviewPanel, { html, script, title }: Report): void {
    this.shown = { panel, script };
    panel.title = `Report: ${title}`;
    panel.webview.html = html;
    this.activeScriptChanged.fire();
  }

  private async follow(): Promise<void> {
    const wanted = this.shown?.panel.visible ? this.scriptToShow(this.shown.script) : undefined;
    const request = JSON.stringify({ ...wanted, task: null });
    if (!wanted || request === this.requested) {
      return;
    }
    this.requested = request;
    try {
      const report = await this.server.execute<Report>(REPORT, wanted.uri);
      if (this.shown && this.requested === request) {
        this.display(this.shown.panel, report);
      }
    } catch (error) {
      this.output.appendLine(`The report was not updated: ${String(error)}`);
    }
  }

  /** Undefined while the page is best left as it is: a run's early results would reload it several times. */
  private scriptToShow(shownScript: string): ScriptStatus | undefined {
    const { scripts } = this.server;
    const shown = scripts.find(({ uri }) => isSameFile(uri, vscode.Uri.parse(shownScript)));
    const edited = this.activeScript ? undefined : vscode.window.activeTextEditor?.document.uri;
    const ofEdited = scriptsOf(edited, scripts).filter(({ summary, errors }) => summary || errors);
    const other = shown && ofEdited.includes(shown) ? undefined : ofEdited[0];
    return other ?? (shown?.running ? undefined : shown);
  }
}

import * as vscode from "vscode";
import {
  CodeActionRequest,
  ExecuteCommandRequest,
  type LanguageClient,
  ShowMessageNotification,
  State,
  WorkDoneProgressCancelNotification,
} from "vscode-languageclient/node";
import { createClient, sendSettings } from "./client";
import { FixProgress } from "./fixProgress";
import { findInterpreter, type Interpreter, interpreterProblem } from "./interpreter";
import { showServerMessage } from "./messages";
import { type ScriptStatus, STATUS } from "./protocol";
import type { Environments } from "./pythonExtension";
import { pythonOfAnotherMachine } from "./settings";
import { withoutLinks } from "./text";

/** Keeps one server running, in the interpreter that the user has chosen. */
export class Server {
  scripts: readonly ScriptStatus[] = [];
  /** Why there is no server. */
  problem: string | undefined;

  private readonly statusChanged = new vscode.EventEmitter<void>();
  readonly onDidChangeStatus = this.statusChanged.event;

  private readonly fixProgress = new FixProgress((token) =>
    this.client?.sendNotification(WorkDoneProgressCancelNotification.type, { token }),
  );
  private client: LanguageClient | undefined;
  private python: string | undefined;
  private unusedPython: string | undefined;
  private transitions = Promise.resolve();

  constructor(
    private readonly launcher: string,
    private readonly environments: Environments | undefined,
    private readonly output: vscode.OutputChannel,
  ) {}

  /** Starts the server, unless it already runs in the right interpreter. Resolves to whether it runs. */
  async ensureRunning(): Promise<boolean> {
    await this.enqueue(() => this.startIfNeeded());
    return this.client?.isRunning() ?? false;
  }

  async execute<Result>(command: string, ...args: unknown[]): Promise<Result> {
    if (!this.client) {
      throw new Error("The qdqlint server is not running.");
    }
    return (await this.client.sendRequest(ExecuteCommandRequest.type, { command, arguments: args })) as Result;
  }

  codeActionProvider(document: vscode.TextDocument): vscode.CodeActionProvider | undefined {
    return this.client?.getFeature(CodeActionRequest.method).getProvider(document);
  }

  async applySettings(): Promise<void> {
    await this.enqueue(async () => {
      if (this.client?.isRunning()) {
        await sendSettings(this.client);
      }
    });
  }

  async restart(): Promise<void> {
    await this.stop();
    await this.ensureRunning();
  }

  stop(): Promise<void> {
    return this.enqueue(() => this.stopClient());
  }

  /** One transition at a time: changes that come together would else start two servers. */
  private enqueue(transition: () => Promise<void>): Promise<void> {
    this.transitions = this.transitions.then(transition).catch((error: unknown) => {
      void this.report(`The qdqlint server failed: ${String(error)}`);
    });
    return this.transitions;
  }

  private async startIfNeeded(): Promise<void> {
    const interpreter = await findInterpreter(this.environments);
    this.warnOfUnusedPython(interpreter);
    if (interpreter.command === this.python && this.client?.isRunning()) {
      return;
    }
    await this.stopClient();
    const problem = await interpreterProblem(interpreter);
    if (problem) {
      void this.report(problem);
      return;
    }
    this.output.appendLine(`Starting the server in ${interpreter.command} (from ${interpreter.origin}).`);
    this.python = interpreter.command;
    this.client = createClient(interpreter.command, this.launcher, this.output, this.fixProgress);
    this.client.onNotification(ShowMessageNotification.type, (message) => {
      void showServerMessage(message, this.scripts, this.output);
    });
    this.client.onNotification(STATUS, ({ scripts }) => {
      this.setStatus(scripts);
    });
    this.client.onDidChangeState(({ newState }) => {
      const hasCrashed = newState === State.Stopped && this.client !== undefined;
      this.setStatus([], hasCrashed ? "The qdqlint server has stopped. Its output says why." : undefined);
    });
    await this.client.start();
  }

  private warnOfUnusedPython({ command, origin }: Interpreter): void {
    const unused = pythonOfAnotherMachine();
    if (unused && unused !== this.unusedPython) {
      const warning =
        `qdqlint.python is ${unused} in your User or Remote settings, but this remote machine has no such file. ` +
        `qdqlint uses ${command} (from ${origin}). Choose another in the Remote or Workspace settings.`;
      void this.offerSettings(warning, vscode.window.showWarningMessage);
    }
    this.unusedPython = unused;
  }

  private setStatus(scripts: readonly ScriptStatus[], problem?: string): void {
    this.scripts = scripts;
    this.problem = problem;
    this.fixProgress.setIsFix(scripts.some(({ task }) => task === "fix"));
    this.statusChanged.fire();
  }

  private async stopClient(): Promise<void> {
    const client = this.client;
    this.client = undefined;
    try {
      await client?.dispose();
    } catch (error) {
      // The library kills a server that does not answer, so the next one can start all the same.
      this.output.appendLine(`The server did not stop cleanly: ${String(error)}`);
    }
  }

  private async report(problem: string): Promise<void> {
    this.setStatus([], problem);
    await this.offerSettings(problem, vscode.window.showErrorMessage);
  }

  private async offerSettings(message: string, show: typeof vscode.window.showErrorMessage): Promise<void> {
    this.output.appendLine(message);
    const choice = await show(withoutLinks(message), "Open Settings", "Show Output");
    if (choice === "Open Settings") {
      await vscode.commands.executeCommand("workbench.action.openSettings", "qdqlint.python");
    } else if (choice === "Show Output") {
      this.output.show();
    }
  }
}

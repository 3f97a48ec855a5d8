import * as vscode from "vscode";
import type { Middleware, ProgressToken } from "vscode-languageclient/node";
import { withoutLinks } from "./text";

/**
 * The library shows progress in the status bar, which suits a run on save. A fix can take minutes while the user
 * waits for it, so it also gets a notification, with room for each step and a button to cancel.
 */
export class FixProgress {
  /** The server carries out one task at a time. */
  private task: { token: ProgressToken; title: string; step?: string } | undefined;
  private isFix = false;
  private shown: { progress: vscode.Progress<{ message: string }>; end(): void } | undefined;

  constructor(private readonly cancel: (token: ProgressToken) => unknown) {}

  readonly handle: Middleware["handleWorkDoneProgress"] = (token, params, next) => {
    next(token, params);
    if (params.kind === "begin") {
      this.task = { token, title: params.title };
    } else if (token === this.task?.token) {
      this.task = params.kind === "report" ? { ...this.task, step: params.message } : undefined;
    }
    this.update();
  };

  /** A trial that is under way becomes a fix when the user chooses it. */
  setIsFix(isFix: boolean): void {
    this.isFix = isFix;
    this.update();
  }

  private update(): void {
    const task = this.isFix ? this.task : undefined;
    if (!task) {
      this.shown?.end();
      this.shown = undefined;
      return;
    }
    if (!this.shown) {
      const title = withoutLinks(task.title);
      const options = { location: vscode.ProgressLocation.Notification, title, cancellable: true };
      void vscode.window.withProgress(options, (progress, cancellation) => {
        cancellation.onCancellationRequested(() => this.cancel(task.token));
        return new Promise<void>((end) => (this.shown = { progress, end }));
      });
    }
    this.shown?.progress.report({ message: withoutLinks(task.step ?? "") });
  }
}

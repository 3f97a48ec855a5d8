import * as vscode from "vscode";
import type { Middleware, ProgressToken } from "vscode-languageclient/node";
import { withoutLinks } from "./text";

/**
 * The library shows progress in the status bar, which suits a run on save. A fix can take minutes while the user
 * waits for it, so it gets a notification, with room for each step and a button to cancel.
 */
export class FixProgress {
  /** The server carries out one task at a time. */
  private shown: { token: ProgressToken; progress: vscode.Progress<{ message: string }>; end(): void } | undefined;

  constructor(
    private readonly isFixing: () => boolean,
    private readonly cancel: (token: ProgressToken) => Promise<void>,
  ) {}

  readonly handle: Middleware["handleWorkDoneProgress"] = (token, params, next) => {
    if (params.kind === "begin" && this.isFixing()) {
      this.begin(token, params.title);
    } else if (token !== this.shown?.token) {
      next(token, params);
    } else if (params.kind === "report") {
      this.shown.progress.report({ message: withoutLinks(params.message ?? "") });
    } else {
      this.end();
      next(token, params);
    }
  };

  end(): void {
    this.shown?.end();
    this.shown = undefined;
  }

  private begin(token: ProgressToken, title: string): void {
    this.end();
    const options = { location: vscode.ProgressLocation.Notification, title: withoutLinks(title), cancellable: true };
    void vscode.window.withProgress(options, (progress, cancellation) => {
      cancellation.onCancellationRequested(() => this.cancel(token));
      return new Promise<void>((end) => (this.shown = { token, progress, end }));
    });
  }
}

// What the server adds to standard LSP.
import { NotificationType } from "vscode-languageclient/node";

// The language client registers these ids for as long as the server runs.
export const ANALYZE = "qdqlint.analyze";
export const CANCEL = "qdqlint.cancel";
export const FIX = "qdqlint.fix";
export const OUTLINE = "qdqlint.outline";
export const REPORT = "qdqlint.report";

export interface ScriptStatus {
  uri: string;
  running: boolean;
  /** Why the results no longer hold. */
  stale: string | null;
  summary: string;
  warnings: number;
  errors: number;
}

/** The fourth argument of `FIX`. An empty one asks for the best model of the present size. */
export interface FixGoals {
  targetSqnr?: number;
  targetMetric?: number;
  targetKl?: number;
  maxSize?: string;
}

export interface Report {
  html: string;
}

export const STATUS = new NotificationType<{ scripts: ScriptStatus[] }>("qdqlint/status");

// What the server adds to standard LSP.
import { NotificationType } from "vscode-languageclient/node";

// The language client registers these ids for as long as the server runs.
export const ANALYZE = "qdqlint.analyze";
export const APPLY_PLAN = "qdqlint.applyPlan";
export const CANCEL = "qdqlint.cancel";
export const FIX = "qdqlint.fix";
export const LOCATE = "qdqlint.locate";
export const OUTLINE = "qdqlint.outline";
export const REPORT = "qdqlint.report";

export interface ScriptStatus {
  uri: string;
  /** With as much of its path as tells it from other scripts. */
  name: string;
  /** The files that stand for the script: its sources, recipes and outlines. */
  files: string[];
  running: boolean;
  /** What is being carried out for it now. During a fix, the user waits for an edit. */
  task: "run" | "fix" | "trial" | null;
  /** Changes whenever its report would. */
  revision: string;
  /** Why the results no longer hold. */
  stale: string | null;
  failure: string | null;
  /** Whether a run failed, and a change since then may have mended it. */
  due: boolean;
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
  script: string;
  title: string;
}

export interface Place {
  uri: string;
  /** Counted from 1. */
  line: number;
}

export const STATUS = new NotificationType<{ scripts: ScriptStatus[] }>("qdqlint/status");

import * as vscode from "vscode";
import type { FixGoals } from "./protocol";

interface Question {
  prompt: string;
  /** What is wrong with an answer, if anything. */
  objection: (text: string) => string | undefined;
  goals: (text: string) => FixGoals;
}

const SIZE = /^(?:[+-]\s*(?:\d+\.?\d*|\.\d+)\s*%|[+-]?\s*(?:\d+\.?\d*|\.\d+)\s*(?:bits?|(?:[kmg]i?)?b)?)$/i;
const isNumber = (text: string) => text !== "" && Number.isFinite(Number(text));

const CHOICES: (vscode.QuickPickItem & { question?: Question })[] = [
  { label: "Best model at this size", description: "within 1% or 64 KB of the present size" },
  {
    label: "Best model up to a size…",
    description: "--max-size",
    question: {
      prompt: "The largest packed size, such as 12MB, +5% or 4.5bits",
      objection: (text) => (SIZE.test(text) ? undefined : "Enter a size, such as 12MB, +5% or 4.5bits."),
      goals: (text) => ({ maxSize: text }),
    },
  },
  {
    label: "Reach an output SQNR…",
    description: "--target-sqnr",
    question: {
      prompt: "The SQNR, in dB, that the model's output should reach",
      objection: (text) => (isNumber(text) ? undefined : "Enter a number, such as 30."),
      goals: (text) => ({ targetSqnr: Number(text) }),
    },
  },
  {
    label: "Reach a metric…",
    description: "--target-metric",
    question: {
      prompt: "The value that your metric should reach. Without one, top-1 agreement from 0 to 1",
      objection: (text) => (isNumber(text) ? undefined : "Enter a number, such as 0.95."),
      goals: (text) => ({ targetMetric: Number(text) }),
    },
  },
  {
    label: "Reach a KL divergence…",
    description: "--target-kl, for a language model",
    question: {
      prompt: "The most KL divergence from the float model, in nats",
      objection: (text) => (isNumber(text) && Number(text) > 0 ? undefined : "Enter a number above 0, such as 0.05."),
      goals: (text) => ({ targetKl: Number(text) }),
    },
  },
];

/** Undefined if the user backs out. */
export async function askGoals(): Promise<FixGoals | undefined> {
  const choice = await vscode.window.showQuickPick(CHOICES, { title: "qdqlint: Fix", placeHolder: "Choose a goal" });
  if (!choice?.question) {
    return choice && {};
  }
  const { prompt, objection, goals } = choice.question;
  const answer = await vscode.window.showInputBox({
    title: `qdqlint: ${choice.label.replace("…", "")}`,
    prompt,
    validateInput: (text) => objection(text.trim()),
  });
  return answer === undefined ? undefined : goals(answer.trim());
}

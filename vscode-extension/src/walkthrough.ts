// The buttons of the Getting Started walkthrough, which act on a copy of its example.
import { existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import * as path from "node:path";
import { setTimeout } from "node:timers/promises";
import * as vscode from "vscode";
import { columnFor, isSameFile, unsavedFiles } from "./documents";
import { QUICK_FIX } from "./fixPicker";
import type { Server } from "./server";
import { SHOW_REPORT } from "./serverCommands";

const { executeCommand } = vscode.commands;
const READING_WALKTHROUGHS_MS = 300;

export function registerWalkthrough(context: vscode.ExtensionContext, server: Server): vscode.Disposable[] {
  const example = new Example(context.asAbsolutePath("walkthrough/quantize.py"), context.globalStorageUri.fsPath);
  const send = (command: string) => async () =>
    executeCommand(command, (await show(example.latest())).document.uri.toString());
  const atWarning = (command: string) => async () => (await goToWarning(example.latest())) && executeCommand(command);

  const buttons = {
    "qdqlint.example.open": () => show(example.unchanged()),
    "qdqlint.example.analyze": send("qdqlint.analyzeFile"),
    "qdqlint.example.hover": atWarning("editor.action.showHover"),
    // Not VS Code's own menu, which stays shut if the server answers late after a move of the cursor.
    "qdqlint.example.fix": atWarning(QUICK_FIX),
    "qdqlint.example.report": send(SHOW_REPORT),
  };
  let wasClicked = false;
  const registerButton = ([id, run]: [string, () => unknown]) =>
    vscode.commands.registerCommand(id, () => {
      wasClicked = true;
      return run();
    });
  // VS Code reads the extensions' walkthroughs only once it has shown one, so the first call may show its own.
  const getStarted = async () => {
    const open = () => executeCommand("workbench.action.openWalkthrough", `${context.extension.id}#start`);
    await open();
    await setTimeout(READING_WALKTHROUGHS_MS);
    // A click shows that ours is there, and a second call would take the focus from what the click has opened.
    if (!wasClicked) {
      await open();
    }
  };
  const checkSteps = async () => {
    const results = server.scripts.filter(({ uri, summary, stale }) => summary && !stale && example.isCopy(uri));
    const isFixed = results.some(({ warnings, errors }) => warnings + errors === 0);
    await executeCommand("setContext", "qdqlint.example.analyzed", results.length > 0);
    await executeCommand("setContext", "qdqlint.example.fixed", isFixed);
  };
  return [
    vscode.commands.registerCommand("qdqlint.getStarted", getStarted),
    ...Object.entries(buttons).map(registerButton),
    server.onDidChangeStatus(checkSteps),
  ];
}

/** Its copies are in the extension's own storage, so they add nothing to the user's project. None is overwritten. */
class Example {
  constructor(
    private readonly original: string,
    private readonly storage: string,
  ) {}

  isCopy(uri: string): boolean {
    return this.copies().some((copy) => isSameFile(uri, copy));
  }

  latest(): vscode.Uri {
    return this.copies().at(-1) ?? this.copy();
  }

  unchanged(): vscode.Uri {
    const latest = this.latest();
    const isEdited = unsavedFiles().some(({ uri }) => uri.fsPath === latest.fsPath);
    return isEdited || !readFileSync(latest.fsPath).equals(readFileSync(this.original)) ? this.copy() : latest;
  }

  private copy(): vscode.Uri {
    const file = this.numbered(this.copies().length + 1);
    mkdirSync(path.dirname(file.fsPath), { recursive: true });
    // Not a file copy, which would be read-only where the extension's files are.
    writeFileSync(file.fsPath, readFileSync(this.original), { flag: "wx" });
    return file;
  }

  private copies(): vscode.Uri[] {
    const found = [];
    while (existsSync(this.numbered(found.length + 1).fsPath)) {
      found.push(this.numbered(found.length + 1));
    }
    return found;
  }

  private numbered(number: number): vscode.Uri {
    return vscode.Uri.file(path.join(this.storage, `example-${String(number)}`, "quantize.py"));
  }
}

function show(file: vscode.Uri): Thenable<vscode.TextEditor> {
  return vscode.window.showTextDocument(file, { viewColumn: columnFor(file), preview: false });
}

async function goToWarning(file: vscode.Uri): Promise<boolean> {
  const editor = await show(file);
  const warning = vscode.languages.getDiagnostics(file).find(({ source, severity }) => {
    return source === "qdqlint" && severity <= vscode.DiagnosticSeverity.Warning;
  });
  if (!warning) {
    const advice = "The example has no warning now. Analyze it, or open it again for a copy without your fix.";
    void vscode.window.showInformationMessage(advice, "Close");
    return false;
  }
  editor.selection = new vscode.Selection(warning.range.start, warning.range.start);
  editor.revealRange(warning.range, vscode.TextEditorRevealType.InCenter);
  return true;
}

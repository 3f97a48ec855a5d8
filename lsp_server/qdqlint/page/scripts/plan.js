// One fix: what it does, its effect and its diff, and the way to get it into the script.

function planCard(label, plan, run, report) {
  const badge = element("span", { className: `badge ${plan.isMeasured ? "measured" : ""}` }, basisOf(plan));
  return element(
    "div",
    { className: "plan" },
    element("p", { className: "label" }, label),
    element("h2", {}, breakable(plan.title)),
    element("p", { className: "effect" }, badge, plan.effect),
    whyNotMeasured(plan),
    plan.diffs.map(diffBlock),
    plan.obstacle ? obstacleOf(plan) : element("div", { className: "actions" }, actionsFor(plan, run, report)),
  );
}

const basisOf = (plan) => (plan.isMeasured ? "Measured" : plan.effect ? "Estimated" : "Not measured");

function whyNotMeasured({ notMeasured, isMeasured, isBest, obstacle }) {
  if (notMeasured) return remark(`It could not be measured: ${notMeasured}`);
  const flagWouldHelp = isBest && !(editor || isMeasured || obstacle);
  return flagWouldHelp && remark(withCode("`qdqlint report --verify-fixes` measures it."));
}

function obstacleOf({ obstacle, snippet }) {
  const text = snippet ? `It has to be written by hand: ${obstacle}.` : `It cannot be applied: ${obstacle}.`;
  return [element("p", { className: "worse" }, text), snippet && element("pre", {}, snippet)];
}

function actionsFor(plan, run, report) {
  if (!editor) return commandsFor(plan, report);
  const [text, advice] = plan.isMeasured
    ? ["Apply this fix", "It edits your code, and Undo takes it back."]
    : ["Measure and apply", "The edited script runs first. If that does not bear the fix out, nothing is changed."];
  return [requestButton("apply primary", text, { type: "apply", run: run.index, plan: plan.id }), remark(advice)];
}

/** `qdqlint fix` plans anew, so only the patch is sure to give the diff that is shown. */
function commandsFor({ fixCommand, patchCommand }, { commandFolder, runs }) {
  if (!fixCommand && !patchCommand) return remark("To apply it, open this report in the editor, or edit by hand.");
  const where = `Run it in ${commandFolder}.`;
  if (!fixCommand) {
    const advice = remark(withCode("It gives exactly this diff to `git apply`. "), where);
    return [copyButton("primary", "Copy command", patchCommand), advice];
  }
  const difference = "It searches anew, so it may write another fix of this size that measures better";
  const others = runs.length > 1 ? ", and fixes for the other models" : "";
  const exact = patchCommand ? " The patch is a command too, and gives exactly this diff." : "";
  return [
    copyButton("primary", "Copy command", fixCommand),
    patchCommand && copyButton("", "Copy patch", patchCommand),
    element("pre", {}, fixCommand),
    remark(`${where} ${difference}${others}.${exact}`),
  ];
}

function copyButton(className, text, command) {
  const button = element("button", { className: `button copy ${className}`, ariaLive: "polite" }, text);
  button.onblur = () => fill(button, text);
  button.onclick = async () => {
    button.style.minWidth = `${button.offsetWidth}px`; // Or the next button would move from under the pointer.
    try {
      await navigator.clipboard.writeText(command);
      fill(button, "Copied");
    } catch {
      // A page that is served over plain HTTP has no clipboard.
      const shown = element("pre", {}, command);
      fill(button.parentNode, shown, remark("The browser did not let the page copy this. It is selected for you."));
      getSelection().selectAllChildren(shown);
    }
  };
  return button;
}

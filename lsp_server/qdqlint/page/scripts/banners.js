// What stands above the results: that the script failed, and that the results may no longer hold.

const FAILURE_HEADINGS = {
  raised: "The script raised an error",
  crashed: "The script crashed",
  "timed out": "The script timed out",
  "no quantization": "The script quantized nothing",
  environment: "The script could not run",
  internal: "qdqlint failed",
};

/** It stays in view, so it also tells a reader who has scrolled down of a failure. */
function showStale({ stale, failure }) {
  byId("stale").hidden = !stale;
  const toFailure = element("button", { className: "link", onclick: () => scrollTo(0, 0) }, "the last run failed");
  const reason = failure?.isOfOtherRun ? toFailure : stale;
  const advice = editor ? "." : withCode(". Run `qdqlint report` again.");
  const text = element("p", {}, element("strong", {}, "These results are stale: "), reason, advice);
  byId("stale").className = failure ? "error" : "warning";
  fill(byId("stale"), stale && [text, analyzeButton()]);
}

function showFailure({ failure, measuredAt, stale }) {
  byId("failure").hidden = !failure;
  if (!failure) return;
  const { kind, message, place, code, traceback, isOfOtherRun } = failure;
  const below = isOfOtherRun
    ? `The results below are of another run, on ${moment(measuredAt)}.`
    : "The results below were measured before the failure.";
  fill(
    byId("failure"),
    element("div", { className: "bar" }, verdictHeading("error", FAILURE_HEADINGS[kind]), placeLink(place)),
    element("p", { className: "message" }, message),
    code && element("pre", {}, code),
    traceback && folded("traceback", "Traceback", element("pre", {}, traceback)),
    measuredAt && remark(below),
    !stale && analyzeButton(),
  );
}

const verdictHeading = (tone, text) =>
  element("h2", { className: `verdict ${tone}` }, element("span", {}, breakable(text)));

// The change to one file.

const FIRST_DIFF_LINES = 8;
const LINE_KINDS = { "+": "added", "-": "removed" };

function diffBlock({ name, newLines, lines, omitted, imports }) {
  const tally = (sign) => [...lines, ...imports].filter((line) => line[0] === sign).length;
  const extent = newLines === null ? `+${tally("+")} −${tally("-")}` : `a new file of ${counted(newLines, "line")}`;
  const shown = lines.length > FIRST_DIFF_LINES + 2 ? FIRST_DIFF_LINES : lines.length;
  const rest = lines.slice(shown);
  const title = [rest.length && counted(rest.length + omitted, "more line"), imports.length && "the imports"];
  const remainder = [
    element("summary", {}, `and ${title.filter(Boolean).join(", and ")}`),
    diffLines(rest),
    omitted > 0 && element("p", {}, `The last ${counted(omitted, "line")} would be too many to show.`),
    diffLines(rest.length && imports.length ? [["…", null, ""], ...imports] : imports),
  ];
  return element(
    "div",
    { className: "diff" },
    element("p", { className: "bar" }, element("span", {}, name), !omitted && element("span", {}, extent)),
    diffLines(lines.slice(0, shown)),
    title.some(Boolean) && element("details", {}, remainder),
  );
}

function diffLines(lines) {
  const row = ([sign, number, text], position) =>
    element(
      "div",
      { className: `line ${LINE_KINDS[sign] ?? ""}` },
      element("span", {}, number && `${number}`),
      element("span", {}, sign),
      element("span", { className: "text" }, markedAgainst(text, counterpart(lines, position))),
    );
  return element("div", { className: "lines" }, lines.map(row));
}

/** The text of the other line, where one line replaces one. */
function counterpart(lines, position) {
  const first = lines[position][0] === "-" ? position : position - 1;
  const signs = [-1, 0, 1, 2].map((offset) => lines[first + offset]?.[0] ?? " ").join("");
  return /^[^-]-\+[^+]$/.test(signs) ? lines[first === position ? first + 1 : first][2] : null;
}

/** Marks the words between what both texts start with and what both end with. */
function markedAgainst(text, other) {
  if (other === null) return breakable(text);
  const [words, others] = [text, other].map((each) => each.match(/\w+|[^]/gu) ?? []);
  const shortest = Math.min(words.length, others.length);
  let [head, tail] = [0, 0];
  while (head < shortest && words[head] === others[head]) head++;
  while (head + tail < shortest && words.at(-1 - tail) === others.at(-1 - tail)) tail++;
  const part = (from, to) => breakable(words.slice(from, to).join(""));
  const end = words.length - tail;
  return [part(0, head), element("mark", {}, part(head, end)), part(end)];
}

// The change to one file.

const LINE_KINDS = { "+": "added", "-": "removed" };

function diffBlock({ name, newLines, lines, omitted }) {
  const title = newLines === null ? name : `${name}: a new file of ${counted(newLines, "line")}`;
  const rows = lines.map(([sign, number, text], position) =>
    element(
      "div",
      { className: `line ${LINE_KINDS[sign] ?? ""}` },
      element("span", {}, number && `${number}`),
      element("span", {}, sign),
      element("span", { className: "text" }, markedAgainst(text, counterpart(lines, position))),
    ),
  );
  return element(
    "div",
    { className: "diff" },
    element("p", {}, title),
    element("div", { className: "lines" }, rows),
    omitted > 0 && element("p", {}, `and ${counted(omitted, "more line")}`),
  );
}

/** The text of the other line, where one line replaces one. */
function counterpart(lines, position) {
  const first = lines[position][0] === "-" ? position : position - 1;
  const signs = [-1, 0, 1, 2].map((offset) => lines[first + offset]?.[0] ?? " ").join("");
  return /^[^-]-\+[^+]$/.test(signs) ? lines[first === position ? first + 1 : first][2] : null;
}

/** Marks the words between what both texts start with and what both end with. */
function markedAgainst(text, other) {
  if (other === null) return text;
  const [words, others] = [text, other].map((each) => each.match(/\w+|[^]/gu) ?? []);
  const shortest = Math.min(words.length, others.length);
  let [head, tail] = [0, 0];
  while (head < shortest && words[head] === others[head]) head++;
  while (head + tail < shortest && words.at(-1 - tail) === others.at(-1 - tail)) tail++;
  const part = (from, to) => words.slice(from, to).join("");
  const end = words.length - tail;
  return [part(0, head), element("mark", {}, part(head, end)), part(end)];
}

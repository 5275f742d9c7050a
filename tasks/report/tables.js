// Makes a table sort, search and fold. Its choices are `KEY.sort`, a column's number that is negative for a
// descending order, `KEY.find` and `KEY.all`.

const inOrder = new Intl.Collator("en", { numeric: true }).compare;

// A cell without a figure comes last among figures, in either direction.
function byColumn(column, direction) {
  return (one, other) => {
    const [first, second] = [one, other].map((row) => row.cells[column]);
    const [low, high] = [first, second].map((cell) => cell.dataset.value);
    if (low === undefined && high === undefined) return direction * inOrder(first.textContent.trim(), second.textContent.trim());
    return low === undefined ? 1 : high === undefined ? -1 : direction * (low - high);
  };
}

function matches(text, query) {
  return query.toLowerCase().split(/\s+/).every((word) => text.toLowerCase().includes(word));
}

function setUpTable(holder) {
  const { key } = holder.dataset;
  const body = holder.querySelector("tbody");
  const rows = [...body.rows];
  const names = [...holder.querySelectorAll("th")].map((heading) => heading.textContent);
  const headings = rows.length > 1 ? [...holder.querySelectorAll("th")] : [];
  const fold = Number(holder.dataset.fold);
  headings.forEach((heading, index) => {
    heading.textContent = "";
    add(heading, "button", {}, names[index]).addEventListener("click", () => {
      // Figures start with the largest, and a third press brings the table's own order back.
      const first = (heading.matches(".n") ? -1 : 1) * (index + 1);
      const now = Number(address().choices.get(`${key}.sort`));
      choose(holder, `${key}.sort`, now === first ? -first : now === -first ? "" : first);
    });
  });
  const search = add(holder.querySelector(".bar"), "input", { type: "search", placeholder: "Search", "aria-label": "Search this table" });
  search.addEventListener("input", () => choose(holder, `${key}.find`, search.value));
  const more = add(holder, "button", { class: "more" });
  more.addEventListener("click", () => choose(holder, `${key}.all`, address().choices.has(`${key}.all`) ? "" : 1));

  return (choices) => {
    const [sort, query] = [Number(choices.get(`${key}.sort`)), choices.get(`${key}.find`) ?? ""];
    const sorted = headings[Math.abs(sort) - 1];
    for (const heading of headings) heading.ariaSort = heading !== sorted ? null : sort > 0 ? "ascending" : "descending";
    const found = rows.filter((row) => matches(row.textContent, query));
    if (sorted) found.sort(byColumn(Math.abs(sort) - 1, Math.sign(sort)));
    // Folding away one or two rows would save no room.
    const folds = found.length > fold + 2;
    const folded = folds && !choices.has(`${key}.all`);
    body.replaceChildren(...(folded ? found.slice(0, fold) : found));
    for (const cell of body.querySelectorAll("td")) cell.dataset.heading = names[cell.cellIndex] ?? "";
    if (!found.length) add(add(body, "tr"), "td", { colspan: 9, class: "note" }, "No row has that.");
    more.hidden = !folds;
    more.textContent = folded ? `Show all ${found.length.toLocaleString("en")}` : "Show fewer";
    search.hidden = rows.length <= 5 && !query;
    search.value = query;
  };
}

WIDGETS.set(".table", setUpTable);

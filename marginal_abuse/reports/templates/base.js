// Sorts a table by a click on a heading, and filters its rows from a search box.
"use strict";
const collator = new Intl.Collator("en", { numeric: true });

function sortKey(cell) {
  const text = cell.dataset.value ?? cell.textContent.trim();
  if (!cell.classList.contains("num")) return text;
  const value = parseFloat(text.replaceAll(",", ""));
  return Number.isNaN(value) ? null : value;
}

function sortBy(header) {
  const body = header.closest("table").tBodies[0];
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const rows = [...body.rows].map((row) => [sortKey(row.cells[header.cellIndex]), row]);
  rows.sort(([a], [b]) => {
    if (a === null || b === null) return (a === null) - (b === null); // undefined figures go last
    return sign * (typeof a === "number" ? a - b : collator.compare(a, b));
  });
  body.replaceChildren();
  for (const [, row] of rows) body.append(row);
}

for (const header of document.querySelectorAll("table.sortable thead th")) {
  const button = document.createElement("button");
  button.append(...header.childNodes);
  header.append(button);
  header.addEventListener("click", () => sortBy(header));
}

for (const input of document.querySelectorAll("input[data-filter]")) {
  const rows = [...document.getElementById(input.dataset.filter).tBodies[0].rows];
  // Figures are left out, so that a search for rater 17 does not find everyone with 17 votes.
  const words = rows.map((row) =>
    [...row.querySelectorAll("td:not(.num)")].map((cell) => cell.textContent).join("\n").toLowerCase());
  const update = () => {
    const query = input.value.trim().toLowerCase();
    rows.forEach((row, position) => { row.hidden = !words[position].includes(query); });
    const shown = rows.filter((row) => !row.hidden).length;
    input.nextElementSibling.value = `${shown.toLocaleString("en")} of ${rows.length.toLocaleString("en")} rows`;
  };
  input.addEventListener("input", update);
  update();
}

// Sorts a table by a click on a heading, and filters its rows from a search box, and moves thresholds.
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

// The sliders of `opening` in actions.html. Scores come in pairs of lists: [harmless, abusive] posts.
for (const section of document.querySelectorAll("[data-posts]")) {
  const { scores, prevalence, sliders } = JSON.parse(section.dataset.posts);
  const inputs = [...section.querySelectorAll("input")];
  const starts = inputs.map((input) => input.value); // the thresholds, rounded to a step
  const figures = [...section.querySelectorAll("[data-action]")];
  const shipped = figures.map((figure) => figure.textContent);
  const menu = section.querySelector("select");
  const reset = section.querySelector("button");
  const digits = (value) => `${Number(value.toPrecision(4))}`;

  // Returns a map from each action's name to how many of 1,000 posts get it, for one side.
  const counts = (thresholds, side) => {
    const columns = sliders.map(({ decision }) => scores[decision][side]);
    const weight = 1000 * (side ? prevalence : 1 - prevalence) / columns[0].length;
    const totals = new Map();
    for (const row of columns[0].keys()) {
      const first = sliders.find((_, k) => thresholds[k] !== null && columns[k][row] >= thresholds[k]);
      const name = first ? first.name : "allow";
      totals.set(name, (totals.get(name) ?? 0) + weight);
    }
    return totals;
  };

  const update = () => {
    const moved = inputs.map((input, k) => input.value !== starts[k]);
    const thresholds = sliders.map(({ threshold }, k) => moved[k] ? inputs[k].valueAsNumber : threshold);
    const nMoved = moved.filter(Boolean).length;
    const [harmless, abusive] = [0, 1].map((side) => counts(thresholds, side));
    figures.forEach((figure, k) => {
      const { action, side } = figure.dataset;
      const n = (side === "abusive" ? 0 : harmless.get(action) ?? 0) + (side === "harmless" ? 0 : abusive.get(action) ?? 0);
      const shown = n > 0 && n < 0.5 ? "under 1" : Math.round(n).toLocaleString("en");
      figure.textContent = nMoved ? shown : shipped[k];
    });
    sliders.forEach(({ decision, threshold, fit }, k) => {
      const kind = fit ? "certified" : "shipped";
      let text = threshold === null ? "no threshold, so it never applies" : `${digits(threshold)}, as ${kind}`;
      if (moved[k]) {
        text = `${digits(thresholds[k])}, ${threshold === null ? "where none is shipped" : `moved from the ${kind} ${digits(threshold)}`}`;
      }
      const label = inputs[k].parentElement;
      label.querySelector("output").value = text;
      inputs[k].setAttribute("aria-valuetext", text);
      label.classList.toggle("warn", moved[k]);
      label.hidden = Boolean(menu) && menu.value !== decision;
    });
    reset.disabled = !nMoved;
    section.classList.toggle("warn", nMoved > 0);
    section.querySelector(".moved").textContent = nMoved
      ? `${nMoved} moved. No promise holds for these counts, and the model is unchanged.`
      : "Move a slider to see what another threshold would do.";
  };

  section.addEventListener("input", update);
  reset.addEventListener("click", () => {
    inputs.forEach((input, k) => { input.value = starts[k]; });
    update();
    inputs.find((input) => !input.parentElement.hidden).focus(); // the button is now disabled
  });
  section.querySelector(".sliders").hidden = false;
  update();
}

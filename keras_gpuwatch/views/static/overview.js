// The table of all fits. Names go in as text, never as markup.
import { addressWith, amend, read } from "./address.js";
import { updateInPlace } from "./update.js";

const FRAME = `
<div class="gpuwatch overview">
  <p><input id="filter" type="search" placeholder="Filter" aria-label="Filter">
    <button id="compare" disabled>Compare</button>
    <button id="clear" hidden>Clear ticks</button>
    <span class="note" id="count" role="status"></span></p>
  <div class="scroll"><table><thead><tr></tr></thead><tbody></tbody></table></div>
</div>`;
const START = 4; // the column that says which of two fits came first

// The order and the filter are in the address. The ticks outlast a visit to a fit.
let ticked = [];
let latest;

export function showOverview(main, answer, go) {
  latest = answer;
  if (!main.querySelector(".overview")) build(main, go);
  drawRows();
}

function build(main, go) {
  main.innerHTML = FRAME;
  const on = (selector, event, act) => main.querySelector(selector).addEventListener(event, act);
  main.querySelector("#filter").value = read("filter");
  on("#filter", "input", ({ target }) => {
    amend({ filter: target.value });
    applyFilter();
  });
  on("#compare", "click", () => {
    const pair = latest.rows.filter((row) => ticked.includes(row.key)); // newest first
    go(`${pair[1].key},${pair[0].key}`);
  });
  on("#clear", "click", () => {
    ticked = [];
    applyFilter();
  });
  on("tbody", "change", ({ target }) => {
    const { key } = target.closest("tr").dataset;
    ticked = target.checked ? [...ticked, key] : ticked.filter((other) => other !== key);
    applyFilter();
  });
  on("tbody", "click", (event) => {
    if (!event.target.closest("a") || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    go(event.target.closest("tr").dataset.key);
  });
  const headings = latest.header.map((title, column) =>
    element("th", {}, element("button", { onclick: () => sortBy(column) }, title)),
  );
  main.querySelector("thead tr").append(element("th"), ...headings);
}

// The address has a column's title, after a minus sign for the largest first.
function order() {
  const column = latest.header.indexOf(read("sort").replace(/^-/, ""));
  if (column < 0) return { column: START, sign: -1 };
  return { column, sign: read("sort").startsWith("-") ? -1 : 1 };
}

function sortBy(column) {
  const reverses = order().column === column && order().sign > 0;
  amend({ sort: (reverses ? "-" : "") + latest.header[column] });
  drawRows();
}

function drawRows() {
  const { column, sign } = order();
  const compare = ([a, x], [b, y]) => (x === null && y === null ? (a > b) - (a < b) : x - y);
  const rows = latest.rows.toSorted((a, b) => sign * compare(a.cells[column], b.cells[column]));
  ticked = ticked.filter((key) => rows.some((row) => row.key === key));
  const body = element("tbody", {}, ...rows.map(tableRow));
  hideUnwanted(body.rows);
  updateInPlace(document.querySelector(".overview tbody"), body);
  document.querySelectorAll(".overview th").forEach((heading, position) => {
    heading.ariaSort = position - 1 !== column ? null : sign > 0 ? "ascending" : "descending";
  });
  applyFilter();
}

function tableRow({ key, cells }) {
  const box = element("input", { type: "checkbox", ariaLabel: "Compare" });
  const link = element("a", { href: addressWith({ "": key }), target: "_top" }, cells[0][0]);
  const row = element("tr", {}, element("td", {}, box));
  cells.forEach(([text, , remark], column) => {
    const cell = row.appendChild(element("td", {}, column ? text : link));
    cell.dataset.label = latest.header[column];
    if (remark) cell.append(" ", element("span", { className: "note" }, remark));
  });
  Object.assign(row.dataset, { key, words: cells.map(([text]) => text.toLowerCase()).join(" ") });
  return row;
}

function hideUnwanted(rows) {
  const wanted = document.getElementById("filter").value.toLowerCase().split(/\s+/);
  for (const row of rows) row.hidden = !wanted.every((word) => row.dataset.words.includes(word));
}

function applyFilter() {
  const rows = [...document.querySelector(".overview tbody").rows];
  hideUnwanted(rows);
  for (const row of rows) row.querySelector("input").checked = ticked.includes(row.dataset.key);
  const count = rows.filter((row) => !row.hidden).length;
  const unseen = rows.filter((row) => row.hidden && ticked.includes(row.dataset.key)).length;
  document.getElementById("compare").disabled = ticked.length !== 2;
  document.getElementById("clear").hidden = ticked.length === 0;
  document.getElementById("count").textContent =
    `${count} of ${rows.length} fits. ${aboutTicks(ticked.length, unseen)}`;
}

function aboutTicks(count, unseen) {
  if (count === 0) return "Tick two to compare them.";
  const hidden = unseen ? `, ${unseen} of them hidden by the filter` : "";
  const next = count < 2 ? " Tick one more." : count > 2 ? " Only two can be compared." : "";
  return `${count} ticked${hidden}.${next}`;
}

function element(name, properties = {}, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

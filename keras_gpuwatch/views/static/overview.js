// The table of all fits. Names go in as text, never as markup.
const FRAME = `
<div class="gpuwatch overview">
  <p><input id="filter" type="search" placeholder="Filter" aria-label="Filter">
    <button id="compare" disabled>Compare</button>
    <span class="note" id="count"></span></p>
  <div class="scroll"><table><thead><tr></tr></thead><tbody></tbody></table></div>
</div>`;
const START = 3; // the column that says which of two fits came first

// These outlast an update of the rows.
const order = { column: START, sign: -1 };
let filter = "";
let ticked = [];
let latest;

export function showOverview(main, answer, links) {
  latest = { ...answer, links };
  if (!main.querySelector(".overview")) build(main);
  drawRows();
}

function build(main) {
  main.innerHTML = FRAME;
  const field = document.getElementById("filter");
  field.value = filter;
  field.addEventListener("input", () => {
    filter = field.value;
    applyFilter();
  });
  document.getElementById("compare").addEventListener("click", () => {
    const pair = latest.rows.filter((row) => ticked.includes(row.key)); // newest first
    latest.links.go(`${pair[1].key},${pair[0].key}`);
  });
  const headings = latest.header.map((title, column) =>
    element("th", {}, element("button", { onclick: () => sortBy(column) }, title)),
  );
  main.querySelector("thead tr").append(element("th"), ...headings);
}

function sortBy(column) {
  Object.assign(order, { column, sign: order.column === column ? -order.sign : 1 });
  drawRows();
}

function drawRows() {
  const { column, sign } = order;
  const compare = ([a, x], [b, y]) => (x === null && y === null ? (a > b) - (a < b) : x - y);
  const rows = latest.rows.toSorted((a, b) => sign * compare(a.cells[column], b.cells[column]));
  ticked = ticked.filter((key) => rows.some((row) => row.key === key));
  document.querySelector(".overview tbody").replaceChildren(...rows.map(tableRow));
  document.querySelectorAll(".overview th").forEach((heading, position) => {
    heading.ariaSort = position - 1 !== column ? null : sign > 0 ? "ascending" : "descending";
  });
  applyFilter();
}

function tableRow({ key, cells }) {
  const { go, addressOf } = latest.links;
  const onchange = ({ target }) => {
    ticked = target.checked ? [...ticked, key] : ticked.filter((other) => other !== key);
    applyFilter();
  };
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    go(key);
  };
  const box = { type: "checkbox", checked: ticked.includes(key), ariaLabel: "Compare", onchange };
  const link = element("a", { href: addressOf(key), target: "_top", onclick }, cells[0][0]);
  const row = element("tr", {}, element("td", {}, element("input", box)));
  cells.forEach(([text], column) => {
    row.appendChild(element("td", {}, column ? text : link)).dataset.label = latest.header[column];
  });
  row.words = cells.map(([text]) => text.toLowerCase()).join(" ");
  return row;
}

function applyFilter() {
  const wanted = filter.toLowerCase().split(/\s+/);
  const rows = [...document.querySelectorAll(".overview tbody tr")];
  for (const row of rows) row.hidden = !wanted.every((word) => row.words.includes(word));
  const count = rows.filter((row) => !row.hidden).length;
  document.getElementById("compare").disabled = ticked.length !== 2;
  document.getElementById("count").textContent =
    `${count} of ${rows.length} fits. Tick two to compare them.`;
}

function element(name, properties = {}, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

// The tab's shell. The server renders a fit; this chooses what to show, and keeps it up to date.
import { amend, guardAddress, read, visit } from "./address.js";
import { showOverview } from "./overview.js";
import { updateInPlace } from "./update.js";

const POLL_MS = 2000;

const SHELL = `
<style>
  body { margin: 0; background: #fff; color: #212121; }
  .dark { color-scheme: dark; }
  .dark body { background: #303030; color: #f2f2f2; }
  nav.gpuwatch { display: flex; flex-wrap: wrap; align-items: center; gap: 8px 20px;
    padding: 14px 20px 0; }
  nav label[hidden], nav button[hidden] { display: none; }
  nav select { max-width: 70vw; margin-left: 6px; }
  select, button, input { padding: 3px 8px; font: inherit; }
  #paused { top: 12px; }
  #newer { bottom: 12px; }
  #newer, #paused { position: fixed; right: 12px; z-index: 1; max-width: calc(100vw - 24px);
    padding: 8px 14px; border: 0; border-radius: 6px; background: #1f5fa8; color: #fff;
    cursor: pointer; user-select: none; }
  .gpuwatch.overview, body:has(.overview) nav.gpuwatch { max-width: none; }
  .gpuwatch.overview .scroll :is(th, td) { padding-right: 14px; }
  .overview td:last-child { white-space: nowrap; }
  .gpuwatch.overview .scroll td:is([data-label=Run], [data-label=Call], [data-label=Device]) {
    overflow-wrap: anywhere; }
  .overview td .note { display: block; }
  .overview p { display: flex; flex-wrap: wrap; align-items: center; gap: 8px 16px; }
  .overview th button { padding: 0; border: 0; background: none; color: inherit; font-weight: 700;
    text-align: left; cursor: pointer; }
  .overview th[aria-sort=ascending] button::after { content: " ▲"; }
  .overview th[aria-sort=descending] button::after { content: " ▼"; }
  .gpuwatch.overview .scroll tr[hidden] { display: none; }
</style>
<nav class="gpuwatch">
  <button id="all" hidden>All fits, and compare</button>
  <button id="swap" hidden>Swap before and after</button>
  <label hidden>Run <select id="run"></select></label>
  <label hidden>Fit <select id="fit"></select></label>
  <span id="offline" role="status" hidden>TensorBoard is not answering. Trying again.</span>
</nav>
<button id="newer" class="gpuwatch" hidden></button>
<button id="paused" class="gpuwatch" role="status" hidden></button>
<main></main>`;

const host = window.parent;
let shown = ""; // what the address names or, once it is known, the fit that this stands for
let seen = ""; // the version on the page; empty until the view has been drawn
let newestAtFirst; // the newest fit as this view was opened
let heldBack = ""; // an update that waits for the selection to go
let latestRequest = 0;
let timer;
const scrolls = new Map(); // how far down each view was left

export async function render() {
  const styles = Object.assign(document.createElement("link"), {
    rel: "stylesheet",
    href: "view.css",
  });
  document.head.append(styles);
  document.body.innerHTML = SHELL;
  followTheme();
  guardAddress();
  document.querySelector("nav").addEventListener("change", ({ target }) => go(target.value));
  document.getElementById("all").addEventListener("click", () => go("all"));
  document.getElementById("swap").addEventListener("click", swap);
  document.getElementById("paused").addEventListener("click", () => getSelection().removeAllRanges());
  host.addEventListener("popstate", readAddress);
  document.getElementById("newer").addEventListener("click", ({ target }) => go(target.value));
  document.addEventListener("selectionchange", () => heldBack && showFit(heldBack));
  await new Promise((done) => (styles.onload = styles.onerror = done));
  await readAddress();
}

function go(choice) {
  rememberScroll();
  scrolls.delete(choice);
  visit({ "": choice });
  openView();
}

const swap = () => go(shown.split(",").reverse().join(","));

function readAddress() {
  rememberScroll();
  return openView();
}

function openView() {
  [shown, seen, heldBack] = [read(""), "", ""];
  document.getElementById("paused").hidden = true;
  document.getElementById("swap").hidden = !shown.includes(",");
  return update();
}

function rememberScroll() {
  if (seen) scrolls.set(shown, scrollY);
}

// TensorBoard has no theme API for plugins, but marks its own body.
function followTheme() {
  const body = host.document.body;
  const apply = () =>
    document.documentElement.classList.toggle("dark", body.classList.contains("dark-mode"));
  new MutationObserver(apply).observe(body, { attributeFilter: ["class"] });
  apply();
}

async function update() {
  clearTimeout(timer);
  const request = ++latestRequest;
  const outOfSight = document.hidden || window.frameElement?.offsetWidth === 0;
  let searching = false;
  if (!outOfSight || !seen) {
    const answer = await ask();
    if (request !== latestRequest) return;
    document.getElementById("offline").hidden = answer !== null;
    if (answer !== null) show(answer);
    searching = answer?.searching;
  }
  timer = setTimeout(update, searching ? 0 : POLL_MS);
}

async function ask() {
  try {
    const response = await fetch(`view?${new URLSearchParams({ show: shown, seen })}`);
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}

function show(answer) {
  fill("run", answer.runs, answer.run);
  fill("fit", answer.fits, answer.fit);
  document.getElementById("all").hidden = answer.runs.length === 0;
  const main = document.querySelector("main");
  const isFirst = !seen;
  // The address may have asked for the newest fit, or a run's. From now on it names this one.
  if (answer.fit && answer.fit !== shown) amend({ "": answer.fit });
  shown = answer.fit || shown;
  seen = answer.searching ? "" : answer.version;
  if (isFirst) main.replaceChildren();
  if (answer.rows) showOverview(main, answer, go);
  if (answer.html) showFit(answer.html);
  if (isFirst) scrollTo(0, scrolls.get(shown) ?? 0);
  if (isFirst) newestAtFirst = answer.newest?.[0];
  offerNewer(answer);
}

function showFit(html) {
  const fresh = Object.assign(document.createElement("main"), { innerHTML: html });
  const state = fresh.querySelector(".status")?.textContent ?? "Finished";
  heldBack = updateInPlace(document.querySelector("main"), fresh) ? "" : html;
  Object.assign(document.getElementById("paused"), {
    hidden: !heldBack,
    textContent: `Paused while text is selected. The fit's state is now: ${state}. Resume`,
  });
}

function offerNewer({ newest: [key, name] = [] }) {
  const offer = document.getElementById("newer");
  offer.hidden = !key || [newestAtFirst, shown].includes(key) || shown === "all";
  Object.assign(offer, { value: key, textContent: `A newer fit has started. Open ${name}` });
}

// Replacing the options closes an open list, so do it only when they have changed.
function fill(id, options, value) {
  const select = document.getElementById(id);
  const state = JSON.stringify([options, value]);
  if (select.dataset.state === state) return;
  select.dataset.state = state;
  select.replaceChildren(...options.map(([key, label]) => new Option(label, key)));
  if (!value) select.prepend(new Option("Choose one", "all"));
  select.value = value || "all";
  select.parentElement.hidden = options.length === 0;
}

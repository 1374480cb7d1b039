// The tab's shell. The server renders a fit; this chooses what to show, and keeps it up to date.
import { showOverview } from "./overview.js";

const POLL_MS = 2000;
const PARAMETER = "gpuwatch"; // in TensorBoard's own address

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
  .gpuwatch.overview, body:has(.overview) nav.gpuwatch { max-width: none; }
  .gpuwatch.overview .scroll :is(th, td) { padding-right: 14px; }
  .overview :is(th, td[data-label^=Start], td:last-child) { white-space: nowrap; }
  .overview p { display: flex; flex-wrap: wrap; align-items: center; gap: 8px 16px; }
  .overview th button { padding: 0; border: 0; background: none; color: inherit; font-weight: 700;
    cursor: pointer; }
  .overview th[aria-sort=ascending] button::after { content: " ▲"; }
  .overview th[aria-sort=descending] button::after { content: " ▼"; }
  .gpuwatch.overview .scroll tr[hidden] { display: none; }
</style>
<nav class="gpuwatch">
  <button id="all" hidden>All fits, and compare</button>
  <label hidden>Run <select id="run"></select></label>
  <label hidden>Fit <select id="fit"></select></label>
  <span id="offline" role="status" hidden>TensorBoard is not answering. Trying again.</span>
</nav>
<main></main>`;

const host = window.parent;
let shown = ""; // what the address names; empty follows the latest fit
let following = ""; // that fit, so that its going is noticed
let seen = "";
let latestRequest = 0;
let timer;

export async function render() {
  const styles = Object.assign(document.createElement("link"), {
    rel: "stylesheet",
    href: "view.css",
  });
  document.head.append(styles);
  document.body.innerHTML = SHELL;
  followTheme();
  document.querySelector("nav").addEventListener("change", ({ target }) => go(target.value));
  document.getElementById("all").addEventListener("click", () => go("all"));
  host.addEventListener("popstate", readAddress);
  await readAddress();
}

function addressOf(choice) {
  const address = new URL(host.location.href);
  address.searchParams.set(PARAMETER, choice);
  address.hash = "gpuwatch";
  return address.href;
}

function go(choice) {
  host.history.pushState(host.history.state, "", addressOf(choice));
  readAddress();
}

function readAddress() {
  shown = new URL(host.location.href).searchParams.get(PARAMETER) ?? "";
  following = "";
  return update();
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
    const response = await fetch(`view?${new URLSearchParams({ show: shown, following, seen })}`);
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}

function show(answer) {
  fill("run", answer.runs, answer.run);
  fill("fit", answer.fits, answer.fit);
  document.getElementById("all").hidden = answer.runs.length === 0;
  following = answer.fit || following;
  seen = answer.version;
  const main = document.querySelector("main");
  if (answer.rows) showOverview(main, answer, { go, addressOf });
  if (!answer.html) return;
  const folds = () => [...document.querySelectorAll("details")];
  const open = folds().filter((fold) => fold.open).map((fold) => fold.dataset.key);
  main.innerHTML = answer.html;
  for (const fold of folds()) fold.open = open.includes(fold.dataset.key);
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

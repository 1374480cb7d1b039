// The tab's shell. The server renders the view; this picks a fit and keeps it up to date.
const POLL_MS = 2000;

const SHELL = `
<style>
  body { margin: 0; background: #fff; color: #212121; }
  .dark { color-scheme: dark; }
  .dark body { background: #303030; color: #f2f2f2; }
  nav.gpuwatch { display: flex; flex-wrap: wrap; gap: 8px 20px; padding: 14px 20px 0; }
  nav label[hidden] { display: none; }
  nav select { max-width: 70vw; margin-left: 6px; padding: 3px; font: inherit; }
</style>
<nav class="gpuwatch">
  <label hidden>Run <select id="run"></select></label>
  <label hidden>Fit <select id="fit"></select></label>
  <span id="offline" role="status" hidden>TensorBoard is not answering. Trying again.</span>
</nav>
<main></main>`;

const chosen = { run: "", fit: "" }; // empty follows the latest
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
  document.querySelector("nav").addEventListener("change", ({ target }) => {
    // A fit's number means nothing in another run, so choosing a fit also holds its run.
    chosen.run = document.getElementById("run").value;
    chosen.fit = target.id === "fit" ? target.value : "";
    update();
  });
  await update();
}

// TensorBoard has no theme API for plugins, but marks its own body.
function followTheme() {
  const host = window.parent.document.body;
  const apply = () =>
    document.documentElement.classList.toggle("dark", host.classList.contains("dark-mode"));
  new MutationObserver(apply).observe(host, { attributeFilter: ["class"] });
  apply();
}

async function update() {
  clearTimeout(timer);
  const request = ++latestRequest;
  const outOfSight = document.hidden || window.frameElement?.offsetWidth === 0;
  if (!outOfSight || !seen) {
    const answer = await ask();
    if (request !== latestRequest) return;
    document.getElementById("offline").hidden = answer !== null;
    if (answer !== null) show(answer);
  }
  timer = setTimeout(update, POLL_MS);
}

async function ask() {
  try {
    const response = await fetch(`view?${new URLSearchParams({ ...chosen, seen })}`);
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}

function show(answer) {
  fill("run", answer.runs, answer.run);
  fill("fit", answer.fits, answer.fit);
  seen = answer.version;
  if (answer.html === null) return;
  const folds = () => [...document.querySelectorAll("details")];
  const open = folds().filter((fold) => fold.open).map((fold) => fold.dataset.key);
  document.querySelector("main").innerHTML = answer.html;
  for (const fold of folds()) fold.open = open.includes(fold.dataset.key);
}

// Replacing the options closes an open list, so do it only when they have changed.
function fill(id, options, value) {
  const select = document.getElementById(id);
  const state = JSON.stringify([options, value]);
  if (select.dataset.state === state) return;
  select.dataset.state = state;
  select.replaceChildren(...options.map(([key, label]) => new Option(label, key)));
  select.value = value;
  select.parentElement.hidden = options.length === 0;
}

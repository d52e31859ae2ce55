"use strict";
// This only reads and toggles what is already in the page. It never builds markup.

const one = (selector) => document.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const rows = all(".row");
const search = one("input[type=search]");
const problems = one("#problems");
const fold = one("#fold");
const timeline = one("#timeline");
const barBottom = () => one(".sticky").getBoundingClientRect().bottom;

function* lineage(row) {
  for (; row; row = row.parentElement.closest(".row")) yield row;
}

// The reader's place: a row, and how far down the window it stands.

let place = null;
let placedAt = -1; // While the page stays scrolled to here, the reader has not moved.

const placeOf = (row) => row && { id: row.id, top: row.getBoundingClientRect().top };

function currentPlace() {
  if (scrollY === placedAt) return place;
  const box = timeline.getBoundingClientRect();
  return box.top < 0 ? placeOf(document.elementFromPoint(box.right - 20, barBottom() + 8)?.closest(".row")) : null;
}

function returnTo(wanted) {
  const chain = wanted ? [...lineage(document.getElementById(wanted.id))] : [];
  const row = chain.find((each) => each.checkVisibility());
  if (row) {
    const { top, height } = row.getBoundingClientRect();
    const floor = one(".sticky").offsetHeight;
    const staysInView = row.id === wanted.id && wanted.top + height > floor;
    scrollBy(0, top - (staysInView ? wanted.top : floor));
  } else if (timeline.getBoundingClientRect().top < 0) timeline.scrollIntoView();
  [place, placedAt] = [wanted, scrollY];
}

function keepingPlace(change) {
  const before = currentPlace();
  change();
  returnTo(before);
}

timeline.addEventListener("click", ({ target }) => {
  if (target.closest(".row")) [place, placedAt] = [placeOf(target.closest(".row")), scrollY];
});
timeline.addEventListener("focusin", ({ target }) => {
  const covered = barBottom() + 4 - target.getBoundingClientRect().top;
  if (covered > 0 && target.matches(".rows :focus-visible")) scrollBy(0, -covered);
});

// Filtering

const texts = new Map();
const folded = (text) => text.normalize("NFKC").toLowerCase();
const rowsOfCall = Map.groupBy(all("[data-call]"), (row) => row.dataset.call);

// A row's own text, and the names of the sub-agents whose work it is.
function textOf(row) {
  if (!texts.has(row)) {
    const own = all(":scope > .own", row).map((part) => part.textContent);
    const agents = [...lineage(row)].filter((each) => each.matches(".agent"));
    const names = agents.map((each) => each.querySelector(".title").textContent);
    texts.set(row, folded([...own, ...names, row.dataset.problem ?? ""].join(" ")));
  }
  return texts.get(row);
}

const hasWord = (row, word) => word === `is:${row.dataset.problem}` || textOf(row).includes(word);

function filter() {
  const words = folded(search.value).split(/\s+/).filter(Boolean);
  const onlyProblems = problems.ariaPressed === "true";
  const isFiltered = onlyProblems || words.length > 0;
  const matches = (row) => (!onlyProblems || row.matches(".bad, .warn")) && words.every((word) => hasWord(row, word));
  const shown = new Set(rows.filter(matches));
  // This also visits the rows that it adds. A call is shown whole, so that no hold is without its answer.
  for (const row of isFiltered ? shown : []) {
    const above = row.parentElement.closest(".row");
    if (above) {
      above.open = true;
      shown.add(above);
    }
    const rulings = all(":scope > .rows > .ruling, :scope > .rows > .batch > .ruling", row);
    for (const each of [...rulings, ...(rowsOfCall.get(row.dataset.call) ?? [])]) shown.add(each);
  }
  for (const row of rows) row.hidden = !shown.has(row);
  for (const batch of all(".batch")) batch.hidden = [...batch.children].every((row) => row.hidden);
  timeline.classList.toggle("filtered", isFiltered);
  one("#nothing").hidden = shown.size > 0;
}

function setFilter(words, onlyProblems) {
  search.value = words;
  problems.ariaPressed = String(onlyProblems);
  filter();
}

search.addEventListener("input", () => keepingPlace(filter));
problems.addEventListener("click", () => keepingPlace(() => setFilter(search.value, problems.ariaPressed !== "true")));
fold.addEventListener("click", () => {
  const open = fold.textContent === "Expand all";
  keepingPlace(() => rows.forEach((row) => (row.open = open)));
  fold.textContent = open ? "Collapse all" : "Expand all";
});
one(".controls").hidden = false;

// Going to a row, and back

// The file may have been written again, for another run or a longer one, before it is reloaded.
const edition = `${one(".facts").textContent} ${rows.length}`;

function remember() {
  const open = rows.filter((row) => row.open).map((row) => row.id);
  const filtering = [search.value, problems.ariaPressed === "true"];
  history.replaceState({ edition, open, filtering, scrollY, place: currentPlace() }, "");
}

function restore(view) {
  const open = new Set(view.open);
  setFilter(...view.filtering);
  for (const row of rows) row.open = open.has(row.id);
  scrollTo(0, view.scrollY);
  if (view.place) returnTo(view.place);
}

function reveal(id) {
  const target = document.getElementById(id);
  if (!target) return;
  if (target.closest("[hidden]")) setFilter("", false);
  for (const row of lineage(target)) row.open = true;
  target.scrollIntoView();
  (target.querySelector(":scope > summary") ?? target).focus({ preventScroll: true });
  [place, placedAt] = [placeOf(target.closest(".row")), scrollY];
}

// The view is remembered before anything moves, so that Back returns to it.
function go(id) {
  remember();
  if (location.hash === `#${id}`) history.pushState(null, "");
  else location.hash = id;
  reveal(id);
}

function arrive() {
  if (history.state?.edition === edition) restore(history.state);
  else reveal(location.hash.slice(1));
}

addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(link.dataset.filter ? "timeline" : link.hash.slice(1));
  if (link.dataset.filter) {
    setFilter(link.dataset.filter, false);
    timeline.scrollIntoView();
    remember();
  }
});
history.scrollRestoration = "manual";
addEventListener("popstate", arrive);
addEventListener("beforeunload", remember);
arrive();

// The chart

function watch(plot) {
  const slots = Number(plot.dataset.slots);
  const count = all(".step").length;
  const cursor = one(".cursor");
  const fields = [one(".readout"), ...all(".legend b")];
  const resting = fields.map((field) => field.textContent);
  const show = (values) => fields.forEach((field, n) => (field.textContent = values[n]));
  const jumps = all(".jumps li");
  const largest = jumps.filter((jump) => !jump.hidden);
  const opener = one("a.open");
  let chosen = 0;
  let isHovered = false; // Only a mouse's choice ends when the pointer leaves. A key's or a finger's stays.
  let chosenBeforeTouch = 0;

  function choose(number) {
    const step = document.getElementById(`step${number}`);
    chosen = step ? number : 0;
    cursor.hidden = !step;
    opener.hidden = !step || isHovered;
    for (const jump of jumps) jump.hidden = step ? jump.dataset.step !== String(number) : !largest.includes(jump);
    if (!step) return show(resting);
    const tokens = step.dataset.tokens.split(" ").map(Number);
    const [total, ...parts] = [tokens.reduce((a, b) => a + b), ...tokens].map((n) => n.toLocaleString("en"));
    show([`Step ${number}, ${step.dataset.agent}: ${total} tokens`, ...parts]);
    opener.href = `#${step.id}`;
    cursor.style.left = `${((number - 1) / slots) * 100}%`;
    cursor.style.width = `${100 / slots}%`;
  }

  function point(event) {
    isHovered = event.pointerType === "mouse";
    const box = plot.getBoundingClientRect();
    choose(Math.floor(((event.clientX - box.left) / box.width) * slots) + 1);
  }

  plot.addEventListener("pointermove", point);
  plot.addEventListener("pointerleave", () => isHovered && choose(0));
  plot.addEventListener("pointerdown", (event) => {
    chosenBeforeTouch = chosen;
    point(event);
  });
  // A finger cannot hover, so its first tap reads a bar and its second opens it.
  plot.addEventListener("click", () => {
    if (chosen && (isHovered || chosen === chosenBeforeTouch)) go(`step${chosen}`);
  });
  plot.addEventListener("keydown", (event) => {
    const next = { ArrowLeft: chosen - 1, ArrowRight: chosen + 1, Home: 1, End: count }[event.key];
    if (event.altKey || event.metaKey || (next === undefined && event.key !== "Enter")) return;
    event.preventDefault();
    isHovered = false;
    if (next !== undefined) choose(Math.min(Math.max(next, 1), count));
    else if (chosen) go(`step${chosen}`);
  });
}

all(".plot").forEach(watch);

"use strict";
// This only reads and toggles what is already in the page. It never builds markup.

const one = (selector) => document.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const rows = all(".row");
const search = one("input[type=search]");
const problems = one("#problems");
const fold = one("#fold");

function* lineage(row) {
  for (; row; row = row.parentElement.closest(".row")) yield row;
}

// Filtering

const texts = new Map();
const folded = (text) => text.normalize("NFKC").toLowerCase();

function textOf(row) {
  if (!texts.has(row)) texts.set(row, folded(all(":scope > .own", row).map((part) => part.textContent).join(" ")));
  return texts.get(row);
}

function filter() {
  const words = folded(search.value).split(/\s+/).filter(Boolean);
  const onlyProblems = problems.ariaPressed === "true";
  const matches = (row) =>
    (!onlyProblems || row.matches(".bad, .warn")) && words.every((word) => textOf(row).includes(word));
  const shown = new Set();
  for (const row of rows.filter(matches)) {
    for (const each of lineage(row)) {
      shown.add(each);
      if (each !== row && (onlyProblems || words.length)) each.open = true;
    }
    for (const ruling of all(":scope > .rows > .ruling", row)) shown.add(ruling);
  }
  for (const row of rows) row.hidden = !shown.has(row);
  for (const batch of all(".batch")) batch.hidden = [...batch.children].every((row) => row.hidden);
  one("#timeline").classList.toggle("filtered", onlyProblems || words.length > 0);
  one("#nothing").hidden = shown.size > 0;
}

search.addEventListener("input", filter);
problems.addEventListener("click", () => {
  problems.ariaPressed = String(problems.ariaPressed !== "true");
  filter();
});
fold.addEventListener("click", () => {
  const open = fold.textContent === "Expand all";
  for (const row of rows) row.open = open;
  fold.textContent = open ? "Collapse all" : "Expand all";
});
one(".controls").hidden = false;

// Going to a row

function reveal(id) {
  const target = document.getElementById(id);
  if (!target) return;
  if (target.closest("[hidden]")) {
    search.value = "";
    problems.ariaPressed = "false";
    filter();
  }
  for (const row of lineage(target)) row.open = true;
  target.scrollIntoView();
}

function go(id) {
  reveal(id);
  location.hash = id;
}

for (const link of all("aside a")) link.addEventListener("click", () => reveal(link.hash.slice(1)));
addEventListener("hashchange", () => reveal(location.hash.slice(1)));
reveal(location.hash.slice(1));

// The chart

function watch(plot) {
  const slots = Number(plot.dataset.slots);
  const count = all(".step").length;
  const cursor = one(".cursor");
  const fields = [one(".readout"), ...all(".legend b")];
  const resting = fields.map((field) => field.textContent);
  const show = (values) => fields.forEach((field, n) => (field.textContent = values[n]));
  let chosen = 0;
  let byKeys = false; // Scrolling can move the chart from under a resting pointer, which must not undo a key's choice.

  function choose(number) {
    const step = document.getElementById(`step${number}`);
    chosen = step ? number : 0;
    cursor.hidden = !step;
    if (!step) return show(resting);
    const tokens = step.dataset.tokens.split(" ").map(Number);
    const [total, ...parts] = [tokens.reduce((a, b) => a + b), ...tokens].map((n) => n.toLocaleString("en"));
    show([`Step ${number}, ${step.dataset.agent}: ${total} tokens`, ...parts]);
    cursor.style.left = `${((number - 1) / slots) * 100}%`;
    cursor.style.width = `${100 / slots}%`;
  }

  function point(event) {
    byKeys = false;
    const box = plot.getBoundingClientRect();
    choose(Math.floor(((event.clientX - box.left) / box.width) * slots) + 1);
  }

  plot.addEventListener("pointermove", point);
  plot.addEventListener("pointerleave", () => byKeys || choose(0));
  plot.addEventListener("click", (event) => {
    point(event);
    if (chosen) go(`step${chosen}`);
  });
  plot.addEventListener("keydown", (event) => {
    const next = { ArrowLeft: chosen - 1, ArrowRight: chosen + 1, Home: 1, End: count }[event.key];
    if (next !== undefined) choose(Math.min(Math.max(next, 1), count));
    else if (event.key === "Enter" && chosen) go(`step${chosen}`);
    else return;
    byKeys = true;
    event.preventDefault();
  });
}

all(".plot").forEach(watch);

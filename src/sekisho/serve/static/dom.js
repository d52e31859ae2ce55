// Elements are made from nodes and text, never from markup. The page's content policy forbids the other way.

export const $ = (id) => document.getElementById(id);

export function h(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes);
  element.append(...children.filter(Boolean));
  return element;
}

// Keeps the element of each item that is still there, and with it the focus and whatever has been typed.
export function showEach(parent, items, keyOf, make) {
  const keys = new Set(items.map(keyOf));
  for (const child of [...parent.children]) if (!keys.has(child.dataset.key)) child.remove();
  const shown = new Set([...parent.children].map((child) => child.dataset.key));
  for (const item of items.filter((each) => !shown.has(keyOf(each)))) {
    parent.appendChild(make(item)).dataset.key = keyOf(item);
  }
}

// Text that someone is to vouch for. Characters that would hide, or reorder their line, are spelled out.
export const exact = (text) =>
  text.replace(/(?![\n\t])[\p{C}\p{Zl}\p{Zp}\p{DI}]/gu, (each) => `\\u{${each.codePointAt(0).toString(16)}}`);

export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));

export const when = (seconds) =>
  new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export function complain(error) {
  $("trouble").textContent = error?.message ?? "";
  $("trouble").hidden = !error;
}

export const runLink = (runId) => h("a.quiet", { href: `#run/${runId}` }, "Open the run");

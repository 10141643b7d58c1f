// Makes elements. Text is always a text node, so nothing that a user wrote is ever read as HTML.

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** `el("p.note.small", {id, onclick, "aria-label": …}, child, …)`. Empty children are left out. */
export function el(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (key === "style") for (const [name, own] of Object.entries(value)) node.style.setProperty(name, own);
    else if (value !== false && value != null) node.setAttribute(key, value === true ? "" : value);
  }
  node.append(...present(children));
  return node;
}

export function fill(node, ...children) {
  node.replaceChildren(...present(children));
}

/** Refill a node, and give the focus back to the element with the same `data-focus`. */
export function refill(node, ...children) {
  const focused = node.contains(document.activeElement) && document.activeElement.dataset.focus;
  fill(node, ...children);
  if (focused) [...node.querySelectorAll("[data-focus]")].find((each) => each.dataset.focus === focused)?.focus();
}

export function button(label, onclick, kind = "", attributes = {}) {
  return el(`button.${kind}`, { type: "button", onclick, ...attributes }, label);
}

export function card(title, note, ...children) {
  return el("section.card", {}, el("h3", {}, title), note && el("p.note", {}, note), children);
}

export function table(headings, rows) {
  const head = el("tr", {}, headings.map((heading) => el(heading ? "th" : "td", { scope: heading && "col" }, heading)));
  const body = rows.map((row) => el("tr", {}, row.map((cell) => el("td", {}, cell))));
  return el("div.scroll", { tabindex: 0 }, el("table", {}, el("thead", {}, head), el("tbody", {}, body)));
}

export function download(name, text) {
  const address = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  el("a", { href: address, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(address), 60_000);
}

let count = 0;
export const newId = () => `id${++count}`;

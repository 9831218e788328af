// Every node is made here. Strings become text nodes, so nothing is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

export const element = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);

export const shape = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function filled(node, attributes = {}, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export function button(label, action) {
  const node = element("button", { type: "button", class: "quiet small" }, label);
  node.addEventListener("click", action);
  return node;
}

export function copyButton(label, text) {
  const node = button(label, async () => {
    node.textContent = (await copy(text(), node)) ? "Copied" : "Cannot copy";
    setTimeout(() => (node.textContent = label), 1500);
  });
  return node;
}

async function copy(text, focused) {
  if (navigator.clipboard)
    return navigator.clipboard.writeText(text).then(
      () => true,
      () => false,
    );
  // Over plain HTTP, only a page from loopback has the clipboard.
  const holder = document.body.appendChild(element("textarea", { class: "unseen" }, text));
  holder.select();
  const copied = document.execCommand("copy");
  holder.remove();
  focused.focus();
  return copied;
}

export const problem = (message) => element("p", { class: "problem", role: "alert" }, message);

export const amount = (value, digits = 0) => value.toLocaleString("en", { maximumFractionDigits: digits });

// Markdown within a line: code, links and emphasis.
import { element } from "./dom.js";

const TOKEN = new RegExp(
  [
    /\\(?<escaped>[\\`*_#+.!|~<>-])/,
    /(?<!`)(?<ticks>`+)(?!`)(?<code>.*?[^`])\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]*)\]\((?<target>(?:[^\s()]|\([^\s()]*\))+)(?: "[^"]*")?\)/,
    /<(?<bracketed>https?:\/\/[^\s<>]+)>/,
    /(?<bare>\bhttps?:\/\/(?:[^\s<>()`]|\([^\s<>()]*\))*(?:[^\s<>()`.,;:!?'"*_~\]]|\([^\s<>()]*\)))/,
    /(?<run>\*+|_+|~~)/,
  ]
    .map((each) => each.source)
    .join("|"),
  "g",
);
const SAFE_PROTOCOLS = ["http:", "https:", "mailto:"];
const WORD = /[\p{L}\p{N}]/u;
const MAX_OPEN_RUNS = 16;

/** The nodes and strings that show `text`. */
export function inline(text, inLink = false) {
  const parts = [];
  const openers = [];
  let end = 0;
  for (const match of text.matchAll(TOKEN)) {
    const { escaped, code, label, target, bracketed, bare, run } = match.groups;
    parts.push(text.slice(end, match.index));
    end = match.index + match[0].length;
    if (escaped) parts.push(escaped);
    else if (code) parts.push(element("code", {}, code.replace(/^ (.+) $/, "$1")));
    else if (run) emphasise(parts, openers, run, text[match.index - 1] ?? " ", text[end] ?? " ");
    else parts.push((!inLink && link(target ?? bracketed ?? bare, label)) || match[0]);
  }
  return [...parts, text.slice(end)].filter(Boolean);
}

/** An image is a link too: loading it would tell its host what the model chose to put in the address. */
function link(target, label) {
  const url = URL.canParse(target) && new URL(target);
  if (!url || !SAFE_PROTOCOLS.includes(url.protocol)) return null;
  const attributes = { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" };
  return element("a", attributes, ...(label ? inline(label, true) : [target]));
}

function emphasise(parts, openers, run, before, after) {
  const mark = run[0];
  // snake_case and 2*3*4 are not emphasis.
  const joins = mark === "_" ? WORD.test(before) && WORD.test(after) : /\d\d/.test(before + after);
  const opens = !joins && /\S/.test(after) && (WORD.test(after) || !WORD.test(before));
  const closes = !joins && /\S/.test(before);
  while (closes && run) {
    const depth = openers.findLastIndex((index) => parts[index][0] === mark);
    if (depth < 0) break;
    const index = openers[depth];
    // The second star of *a **b** c* opens, and the last of **a *b*** closes.
    if (opens && !WORD.test(before) && parts[index].length !== run.length) break;
    const width = Math.min(2, run.length, parts[index].length);
    const tag = mark === "~" ? "del" : width === 2 ? "strong" : "em";
    parts.push(element(tag, {}, ...parts.splice(index + 1)));
    parts[index] = parts[index].slice(width);
    openers.length = parts[index] ? depth + 1 : depth;
    run = run.slice(width);
  }
  if (run && opens && run.length <= 3 && openers.length < MAX_OPEN_RUNS) openers.push(parts.length);
  parts.push(run);
}

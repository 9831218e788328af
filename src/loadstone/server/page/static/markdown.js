// Markdown that is drawn as it arrives. A finished line is drawn once, and only the unfinished one is drawn again.
import { copyButton, element } from "./dom.js";
import { inline } from "./inline.js";

// A longer line is finished in pieces, which bounds the work for each token.
const MAX_PIECE = 2000;
const MAX_DEPTH = 12;

const QUOTE = /^ {0,3}> ?/;
const ITEM = /^ *(?:[-*+]|(\d{1,9})[.)]) +/;
const RULE = /^ *([-*_])(?: *\1){2,} *$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,}) *(\S*)/;
const ONLY_MARKS = /^[\s>#*_`~|:+-]*$/;

export class Markdown {
  #root;
  #unfinished = "";
  // `open` has the quotes and list items that enclose the line, `leaf` the block that the next line may join, and
  // `tail` the node in which a long line goes on.
  #state = { open: [], leaf: null, tail: null, midLine: false };
  #draft = null;

  constructor(root) {
    this.#root = root;
  }

  push(text) {
    this.#dropDraft();
    const lines = (this.#unfinished + text.replaceAll("\r", "")).split("\n");
    const last = lines.pop();
    for (const line of lines) this.#piece(this.#withoutWholePieces(line), false);
    this.#unfinished = this.#withoutWholePieces(last);
    // Marks alone do not yet say what they begin. So a draft never makes a table, which could not be undone.
    if (ONLY_MARKS.test(this.#unfinished)) return;
    this.#draft = { state: { ...this.#state }, nodes: [] };
    this.#piece(this.#unfinished, true);
  }

  end() {
    if (this.#unfinished) this.push("\n");
  }

  #dropDraft() {
    if (!this.#draft) return;
    for (const node of this.#draft.nodes) node.remove();
    this.#state = this.#draft.state;
    this.#draft = null;
  }

  #withoutWholePieces(line) {
    while (line.length > MAX_PIECE) {
      const cut = line.lastIndexOf(" ", MAX_PIECE - 1) + 1 || MAX_PIECE - /[\ud800-\udbff]/.test(line[MAX_PIECE - 1]);
      this.#piece(line.slice(0, cut), true);
      line = line.slice(cut);
    }
    return line;
  }

  #piece(text, goesOn) {
    const { midLine, tail, leaf } = this.#state;
    if (midLine && tail) this.#add(tail, leaf?.fence ? new Text(text) : span(text));
    else this.#line(text);
    this.#state.midLine = goesOn;
  }

  #add(parent, node) {
    this.#draft?.nodes.push(node);
    return parent.appendChild(node);
  }

  get #parent() {
    return this.#state.open.at(-1)?.node ?? this.#root;
  }

  #line(line) {
    const state = this.#state;
    state.tail = null;
    const rest = this.#continued(state.leaf?.fence ? line : line.replace(/^\t+/, (tabs) => "    ".repeat(tabs.length)));
    if (state.leaf?.fence) this.#codeLine(rest);
    else this.#block(this.#opened(rest));
  }

  /** Takes off the marks of the quotes and items that the line stays in, and closes the others. */
  #continued(line) {
    const state = this.#state;
    for (const [depth, { indent, margin }] of state.open.entries()) {
      const spaces = leadingSpaces(line);
      // Models indent less than they should, and code often not at all.
      if (indent && (spaces >= margin + 2 || !line.trim() || state.leaf?.fence))
        line = line.slice(Math.min(spaces, indent));
      else if (!indent && QUOTE.test(line)) line = line.replace(QUOTE, "");
      else {
        Object.assign(state, { open: state.open.slice(0, depth), leaf: null });
        break;
      }
    }
    return line;
  }

  /** Takes off the marks of the quotes and items that the line begins. */
  #opened(line) {
    const state = this.#state;
    while (state.open.length < MAX_DEPTH && !RULE.test(line)) {
      const item = ITEM.exec(line);
      const mark = item ?? QUOTE.exec(line);
      if (!mark) break;
      const node = item
        ? this.#add(this.#list(item[1]), element("li"))
        : this.#add(this.#parent, element("blockquote"));
      Object.assign(state, {
        open: [...state.open, { node, indent: item?.[0].length, margin: leadingSpaces(line) }],
        leaf: null,
      });
      line = line.slice(mark[0].length);
    }
    return line;
  }

  #list(start) {
    const tag = start ? "ol" : "ul";
    const last = this.#parent.lastElementChild;
    return last?.localName === tag ? last : this.#add(this.#parent, element(tag, start && { start }));
  }

  #block(line) {
    const state = this.#state;
    const { leaf } = state;
    const [fence, heading] = [FENCE.exec(line), HEADING.exec(line)];
    state.leaf = null;
    if (!line.trim()) return;
    if (fence) this.#openCode(fence);
    else if (RULE.test(line)) this.#add(this.#parent, element("hr"));
    // The page has the first two levels.
    else if (heading)
      state.tail = this.#add(this.#parent, element(`h${Math.min(6, heading[1].length + 2)}`, {}, span(heading[2])));
    else if (leaf?.aligns && line.includes("|")) {
      state.tail = this.#add(leaf.node, row("td", line, leaf.aligns)).lastChild;
      state.leaf = leaf;
    } else if (leaf?.line && isDivider(line, leaf.line)) this.#openTable(leaf, line);
    else {
      const node = leaf?.line ? leaf.node : this.#add(this.#parent, element("p"));
      state.tail = this.#add(node, span(leaf?.line ? `\n${line}` : line));
      state.leaf = { node, line };
    }
  }

  #openCode([, indent, fence, language]) {
    const node = element("code");
    const head = element(
      "div",
      {},
      element("span", {}, language),
      copyButton("Copy code", () => node.textContent),
    );
    this.#add(this.#parent, element("div", { class: "code" }, head, element("pre", { tabindex: 0 }, node)));
    this.#state.leaf = { node, fence, indent: indent.length };
  }

  #codeLine(line) {
    const { node, fence, indent } = this.#state.leaf;
    const marks = line.trim();
    if (marks.startsWith(fence) && marks === fence[0].repeat(marks.length)) this.#state.leaf = null;
    else {
      const text = line.slice(Math.min(indent, leadingSpaces(line)));
      this.#add(node, new Text(node.hasChildNodes() ? `\n${text}` : text));
      this.#state.tail = node;
    }
  }

  /** The paragraph's last line turns out to be a table's head. */
  #openTable(paragraph, divider) {
    paragraph.node.lastChild.remove();
    if (!paragraph.node.hasChildNodes()) paragraph.node.remove();
    const aligns = cells(divider).map((cell) => (!cell.endsWith(":") ? "left" : cell[0] === ":" ? "center" : "right"));
    const node = element("tbody");
    const table = element("table", {}, element("thead", {}, row("th", paragraph.line, aligns)), node);
    this.#add(this.#parent, element("div", { class: "table", tabindex: 0 }, table));
    this.#state.leaf = { node, aligns };
  }
}

const span = (text) => element("span", {}, ...inline(text));

const leadingSpaces = (line) => line.search(/[^ ]|$/);

const cells = (line) =>
  line
    .trim()
    .replace(/^\||(?<!\\)\|$/g, "")
    .split(/(?<!\\)\|/)
    .map((cell) => cell.trim().replaceAll("\\|", "|"));

const isDivider = (line, above) =>
  line.includes("|") && above.includes("|") && cells(line).every((cell) => /^:?-+:?$/.test(cell));

/** Cells beyond the head's are kept, so that no text is lost. */
const row = (tag, line, aligns) =>
  element("tr", {}, ...cells(line).map((cell, i) => element(tag, { class: aligns[i] ?? "left" }, ...inline(cell))));

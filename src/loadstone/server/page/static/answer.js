// One answer on the page: its reasoning, its text and its figures.
import { amount, button, copyButton, element, problem } from "./dom.js";
import { Markdown } from "./markdown.js";

/** Text that is drawn once for each frame, however fast it comes. */
class Prose {
  node = element("div", { class: "prose" });
  text = "";
  #markdown = new Markdown(this.node);
  #undrawn = "";

  add(text) {
    if (!text) return;
    if (!this.#undrawn) requestAnimationFrame(() => this.#draw());
    this.#undrawn += text;
    this.text += text;
  }

  end() {
    this.#draw();
    this.#markdown.end();
  }

  #draw() {
    if (this.#undrawn) this.#markdown.push(this.#undrawn);
    this.#undrawn = "";
  }
}

export class Answer {
  #thought = new Prose();
  #said = new Prose();
  #summary = element("summary", {}, "Thinking…");
  #reasoning = element("details", { class: "reasoning", hidden: "" }, this.#summary, this.#thought.node);
  #figures = element("span", { class: "figures" });
  #footer = element("footer", {}, this.#figures);
  #times = { asked: performance.now() };
  #usage = null;
  #finishReason = null;

  constructor(model) {
    const parts = [element("h2", {}, model), this.#reasoning, this.#said.node, this.#footer];
    this.node = element("article", { class: "answer", "aria-busy": true }, ...parts);
  }

  get text() {
    return this.#said.text;
  }

  take({ choices: [choice], usage }) {
    const thought = choice?.delta?.reasoning ?? choice?.delta?.reasoning_content;
    const said = choice?.delta?.content ?? choice?.text;
    this.#thought.add(thought);
    this.#said.add(said);
    if (thought) this.#reasoning.hidden = false;
    if (said) this.#summary.textContent = "Reasoning";
    if (thought || said) this.#times.first ??= performance.now();
    if (choice) this.#times.last = performance.now();
    this.#usage = usage ?? this.#usage;
    this.#finishReason ??= choice?.finish_reason;
    this.#figures.textContent = this.#inFigures().join(" · ");
  }

  /** Returns what a screen reader should say. */
  end({ stopped, error, regenerate }) {
    this.#thought.end();
    this.#said.end();
    this.#summary.textContent = "Reasoning";
    this.node.removeAttribute("aria-busy");
    const ending = stopped ? "Stopped" : this.#finishReason === "length" ? "Cut off at the token limit" : "";
    if (error) this.#footer.before(problem(error.message));
    if (ending) this.#figures.before(element("span", { class: "ending" }, ending));
    const again = button(error ? "Try again" : "Regenerate", regenerate);
    again.classList.add("again");
    this.#footer.append(element("span", { class: "actions" }, this.text && copyButton("Copy", () => this.text), again));
    return `${this.#said.node.innerText} ${ending}`;
  }

  #inFigures() {
    const { asked, first, last } = this.#times;
    const tokens = this.#usage?.completion_tokens;
    if (!first || !tokens) return [];
    return [
      tokens > 1 && last > first && `${amount((1000 * (tokens - 1)) / (last - first), 1)} tokens/s`,
      `${amount(tokens)} token${tokens === 1 ? "" : "s"}`,
      `first after ${amount((first - asked) / 1000, 2)} s`,
    ].filter(Boolean);
  }
}

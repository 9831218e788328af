// The conversation, and the box in which it is written.
import { Answer } from "./answer.js";
import { chunks } from "./api.js";
import { byId, element } from "./dom.js";

const [turnList, scroller, message, send] = ["turns", "scroller", "message", "send"].map(byId);
const STREAM = { stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
const NEAR_THE_END = 40;

export class Chat {
  #turns = [];
  #running = null;
  #follows = true;
  #chats;
  #sampling;

  /** Unless the model `chats`, each message goes alone. `sampling` gives the fields to send. */
  constructor(chats, sampling) {
    this.#chats = chats;
    this.#sampling = sampling;
    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#running) this.#running.abort();
      else this.#sendMessage();
    });
    message.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!this.#running) this.#sendMessage();
    });
    message.addEventListener("input", fitMessage);
    document.addEventListener("keydown", (event) => event.key === "Escape" && this.#running?.abort());
    byId("new-chat").addEventListener("click", () => this.#clear());
    this.#followTheEnd();
    send.disabled = false;
  }

  say(text) {
    const question = element("article", { class: "question" }, element("h2", { class: "unseen" }, "You"), text);
    turnList.append(question);
    this.#turns.push({ text });
    this.#answer();
  }

  #sendMessage() {
    if (!message.value.trim()) return;
    this.say(message.value);
    message.value = "";
    fitMessage();
  }

  #clear() {
    this.#running?.abort();
    this.#turns = [];
    turnList.replaceChildren();
    message.focus();
  }

  /** Answers the last turn, in place of any answer that it has. */
  async #answer() {
    const [turn, model] = [this.#turns.at(-1), byId("model").value];
    turn.answer?.node.remove();
    const answer = (turn.answer = new Answer(model));
    turnList.append(answer.node);
    const { signal } = (this.#running = new AbortController());
    this.#follows = true;
    send.textContent = "Stop";
    byId("announcer").textContent = "Answering.";
    // The button that was pressed may be gone. On a touch screen, though, focus would raise the keyboard.
    if (matchMedia("(pointer: fine)").matches) message.focus();

    const [path, input] = this.#chats
      ? ["v1/chat/completions", { messages: this.#messages() }]
      : ["v1/completions", { prompt: turn.text }];
    let error = null;
    try {
      for await (const chunk of chunks(path, { model, ...input, ...this.#sampling(), ...STREAM }, signal)) {
        answer.take(chunk);
      }
    } catch (caught) {
      if (!signal.aborted) error = caught;
    }
    this.#running = null;
    send.textContent = "Send";
    const spoken = answer.end({ stopped: signal.aborted, error, regenerate: () => this.#answer() });
    byId("announcer").textContent = answer.node.isConnected ? spoken : "";
  }

  /** Turns that got no answer are left out, since many templates insist that the roles alternate. */
  #messages() {
    const system = byId("system").value;
    const earlier = this.#turns.slice(0, -1).filter(({ answer }) => answer.text);
    return [
      ...(system.trim() ? [{ role: "system", content: system }] : []),
      ...earlier.flatMap(({ text, answer }) => [
        { role: "user", content: text },
        { role: "assistant", content: answer.text },
      ]),
      { role: "user", content: this.#turns.at(-1).text },
    ];
  }

  /** Keeps the end in view, until the reader scrolls up. */
  #followTheEnd() {
    let top = 0;
    scroller.addEventListener("scroll", () => {
      const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END;
      if (isAtEnd || scroller.scrollTop < top) this.#follows = isAtEnd;
      top = scroller.scrollTop;
    });
    new ResizeObserver(() => this.#follows && scroller.scrollTo(0, scroller.scrollHeight)).observe(turnList);
  }
}

function fitMessage() {
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
}

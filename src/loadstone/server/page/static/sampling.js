// The sampling controls. They start from the server's defaults.
import { byId, element } from "./dom.js";

// A slider covers the usual values, and its box takes any. The server says which it refuses.
const CONTROLS = [
  { name: "temperature", label: "Temperature", slider: { min: 0, max: 2, step: 0.05 } },
  { name: "top_p", label: "Top-p", slider: { min: 0.01, max: 1, step: 0.01 } },
  { name: "top_k", label: "Top-k", slider: { min: 0, max: 100, step: 1 } },
  { name: "min_p", label: "Min-p", slider: { min: 0, max: 1, step: 0.01 } },
  { name: "repetition_penalty", label: "Repetition penalty", slider: { min: 1, max: 2, step: 0.01 } },
  { name: "presence_penalty", label: "Presence penalty", slider: { min: -2, max: 2, step: 0.05 } },
  { name: "max_tokens", label: "Max tokens", unset: "no limit" },
  { name: "seed", label: "Seed", unset: "random" },
];

/** Returns a function that gives the fields to send. */
export function showSampling(defaults) {
  const controls = CONTROLS.map((each) => control(each, defaults[each.name]));
  byId("sampling").replaceChildren(...controls.map(({ node }) => node));
  byId("reset").addEventListener("click", () => controls.forEach(({ reset }) => reset()));
  return () => Object.fromEntries(controls.map(({ name, value }) => [name, value()]));
}

function control({ name, label, slider, unset }, usual) {
  const start = String(usual ?? "");
  const box = element("input", { id: name, inputmode: "decimal", autocomplete: "off", placeholder: start || unset });
  const range = slider && element("input", { type: "range", "aria-label": `${label} slider`, ...slider });
  const node = element("div", { class: "control" }, element("label", { for: name }, label), box, range ?? "");

  function show() {
    if (!range) return;
    range.value = box.value || start;
    range.style.setProperty("--filled", `${(100 * (range.value - slider.min)) / (slider.max - slider.min)}%`);
  }
  function set(text) {
    box.value = text;
    show();
  }
  function value() {
    const text = box.value.trim();
    // A default is left to the server, which cuts its own max_tokens to fit the context, but not ours.
    if (!text || text === start) return undefined;
    // Some phones have only a decimal comma.
    const number = Number(slider ? text.replace(",", ".") : text);
    return Math.abs(number) <= Number.MAX_SAFE_INTEGER ? number : text;
  }
  box.addEventListener("input", show);
  range?.addEventListener("input", () => set(range.value));
  set(start);
  return { name, node, value, reset: () => set(start) };
}

// The workers of a model that is spread: where each runs, what it holds, and how busy it is.
import { everySecond, request } from "./api.js";
import { amount, byId, element, problem } from "./dom.js";

const ROLES = { both: "", prefill: "Prefill", decode: "Decode" };

export function showCluster() {
  byId("cluster").hidden = false;
  let before = null;
  everySecond(async (signal, followsGap) => {
    const now = await request("page/stages", { signal })
      .then(async (reply) => ({ ...(await reply.json()), time: performance.now() }))
      .catch(() => null);
    if (now) draw(now, followsGap ? null : before);
    before = now;
  });
}

function draw(now, before) {
  // An alert is read out each time that it is made.
  if (byId("outage").textContent !== (now.outage ?? ""))
    byId("outage").replaceChildren(...(now.outage ? [problem(now.outage)] : []));
  const busy = (worker) => {
    const earlier = before?.stages.find((each) => each.node === worker.node && each.process_id === worker.process_id);
    const share = earlier ? (1000 * (worker.busy_seconds - earlier.busy_seconds)) / (now.time - before.time) : 0;
    return Math.min(1, Math.max(0, share));
  };
  const rows = ({ name }) => now.stages.filter((each) => each.node === name).map((each) => row(each, now, busy(each)));
  byId("nodes").replaceChildren(...now.nodes.map((node) => card(node, rows(node))));
}

function card({ name, address, cores }, rows) {
  const facts = element("span", {}, `${address} · ${cores} ${cores === 1 ? "core" : "cores"}`);
  const caption = element("figcaption", {}, element("h3", {}, name), facts);
  return element("figure", {}, caption, ...(rows.length ? rows : [line("Holds no layers")]));
}

function row(worker, { stages }, busy) {
  const copies = [...new Set(stages.filter((each) => each.role === worker.role).map((each) => each.copy))];
  const title = [
    copies.length > 1 ? `${ROLES[worker.role]} ${copies.indexOf(worker.copy) + 1}` : ROLES[worker.role],
    stages.some((each) => each.copy === worker.copy && each.stage) && `Stage ${worker.stage + 1}`,
    worker.ranks > 1 && `Part ${worker.rank + 1} of ${worker.ranks}`,
  ].filter(Boolean);
  const gpu = `on ${worker.device}, ${worker.gpu}`;
  const pace = worker.steps ? `${amount(1000 * worker.step_seconds, 1)} ms a step` : "no step yet";
  return element(
    "div",
    { class: "worker" },
    line(title.join(" · ") || "Whole model", pace),
    line(worker.layers, `${amount(100 * busy)}% busy`),
    line(`${size(worker.weight_bytes)} weights`, worker.gpu ? gpu : `${size(worker.memory_bytes)} in all`),
    element("progress", { value: busy, "aria-label": "Share of the time spent on steps" }),
  );
}

const line = (...parts) => element("p", {}, ...parts.map((part) => element("span", {}, part)));

const size = (bytes) => (bytes >= 1e9 ? `${amount(bytes / 1e9, 2)} GB` : `${amount(bytes / 1e6, 1)} MB`);

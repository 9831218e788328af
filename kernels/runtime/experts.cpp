// A mixture of experts. Tokens are grouped by expert, so each expert's weights are read once per step.
#include <algorithm>
#include <cmath>

#include "runtime/products.h"

namespace loadstone {
namespace {

struct Choice {
  int expert;
  float share;
  int slot;  // Its row among all experts' results.
};

// One token's experts, best first. A NaN among the scores reaches every share.
void choose(const Experts& op, const float* scores, Choice* choices) {
  const int count = op.scores.width;
  const auto before = [scores](int a, int b) { return scores[a] > scores[b] || (scores[a] == scores[b] && a < b); };
  int chosen = 0;
  for (int expert = 0; expert < count; expert++) {
    int place = chosen < op.active ? chosen++ : op.active;
    for (; place > 0 && before(expert, choices[place - 1].expert); place--)
      if (place < op.active) choices[place] = choices[place - 1];
    if (place < op.active) choices[place].expert = expert;
  }
  const float highest = scores[choices[0].expert];
  float of_all = 0, of_chosen = 0;
  for (int expert = 0; expert < count; expert++) of_all += std::exp(scores[expert] - highest);
  for (int i = 0; i < op.active; i++) of_chosen += choices[i].share = std::exp(scores[choices[i].expert] - highest) / of_all;
  if (op.normalised)
    for (int i = 0; i < op.active; i++) choices[i].share /= of_chosen;
  if (op.scales)
    for (int i = 0; i < op.active; i++) choices[i].share *= op.scales[choices[i].expert];
}

}  // namespace

void Experts::operator()(Machine& machine, const Step& step) const {
  const int tokens = x.rows(step), slots = tokens * active, inner = experts[0].up.matrix.rows;
  if (tokens == 0) return;
  std::vector<Choice> choices(slots);
  machine.pool.run(tokens, 16, [&](int token, int) { choose(*this, scores.row(token), &choices[token * active]); });

  const auto is_held = [&](const Choice& choice) { return size_t(choice.expert - first_expert) < experts.size(); };
  std::vector<int> starts(experts.size() + 1), rows(slots);
  for (Choice& choice : choices)
    if (is_held(choice)) choice.slot = starts[choice.expert - first_expert + 1]++;
  for (size_t expert = 0; expert < experts.size(); expert++) starts[expert + 1] += starts[expert];
  for (int i = 0; i < slots; i++)
    if (is_held(choices[i])) rows[choices[i].slot += starts[choices[i].expert - first_expert]] = i / active;

  const Value hidden{machine.partials.reserve<float>(size_t(slots) * (inner + out.width)), inner, false};
  const Value results{hidden.row(slots), out.width, false};
  std::vector<Product> products;
  std::vector<Job> rising, falling;
  products.reserve(2 * std::min<size_t>(slots, experts.size()));  // The jobs point into it.
  for (size_t index = 0; index < experts.size(); index++) {
    const Expert& expert = experts[index];
    const int first = starts[index], count = starts[index + 1] - first;
    if (count == 0) continue;
    const Value middle{hidden.row(first), inner, false};
    products.push_back({expert.up, expert.gate, activation, {}, middle});
    rising.push_back({x, &rows[first], count, {&products.back(), 1}});
    products.push_back({expert.down, {}, Activation::kNone, {}, {results.row(first), out.width, false}});
    falling.push_back({middle, nullptr, count, {&products.back(), 1}});
  }
  multiply(machine, rising);
  multiply(machine, falling);

  machine.pool.run(tokens, rows_per_task(active * out.width), [&](int token, int) {
    const float* so_far = nullptr;
    for (const Choice& choice : std::span(choices).subspan(size_t(token) * active, active)) {
      if (!is_held(choice)) continue;
      machine.kernels.scale_and_add(results.row(choice.slot), choice.share, so_far, out.width, out.row(token));
      so_far = out.row(token);
    }
    if (!so_far) std::fill_n(out.row(token), out.width, 0.0f);
  });
}

}  // namespace loadstone

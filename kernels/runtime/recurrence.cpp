// The gated delta rule, shared out by sequence and key head.
#include <algorithm>
#include <cmath>

#include "runtime/operations.h"

namespace loadstone {
namespace {

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// Puts one token's inputs for one key head into its page.
void enter(const Recur& op, int row, int head, int slot, float* page, float* strengths) {
  const RecurrentShape& shape = op.cache.shape;
  const int values = shape.sharers * shape.value_size;
  float* inputs = page + shape.inputs_at(slot);
  inputs = std::copy_n(op.queries.row(row) + head * shape.key_size, shape.key_size, inputs);
  inputs = std::copy_n(op.keys.row(row) + head * shape.key_size, shape.key_size, inputs);
  std::copy_n(op.values.row(row) + head * values, values, inputs);
  for (int sharer = 0, own = head * shape.sharers; sharer < shape.sharers; sharer++, own++) {
    page[shape.decays_at(sharer) + slot] = -op.decay_rates[own] * softplus(op.decays.row(row)[own] + op.decay_biases[own]);
    strengths[sharer * kPageTokens + slot] = 1 / (1 + std::exp(-op.strengths.row(row)[own]));
  }
}

}  // namespace

void Recur::operator()(Machine& machine, const Step& step) const {
  const RecurrentShape& shape = cache.shape;
  // Two pages take turns in standing for those that the sequence only passes through.
  const size_t page_floats = shape.head_floats(), each = 2 * page_floats + shape.spare_floats() + shape.sharers * kPageTokens;
  float* memory = machine.per_thread.reserve<float>(machine.pool.threads() * each);
  machine.pool.run(int(step.pieces.size()) * cache.key_heads, 1, [&](int task, int thread) {
    const Piece& piece = step.pieces[task / cache.key_heads];
    const int head = task % cache.key_heads;
    const int32_t* table = step.page_table(piece, cache.group);
    float *own = memory + thread * each, *spare = own + 2 * page_floats, *strengths = spare + shape.spare_floats();
    const auto page_at = [&](int index) { return table[index] < 0 ? own + index % 2 * page_floats : cache.head(table[index], head); };
    for (int done = 0, tokens; done < piece.tokens; done += tokens) {
      const int position = piece.first_position + done, index = position / kPageTokens, slot = position % kPageTokens;
      const int row = piece.first_row + done;
      float* page = page_at(index);
      tokens = std::min(piece.tokens - done, kPageTokens - slot);
      if (slot == 0) machine.kernels.recurrent.begin_page(shape, index ? page_at(index - 1) : nullptr, page, spare);
      for (int token = 0; token < tokens; token++) enter(*this, row + token, head, slot + token, page, strengths);
      const float* own_filters = filters + size_t(head) * shape.taps * shape.channels();
      float* readings = out.row(row) + head * shape.sharers * shape.value_size;
      machine.kernels.recurrent.recur(shape, {page, slot, tokens, own_filters, strengths, readings, size_t(out.width)}, spare);
    }
  });
}

}  // namespace loadstone

// Causal attention over the paged cache, one segment at a time.
//
// A row's result depends only on its own query and context. Later positions in a tile get a weight of
// exactly zero, which changes no sum.
#pragma once

#include "compute/dense.h"
#include "kernels.h"

namespace loadstone {
namespace {

// Scores lie page by page, so that each product reads and writes one compact piece.
constexpr int kPageScores = kMaxQueryRows * kPageTokens;

void store_in_page(const float* key, const float* value, int head_size, int slot, F16* head) {
  const int padded = padded_head_size(head_size);
  F16* values = head + kPageTokens * head_size + slot * padded;
  F16 keys[kMaxHeadSize];
  for (int i = 0; i < head_size; i += kLanes) {
    narrow(load_some(key + i, head_size - i), keys + i);
    narrow(load_some(value + i, head_size - i), values + i);
  }
  for (int i = 0; i < head_size; i++) head[i * kPageTokens + slot] = keys[i];
}

// Turns one row's scores into weights, of which only the first `visible` are not zero.
INLINE void weigh_scores(float* scores, int pages, int visible, float scale, float& highest, float& total) {
  const auto at = [scores](int token) { return scores + token / kPageTokens * kPageScores + token % kPageTokens; };
  Floats highs = splat(kMinusInfinity), totals{};
  for (int token = 0; token < visible; token += kLanes) {
    const Floats scaled = lane_numbers() < visible - token ? load<Floats>(at(token)) * scale : splat(kMinusInfinity);
    store(at(token), scaled);
    highs = larger(highs, scaled);
  }
  highest = largest_of(highs);
  int token = 0;
  for (; token < visible; token += kLanes) {
    const Floats weights = exponential(load<Floats>(at(token)) - highest);
    store(at(token), weights);
    totals += weights;
  }
  for (; token < pages * kPageTokens; token += kLanes) store(at(token), Floats{});
  total = sum_of(totals);
}

void attend_segment(const QueryRows& q, int segment, float* scores, float* partials) {
  const int start = segment * kSegmentTokens, context = q.positions[q.rows - 1] + 1;
  const int tokens = smaller(kSegmentTokens, context - start), pages = divide_up(tokens, kPageTokens);
  const int padded = padded_head_size(q.head_size), stride = partial_floats(q.head_size);
  const int pages_left = divide_up(context - start, kPageTokens);
  const auto keys = [&](int page) {
    return q.head + q.pages[segment * kSegmentPages + smaller(page, pages_left - 1)] * q.page_halves;
  };
  const auto values = [&](int page) { return keys(page) + kPageTokens * q.head_size; };

  for (int page = 0; page < pages; page++)
    multiply_floats<kPageTokens, F16>(
        {.left = q.queries, .left_stride = q.head_size, .right = keys(page), .right_stride = kPageTokens,
         .depth = q.head_size, .sums = scores + page * kPageScores, .sums_stride = kPageTokens, .resume = false,
         .upcoming = page + 1 < pages ? keys(page + 1) : values(0), .upcoming_stride = 64},
        q.rows);

  for (int row = 0; row < q.rows; row++) {
    float* summary = partials + row * stride + padded;
    weigh_scores(scores + row * kPageTokens, pages, smaller(tokens, q.positions[row] + 1 - start), q.scale, summary[0],
                 summary[1]);
  }

  for (int page = 0; page < pages; page++) {
    const F16* upcoming = page + 1 < pages ? values(page + 1) : keys(pages);
    for (int column = 0; column < padded; column += 32) {
      const FloatProduct<F16> product{
          .left = scores + page * kPageScores, .left_stride = kPageTokens, .right = values(page), .right_stride = padded,
          .depth = smaller(kPageTokens, tokens - page * kPageTokens), .sums = partials, .sums_stride = stride,
          .resume = page > 0, .upcoming = upcoming + column * kPageTokens, .upcoming_stride = 64};
      if (padded - column >= 32) multiply_floats<32>(product, q.rows, column);
      else multiply_floats<16>(product, q.rows, column);
    }
  }
}

void merge_partial(float* total, const float* next, int head_size) {
  const int padded = padded_head_size(head_size);
  const float highest = larger(total[padded], next[padded]);
  const Floats keep = exponential(splat(total[padded] - highest)), take = exponential(splat(next[padded] - highest));
  for (int i = 0; i < padded; i += kLanes)
    store(total + i, multiply_add(load<Floats>(total + i), keep, load<Floats>(next + i) * take));
  total[padded] = highest;
  total[padded + 1] = total[padded + 1] * keep[0] + next[padded + 1] * take[0];
}

}  // namespace
}  // namespace loadstone

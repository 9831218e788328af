// The operations of a recorded forward pass. Each shares its work among the pool's threads.
//
// Python owns all memory that these point to, and has checked every size and index.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "attention_kernels.h"
#include "kernels.h"
#include "runtime/pool.h"

namespace loadstone {

// One sequence's share of a step.
struct Piece {
  int32_t first_row, tokens, first_position;
  int32_t encoded;  // How many tokens the encoder read.
  int32_t is_long;  // Whether the sequence turns by the rotary frequencies for long contexts.
};

struct Adapter;

// The rows of a step that go through one adapter, among all tokens and among those whose logits are wanted.
struct AdapterRows {
  const Adapter* adapter;
  std::vector<int> tokens, outputs;
};

struct Step {
  std::span<const int32_t> token_ids, positions;
  std::span<const Piece> pieces;
  const int32_t* pages;         // All page tables, end to end.
  const int32_t* table_starts;  // [piece][cache group], within `pages`.
  size_t groups;
  std::span<const int32_t> output_rows;
  std::span<const AdapterRows> adapted = {};

  const int32_t* page_table(const Piece& piece, int group) const {
    return pages + table_starts[(&piece - pieces.data()) * groups + group];
  }
};

// Activations: a row for each token of the step, or only for those whose logits are wanted.
struct Value {
  float* data;
  int width;
  bool outputs_only;

  int rows(const Step& step) const { return int(outputs_only ? step.output_rows.size() : step.token_ids.size()); }
  float* row(int index) const { return data + size_t(index) * width; }
};

// Working memory that grows to the largest size asked of it. Growing loses its contents.
class Scratch {
 public:
  template <class T>
  T* reserve(size_t count) {
    const size_t lines = count * sizeof(T) / sizeof(Line) + 1;
    if (lines > lines_) {
      data_.reset(new Line[lines]);
      lines_ = lines;
    }
    return reinterpret_cast<T*>(data_.get());
  }

 private:
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  std::unique_ptr<Line[]> data_;
  size_t lines_ = 0;
};

struct Machine {
  Machine(const Kernels& chosen, int threads) : kernels(chosen), pool(threads) {}

  const Kernels& kernels;
  bool reads_abreast = true;
  Pool pool;
  Scratch inputs, per_thread, partials, updates;
};

// How many rows of this width are worth handing to another thread.
inline int rows_per_task(int width) { return divide_up(8192, width); }

// Stands for a use of a weight that no adapter can change.
constexpr int kNoSite = -1;

// What a token's adapter makes of its sums: (whole + update) * scales + bias. Null leaves the base's own.
struct Terms {
  const float *whole, *update, *scales, *bias;
};

struct Projection {
  Matrix matrix;
  const int32_t* order;         // The input that each column stands for. Null if they are in order.
  const float* bias;            // May be null.
  std::optional<Value> update;  // Added like the bias, but each token has its own.
  int site;
  const Terms* terms = nullptr;  // For each token, in a step whose adapters change this site.
};

// Looks up a row of the table for each token's id, or for its position.
struct Embed {
  Projection table;
  bool by_position;
  Value out;
  int first_row;  // The index of the table's first row, if it is one rank's part. Indices outside it give zeros.
  void operator()(Machine& machine, const Step& step) const;
  // From this table or an adapter's. Returns whether the token's row is in it.
  bool read(const Kernels& kernels, const Matrix& matrix, const Step& step, int token, float* values) const;
};

struct KeepOutputs {
  Value x, out;
  void operator()(Machine& machine, const Step& step) const;
};

struct TakeColumns {
  Value x;
  int first;
  Value out;
  void operator()(Machine& machine, const Step& step) const;
};

struct PlaceColumns {
  Value x;
  int first;
  Value out;
  void operator()(Machine& machine, const Step& step) const;
};

// out = activation(gate) * x. A gate of one column serves all.
struct Gate {
  Value x, gate;
  Activation activation;
  Value out;
  void operator()(Machine& machine, const Step& step) const;
};

// Normalises each `size` values of a row by themselves: the whole row, or each head.
struct Normalise {
  Value x;
  const float *weight, *bias;
  int size;
  bool centred;
  float epsilon;
  Value out;
  int site;
  void operator()(Machine& machine, const Step& step) const;
  void normalise_row(const Kernels& kernels, int row, const float* own_weight, const float* own_bias) const;
};

struct ScaleAndAdd {
  Value x;
  float scale;
  std::optional<Value> added;
  Value out;
  void operator()(Machine& machine, const Step& step) const;
};

struct SoftCap {
  Value x;
  float cap;
  Value out;
  void operator()(Machine& machine, const Step& step) const;
};

// The cosines and sines of each token's position, which all layers share.
struct Turns {
  const float* frequencies;  // For short sequences, then for long ones.
  float scale;
  Value out;
  void operator()(Machine& machine, const Step& step) const;
};

struct Rotate {
  Value x, turns;
  int head_size;
  bool adjacent;
  Value out;
  void operator()(Machine& machine, const Step& step) const;
};

// out = projection(x) * activation(gate(x)) + residual, or without a gate, activation(projection(x)) + residual
struct Product {
  Projection projection;
  std::optional<Projection> gate;
  Activation activation;
  std::optional<Value> residual;
  Value out;
};

// Several products of one input, which is quantised once.
struct Linear {
  Value x;
  std::vector<Product> products;
  void operator()(Machine& machine, const Step& step) const;
};

struct Expert {
  Projection gate, up, down;
};

// Sends each token through the experts with the highest scores, and adds up their results by share.
struct Experts {
  Value x, scores;
  std::vector<Expert> experts;
  int active;
  bool normalised;  // Whether the chosen experts' shares are made to sum to one.
  Activation activation;
  Value out;
  int first_expert;  // Among the scores, if `experts` is one rank's part. Those that it lacks add nothing.
  const float* scales;  // For each of the scores' experts. May be null.
  void operator()(Machine& machine, const Step& step) const;
};

// One layer's keys and values in the pages of a cache group.
struct LayerCache {
  int group;
  CacheType type;
  uint8_t* first_head;  // Within page 0.
  size_t page_bytes;
  int kv_heads, head_size;

  uint8_t* head(size_t page, size_t kv_head) const { return first_head + page * page_bytes + kv_head * head_bytes(type, head_size); }
};

struct Remember {
  Value keys, values;
  LayerCache cache;
  void operator()(Machine& machine, const Step& step) const;
};

struct Attend {
  Value queries;
  LayerCache cache;
  int window;  // How many positions a query sees, up to its own. 0 for all that the encoder read.
  float scale, soft_cap;
  const float* biases;  // [head][distance], with margins. May be null.
  int bias_reach;
  Value out;
  const float* sinks;  // For each head. May be null.
  void operator()(Machine& machine, const Step& step) const;
};

// One layer's recurrent states in the pages of a cache group.
struct LayerStates {
  int group;
  uint8_t* first_head;  // Within page 0.
  size_t page_bytes;
  int key_heads;
  RecurrentShape shape;

  float* head(size_t page, size_t key_head) const {
    return reinterpret_cast<float*>(first_head + page * page_bytes) + key_head * shape.head_floats();
  }
};

struct Recur {
  Value queries, keys, values, strengths, decays;
  const float* filters;  // [key head][tap][channel]
  const float *decay_biases, *decay_rates;
  LayerStates cache;
  Value out;
  void operator()(Machine& machine, const Step& step) const;
};

}  // namespace loadstone

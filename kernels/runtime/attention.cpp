// Attention, shared out by sequence, key-value head and block of queries; and by segment when that would be uneven.
// Either way each row's segments are computed alike and merged in order, so the results are the same.
#include <algorithm>
#include <cmath>

#include "runtime/operations.h"

namespace loadstone {
namespace {

constexpr int kBlockRows = 48;
// Partial results are merged once there are this many floats of them, since no memory budget counts them.
constexpr size_t kWaveFloats = 1 << 20;

// The positions that a query sees.
struct Sight {
  int first, last;

  int first_segment() const { return first / kSegmentTokens; }
  int last_segment() const { return last / kSegmentTokens; }
  int segments() const { return last_segment() - first_segment() + 1; }
};

// Some of a piece's queries that share a key-value head. Rows count the sharing heads, token by token.
struct Block {
  const Piece* piece;
  int kv_head, first_row, rows;
  Sight sight;  // Of all rows together.
};

// The tasks that one thread starts with.
struct alignas(64) Lot {
  std::atomic<int> next;
  int end;
};

// Each thread works through consecutive tasks, so that it can fetch the next one's pages, and then helps the others.
template <class Body>
void run_in_order(Pool& pool, int count, const Body& body) {
  const int threads = std::min(count, pool.threads());
  std::vector<Lot> lots(threads);
  for (int lot = 0; lot < threads; lot++) {
    lots[lot].next.store(int(int64_t(count) * lot / threads), std::memory_order_relaxed);
    lots[lot].end = int(int64_t(count) * (lot + 1) / threads);
  }
  pool.run(threads, 1, [&](int own, int thread) {
    for (int offset = 0; offset < threads; offset++) {
      Lot& lot = lots[(own + offset) % threads];
      while (lot.next.load(std::memory_order_relaxed) < lot.end)
        if (const int task = lot.next++; task < lot.end) body(task, thread);
    }
  });
}

// One thread's working memory.
struct Workspace {
  Query queries[kBlockRows];
  float totals[kBlockRows * partial_floats(kMaxHeadSize)];
  float partials[kBlockRows * partial_floats(kMaxHeadSize)];
  const Block* prepared;  // Whose queries these are.
};

class Attention {
 public:
  Attention(const Attend& op, Machine& machine, const Step& step)
      : op_(op), machine_(machine), kernels_(machine.kernels.attention.of(op.cache.type)), step_(step),
        head_size_(op.cache.head_size), sharers_(op.queries.width / (op.cache.kv_heads * head_size_)),
        stride_(partial_floats(head_size_)), blocks_(cut_into_blocks()),
        workspaces_(machine.per_thread.reserve<Workspace>(machine.pool.threads())) {}

  void attend() const {
    const int threads = machine_.pool.threads();
    for (int thread = 0; thread < threads; thread++) workspaces_[thread].prepared = nullptr;
    int64_t total = 0, longest = 0;
    for (const Block& block : blocks_) {
      const int64_t work = int64_t(block.rows) * block.sight.segments();
      total += work;
      if (block.sight.segments() > 1) longest = std::max(longest, work);
    }
    if (4 * threads * longest > total) attend_by_segment();
    else attend_by_block();
  }

 private:
  Sight sight_of(const Piece& piece, int token) const {
    const int position = piece.first_position + token;
    return op_.window ? Sight{std::max(0, position - op_.window + 1), position} : Sight{0, piece.encoded - 1};
  }

  std::vector<Block> cut_into_blocks() const {
    std::vector<Block> blocks;
    for (const Piece& piece : step_.pieces)
      for (int kv_head = 0; kv_head < op_.cache.kv_heads; kv_head++)
        for (int row = 0; row < piece.tokens * sharers_; row += kBlockRows) {
          const int rows = std::min(kBlockRows, piece.tokens * sharers_ - row);
          const Sight all{sight_of(piece, row / sharers_).first, sight_of(piece, (row + rows - 1) / sharers_).last};
          blocks.push_back({&piece, kv_head, row, rows, all});
        }
    return blocks;
  }

  int token_of(const Block& block, int row) const { return (block.first_row + row) / sharers_; }
  size_t head_of(const Block& block, int row) const { return block.kv_head * sharers_ + (block.first_row + row) % sharers_; }

  float* place(const Value& value, const Block& block, int row) const {
    return value.row(block.piece->first_row + token_of(block, row)) + head_of(block, row) * head_size_;
  }

  // Pages outside the block's sight may belong to another sequence by now, or to none yet.
  Segment segment_of(const Block& block, int number) const {
    const int32_t* table = step_.page_table(*block.piece, op_.cache.group);
    const int first = block.sight.first / kPageTokens, last = block.sight.last / kPageTokens;
    Segment segment{number * kSegmentTokens, {}};
    for (int page = 0; page < kSegmentPages; page++)
      segment.pages[page] = op_.cache.head(table[std::clamp(number * kSegmentPages + page, first, last)], block.kv_head);
    return segment;
  }

  // What the same thread will most likely compute next.
  Segment segment_after(const Block& block, int number) const {
    if (number < block.sight.last_segment()) return segment_of(block, number + 1);
    return &block == &blocks_.back() ? segment_of(block, number) : segment_of((&block)[1], (&block)[1].sight.first_segment());
  }

  void prepare(const Block& block, Workspace& workspace) const {
    const size_t half = op_.bias_reach + kBiasMargin;
    for (int row = 0; row < block.rows; row++) {
      Query& query = workspace.queries[row];
      const int token = token_of(block, row);
      const Sight sight = sight_of(*block.piece, token);
      query.first = sight.first, query.last = sight.last, query.position = block.piece->first_position + token;
      query.bias = op_.biases ? op_.biases + head_of(block, row) * (2 * half + 1) + half : nullptr;
      kernels_.prepare(place(op_.queries, block, row), head_size_, query);
    }
    workspace.prepared = &block;
  }

  void attend_segment(const Block& block, int number, Workspace& workspace, float* partials) const {
    if (workspace.prepared != &block) prepare(block, workspace);
    const QueryRows rows{workspace.queries, block.rows, head_size_, op_.scale, op_.soft_cap, op_.bias_reach};
    kernels_.attend(rows, segment_of(block, number), segment_after(block, number), partials);
  }

  void attend_by_block() const {
    run_in_order(machine_.pool, int(blocks_.size()), [&](int index, int thread) {
      const Block& block = blocks_[index];
      Workspace& workspace = workspaces_[thread];
      attend_segment(block, block.sight.first_segment(), workspace, workspace.totals);
      for (int number = block.sight.first_segment() + 1; number <= block.sight.last_segment(); number++) {
        attend_segment(block, number, workspace, workspace.partials);
        // Each row starts from the first segment that it sees, whatever block it is in.
        for (int row = 0; row < block.rows; row++) {
          const Sight sight{workspace.queries[row].first, workspace.queries[row].last};
          float *total = workspace.totals + row * stride_, *next = workspace.partials + row * stride_;
          if (number == sight.first_segment()) std::copy_n(next, stride_, total);
          else if (number > sight.first_segment() && number <= sight.last_segment()) merge(total, next);
        }
      }
      for (int row = 0; row < block.rows; row++) finish(block, row, workspace.totals + row * stride_);
    });
  }

  void attend_by_segment() const {
    for (size_t done = 0; done < blocks_.size();) done = attend_wave(done);
  }

  // Returns the first block that it left for the next wave.
  size_t attend_wave(const size_t first) const {
    // A segment of a block, or a row of it.
    struct Task {
      const Block* block;
      int number;
      size_t at;  // Of the block's first segment, among the partial results.
    };
    std::vector<Task> segments, rows;
    size_t floats = 0, end = first;
    for (; end < blocks_.size() && floats < kWaveFloats; end++) {
      const Block& block = blocks_[end];
      for (int number = block.sight.first_segment(); number <= block.sight.last_segment(); number++)
        segments.push_back({&block, number, floats});
      for (int row = 0; row < block.rows; row++) rows.push_back({&block, row, floats});
      floats += size_t(block.sight.segments()) * block.rows * stride_;
    }
    float* partials = machine_.partials.reserve<float>(floats);
    const auto partials_of = [&](const Task& task, int number) {
      return partials + task.at + size_t(number - task.block->sight.first_segment()) * task.block->rows * stride_;
    };

    run_in_order(machine_.pool, int(segments.size()), [&](int index, int thread) {
      const Task& task = segments[index];
      attend_segment(*task.block, task.number, workspaces_[thread], partials_of(task, task.number));
    });
    const int grain = divide_up(64 * int(end - first), std::max(1, int(segments.size())));
    machine_.pool.run(int(rows.size()), grain, [&](int index, int thread) {
      const Task& task = rows[index];
      const int row = task.number;
      const Sight sight = sight_of(*task.block->piece, token_of(*task.block, row));
      float* total = workspaces_[thread].totals;
      std::copy_n(partials_of(task, sight.first_segment()) + row * stride_, stride_, total);
      for (int number = sight.first_segment() + 1; number <= sight.last_segment(); number++)
        merge(total, partials_of(task, number) + row * stride_);
      finish(*task.block, row, total);
    });
    return end;
  }

  void merge(float* total, const float* next) const { machine_.kernels.attention.merge(total, next, head_size_); }

  void finish(const Block& block, int row, float* total) const {
    float* summary = total + padded_head_size(head_size_);
    if (op_.sinks) summary[1] += std::exp(op_.sinks[head_of(block, row)] - summary[0]);
    kernels_.finish(total, head_size_, place(op_.out, block, row));
  }

  const Attend& op_;
  Machine& machine_;
  const PageKernels& kernels_;
  const Step& step_;
  const int head_size_, sharers_, stride_;
  const std::vector<Block> blocks_;
  Workspace* const workspaces_;
};

// What is left of each piece among the rows whose logits are wanted, which are its last.
std::vector<Piece> outputs_of(const Step& step) {
  std::vector<Piece> pieces;
  int row = 0;
  for (Piece piece : step.pieces) {
    const int first = row;
    while (row < int(step.output_rows.size()) && step.output_rows[row] < piece.first_row + piece.tokens) row++;
    piece.first_position += piece.tokens - (row - first);
    piece.first_row = first, piece.tokens = row - first;
    pieces.push_back(piece);
  }
  return pieces;
}

}  // namespace

void Attend::operator()(Machine& machine, const Step& step) const {
  if (!queries.outputs_only) return Attention(*this, machine, step).attend();
  const std::vector<Piece> pieces = outputs_of(step);
  Step narrowed = step;
  narrowed.pieces = pieces;
  if (queries.rows(step)) Attention(*this, machine, narrowed).attend();
}

void Remember::operator()(Machine& machine, const Step& step) const {
  // Tokens of one page share cache lines and an anchor, so one thread stores all of them for a head.
  struct Run {
    int first_row, tokens, page;
  };
  std::vector<Run> runs;
  for (const Piece& piece : step.pieces)
    for (int done = 0; done < piece.tokens; done += runs.back().tokens) {
      const int position = piece.first_position + done;
      runs.push_back({piece.first_row + done, std::min(piece.tokens - done, kPageTokens - position % kPageTokens),
                      step.page_table(piece, cache.group)[position / kPageTokens]});
    }
  const PageKernels& kernels = machine.kernels.attention.of(cache.type);
  machine.pool.run(int(runs.size()) * cache.kv_heads, 1, [&](int task, int) {
    const Run& run = runs[task / cache.kv_heads];
    const int kv_head = task % cache.kv_heads, at = kv_head * cache.head_size;
    for (int row = run.first_row; row < run.first_row + run.tokens; row++)
      kernels.store(keys.row(row) + at, values.row(row) + at, cache.head_size, step.positions[row] % kPageTokens,
                    cache.head(run.page, kv_head));
  });
}

}  // namespace loadstone

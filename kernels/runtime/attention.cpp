// Attention, shared out by sequence, key-value head and block of queries; and by segment when those are few.
// Either way each row's segments are computed alike and merged in order, so the results are the same.
#include <algorithm>

#include "runtime/operations.h"

namespace loadstone {
namespace {

// Some of a piece's queries that share a key-value head. Rows count the sharing heads, token by token.
struct Block {
  const Piece* piece;
  int kv_head, first_row, rows, segments;
};

// One thread's working memory.
struct alignas(64) Workspace {
  float scores[kMaxQueryRows * kSegmentTokens];
  float queries[kMaxQueryRows * kMaxHeadSize];
  float totals[kMaxQueryRows * partial_floats(kMaxHeadSize)];
  float partials[kMaxQueryRows * partial_floats(kMaxHeadSize)];
  int positions[kMaxQueryRows];
};

class Attention {
 public:
  Attention(const Attend& op, Machine& machine, const Step& step)
      : op_(op), machine_(machine), kernels_(machine.kernels), step_(step), kv_heads_(op.keys.width / op.head_size),
        sharers_(op.queries.width / op.keys.width), stride_(partial_floats(op.head_size)),
        workspaces_(machine.per_thread.reserve<Workspace>(machine.pool.threads())) {}

  void store_keys_and_values() const {
    // Tokens of one page share cache lines, so one thread stores all of them for a head.
    struct Run {
      int first_row, tokens, page;
    };
    std::vector<Run> runs;
    for (const Piece& piece : step_.pieces)
      for (int done = 0; done < piece.tokens; done += runs.back().tokens) {
        const int position = piece.first_position + done;
        runs.push_back({piece.first_row + done, std::min(piece.tokens - done, kPageTokens - position % kPageTokens),
                        page_table(piece)[position / kPageTokens]});
      }
    machine_.pool.run(int(runs.size()) * kv_heads_, 1, [&](int task, int) {
      const Run& run = runs[task / kv_heads_];
      const int kv_head = task % kv_heads_, at = kv_head * op_.head_size;
      for (int row = run.first_row; row < run.first_row + run.tokens; row++)
        kernels_.store_in_page(op_.keys.row(row) + at, op_.values.row(row) + at, op_.head_size,
                               step_.positions[row] % kPageTokens, head(kv_head) + run.page * op_.page_halves);
    });
  }

  void attend() const {
    const std::vector<Block> blocks = cut_into_blocks();
    const bool few = int(blocks.size()) < 4 * machine_.pool.threads();
    const bool long_context = std::ranges::any_of(blocks, [](const Block& block) { return block.segments > 1; });
    if (few && long_context) attend_by_segment(blocks);
    else attend_by_block(blocks);
  }

 private:
  const int32_t* page_table(const Piece& piece) const {
    return step_.pages + op_.group * step_.pages_per_group + piece.first_page;
  }

  F16* head(int kv_head) const { return op_.cache + size_t(kv_head) * head_halves(op_.head_size); }
  int position(const Block& block, int row) const { return block.piece->first_position + (block.first_row + row) / sharers_; }

  float* place(const Value& value, const Block& block, int row) const {
    const int index = block.first_row + row;
    return value.row(block.piece->first_row + index / sharers_) + (block.kv_head * sharers_ + index % sharers_) * op_.head_size;
  }

  std::vector<Block> cut_into_blocks() const {
    std::vector<Block> blocks;
    for (const Piece& piece : step_.pieces)
      for (int kv_head = 0; kv_head < kv_heads_; kv_head++)
        for (int row = 0; row < piece.tokens * sharers_; row += kMaxQueryRows) {
          Block block{&piece, kv_head, row, std::min(kMaxQueryRows, piece.tokens * sharers_ - row), 0};
          block.segments = position(block, block.rows - 1) / kSegmentTokens + 1;
          blocks.push_back(block);
        }
    return blocks;
  }

  QueryRows gather(const Block& block, Workspace& workspace) const {
    for (int row = 0; row < block.rows; row++) {
      std::copy_n(place(op_.queries, block, row), op_.head_size, workspace.queries + row * op_.head_size);
      workspace.positions[row] = position(block, row);
    }
    return {.queries = workspace.queries, .positions = workspace.positions, .rows = block.rows,
            .head_size = op_.head_size, .scale = op_.scale, .head = head(block.kv_head),
            .page_halves = op_.page_halves, .pages = page_table(*block.piece)};
  }

  void merge(const Block& block, int segment, float* totals, const float* partials) const {
    for (int row = 0; row < block.rows; row++)
      if (position(block, row) >= segment * kSegmentTokens)
        kernels_.merge_partial(totals + row * stride_, partials + row * stride_, op_.head_size);
  }

  void write_out(const Block& block, const float* totals) const {
    for (int row = 0; row < block.rows; row++, totals += stride_) {
      const float share = 1 / totals[padded_head_size(op_.head_size) + 1];
      std::transform(totals, totals + op_.head_size, place(op_.out, block, row), [share](float x) { return x * share; });
    }
  }

  void attend_by_block(const std::vector<Block>& blocks) const {
    machine_.pool.run(int(blocks.size()), 1, [&](int index, int thread) {
      const Block& block = blocks[index];
      Workspace& workspace = workspaces_[thread];
      const QueryRows rows = gather(block, workspace);
      kernels_.attend_segment(rows, 0, workspace.scores, workspace.totals);
      for (int segment = 1; segment < block.segments; segment++) {
        kernels_.attend_segment(rows, segment, workspace.scores, workspace.partials);
        merge(block, segment, workspace.totals, workspace.partials);
      }
      write_out(block, workspace.totals);
    });
  }

  void attend_by_segment(const std::vector<Block>& blocks) const {
    struct Task {
      const Block* block;
      int segment;
      size_t at;
    };
    std::vector<Task> tasks;
    std::vector<size_t> starts;
    size_t floats = 0;
    for (const Block& block : blocks) {
      starts.push_back(floats);
      for (int segment = 0; segment < block.segments; segment++, floats += block.rows * stride_)
        tasks.push_back({&block, segment, floats});
    }
    float* partials = machine_.partials.reserve<float>(floats);

    machine_.pool.run(int(tasks.size()), 1, [&](int index, int thread) {
      const Task& task = tasks[index];
      Workspace& workspace = workspaces_[thread];
      kernels_.attend_segment(gather(*task.block, workspace), task.segment, workspace.scores, partials + task.at);
    });
    machine_.pool.run(int(blocks.size()), 1, [&](int index, int) {
      const Block& block = blocks[index];
      float* totals = partials + starts[index];
      for (int segment = 1; segment < block.segments; segment++)
        merge(block, segment, totals, totals + size_t(segment) * block.rows * stride_);
      write_out(block, totals);
    });
  }

  const Attend& op_;
  Machine& machine_;
  const Kernels& kernels_;
  const Step& step_;
  const int kv_heads_, sharers_, stride_;
  Workspace* const workspaces_;
};

}  // namespace

void Attend::operator()(Machine& machine, const Step& step) const {
  const Attention attention(*this, machine, step);
  attention.store_keys_and_values();
  attention.attend();
}

}  // namespace loadstone

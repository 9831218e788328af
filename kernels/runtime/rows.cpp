// Operations that treat each token by itself.
#include <algorithm>
#include <cmath>

#include "overflow/operations.h"
#include "runtime/adapters.h"

namespace loadstone {

void Embed::operator()(Machine& machine, const Step& step) const {
  if (table.matrix.in_file) return embed_from_file(machine, step, *this);
  float* spare = machine.per_thread.reserve<float>(size_t(machine.pool.threads()) * out.width);
  machine.pool.run(out.rows(step), 1, [&](int row, int thread) {
    float* values = table.order ? spare + size_t(thread) * out.width : out.row(row);
    const bool found = read(machine.kernels, table.matrix, step, row, values);
    if (table.order)
      for (int column = 0; column < out.width; column++) out.row(row)[table.order[column]] = values[column];
    if (found && table.update) machine.kernels.scale_and_add(out.row(row), 1, table.update->row(row), out.width, out.row(row));
  });
  adapt_rows(machine, step, *this);
}

bool Embed::read(const Kernels& kernels, const Matrix& matrix, const Step& step, int token, float* values) const {
  const int index = (by_position ? step.positions : step.token_ids)[token] - first_row;
  const bool found = index >= 0 && index < matrix.rows;
  const auto read_row = kernels.products.matrices[matrix.encoding].read_row;
  if (found) read_row(matrix.panel(index / kPanelRows), matrix.columns, index % kPanelRows, values);
  else std::fill_n(values, matrix.columns, 0.0f);
  return found;
}

void KeepOutputs::operator()(Machine& machine, const Step& step) const {
  machine.pool.run(out.rows(step), rows_per_task(x.width),
                   [&](int row, int) { std::copy_n(x.row(step.output_rows[row]), x.width, out.row(row)); });
}

void TakeColumns::operator()(Machine& machine, const Step& step) const {
  machine.pool.run(x.rows(step), rows_per_task(x.width),
                   [&](int row, int) { std::copy_n(x.row(row) + first, out.width, out.row(row)); });
}

void PlaceColumns::operator()(Machine& machine, const Step& step) const {
  machine.pool.run(x.rows(step), rows_per_task(x.width), [&](int row, int) { std::copy_n(x.row(row), x.width, out.row(row) + first); });
}

void Gate::operator()(Machine& machine, const Step& step) const {
  machine.pool.run(x.rows(step), rows_per_task(x.width), [&](int row, int) {
    machine.kernels.gate(activation, x.row(row), gate.row(row), gate.width == 1, x.width, out.row(row));
  });
}

void Normalise::operator()(Machine& machine, const Step& step) const {
  machine.pool.run(x.rows(step), rows_per_task(x.width), [&](int row, int) { normalise_row(machine.kernels, row, weight, bias); });
  adapt_rows(machine, step, *this);
}

void Normalise::normalise_row(const Kernels& kernels, int row, const float* own_weight, const float* own_bias) const {
  for (int at = 0; at < x.width; at += size)
    kernels.normalise(x.row(row) + at, own_weight, own_bias, size, centred, epsilon, out.row(row) + at);
}

void ScaleAndAdd::operator()(Machine& machine, const Step& step) const {
  machine.pool.run(x.rows(step), rows_per_task(x.width), [&](int row, int) {
    machine.kernels.scale_and_add(x.row(row), scale, added ? added->row(row) : nullptr, x.width, out.row(row));
  });
}

void SoftCap::operator()(Machine& machine, const Step& step) const {
  machine.pool.run(x.rows(step), rows_per_task(x.width),
                   [&](int row, int) { machine.kernels.soft_cap(x.row(row), cap, x.width, out.row(row)); });
}

void Turns::operator()(Machine& machine, const Step& step) const {
  const int pairs = out.width / 2;
  machine.pool.run(out.rows(step), 4, [&](int row, int) {
    const Piece& piece = std::ranges::upper_bound(step.pieces, row, {}, &Piece::first_row)[-1];
    const float* chosen = frequencies + (piece.is_long ? pairs : 0);
    for (int pair = 0; pair < pairs; pair++) {
      // The angle is rounded to 32 bits, as it was when the model was trained.
      const double angle = float(step.positions[row]) * chosen[pair];
      out.row(row)[pair] = float(std::cos(angle)) * scale;
      out.row(row)[pairs + pair] = float(std::sin(angle)) * scale;
    }
  });
}

void Rotate::operator()(Machine& machine, const Step& step) const {
  machine.pool.run(x.rows(step), rows_per_task(x.width), [&](int row, int) {
    for (int at = 0; at < x.width; at += head_size)
      machine.kernels.rotate(x.row(row) + at, head_size, turns.row(row), turns.width / 2, adjacent, out.row(row) + at);
  });
}

}  // namespace loadstone

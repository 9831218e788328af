// Adapters that only some of a step's sequences go through. The recorded pass knows none of them: each use of a
// weight has a number, its site, under which an adapter keeps what it changes there.
#pragma once

#include "runtime/operations.h"

namespace loadstone {

// A product becomes (whole(x) + second(first(x))) * scales + bias, and a table's row whole[i] + second(first[i]).
// A norm takes `scales` as its weight. Whatever is absent stays as in the base.
struct Change {
  std::optional<Projection> whole, first, second;
  const float *scales, *bias;
};

struct Adapter {
  std::vector<std::optional<Change>> sites;

  const Change* change(int site) const { return site != kNoSite && sites[site] ? &*sites[site] : nullptr; }
};

// `chosen` has an adapter or null for each piece, or is empty.
std::vector<AdapterRows> rows_by_adapter(const Step& step, std::span<const Adapter* const> chosen);

// The whole operation, with one pass over the base's matrices for all rows.
void multiply_adapted(Machine& machine, const Step& step, const Linear& op);

// These correct the adapters' rows, once the operation has run for the base.
void adapt_rows(Machine& machine, const Step& step, const Embed& op);
void adapt_rows(Machine& machine, const Step& step, const Normalise& op);

}  // namespace loadstone

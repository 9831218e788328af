// From rows as a checkpoint stores them to panels, without changing any value.
#pragma once

#include <span>

#include "layout.h"

namespace loadstone {

struct Encoding {
  const char* name;
  int block_columns;
  int block_bytes;  // Of one row.
  // Fills one panel from up to 32 consecutive rows. The panel must start as zeros.
  void (*repack)(const uint8_t* stored, int rows, int columns, uint8_t* panel);

  size_t row_bytes(int columns) const { return size_t(columns / block_columns) * block_bytes; }
};

// In the order of LOADSTONE_ENCODINGS.
std::span<const Encoding> encodings();

}  // namespace loadstone

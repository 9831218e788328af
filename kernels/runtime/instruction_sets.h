#pragma once

#include <vector>

#include "kernels.h"

namespace loadstone {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// Those that this processor can run, fastest first.
std::vector<InstructionSet> instruction_sets();

}  // namespace loadstone

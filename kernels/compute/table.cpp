// Compiled once for each instruction set, which CMakeLists.txt names in VECTOR_LAYER and KERNEL_TABLE.
#include "compute/activations.h"
#include "compute/delta_rule.h"
#include "compute/products.h"
#include "compute/rows.h"
#include "kernels.h"

namespace loadstone {

extern const AttentionKernels ATTENTION_TABLE;

extern const Kernels KERNEL_TABLE = {
    .products = kProductKernels,
    .add_to_sums = add_to_sums,
    .activate = activate,
    .store_sums = store_sums,
    .normalise = normalise,
    .scale_and_add = scale_and_add,
    .soft_cap = soft_cap,
    .gate = gate,
    .rotate = rotate,
    .attention = ATTENTION_TABLE,
    .recurrent = {begin_page, recur},
};

}  // namespace loadstone

// Compiled once for each instruction set, which CMakeLists.txt names in VECTOR_LAYER and KERNEL_TABLE.
#include "compute/activations.h"
#include "compute/attention.h"
#include "compute/dense.h"
#include "compute/quantised.h"
#include "compute/rows.h"
#include "kernels.h"

namespace loadstone {
namespace {

#define FLOAT(name) {InputKind::kFloat, multiply_float_panel<name>, read_float_row<name>},
#define QUANTISED(name)                                                                            \
  {k##name.two_level() ? InputKind::kTwoLevel : InputKind::kFlat, multiply_quantised_panel<k##name>, \
   read_quantised_row<k##name>},
constexpr MatrixKernels kMatrixKernels[] = {LOADSTONE_ENCODINGS(FLOAT, QUANTISED)};

}  // namespace

extern const Kernels KERNEL_TABLE = {
    .matrices = kMatrixKernels,
    .prepare = {prepare_floats, prepare_flat, prepare_two_level},
    .add_bias = add_bias,
    .gate_with_silu = gate_with_silu,
    .store_sums = store_sums,
    .rms_norm = rms_norm,
    .rotate = rotate,
    .store_in_page = store_in_page,
    .attend_segment = attend_segment,
    .merge_partial = merge_partial,
};

}  // namespace loadstone

// The Python binding. `_kernels.pyi` describes it, and only `loadstone.backends.native` may call it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <chrono>
#include <functional>

#include "binding/binding.h"
#include "ranks/collectives.h"
#include "runtime/adapters.h"
#include "runtime/instruction_sets.h"
#include "sampling/crew.h"

namespace loadstone {
namespace {

using Indices = Array<const int32_t>;
using Vector = Array<const float>;

// A forward pass, recorded once and replayed for each step.
struct Program {
  std::vector<std::function<void(Machine&, const Step&)>> operations;
  std::atomic<bool> interrupted{false};
  Group* group = nullptr;  // The ranks that run this together.
  double seconds = 0;      // Of the latest whole pass.

  // Other ranks would wait for ever for one that left a step half done.
  bool run(Machine& machine, const Step& step) {
    try {
      if (replay(machine, step)) return true;
    } catch (...) {
      if (group) group->abort();
      throw;
    }
    if (group) group->abort();
    return false;
  }

  bool replay(Machine& machine, const Step& step) {
    const auto start = std::chrono::steady_clock::now();
    for (const auto& operation : operations) {
      if (group) group->throw_if_aborted();
      if (interrupted) return false;
      operation(machine, step);
    }
    seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    return true;
  }
};

std::span<const int32_t> span_of(const Indices& array) { return {array.data(), array.size()}; }

template <class T>
const T* data_of(const std::optional<Array<const T>>& array) {
  return array ? array->data() : nullptr;
}

// For a method that only records an operation with these fields.
template <class Operation, class... Fields>
void record(Program& program, Fields... fields) {
  program.operations.push_back(Operation{std::move(fields)...});
}

template <class Operation, class... Fields>
void record_collective(Program& program, Group* group, Fields... fields) {
  program.group = group;
  record<Operation>(program, group, std::move(fields)...);
}

// For the samplers' module. The capsule must not outlive the machine.
nb::capsule lend_threads(Machine& machine) {
  const auto run = [](void* pool, int count, Crew::Body body, void* context) {
    static_cast<Pool*>(pool)->run(count, 1, [&](int item, int thread) { body(context, item, thread); });
  };
  const auto release = [](void* crew) noexcept { delete static_cast<Crew*>(crew); };
  return nb::capsule(new Crew{&machine.pool, machine.pool.threads(), run}, Crew::kCapsuleName, release);
}

// One byte in each page of memory that holds only zeros. No two threads start on the same huge page.
void touch(Machine& machine, Array<uint8_t> memory) {
  constexpr uintptr_t kPage = 4096, kHugePage = 2 << 20;
  const nb::gil_scoped_release unlocked;
  const uintptr_t start = reinterpret_cast<uintptr_t>(memory.data()), end = start + memory.size();
  const uintptr_t first = start / kHugePage;
  machine.pool.run(int((end + kHugePage - 1) / kHugePage - first), 1, [&](int index, int) {
    const uintptr_t from = (first + index) * kHugePage;
    for (uintptr_t at = std::max(from, start); at < std::min(from + kHugePage, end); at += kPage)
      *reinterpret_cast<volatile uint8_t*>(at) = 0;
  });
}

void describe_build(nb::module_& m) {
  m.attr("PANEL_ROWS") = kPanelRows;
  m.attr("PAGE_TOKENS") = kPageTokens;
  m.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  m.attr("BIAS_MARGIN") = kBiasMargin;
  nb::enum_<CacheType>(m, "CacheType").value("float16", CacheType::kFloat16).value("int8", CacheType::kInt8);
  m.def("head_bytes", &head_bytes);

  nb::list names;
  for (const InstructionSet& set : instruction_sets()) names.append(set.name);
  m.attr("INSTRUCTION_SETS") = names;
}

void bind_operands(nb::module_& m) {
  nb::class_<Value>(m, "Value").def("__init__", [](Value* self, Array<float> data, bool outputs_only) {
    new (self) Value{data.data(), int(data.shape(1)), outputs_only};
  });
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::kNone)
      .value("silu", Activation::kSilu)
      .value("relu", Activation::kRelu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("sigmoid", Activation::kSigmoid)
      .value("clamped_swiglu", Activation::kClampedSwiglu);
  nb::class_<Projection>(m, "Projection")
      .def("__init__", [](Projection* self, Matrix matrix, std::optional<Indices> order, std::optional<Vector> bias,
                          std::optional<Value> update, int site) {
        new (self) Projection{matrix, data_of(order), data_of(bias), update, site};
      }, nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg("site") = kNoSite);
  nb::class_<Change>(m, "Change")
      .def("__init__", [](Change* self, std::optional<Projection> whole, std::optional<Projection> first,
                          std::optional<Projection> second, std::optional<Vector> scales, std::optional<Vector> bias) {
        new (self) Change{whole, first, second, data_of(scales), data_of(bias)};
      }, nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg().none());
  nb::class_<Adapter>(m, "Adapter").def(nb::init<std::vector<std::optional<Change>>>());
  nb::class_<Product>(m, "Product")
      .def(nb::init<Projection, std::optional<Projection>, Activation, std::optional<Value>, Value>(),
           nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg());
  nb::class_<Expert>(m, "Expert").def(nb::init<Projection, Projection, Projection>());
  nb::class_<LayerCache>(m, "LayerCache")
      .def("__init__", [](LayerCache* self, int group, CacheType type, Array<uint8_t> pages, size_t offset, int kv_heads,
                          int head_size) {
        new (self) LayerCache{group, type, pages.data() + offset, pages.shape(1), kv_heads, head_size};
      });
  nb::class_<RecurrentShape>(m, "RecurrentShape")
      .def(nb::init<int, int, int, int>())
      .def_prop_ro("head_bytes", [](const RecurrentShape& shape) { return sizeof(float) * shape.head_floats(); });
  nb::class_<LayerStates>(m, "LayerStates")
      .def("__init__", [](LayerStates* self, int group, Array<uint8_t> pages, size_t offset, int key_heads, RecurrentShape shape) {
        new (self) LayerStates{group, pages.data() + offset, pages.shape(1), key_heads, shape};
      });
}

void bind_group(nb::module_& m) {
  m.attr("SHARED_BYTES") = Link::kSharedBytes;
  nb::exception<RankLost>(m, "RankLost", PyExc_ConnectionError);
  nb::class_<Group>(m, "Group")
      .def(nb::init<int, const std::vector<int>&, const std::vector<int>&>())
      .def("abort", &Group::abort)
      .def("lost_rank", &Group::lost_rank);
}

void bind_program(nb::module_& m) {
  nb::class_<Program>(m, "Program")
      .def(nb::init<>())
      .def("embed", &record<Embed, Projection, bool, Value, int>, nb::arg(), nb::arg(), nb::arg(), nb::arg("first") = 0)
      .def("keep_outputs", &record<KeepOutputs, Value, Value>)
      .def("take_columns", &record<TakeColumns, Value, int, Value>)
      .def("place_columns", &record<PlaceColumns, Value, int, Value>)
      .def("gate", &record<Gate, Value, Value, Activation, Value>)
      .def("scale_and_add", &record<ScaleAndAdd, Value, float, std::optional<Value>, Value>,
           nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("soft_cap", &record<SoftCap, Value, float, Value>)
      .def("rotate", &record<Rotate, Value, Value, int, bool, Value>)
      .def("linear", &record<Linear, Value, std::vector<Product>>)
      .def("experts", [](Program& p, Value x, Value scores, std::vector<Expert> experts, int active, bool normalised,
                         Activation activation, Value out, int first, std::optional<Vector> scales) {
        record<Experts>(p, x, scores, std::move(experts), active, normalised, activation, out, first, data_of(scales));
      }, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg("first") = 0,
         nb::arg("scales") = nb::none())
      .def("recur", [](Program& p, const std::vector<Value>& in, Vector filters, Vector decay_biases, Vector decay_rates,
                       LayerStates cache, Value out) {
        record<Recur>(p, in.at(0), in.at(1), in.at(2), in.at(3), in.at(4), filters.data(), decay_biases.data(),
                      decay_rates.data(), cache, out);
      })
      .def("remember", &record<Remember, Value, Value, LayerCache>)
      .def("sum", &record_collective<Sum, int, Value, std::optional<Value>, Value>,
           nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::keep_alive<1, 2>())
      .def("gather", &record_collective<Gather, int, Value, std::vector<int>, bool, std::optional<Value>>,
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::keep_alive<1, 2>())
      .def("normalise", [](Program& p, Value x, Vector weight, std::optional<Vector> bias, bool centred, float epsilon,
                           Value out, int site) {
        record<Normalise>(p, x, weight.data(), data_of(bias), int(weight.size()), centred, epsilon, out, site);
      }, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg("site") = kNoSite)
      .def("turns", [](Program& p, Vector frequencies, float scale, Value out) {
        record<Turns>(p, frequencies.data(), scale, out);
      })
      .def("attend", [](Program& p, Value queries, LayerCache cache, int window, float scale, float soft_cap,
                        std::optional<Vector> biases, Value out, std::optional<Vector> sinks) {
        const int reach = biases ? int(biases->shape(1)) / 2 - kBiasMargin : 0;
        record<Attend>(p, queries, cache, window, scale, soft_cap, data_of(biases), reach, out, data_of(sinks));
      }, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg("sinks") = nb::none())
      .def("set_interrupted", [](Program& p, bool interrupted) { p.interrupted = interrupted; })
      .def_ro("seconds", &Program::seconds)
      .def("run", [](Program& p, Machine& machine, Indices token_ids, Indices positions, Indices pieces, Indices pages,
                     Indices table_starts, Indices output_rows, const std::vector<const Adapter*>& adapters) {
        const nb::gil_scoped_release unlocked;
        const std::span<const Piece> shares{reinterpret_cast<const Piece*>(pieces.data()), pieces.shape(0)};
        Step step{span_of(token_ids), span_of(positions), shares, pages.data(), table_starts.data(),
                  table_starts.shape(1), span_of(output_rows)};
        const std::vector<AdapterRows> adapted = rows_by_adapter(step, adapters);
        step.adapted = adapted;
        return p.run(machine, step);
      }, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg("adapters") = nb::tuple());
}

}  // namespace
}  // namespace loadstone

NB_MODULE(_kernels, m) {
  using namespace loadstone;
  // A model that is still loaded when Python exits is no leak.
  nb::set_leak_warnings(false);
  describe_build(m);
  bind_matrices(m);
  bind_operands(m);
  bind_group(m);
  bind_program(m);
  nb::class_<Machine>(m, "Machine")
      .def("__init__", [](Machine* self, size_t instruction_set, int threads) {
        new (self) Machine(*instruction_sets().at(instruction_set).kernels, threads);
        self->reads_abreast = reads_faster_abreast();
      })
      .def_rw("reads_abreast", &Machine::reads_abreast)
      .def("crew", &lend_threads)
      .def("touch", &touch, nb::arg().noconvert());
}

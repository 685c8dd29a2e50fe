#include "sdk/staged.h"

#include <algorithm>

#include "base/dtype.h"
#include "base/error.h"
#include "sdk/generator.h"
#include "sdk/product.h"

namespace tempra::sdk {
namespace {

using ir::Op;
using ir::ValueId;

constexpr const char* kSort =
#include "sort.cuh.inc"
    ;
constexpr const char* kSuppress =
#include "suppress.cuh.inc"
    ;
constexpr const char* kResample =
#include "resample.cuh.inc"
    ;

/// Collects what a kernel's text leaves open. In it `real` is the register type of the first
/// operand, which DECODE and ENCODE convert from and to memory.
class Stages {
 public:
  Stages(const Region& region, const ir::Node& anchor, Dialect dialect)
      : region_(region), graph_(region.graph), anchor_(anchor), dialect_(dialect) {}

  const Shape& shape(size_t operand) const { return graph_.shape(anchor_.inputs[operand]); }
  DType real() const { return is_half(stored()) ? DType::float32 : stored(); }

  int threads(int wanted) const { return std::min(wanted, region_.most_threads); }

  void define(std::string_view name, const Dim& value) {
    macros_ += fmt::format("#define {} ({})\n", name, value.text());
  }

  /// Names the anchor's operands, in order.
  void operands(std::initializer_list<std::string_view> names) {
    size_t next = 0;
    for (std::string_view name : names) {
      ValueId value = anchor_.inputs[next++];
      buffer("INPUT", storage_type(graph_.dtype(value)), name, make_dense(value));
    }
  }

  void scratch(std::string_view name, const std::string& type, const Dim& bytes) {
    buffer("OUTPUT", type, name, reserve(next_id(), bytes));
  }

  std::vector<KernelSource> finish(const char* text, int threads, const Dim& blocks,
                                   const std::optional<Dim>& rounds = {}) && {
    ValueId result = anchor_.output();
    bool is_last = result == graph_.outputs[0];
    buffer("OUTPUT", storage_type(graph_.dtype(result)), "result",
           is_last ? kResult : reserve(result, bytes(result)));
    define("THREADS", threads);
    own_.text = Printer::common_prelude(dialect_, false) + preamble(rounds.has_value()) + text;
    own_.threads = threads;
    own_.blocks = blocks;
    own_.rounds = rounds;
    kernels_.push_back(std::move(own_));
    if (!is_last) {
      LoopProgram rest = lower_elementwise({graph_, {{result}}}, {graph_.outputs[0]});
      kernels_.push_back(generate_elementwise(region_, std::move(rest), dialect_));
    }
    return std::move(kernels_);
  }

 private:
  DType stored() const { return graph_.dtype(anchor_.inputs[0]); }
  ValueId next_id() const { return kScratch + static_cast<ValueId>(own_.scratch.size()); }

  Dim bytes(ValueId value) const {
    return graph_.type(value).size() * static_cast<int64_t>(dtype_size(graph_.dtype(value)));
  }

  ValueId reserve(ValueId id, const Dim& bytes) {
    own_.scratch.push_back({id, bytes});
    return id;
  }

  ValueId make_dense(ValueId value) {
    auto view = find_view({graph_}, value);
    const Shape& sizes = graph_.shape(value);
    if (view && view->offset == 0 && has_strides(*view, sizes, dense_strides(sizes)))
      return view->buffer;
    LoopProgram copy = lower_elementwise({graph_}, {value});
    ValueId id = copy.stores[0].buffer = reserve(next_id(), bytes(value));
    kernels_.push_back(generate_elementwise(region_, std::move(copy), dialect_));
    return id;
  }

  void buffer(std::string_view role, const std::string& type, std::string_view name, ValueId id) {
    parameters_ += fmt::format("{}({}, {}), ", role, type, name);
    bindings_ += fmt::format("BIND({}, {}); ", type, name);
    own_.buffers.push_back(id);
  }

  std::string preamble(bool has_rounds) const {
    std::string parameters =
        (has_rounds ? "i64 turn, " : "") + parameters_ + size_parameters(graph_);
    std::string bindings = bindings_;
    bool wide = false;
    for (int id = 0; id < std::ssize(graph_.symbols->table); ++id) {
      bindings += fmt::format("const idx s{0} = (idx)size{0}; ", id);
      wide = wide || graph_.symbols->dim(id).upper() > 1 << 28;
    }
    // Scratch memory holds up to four numbers for each element of a value.
    for (const ir::Value& value : graph_.values) wide = wide || value.type.size().upper() > 1 << 28;
    auto conversion = [&](std::string_view way) {
      return is_half(stored()) ? fmt::format("{}_{}(x)", way, dtype_name(stored())) : "(x)";
    };
    return fmt::format(
        "\ntypedef {} idx;\ntypedef {} real;\n#define DECODE(x) {}\n#define ENCODE(x) {}\n"
        "#define PARAMETERS {}OUTPUT(u32, fault), u32 tag\n#define BINDINGS {}BIND(u32, fault)\n{}",
        wide ? "i64" : "i32", storage_type(real()), conversion("from"), conversion("to"),
        parameters, bindings, macros_);
  }

  const Region& region_;
  const ir::Graph& graph_;
  const ir::Node& anchor_;
  Dialect dialect_;
  std::vector<KernelSource> kernels_;
  KernelSource own_;
  std::string macros_;
  std::string parameters_;
  std::string bindings_;
};

constexpr int kThreads = 256;

std::vector<KernelSource> sort(Stages stages, const ir::Node& node) {
  constexpr int64_t kRun = 32;
  constexpr int kWayBits = 2;
  const Shape& shape = stages.shape(0);
  const Dim& length = shape.back();
  stages.define("ROWS", product(std::span(shape).first(shape.size() - 1)));
  stages.define("LENGTH", length);
  stages.define("COUNT", node.dims("count")[0]);
  stages.define("DESCENDING", node.integer("descending"));
  stages.define("RUN", kRun);
  stages.define("WAY_BITS", kWayBits);
  stages.operands({"x"});
  Dim held = length.upper() > kRun ? 2 * product(shape) : 0;
  stages.scratch("keys", "real", held * static_cast<int64_t>(dtype_size(stages.real())));
  stages.scratch("places", "idx", held * 8);
  Dim rounds = 1;
  for (int64_t run = kRun; run < std::min(length.upper(), int64_t{1} << 40); run <<= kWayBits) {
    rounds = rounds + min(max(length - run, 0), 1);
  }
  int threads = stages.threads(kThreads);
  return std::move(stages).finish(kSort, threads, ceil_div(product(shape), threads), rounds);
}

std::vector<KernelSource> suppress(Stages stages, const ir::Node& node) {
  auto threads_for = [](int words) {
    return words * 32 * words;
  };  // WORDS for each box of a chunk.
  int words = 4;
  while (words > 1 && stages.threads(threads_for(words)) < threads_for(words)) words /= 2;
  stages.define("WORDS", words);
  const Shape& shape = stages.shape(0);
  const Dim& count = node.dims("count")[0];
  stages.define("LENGTH", shape[1]);
  stages.define("COUNT", count);
  stages.operands({"boxes", "lengths", "limit"});
  stages.scratch("kept", "real",
                 shape[0] * count * 4 * static_cast<int64_t>(dtype_size(stages.real())));
  return std::move(stages).finish(kSuppress, threads_for(words), shape[0]);
}

std::vector<KernelSource> resample(Stages stages, const ir::Node& node, const Shape& result) {
  stages.define("RESULTS", product(result));
  stages.define("LINES", result[1]);
  stages.define("COLUMNS", result[2]);
  stages.define("WIDTH", result[3]);
  stages.define("ROWS", stages.shape(0)[0]);
  stages.define("DOWN", stages.shape(1)[2]);
  stages.define("ACROSS", stages.shape(2)[2]);
  stages.define("SUMS", int64_t{node.reduction() == ir::Reduction::sum});
  stages.operands({"table", "down", "across", "down_weights", "across_weights"});
  int threads = stages.threads(kThreads);
  return std::move(stages).finish(kResample, threads, ceil_div(product(result), threads));
}

}  // namespace

bool is_staged(const ir::Node& anchor) {
  return anchor.op == Op::sort || anchor.op == Op::suppress || anchor.op == Op::resample;
}

std::vector<KernelSource> write_stages(const Region& region, const ir::Node& anchor,
                                       Dialect dialect) {
  Stages stages(region, anchor, dialect);
  if (anchor.op == Op::sort) return sort(std::move(stages), anchor);
  if (anchor.op == Op::suppress) return suppress(std::move(stages), anchor);
  return resample(std::move(stages), anchor, region.graph.shape(anchor.output()));
}

}  // namespace tempra::sdk

#include "builder/rig.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "base/dtype.h"
#include "base/error.h"
#include "base/random.h"
#include "builder/partition.h"
#include "runtime/request.h"

namespace tempra::builder {
namespace {

// A prime, so that the repeats of the data line up with no row of any tensor.
constexpr int64_t kRandomPeriod = 262139;
constexpr int64_t kSampleRuns = 48;
constexpr int64_t kSampleLength = 1024;

uint64_t bytes_of(const Region& region, ir::ValueId value) {
  return runtime::byte_size(region.graph.type(value), region.graph.symbols->typical());
}

/// Where any one of a repeated index's rows may win, indices must differ for outputs to agree.
bool overwrites_rows(const Region& region) {
  return std::any_of(region.graph.nodes.begin(), region.graph.nodes.end(),
                     [](const ir::Node& node) {
                       return node.op == ir::Op::scatter && node.reduction() == ir::Reduction::none;
                     });
}

double tolerance(DType dtype, bool tf32) {
  switch (dtype) {
    case DType::float64: return 1e-9;
    case DType::float32: return tf32 ? 5e-3 : 2e-4;
    case DType::float8_e4m3fn:  // Tensor cores add such products with fewer bits than float32 has.
    case DType::float16: return 1e-2;
    case DType::bfloat16: return 5e-2;
    default: return 0;
  }
}

/// A result near the top of float16's range may round to infinity in one tactic alone.
Tensor saturated(const Tensor& tensor) {
  if (tensor.dtype() != DType::float16) return tensor;
  Tensor result(DType::float32, tensor.shape());
  for (int64_t i = 0; i < tensor.size(); ++i) {
    result.data<float>()[i] =
        std::clamp(from_float16(tensor.data<uint16_t>()[i]), -65504.f, 65504.f);
  }
  return result;
}

/// Whether a region's bytes of this type may be quantized numbers.
bool is_code(DType dtype) {
  return dtype == DType::int8 || dtype == DType::uint8 || dtype == DType::float8_e4m3fn;
}

/// Codes spread as activations' are, since a GPU multiplies zeros faster.
void fill_codes(const Tensor& codes) {
  Tensor real(DType::float32, codes.shape());
  fill_random(real, static_cast<uint64_t>(codes.dtype()));
  for (int64_t i = 0; i < codes.size(); ++i) set_double(codes, i, 32 * real.data<float>()[i]);
}

/// The runs of elements that stand for one output.
struct Sampling {
  DType dtype;
  int64_t element;
  int64_t total;
  int64_t runs;
  int64_t length;

  Sampling(const Region& region, ir::ValueId output)
      : dtype(region.graph.dtype(output)),
        element(static_cast<int64_t>(dtype_size(dtype))),
        total(static_cast<int64_t>(bytes_of(region, output)) / element),
        runs(total <= kSampleRuns * kSampleLength ? 1 : kSampleRuns),
        length(runs == 1 ? total : kSampleLength) {}

  int64_t start(int64_t run) const {
    return run == 0 ? 0 : (total - length) * run / (runs - 1) * element;
  }
};

std::optional<std::string> difference(const Tensor& found, const Tensor& expected, double allowed) {
  if (is_float(found.dtype())) {
    double error = relative_error(saturated(found), saturated(expected));
    if (error <= allowed) return std::nullopt;
    return fmt::format("by a relative error of {:.1e}, where {:.0e} is allowed", error, allowed);
  }
  // Rounding can tip a comparison, or a tie, about as often as it is large.
  int64_t different = 0;
  size_t size = dtype_size(found.dtype());
  for (size_t offset = 0; offset < found.byte_size(); offset += size) {
    different +=
        std::memcmp(found.data<char>() + offset, expected.data<char>() + offset, size) != 0;
  }
  if (different <= std::llround(allowed * static_cast<double>(found.size()))) return std::nullopt;
  // It tips a code far more often, but by one step: the error is the root of the two's product.
  if (is_code(found.dtype()) && relative_error(found, expected) < std::sqrt(allowed) / 4)
    return std::nullopt;
  return fmt::format("in {} of {} elements", different, found.size());
}

}  // namespace

device::Allocation Bench::allocate(uint64_t size) const {
  return weights.device().allocator().allocate(size, weights.account(), "tuning buffers");
}

void Bench::stock(const std::vector<const Region*>& regions) {
  std::map<DType, uint64_t> most;
  for (const Region* region : regions) {
    std::map<DType, uint64_t> needed;
    for (size_t i = 0; i < region->graph.inputs.size(); ++i) {
      if (region->weights[i] >= 0) continue;
      ir::ValueId input = region->graph.inputs[i];
      DType dtype = region->graph.dtype(input);
      needed[dtype] += weights.device().aligned(std::max<uint64_t>(bytes_of(*region, input), 1));
      most[dtype] = std::max(most[dtype], needed[dtype]);
    }
  }
  for (auto [dtype, size] : most) {
    device::Allocation& pool = pools_[dtype];
    if (pool.size() >= size) continue;
    pool = {};
    pool = allocate(size);
    Tensor seed(dtype, {std::min(kRandomPeriod, static_cast<int64_t>(size / dtype_size(dtype)))});
    is_code(dtype) ? fill_codes(seed) : fill_random(seed, static_cast<uint64_t>(dtype));
    stream.upload(pool.at(), seed.data(), seed.byte_size());
    for (uint64_t filled = seed.byte_size(); filled < size; filled *= 2) {
      stream.copy(pool.at(filled), pool.at(), std::min(filled, size - filled));
    }
    stream.synchronize();
  }
}

bool can_be_timed(const Region& region) {
  const ir::Graph& graph = region.graph;
  ir::Ints typical = graph.symbols->typical();
  for (ir::ValueId input : graph.inputs) {
    for (int64_t size : evaluate(graph.shape(input), typical)) {
      if (size < 0) return false;
    }
  }
  return bytes_of(region, graph.outputs[0]) > 0 &&
         std::all_of(graph.nodes.begin(), graph.nodes.end(),
                     [&](const ir::Node& node) { return fits_sizes(graph, node, typical); });
}

Rig::Trial::Trial(Bench& bench, std::shared_ptr<const device::Kernel> kernel,
                  const ir::Ints& symbols)
    : stream_(bench.stream),
      kernel_(std::move(kernel)),
      prepared_(*kernel_, bench.stream, symbols),
      workspace_(bench.allocate(prepared_.workspace())) {}

void Rig::Trial::launch(bool follows) const {
  prepared_.launch(inputs_.data(), outputs_.data(), workspace_.at(),
                   follows ? kernel_.get() : nullptr, 1);
}

Rig::Rig(Bench& bench, const Region& region)
    : bench_(bench), region_(region), symbols_(region.graph.symbols->typical()) {
  for (ir::ValueId output : region.graph.outputs) {
    outputs_.push_back(bench.allocate(bytes_of(region, output)));
  }
  std::map<DType, uint64_t> used;
  for (size_t i = 0; i < region.graph.inputs.size(); ++i) {
    Operand& operand = operands_.emplace_back(Operand{region.weights[i]});
    if (operand.weight >= 0) continue;
    const ir::Type& type = region.graph.type(region.graph.inputs[i]);
    uint64_t size = bytes_of(region, region.graph.inputs[i]);
    operand.place = bench.random(type.dtype, used[type.dtype]);
    used[type.dtype] += bench.stream.device().aligned(std::max<uint64_t>(size, 1));
    if (is_integer(type.dtype) && overwrites_rows(region)) {
      Tensor indices(type.dtype, evaluate(type.shape, symbols_));
      for (int64_t k = 0; k < indices.size(); ++k) set_integer(indices, k, k);
      operand.place = own_inputs_.emplace_back(bench.allocate(size)).at();
      bench.stream.upload(operand.place, indices.data(), size);
      bench.stream.synchronize();
    }
  }
}

Rig::~Rig() {
  bench_.stream.drain();
  bench_.stream.take_fault();  // Random indices may be out of range.
}

std::unique_ptr<Rig::Trial> Rig::start(std::shared_ptr<const device::Kernel> kernel) {
  std::vector<tempra_buffer> outputs;
  for (const device::Allocation& output : outputs_) outputs.push_back(output.at());
  return start(std::move(kernel), symbols_, operands_, std::move(outputs));
}

std::unique_ptr<Rig::Trial> Rig::start(std::shared_ptr<const device::Kernel> kernel,
                                       const ir::Ints& symbols,
                                       const std::vector<Operand>& operands,
                                       std::vector<tempra_buffer> outputs) {
  std::unique_ptr<Trial> trial(new Trial(bench_, std::move(kernel), symbols));
  trial->outputs_ = std::move(outputs);
  std::vector<int> weights;
  for (const Operand& operand : operands) weights.push_back(operand.weight);
  for (size_t i = 0; i < operands.size(); ++i) {
    auto [weight, place] = operands[i];
    if (weight >= 0) {
      place =
          trial->weights_.emplace_back(bench_.weights.packed(weights, *trial->kernel_, i))->at();
      if (bench_.weights.form(weights, *trial->kernel_, i).owner == nullptr) {
        shared_weights_.insert(trial->weights_.back());
      }
    }
    trial->inputs_.push_back(place);
  }
  return trial;
}

Tensor Rig::sample(const Trial& trial) {
  return sample([&] { trial.launch(false); });
}

Tensor Rig::sample(const std::function<void()>& launch) {
  std::vector<std::pair<tempra_buffer, int64_t>> runs;
  int64_t total = 0;
  int64_t longest = 0;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    Sampling sampling(region_, region_.graph.outputs[i]);
    int64_t size = sampling.length * sampling.element;
    for (int64_t run = 0; run < sampling.runs; ++run) {
      runs.emplace_back(outputs_[i].at(sampling.start(run)), size);
    }
    total += sampling.runs * size;
    longest = std::max(longest, size);
  }
  std::string poison(longest, '\xff');
  Tensor result(DType::uint8, {total});
  device::Stream& stream = bench_.stream;
  try {
    for (auto [place, size] : runs) stream.upload(place, poison.data(), size);
    launch();
    char* to = result.data<char>();
    for (auto [place, size] : runs) stream.download(std::exchange(to, to + size), place, size);
    stream.synchronize();
  } catch (...) {
    stream.drain();
    throw;
  }
  return result;
}

Tensor Rig::sample_parts(RegionTable& regions) {
  std::vector<Operand> places = operands_;
  std::vector<device::Allocation> between;
  std::vector<std::unique_ptr<Trial>> trials;
  for (const Part& part : region_.parts) {
    const Region& inner = regions[part.region];
    ir::Ints symbols;
    for (int id : part.symbols) symbols.push_back(symbols_[id]);
    std::vector<Operand> operands;
    for (int place : part.inputs) operands.push_back(places[place]);
    uint64_t size = bytes_of(inner, inner.graph.outputs[0]);
    const device::Allocation& memory =
        part.output >= 0 ? outputs_[part.output] : between.emplace_back(bench_.allocate(size));
    places.push_back({-1, memory.at()});
    if (size == 0) continue;
    trials.push_back(
        start(inner.options[inner.winner].kernel, symbols, operands, {places.back().place}));
  }
  return sample([&] {
    for (const auto& trial : trials) trial->launch(false);
  });
}

std::optional<std::string> disagreement(const Region& region, bool tf32, const Tensor& found,
                                        const Tensor& expected) {
  double allowed = 0;
  for (const ir::Value& value : region.graph.values) {
    allowed = std::max(allowed, tolerance(value.type.dtype, tf32));
  }
  size_t offset = 0;
  for (ir::ValueId output : region.graph.outputs) {
    Sampling sampling(region, output);
    auto part = [&](const Tensor& bytes) {
      Tensor elements(sampling.dtype, {sampling.runs * sampling.length});
      std::copy_n(bytes.data<char>() + offset, elements.byte_size(), elements.data<char>());
      return elements;
    };
    if (auto why = difference(part(found), part(expected), allowed)) return why;
    offset += sampling.runs * sampling.length * sampling.element;
  }
  return std::nullopt;
}

}  // namespace tempra::builder

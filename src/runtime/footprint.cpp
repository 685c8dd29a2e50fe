#include "runtime/footprint.h"

#include <algorithm>
#include <map>

#include "runtime/pipeline.h"

namespace tempra::runtime {
namespace {

class Footprint {
 public:
  explicit Footprint(const Engine& engine) : engine_(engine), program_(engine.program()) {}

  std::optional<uint64_t> run() {
    const plan::Plan& plan = engine_.plan();
    for (const plan::Point& point : plan.points) add_ports(plan.blocks[point.block]);
    for (const Segment& segment : program_.segments) {
      bounded_ = bounded_ && segment.ranged;
      for (ValueId value : segment.results) hold(buffers_[program_.buffers[value]], value);
    }
    for (const plan::Block& block : plan.blocks) {
      for (const plan::Step& step : block.steps) {
        bounded_ = bounded_ && step.kind != plan::Step::Kind::loop;
        if (step.kind != plan::Step::Kind::call) continue;
        for (ValueId value : step.outputs) hold(buffers_[program_.buffers[value]], value);
      }
    }
    if (!bounded_) return std::nullopt;
    uint64_t total = 0;
    for (const auto& entry : buffers_) total += entry.second;
    const device::Device& device = engine_.device();
    if (device.shares_host_memory() || device.is_synchronous()) return total;
    for (const auto& entry : ports_) total += Pipeline::kCarriers * entry.second;
    return total;
  }

 private:
  void add_ports(const plan::Block& main) {
    int port = 0;
    for (ValueId value : main.inputs) hold(buffers_[program_.buffers[value]], value);
    for (const auto* values : {&main.inputs, &main.outputs}) {
      for (ValueId value : *values) hold(ports_[port++], value);
    }
  }

  /// Makes `most` enough for the value at any sizes.
  void hold(uint64_t& most, ValueId value) {
    constexpr double kBeyondAnyMemory = 1e15;
    const ir::Type& type = engine_.plan().values[value].type;
    auto bytes = static_cast<double>(dtype_size(type.dtype));
    std::set<int> ids;
    for (const Dim& dim : type.shape) {
      dim.collect_symbols(ids);
      bytes *= static_cast<double>(std::max<int64_t>(dim.upper(), 0));
    }
    auto has_range = [&](int id) {
      return engine_.model().graph.symbols->table[id].upper < Dim::kUnbounded;
    };
    bounded_ = bounded_ && std::ranges::all_of(ids, has_range) && bytes < kBeyondAnyMemory;
    if (bounded_) most = std::max(most, engine_.device().aligned(static_cast<uint64_t>(bytes)));
  }

  const Engine& engine_;
  const Program& program_;
  bool bounded_ = true;
  std::map<int, uint64_t> buffers_;
  std::map<int, uint64_t> ports_;
};

}  // namespace

std::optional<uint64_t> most_buffer_bytes(const Engine& engine) { return Footprint(engine).run(); }

}  // namespace tempra::runtime

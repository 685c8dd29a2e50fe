// Whatever the graph, and whatever the device refuses or favours, the engine must be right.
#include <algorithm>
#include <numeric>
#include <random>

#include "base/random.h"
#include "ir/binary.h"
#include "ir/builder.h"
#include "ir/text.h"
#include "plan/checksum.h"
#include "plugins/harness.h"

namespace tempra::test {
namespace {

using ir::Opcode;
using ir::ValueId;

/// Every value has the shape [n, 4, 4, 4], so that any node can read any other.
class RandomGraph {
 public:
  explicit RandomGraph(int seed) : random_(seed) {}

  ir::Graph make() && {
    n_ = pick(2) == 0 ? Dim(2) : b_.symbols().add({"n", 0, 2, 5});
    for (int i = 0; i < 2; ++i) values_.push_back(b_.input({DType::float32, {n_, 4, 4, 4}}));
    for (int count = 3 + pick(25); count > 0; --count) values_.push_back(node(operand()));
    b_.output(values_.back());
    for (int count = pick(3); count > 0; --count) {
      ValueId value = values_[pick(std::ssize(values_))];
      b_.output(pick(2) == 0 ? value : b_.reshape(value, {n_ * 4, 16}));
    }
    return std::move(b_).finish();
  }

 private:
  int pick(int64_t count) { return static_cast<int>(random_() % count); }

  ValueId operand() {
    return values_[values_.size() - 1 - (pick(3) > 0 ? 0 : pick(std::ssize(values_)))];
  }

  ValueId weight(const ir::Ints& shape) {
    Tensor tensor(DType::float32, shape);
    fill_random(tensor, random_());
    for (int64_t i = 0; i < tensor.size(); ++i) tensor.data<float>()[i] /= 2;
    return b_.constant(tensor);
  }

  ValueId node(ValueId x) {
    Shape shape = b_.shape(x);
    int axis = 1 + pick(3);
    ir::Sliding same{{1, 1}, {1, 1}, {1, 1}, {1, 1}};
    switch (pick(17)) {
      case 0: return b_.map(Opcode::tanh, {x});
      case 1: return b_.map(Opcode::mul, {x, b_.map(Opcode::sigmoid, {x})});
      case 2:
        return b_.map(Opcode::add, {x, weight(pick(2) == 0 ? ir::Ints{4, 1, 1} : ir::Ints{})});
      case 3:
      case 4: return b_.map(Opcode::add, {x, values_[pick(std::ssize(values_))]});
      case 5: return b_.transpose(x, pick(2) == 0 ? ir::Ints{0, 2, 3, 1} : ir::Ints{0, 3, 1, 2});
      case 6: return b_.reshape(b_.transpose(b_.reshape(x, {n_, 2, 8, 4}), {0, 2, 1, 3}), shape);
      case 7:
      case 8: return b_.conv(x, weight({4, 4, 3, 3}), same, 1);
      case 9: return b_.window_reduce(x, ir::Reduction::max, {3, 3}, same);
      case 10: return b_.matmul(x, pick(2) == 0 ? weight({4, 4}) : b_.softmax(operand()));
      case 11: return b_.concat({b_.narrow(x, axis, 1, 3), b_.narrow(operand(), axis, 0, 1)}, axis);
      case 12: return b_.map(Opcode::add, {operand(), b_.reduce(x, ir::Reduction::mean, {axis})});
      case 13: return b_.broadcast(b_.reduce(x, ir::Reduction::max, {2, 3}), shape);
      case 14: return b_.gather(x, b_.constant(integers({3, 0, 0, -2}, {4})), axis);
      case 15: return b_.prefix_scan(x, axis);
      default: return b_.attention(b_.map(Opcode::tanh, {x}), x, operand(), {}, {0.1});
    }
  }

  std::mt19937 random_;
  ir::Builder b_;
  Dim n_;
  std::vector<ValueId> values_;
};

/// Times, and refusals, that depend on nothing but the region.
std::vector<fake::Tactic> capricious(const ir::Graph& region) {
  uint64_t hash = plan::checksum(ir::to_binary(region));
  auto nodes = std::count_if(region.nodes.begin(), region.nodes.end(),
                             [](const ir::Node& node) { return node.op != ir::Op::constant; });
  bool refusable = nodes > 1 || ir::is_composite(region.nodes.back().op);
  if (refusable && hash % 7 == 0) return {};
  if (refusable && hash % 7 == 1) return {{.name = "broken", .flaw = fake::Tactic::no_compile}};
  if (hash % 7 == 2) return {{"slow", 500, fake::kFallback}};
  return {{.name = "fast",
           .time_us = static_cast<double>(300 + hash / 7 % 600),
           .flags = hash % 5 == 0 ? 0u : fake::kCapturable,
           .workspace = hash % 1000,
           .packs = hash % 2 == 0}};
}

class RandomGraphs : public Harness {
 protected:
  void run_all(const char* device, int first_seed) {
    options.device = device;
    for (int seed = first_seed; seed < first_seed + 120 && !HasFailure(); ++seed) {
      ir::Graph graph = RandomGraph(seed).make();
      if (seed % 5 < 2 && !graph.symbols->table.empty()) {
        graph.symbols->profiles = {
            {{"n", 2, 2, 3}}, {{"n", 0, 0, 0}}, {{"n", 1, 1, 1}}, {{"n", 4, 5, 5}}};
      }
      SCOPED_TRACE(fmt::format("seed {}\n{}", seed, ir::to_text(graph)));
      testing::internal::CaptureStderr();
      plan::EngineFile file;
      EXPECT_NO_THROW(file = build(graph).file);
      ASSERT_EQ(testing::internal::GetCapturedStderr(), "");
      ASSERT_NE(file.model, nullptr);
      plan::save(file, folder / "m.tempra");
      expect_runs_right(start(plan::load(folder / "m.tempra")), {seed % 6});
    }
  }
};

TEST_F(RandomGraphs, OnACapriciousDevice) {
  fake.offer = capricious;
  run_all("fake:0", 0);
}

TEST_F(RandomGraphs, OnACapriciousDeviceThatJoins) {
  fake.offer = capricious;
  run_all("fake:1", 1000);
}

TEST_F(RandomGraphs, OnTheCpu) { run_all("cpu", 2000); }

}  // namespace
}  // namespace tempra::test

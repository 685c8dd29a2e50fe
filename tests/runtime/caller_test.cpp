// What a caller may supply: a stream that it captures, a graph mode, the arena and the allocator.
#include "device/transfer.h"
#include "plugins/harness.h"

namespace tempra::test {
namespace {

using runtime::Context;

constexpr const char* kAnySize = R"(symbol s0 0 4 2147483647 graph(%x: float32[s0,16]) {
  %w = constant() value=float32[16,16]{...}
  %a = matmul(%x, %w)  %b = matmul(%a, %w)  %y = matmul(%b, %w)  return %y })";

class Caller : public Harness {
 protected:
  std::pair<TensorMap, TensorMap> bind(const Built& built, int64_t rows) {
    return {{{"in0", on_device(inputs_for(built, {rows})["in0"])}},
            {{"out0", on_device(Tensor(DType::float32, {rows, 16}))}}};
  }
  static uint64_t in_use(const Built& built) {
    return built.engine->account()->statistics().in_use;
  }
};

TEST_F(Caller, ACapturedRunOutlivesGrowthTrimAndOtherSizes) {
  Built built = build(kAnySize);
  fake::NativeStream native;
  Context context(built.engine, {&native});
  auto [inputs, outputs] = bind(built, 3);
  native.capturing = true;
  reset_counts();
  context.wait(context.enqueue(inputs, outputs));
  native.capturing = false;
  EXPECT_EQ(native.captured.size(), 3u);
  EXPECT_EQ(fake.counts.waits + fake.counts.captures, 0);

  for (int64_t rows = 4; rows < 1100; ++rows) context.run(inputs_for(built, {rows}));
  context.trim();
  find("fake:0").allocator().trim_all();
  for (uint64_t seed = 1; seed < 3; ++seed) {
    device::transfer(inputs["in0"], inputs_for(built, {3}, seed)["in0"]);
    for (const auto& work : native.captured) work();
    expect_right(built, inputs, outputs);
  }
}

TEST_F(Caller, WhatCannotBeCapturedIsRefusedBeforeAnythingIs) {
  Built built = build(kAnySize);
  fake::NativeStream native{true};
  auto [inputs, outputs] = bind(built, 3);
  auto refusal = [&](const Built& engine, const auto& use) {
    Context context(engine.engine, {&native});
    return error_of(ErrorCode::invalid_argument, [&] { use(context); });
  };
  EXPECT_THAT(refusal(built, [&, &in = inputs](Context& it) { it.run(in); }),
              HasSubstr("use enqueue"));
  EXPECT_THAT(
      refusal(built, [&, &out = outputs](Context& it) { it.enqueue(inputs_for(built, {3}), out); }),
      HasSubstr("must be on fake:0"));
  fake.offer = [](const ir::Graph&) { return std::vector<fake::Tactic>{{"shy", 1, 0}}; };
  EXPECT_THAT(refusal(build(kAnySize),
                      [&in = inputs, &out = outputs](Context& it) { it.enqueue(in, out); }),
              HasSubstr("'shy' cannot be captured"));
  EXPECT_TRUE(native.captured.empty());
}

TEST_F(Caller, AContextHasItsOwnGraphMode) {
  Built built = build(kAnySize);
  config::set("graph_mode", "off");
  for (const char* mode : {"", "off", "segments", "Whole", "auto"}) {
    Context context(built.engine, {.graph_mode = mode});
    reset_counts();
    for (int i = 0; i < 3; ++i)
      expect_right(built, inputs_for(built), context.run(inputs_for(built)));
    EXPECT_EQ(fake.counts.replays, *mode == '\0' || *mode == 'o' ? 0 : 2) << mode;
  }
  EXPECT_THAT(
      error_of(ErrorCode::invalid_argument, [&] { Context(built.engine, {.graph_mode = "all"}); }),
      HasSubstr("segments"));
}

TEST_F(Caller, EnginesThatTakeTurnsShareAnArena) {
  for (const char* id : {"fake:0", "fake:2", "cpu"}) {
    options.device = id;
    Built first = build(kAnySize);
    Built second = build(kAnySize);
    Tensor arena = find(id).make_tensor(DType::uint8, {500'000});
    std::array contexts = {
        std::make_unique<Context>(first.engine, ContextOptions{.arena = arena}),
        std::make_unique<Context>(second.engine, ContextOptions{.arena = arena})};
    for (int turn = 0; turn < 6; ++turn) {
      TensorMap inputs = inputs_for(first, {100}, turn);
      expect_right(first, inputs, contexts[turn % 2]->run(inputs));
    }
    EXPECT_LE(in_use(first), first.engine->weight_bytes() + 2 * 6400);
    EXPECT_THAT(
        error_of(ErrorCode::out_of_memory, [&] { contexts[0]->run(inputs_for(first, {9000})); }),
        HasSubstr("has 500000"));
  }
  options.device = "fake:0";
  error_of(ErrorCode::invalid_argument,
           [&] { Context(build(kAnySize).engine, {.arena = Tensor(DType::uint8, {9})}); });
}

TEST_F(Caller, ItsAllocatorServesTheContextAndTheOutputs) {
  Built built = build(kAnySize);
  auto theirs = std::make_shared<device::Account>();
  bool stingy = false;
  auto allocator = [&](uint64_t bytes) {
    return find("fake:0").make_tensor(DType::uint8,
                                      {static_cast<int64_t>(stingy ? bytes / 2 : bytes)}, theirs);
  };
  auto context = std::make_unique<Context>(built.engine, ContextOptions{.allocator = allocator});
  TensorMap inputs = bind(built, 50).first;
  TensorMap outputs = context->run(inputs);
  EXPECT_EQ(in_use(built), built.engine->weight_bytes());
  stingy = true;
  error_of(ErrorCode::out_of_memory, [&] { context->run(inputs); });
  context.reset();
  expect_right(built, inputs, outputs);
  EXPECT_GT(theirs->statistics().in_use, 0u);
  outputs.clear();
  EXPECT_EQ(theirs->statistics().in_use, 0u);
}

}  // namespace
}  // namespace tempra::test

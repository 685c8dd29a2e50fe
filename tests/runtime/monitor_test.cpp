// The settings that change how layers are launched and watched.
#include <cmath>
#include <cstring>
#include <thread>

#include "base/dtype.h"
#include "base/threads.h"
#include "device/pinned.h"
#include "plugins/harness.h"

namespace tempra::test {
namespace {

using runtime::Context;

constexpr const char* kThreeLayers = R"(graph(%x: float32[4,4]) {
  %a = matmul(%x, %x)  %b = matmul(%a, %a)  %y = matmul(%b, %b)  return %y })";

class Watched : public Harness {
 protected:
  /// With one tactic, nothing checks it in the build.
  Built build_with(fake::Tactic tactic, const char* text = kThreeLayers) {
    fake.offer = [=](const ir::Graph&) { return std::vector{tactic}; };
    return build(text);
  }

  static std::string failure(ErrorCode code, const Built& built) {
    return error_of(code, [&] { Context(built.engine).run(inputs_for(built)); });
  }
};

TEST_F(Watched, ARunCanWaitAfterEachLayer) {
  Built built = build(kThreeLayers);
  Context context(built.engine);
  int most_ahead = 0;
  int done = 0;
  fake.on_launch = [&] { most_ahead = std::max(most_ahead, fake.counts.launches - done++); };
  auto lead = [&] {
    reset_counts();
    done = most_ahead = 0;
    expect_right(built, inputs_for(built), context.run(inputs_for(built)));
    return most_ahead;
  };
  EXPECT_EQ(lead(), 3);
  effect_of("asynchronous", "off");
  EXPECT_EQ(lead(), 1);
  EXPECT_EQ(done, 3);
}

TEST_F(Watched, DebugNamesTheFirstLayerWithNanOrAnError) {
  Built built = build(R"(graph(%x: float32[4,4]) {
    %a = matmul(%x, %x)  %b = sqrt(%a)  %y = softmax(%b)  return %y })");
  EXPECT_TRUE(std::isnan(get_double(Context(built.engine).run(inputs_for(built)).at("out0"), 0)));
  effect_of("debug", "TRUE");
  EXPECT_THAT(
      failure(ErrorCode::invalid_argument, built),
      AllOf(HasSubstr("layer 'matmul'"), HasSubstr("is NaN"), testing::Not(HasSubstr("given"))));
  fake.on_launch = [thrown = false]() mutable {
    if (!std::exchange(thrown, true)) fail(ErrorCode::device, "it broke");
  };
  EXPECT_THAT(failure(ErrorCode::device, built),
              AllOf(HasSubstr("layer 'matmul'"), HasSubstr("it broke")));
}

TEST_F(Watched, AKernelThatChangesItsInputIsCaught) {
  Built flawed = build_with({.name = "only", .flaw = fake::Tactic::changes_input});
  Context(flawed.engine).run(inputs_for(flawed));
  effect_of("check_inputs", "on");
  EXPECT_THAT(failure(ErrorCode::internal, flawed),
              AllOf(HasSubstr("'only'"), HasSubstr("changed its input 0")));
  expect_runs_right(build_with({.name = "only", .in_place = true}));
}

TEST_F(Watched, AKernelThatLeavesItsOutputUnwrittenIsCaught) {
  Built flawed = build_with({.name = "only", .flaw = fake::Tactic::writes_nothing});
  Context(flawed.engine).run(inputs_for(flawed));
  effect_of("check_outputs", "on");
  EXPECT_THAT(failure(ErrorCode::internal, flawed),
              HasSubstr("left element 0 of its output 0 unwritten"));
  // The patterns themselves are fair results.
  expect_runs_right(build_with({.name = "only"}, R"(graph(%x: uint8[2]) {
    %zero = constant() value=uint8[]{0}  %p = constant() value=uint8[2]{165,90}
    %none = mul(%x, %zero)  %y = add(%none, %p)  return %y })"));
}

TEST_F(Watched, ProfilingMarksARangeForEachLayer) {
  Built built = build(kThreeLayers);
  std::string ranges;
  fake.on_range = [&](const char* name) { ranges += name != nullptr ? name : ";"; };
  expect_runs_right(built);
  EXPECT_EQ(ranges, "");
  config::set("profile", "on");
  config::set("log_level", "error");
  config::set("trace_file", (folder / "trace.json").string());
  Context(built.engine).run(inputs_for(built));
  EXPECT_EQ(ranges, "matmul;matmul;matmul;");
}

TEST_F(Watched, LibraryCallsCanTakeTurns) {
  config::set("graph_mode", "off");
  Built built = build_with({.name = "only", .source = "fakelib"});
  std::atomic<int> inside = 0;
  std::atomic<bool> met = false;
  int patience = 0;
  fake.on_call = [&](std::string_view function) {
    if (function != "launch") return false;
    ++inside;
    for (int i = 0; i < patience && !met; ++i) {
      if (inside > 1) met = true;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    --inside;
    return false;
  };
  auto two_meet = [&](int milliseconds) {
    met = false;
    patience = milliseconds;
    run_in_parallel(2, 2, [&](size_t) { Context(built.engine).run(inputs_for(built)); });
    return met.load();
  };
  EXPECT_TRUE(two_meet(20'000));
  effect_of("serialize_blas", "on");
  EXPECT_FALSE(two_meet(20));
}

TEST_F(Watched, PinnedArraysCanBeUsedInPlace) {
  Built built = build(kThreeLayers);
  device::PinnedMemory memory(find("fake:0"), 128, std::make_shared<device::Account>());
  TensorMap inputs = {{"in0", Tensor::view(memory.data(), DType::float32, {4, 4})}};
  TensorMap outputs = {{"out0", Tensor::view(memory.data() + 64, DType::float32, {4, 4})}};
  auto copies = [&](uint64_t seed) {
    std::memcpy(memory.data(), inputs_for(built, {}, seed).at("in0").data(), 64);
    reset_counts();
    Context context(built.engine);
    context.wait(context.enqueue(inputs, outputs));
    expect_right(built, inputs, outputs);
    return fake.counts.pinned_copies.load();
  };
  EXPECT_EQ(copies(1), 2);
  effect_of("cuda_mapped_io", "on");
  EXPECT_EQ(copies(2), 0);
  expect_runs_right(built);
}

TEST_F(Watched, TensorCoresCanBeBanned) {
  fake.offer = [](const ir::Graph&) {
    return std::vector<fake::Tactic>{{"cores", 1, TEMPRA_TACTIC_TENSOR_CORES}, {"plain", 9}};
  };
  EXPECT_EQ(build(kThreeLayers).tactics()[0], "cores");
  effect_of("tensor_cores", "off");
  EXPECT_THAT(build(kThreeLayers).tactics(), testing::Each("plain"));
}

}  // namespace
}  // namespace tempra::test

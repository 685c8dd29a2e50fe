// What a device does not claim runs on the CPU.
#include <algorithm>

#include "plugins/harness.h"

namespace tempra::test {
namespace {

class HostLayers : public Harness {
 protected:
  HostLayers() { config::set("log_level", "error"); }

  void claim_all_but(std::set<std::string_view> names) {
    fake.offer = [=](const ir::Graph& region) {
      bool takes = std::ranges::none_of(
          region.nodes, [&](const ir::Node& node) { return names.contains(node.name()); });
      return std::vector<fake::Tactic>(takes, {.name = "own", .packs = true});
    };
  }

  static std::vector<bool> on_host(const Built& built) {
    std::vector<bool> all;
    for (const plan::Step* layer : built.plan().layers(0))
      all.push_back(built.plan().kernels[layer->kernel].on_host);
    return all;
  }
};

constexpr const char* kGraph = R"(symbol s0 0 4 9 graph(%x: float32[s0,16]) {
  %w = constant() value=float32[16,16]{...}
  %a = tanh(%x)  %b = matmul(%a, %w)  %c = erf(%b)  %y = softmax(%c)  return %y })";

TEST_F(HostLayers, ALayerGoesWholeOrIsCutAroundWhatIsClaimed) {
  for (const char* id : {"fake:0", "fake:2"}) {
    options.device = id;
    claim_all_but({"matmul", "erf"});
    Built whole = build(kGraph);
    EXPECT_THAT(on_host(whole), ElementsAre(false, true, false));
    claim_all_but({"matmul"});
    Built cut = build(kGraph);
    EXPECT_THAT(cut.layers(), ElementsAre("tanh", "matmul", "erf softmax"));
    for (int64_t rows : {4, 0, 9}) {
      expect_runs_right(whole, {rows});
      expect_runs_right(cut, {rows});
    }
  }
}

TEST_F(HostLayers, TheyAreSavedAndShownWithTheirCopies) {
  claim_all_but({"matmul"});
  plan::save(build(kGraph).file, folder / "m.tempra");
  Built loaded = start(plan::load(folder / "m.tempra"));
  EXPECT_EQ(find("fake:0").allocator().statistics().in_use, 0u)
      << "a weight of the host's went to the device";
  expect_runs_right(loaded);
  EXPECT_THAT(
      plan::inspect(*loaded.file.model, loaded.file.plans, {"fake", 0}),
      HasSubstr(
          R"("copies":[{"from":"fake:0","to":"cpu","bytes":256},{"from":"cpu","to":"fake:0","bytes":256}])"));
  EXPECT_THAT(error_of(ErrorCode::invalid_argument,
                       [&] { runtime::Context(loaded.engine, {.graph_mode = "whole"}); }),
              HasSubstr("'matmul'"));
}

TEST_F(HostLayers, ABadIndexIsAnErrorThereToo) {
  claim_all_but({"gather"});
  Built built =
      build(R"(graph(%x: float32[3,2], %i: int64[1]) { %y = gather(%x, %i) axis=0  return %y })");
  TensorMap inputs = inputs_for(built);
  inputs["in1"] = integers({3}, {1});
  EXPECT_THAT(
      error_of(ErrorCode::invalid_argument, [&] { runtime::Context(built.engine).run(inputs); }),
      HasSubstr("out of range"));
}

}  // namespace
}  // namespace tempra::test

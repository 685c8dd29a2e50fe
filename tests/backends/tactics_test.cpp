// Runs every tactic of every back end on every case, against the reference evaluator.
//
// Tests are named <kind>.<case>, as in --gtest_filter='cuda.conv_*'. BACKENDS_TACTIC=text keeps the
// tactics with that text in their names or as their source, and BACKENDS_VERBOSE=1 prints each
// before it runs. BACKENDS_RUNS=N makes N more runs of each own tactic, which must all give the
// same bits. OpenCL takes a sample of the cases, and all of them under FULL_TESTS=1.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <set>
#include <thread>

#include "backends/cases.h"
#include "backends/device.h"
#include "backends/trial.h"
#include "ir/binary.h"
#include "ir/text.h"

namespace tempra::test {
namespace {

constexpr uint32_t kTag = 77;

struct Tactic {
  std::string name;
  std::string source;
  uint32_t flags = 0;
  std::string code;
  int status = 0;  ///< Of compiling it.
  std::string message;
};

void require(bool holds, std::string_view complaint) {
  if (!holds) fail(ErrorCode::internal, "{}", complaint);
}

class TacticsTest : public testing::Test {
 public:
  TacticsTest(const tempra_plugin* api, const Case& test) : api_(api), test_(test) {}

  void TestBody() override {
    device_ = &open_device(api_);
    graph_ = ir::parse_text(test_.text);
    binary_ = ir::to_binary(graph_);
    region_ = {sizeof region_,
               {binary_.data(), binary_.size()},
               test_.tf32 ? uint32_t{TEMPRA_REGION_TF32} : 0,
               kThreads};
    std::vector<Tactic> tactics = list();
    const char* only = std::getenv("BACKENDS_TACTIC");
    if (only != nullptr) {
      std::erase_if(tactics, [&](auto& t) {
        return t.source != only && t.name.find(only) == std::string::npos;
      });
    }
    compile(tactics);

    std::vector<Trial> trials;
    int ran = 0;
    std::string refusals;
    for (const Tactic& tactic : tactics) {
      if (tactic.status == static_cast<int>(ErrorCode::unsupported)) {
        refusals += fmt::format("\n  {}: {}", tactic.name, tactic.message);
      } else if (tactic.status != 0) {
        ADD_FAILURE() << "tactic " << tactic.name << " did not compile: " << tactic.message;
      } else {
        if (ran++ == 0) trials = make_trials();
        try_tactic(tactic, trials);
      }
    }
    if (ran == 0 && (test_.optional || only != nullptr)) GTEST_SKIP() << "not claimed" << refusals;
    EXPECT_GT(ran, 0) << "no tactic took the region" << refusals;
    if (HasFailure()) std::printf("%s", ir::to_text(graph_).c_str());
  }

 private:
  std::vector<Tactic> list() const {
    std::vector<Tactic> tactics;
    auto emit = [](void* user, const tempra_tactic* tactic) {
      static_cast<std::vector<Tactic>*>(user)->push_back(
          {tactic->name, tactic->source, tactic->flags});
    };
    device_->check(api_->list_tactics(device_->device, &region_, emit, &tactics));
    std::set<std::string> names;
    for (const Tactic& tactic : tactics) {
      EXPECT_TRUE(names.insert(tactic.name).second) << tactic.name << " is listed twice";
    }
    return tactics;
  }

  void compile(std::vector<Tactic>& tactics) const {
    auto emit = [](void* user, tempra_bytes code) {
      static_cast<std::string*>(user)->assign(static_cast<const char*>(code.data), code.size);
    };
    std::atomic<size_t> next = 0;
    auto work = [&] {
      for (size_t i = next++; i < tactics.size(); i = next++) {
        Tactic& t = tactics[i];
        t.status = api_->compile(device_->device, &region_, t.name.c_str(), emit, &t.code);
        if (t.status != 0) t.message = api_->last_error();
      }
    };
    size_t cores = std::max(1U, std::thread::hardware_concurrency());
    std::vector<std::jthread> threads;
    while (threads.size() < std::min(tactics.size(), cores)) threads.emplace_back(work);
  }

  std::vector<Trial> make_trials() const {
    std::vector<Trial> trials;
    for (const ir::Ints& sizes : test_.sizes) trials.emplace_back(test_, graph_, sizes);
    if (trials.empty()) trials.emplace_back(test_, graph_, graph_.symbols->typical());
    return trials;
  }

  void try_tactic(const Tactic& tactic, const std::vector<Trial>& trials) const {
    if (std::getenv("BACKENDS_VERBOSE") != nullptr) {
      std::fprintf(stderr, "  %s\n", tactic.name.c_str());
    }
    std::string sizes;
    try {
      tempra_kernel* kernel = nullptr;
      device_->check(api_->load(device_->device, &region_, tactic.name.c_str(),
                                {tactic.code.data(), tactic.code.size()}, &kernel));
      Owned<tempra_kernel> owner(kernel, api_->unload);
      Stream stream(*device_);
      for (const Trial& trial : trials) {
        if (!trial.symbols.empty()) sizes = " with symbols " + join(trial.symbols, ", ");
        run(tactic, kernel, stream, trial);
      }
    } catch (const Error& error) {
      ADD_FAILURE() << "tactic " << tactic.name << sizes << ": " << error.what();
    }
  }

  /// An input's bytes as the kernel wants them.
  std::string pack(const tempra_kernel* kernel, uint32_t index,
                   const std::vector<Tensor>& inputs) const {
    const Tensor& input = inputs[index];
    tempra_packing packing{};
    auto keep = [](void* to, const tempra_packing* given) {
      *static_cast<tempra_packing*>(to) = *given;
    };
    if (is_weight(index)) device_->check(api_->packing(kernel, index, keep, &packing));
    uint64_t size = packing.size;
    if (size == 0) return {input.data<char>(), input.byte_size()};
    const std::string guard(256, '\xff');
    Tensor packed(DType::uint8, {static_cast<int64_t>(size + guard.size())});
    char* bytes = packed.data<char>();
    std::fill_n(bytes, packed.size(), guard[0]);
    std::vector<const void*> from(inputs.size());  // Only those that it owns up to reading.
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (i == index || (i < 64 && (packing.reads >> i & 1) != 0)) from[i] = inputs[i].data();
    }
    device_->check(api_->pack(kernel, index, from.data(), bytes));
    require(std::string_view(bytes + size, guard.size()) == guard, "pack wrote past its size");
    return {bytes, size};
  }

  bool is_weight(size_t index) const { return graph_.input_names[index] == "constant"; }

  /// Launches twice, the second time from a captured graph where that can be had.
  void run(const Tactic& tactic, const tempra_kernel* kernel, const Stream& stream,
           const Trial& trial) const {
    tempra_prepared* prepared = nullptr;
    uint64_t workspace_size = 0;
    device_->check(
        api_->prepare(kernel, stream.get(), trial.symbols.data(), &prepared, &workspace_size));
    Owned<tempra_prepared> owner(prepared, api_->unprepare);

    std::vector<std::string> contents;
    std::deque<GuardedBuffer> inputs;
    std::vector<tempra_buffer> bound;
    for (uint32_t i = 0; i < trial.inputs.size(); ++i) {
      contents.push_back(pack(kernel, i, trial.inputs));
      bound.push_back(inputs.emplace_back(stream, contents.back(), !is_weight(i)).get());
    }
    std::deque<GuardedBuffer> outputs;
    std::vector<tempra_buffer> results;
    for (const Tensor& expected : trial.expected) {
      results.push_back(
          outputs.emplace_back(stream, std::string(expected.byte_size(), '\xff')).get());
    }
    GuardedBuffer workspace(stream, std::string(workspace_size, '\xff'));
    tempra_launch launch{sizeof launch,   bound.data(), results.data(),
                         workspace.get(), nullptr,      kTag};

    auto collect = [&] {
      stream.wait();
      uint32_t fault = api_->take_fault(stream.get());
      require(fault == (test_.faults ? kTag : 0), fmt::format("take_fault gave {}", fault));
      require(api_->take_fault(stream.get()) == 0, "take_fault did not clear the record");
      workspace.read("its workspace");
      std::vector<std::string> all;
      for (const GuardedBuffer& output : outputs) all.push_back(output.read("an output"));
      return all;
    };
    device_->check(api_->launch(prepared, &launch));
    auto first = collect();
    if (!test_.faults) trial.judge(first);

    for (const GuardedBuffer& output : outputs) output.fill('\x7b');
    workspace.fill('\x7b');
    Owned<tempra_graph> captured = launch_again(tactic, stream, prepared, launch);
    auto second = collect();
    if (!test_.faults && second != first) {
      trial.judge(second);
      require((tactic.flags & TEMPRA_TACTIC_DETERMINISTIC) == 0, "a second run gave other bits");
    }
    const char* runs = tactic.source == "own" ? std::getenv("BACKENDS_RUNS") : nullptr;
    for (int left = runs != nullptr ? std::atoi(runs) : 0; left > 0; --left) {
      device_->check(api_->launch(prepared, &launch));
      require(collect() == second, "a later run gave other bits");
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      require(inputs[i].read("an input") == contents[i], "it changed an input");
    }

    bool in_place = false;
    for (uint32_t i = 0; i < outputs.size() && !test_.faults; ++i) {
      int input = api_->overwritable(kernel, i);
      if (input < 0) continue;
      require(contents.at(input).size() == second[i].size(), "it may overwrite another size");
      stream.write(bound[input] = results[i], contents[input]);
      in_place = true;
    }
    if (!in_place) return;
    device_->check(api_->launch(prepared, &launch));
    require(collect() == second, "a run in place gave other bits");
  }

  Owned<tempra_graph> launch_again(const Tactic& tactic, const Stream& stream,
                                   tempra_prepared* prepared, const tempra_launch& launch) const {
    Owned<tempra_graph> captured(nullptr, api_->destroy_graph);
    if (api_->begin_capture == nullptr || (tactic.flags & TEMPRA_TACTIC_CAPTURABLE) == 0) {
      device_->check(api_->launch(prepared, &launch));
      return captured;
    }
    device_->check(api_->begin_capture(stream.get(), 1));
    std::string complaint = api_->launch(prepared, &launch) != 0 ? api_->last_error() : "";
    tempra_graph* graph = nullptr;
    int status = api_->end_capture(stream.get(), &graph);
    captured.reset(graph);
    require(complaint.empty(), "under capture: " + complaint);
    device_->check(status);
    device_->check(api_->launch_graph(graph, stream.get()));
    return captured;
  }

  const tempra_plugin* api_;
  const Case& test_;
  const OpenDevice* device_ = nullptr;
  ir::Graph graph_;
  std::string binary_;
  tempra_region region_{};
};

/// Stands for all of a back end's tests where they cannot run.
class Unavailable : public testing::Test {
 public:
  explicit Unavailable(Plugin plugin) : plugin_(std::move(plugin)) {}
  void TestBody() override {
    ASSERT_EQ(plugin_.broken, "");
    GTEST_SKIP() << plugin_.absent;
  }

 private:
  Plugin plugin_;
};

void register_tests() {
  static const Cases cases = all_cases();
  for (const char* kind : {"cpu", "opencl", "cuda"}) {
    auto enlist = [&](const std::string& name, auto make) {
      testing::RegisterTest(kind, name.c_str(), nullptr, nullptr, __FILE__, __LINE__,
                            [=]() -> testing::Test* { return make(); });
    };
    Plugin plugin = find_plugin(kind);
    if (plugin.api == nullptr) {
      enlist("all", [=] { return new Unavailable(plugin); });
      continue;
    }
    // PoCL takes most of a second over each kernel. A prime stride still meets every dtype.
    size_t stride =
        std::string_view(kind) == "opencl" && std::getenv("FULL_TESTS") == nullptr ? 7 : 1;
    for (size_t i = 0; i < cases.size(); i += stride) {
      const Case& test = cases[i];
      if (test.name.ends_with("_as_tf32") && std::string_view(kind) != "cuda") continue;
      enlist(test.name, [api = plugin.api, &test] { return new TacticsTest(api, test); });
    }
  }
}

TEST(Cases, AreValidRegionsWithDistinctNames) {
  std::set<std::string> names;
  for (const Case& test : all_cases()) {
    EXPECT_TRUE(names.insert(test.name).second) << test.name;
    try {
      EXPECT_TRUE(test.optional || ir::parse_text(test.text).outputs.size() == 1) << test.name;
    } catch (const Error& error) {
      ADD_FAILURE() << test.name << ": " << error.what();
    }
  }
}

}  // namespace
}  // namespace tempra::test

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  tempra::test::register_tests();  // Not before main: the tables use other files' constants.
  return RUN_ALL_TESTS();
}

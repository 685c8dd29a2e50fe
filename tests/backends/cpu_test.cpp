// What only the CPU back end promises: its threads, its accuracy and its settings.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <numbers>
#include <thread>

#include "backends/device.h"
#include "base/error.h"
#include "base/random.h"
#include "ir/binary.h"
#include "ir/text.h"

namespace tempra::test {
namespace {

using Floats = std::vector<float>;

const OpenDevice& cpu() {
  static const OpenDevice& device = open_device(find_plugin("cpu").api);
  return device;
}

/// A region of fixed size, which `run` takes to have one float32 input, not a weight.
class Region {
 public:
  explicit Region(const std::string& text)
      : graph_(ir::parse_text(text)), binary_(ir::to_binary(graph_)) {}

  /// Each tactic's name and source.
  std::vector<std::pair<std::string, std::string>> tactics() const {
    using List = decltype(tactics());
    List list;
    tempra_region region = describe();
    auto emit = [](void* user, const tempra_tactic* tactic) {
      static_cast<List*>(user)->emplace_back(tactic->name, tactic->source);
    };
    cpu().check(cpu().api->list_tactics(cpu().device, &region, emit, &list));
    return list;
  }

  bool compiles(const char* tactic) const {
    tempra_region region = describe();
    return cpu().api->compile(
               cpu().device, &region, tactic, [](void*, tempra_bytes) {}, nullptr) == 0;
  }

  /// Runs the first tactic on a new stream, and checks that each run gives the same bits.
  Floats run(Floats input, int threads, int runs = 1) const {
    const tempra_plugin& api = *cpu().api;
    tempra_region region = describe();
    tempra_kernel* kernel = nullptr;
    cpu().check(api.load(cpu().device, &region, tactics().at(0).first.c_str(), {}, &kernel));
    Owned<tempra_kernel> kernel_owner(kernel, api.unload);
    tempra_stream* stream = nullptr;
    cpu().check(api.create_stream(cpu().device, nullptr, threads, &stream));
    Owned<tempra_stream> stream_owner(stream, api.destroy_stream);
    tempra_prepared* prepared = nullptr;
    uint64_t size = 0;
    cpu().check(api.prepare(kernel, stream, nullptr, &prepared, &size));
    Owned<tempra_prepared> prepared_owner(prepared, api.unprepare);
    Tensor workspace(DType::uint8, {static_cast<int64_t>(size)});

    Floats first;
    for (int i = 0; i < runs; ++i) {
      Floats output(graph_.type(graph_.outputs[0]).size().value(), NAN);
      tempra_buffer in{input.data(), 0};
      tempra_buffer out{output.data(), 0};
      tempra_launch launch{sizeof launch, &in, &out, {workspace.data(), 0}, nullptr, 1};
      cpu().check(api.launch(prepared, &launch));
      if (i == 0) first = output;
      if (output != first) fail(ErrorCode::internal, "run {} differs from the first", i);
    }
    return first;
  }

 private:
  tempra_region describe() const {
    return {sizeof(tempra_region), {binary_.data(), binary_.size()}, 0, kThreads};
  }

  ir::Graph graph_;
  std::string binary_;
};

Floats random_floats(int64_t count) {
  Floats values(count);
  fill_random(Tensor::view(values.data(), DType::float32, {count}), 1);
  return values;
}

int count_threads() {
  std::filesystem::directory_iterator tasks("/proc/self/task");
  return static_cast<int>(std::distance(tasks, {}));
}

/// Runs `body` in a child process, and gives its exit status.
template <typename Body>
int in_child(Body body) {
  pid_t child = fork();
  if (child == 0) _exit(body());
  int status = -1;
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

class CpuBackend : public testing::Test {
 protected:
  void SetUp() override {
    Plugin plugin = find_plugin("cpu");
    if (plugin.api == nullptr) GTEST_SKIP() << plugin.absent << plugin.broken;
  }

  const Region square_{"graph(%x: float32[150,150]) { %y = matmul(%x, %x) return %y }"};
  const Floats input_ = random_floats(22500);
};

TEST_F(CpuBackend, ManyStreamsAtOnceGiveOneThreadsBits) {
  Floats expected = square_.run(input_, 1);
  std::atomic<int> right = 0;
  {
    std::vector<std::jthread> callers;
    for (int threads = 1; threads <= 6; ++threads) {
      callers.emplace_back(
          [&, threads] { right += square_.run(input_, threads, 200) == expected; });
    }
  }
  EXPECT_EQ(right, 6);
}

TEST_F(CpuBackend, AForkedChildStartsAsManyThreadsAsItIsAllowed) {
  Floats expected = square_.run(input_, kThreads);
  auto threads_after = [&](int asked) {
    return in_child(
        [&] { return square_.run(input_, asked, 20) == expected ? count_threads() : 0; });
  };
  EXPECT_EQ(threads_after(1), 1);
  EXPECT_EQ(threads_after(2), 2);
  EXPECT_EQ(threads_after(kThreads + 5), kThreads);  // The setting max_threads.
}

TEST_F(CpuBackend, FunctionsKeepTheirStatedError) {
  struct Function {
    const char* name;
    double (*exact)(double);
    double range;
    double error;
    double floor;  ///< The error is a share of the result's size, or of this if it is larger.
  };
  const std::vector<Function> functions = {
      {"exp", [](double x) { return std::exp(x); }, 87, 2e-7, 0},
      {"tanh", [](double x) { return std::tanh(x); }, 12, 2e-7, 0},
      {"erf", [](double x) { return std::erf(x); }, 6, 2e-7, 0},
      {"sigmoid", [](double x) { return 1 / (1 + std::exp(-x)); }, 80, 2e-7, 0},
      {"gelu", [](double x) { return x / 2 * std::erfc(-x / std::numbers::sqrt2); }, 9, 2e-7, 1}};
  constexpr int kCount = 400000;
  for (const Function& f : functions) {
    Floats x = random_floats(kCount);
    for (float& value : x) value *= std::abs(value) * static_cast<float>(f.range);
    Region region(
        fmt::format("graph(%x: float32[{}]) {{ %y = {}(%x) return %y }}", kCount, f.name));
    Floats y = region.run(x, 1);
    double worst = 0;
    for (int i = 0; i < kCount; ++i) {
      double exact = f.exact(x[i]);
      worst =
          std::max(worst, std::abs(y[i] - exact) / std::max({std::abs(exact), f.floor, 1e-300}));
    }
    EXPECT_LE(worst, f.error) << f.name;
  }
}

TEST_F(CpuBackend, SettingsWithdrawOneDnn) {
  Region dense(R"(graph(%x: float32[8,16], %w "constant": float32[16,32]) {
    %y = matmul(%x, %w)  return %y })");
  auto helpers = [&] {
    auto tactics = dense.tactics();
    return static_cast<int>(std::count_if(tactics.begin(), tactics.end(),
                                          [](auto& tactic) { return tactic.second == "onednn"; }));
  };
  if (std::string_view(cpu().info.libraries).find("oneDNN") == std::string_view::npos) {
    EXPECT_EQ(helpers(), 0);
    GTEST_SKIP() << "oneDNN is not installed";
  }
  auto helpers_with = [&](const char* variable, const char* value) {
    return in_child([&] { return setenv(variable, value, 1) + helpers(); });
  };
  EXPECT_EQ(helpers_with("TEMPRA_ALLOW_HELPERS", "1"), 1);
  EXPECT_EQ(helpers_with("TEMPRA_ALLOW_HELPERS", "0"), 0);
  EXPECT_EQ(helpers_with("TEMPRA_BLAS_FALLBACK", "1"), 0);
  // An engine that was built with it still loads.
  EXPECT_EQ(in_child([&] {
              setenv("TEMPRA_ALLOW_HELPERS", "0", 1);
              return dense.compiles("onednn_matmul") ? 1 : 0;
            }),
            1);
}

}  // namespace
}  // namespace tempra::test

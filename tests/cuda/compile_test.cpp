// Compiles the CUDA back end's own kernels with NVRTC, which needs no GPU. tests/backends runs
// them.
//
// By default each case compiles one tactic for one GPU, in rotation. FULL_TESTS=1 compiles all.
// BACKENDS_CASE and BACKENDS_TACTIC keep the cases and tactics with that text in their names.
#include <dlfcn.h>
#include <gtest/gtest.h>
#include <nvrtc.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>

#include "backends/cases.h"
#include "cuda/compiler.h"
#include "cuda/own_kernels.h"
#include "cuda/tactics.h"
#include "ir/text.h"

namespace tempra::test {
namespace {

namespace fs = std::filesystem;

const std::vector<cuda::Target> kTargets = {
    {90, 132, 227 << 10}, {80, 108, 163 << 10}, {75, 40, 64 << 10}};

struct Host {
  std::map<std::string, std::string> settings;
  std::vector<std::string> warnings;
};

Host& host() {
  static Host host;
  return host;
}

struct NoDevices : sdk::Backend {
  std::vector<sdk::DeviceDescription> describe_devices() override { return {}; }
  std::unique_ptr<sdk::Device> open(int /*index*/) override { return nullptr; }
};

class Compile : public testing::Test {
 protected:
  void SetUp() override {
    static const tempra_host table = {
        sizeof table,
        [](int /*level*/, const char* message) { host().warnings.emplace_back(message); },
        [](const char* name) { return host().settings[name].c_str(); }};
    sdk::make_plugin(&table, "cuda", std::make_unique<NoDevices>());
    const char* dump = std::getenv("TEMPRA_DUMP");
    host() = {{{"cache_dir", folder_.string()},
               {"kernel_cache_limit", "1000000000"},
               {"dump", dump != nullptr ? dump : ""}}};
    try {
      cuda::compile_kernel(kernel(0), 90);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::device) throw;
      GTEST_SKIP() << error.what();
    }
  }

  void TearDown() override { fs::remove_all(folder_); }

  static void effect_of(const char* name, std::string value) {
    host().settings[name] = std::move(value);
  }

  static std::string kernel(int value) {
    return fmt::format("extern \"C\" __global__ void run(int* out) {{ *out = {}; }}", value);
  }

  std::vector<fs::path> cached() const { return {fs::directory_iterator(folder_ / "cuda"), {}}; }

  fs::path folder_ = fs::temp_directory_path() / fmt::format("tempra-compile-{}", getpid());
};

TEST_F(Compile, EveryCaseHasKernelsThatCompile) {
  bool full = std::getenv("FULL_TESTS") != nullptr;
  const char* only = std::getenv("BACKENDS_TACTIC");
  const char* cases = std::getenv("BACKENDS_CASE");
  size_t turn = 0;
  for (const Case& test : all_cases()) {
    if (cases != nullptr && test.name.find(cases) == std::string::npos) continue;
    sdk::Region region{ir::parse_text(test.text), test.tf32};
    // Most tactics are Hopper's, so it takes every other turn.
    const cuda::Target& target =
        kTargets[++turn % 2 == 0 || only != nullptr ? 0 : 1 + turn / 2 % 2];
    cuda::Tactics tactics = cuda::list_tactics(target, region);
    EXPECT_TRUE(test.optional || !tactics.empty()) << test.name;
    if (only != nullptr)
      std::erase_if(tactics,
                    [&](auto& it) { return it.description.name.find(only) == std::string::npos; });
    for (size_t i = 0; i < tactics.size(); ++i) {
      if (!full && i != turn / 2 % tactics.size()) continue;
      cuda::Recipe recipe(target, region, std::nullopt);
      try {
        tactics[i].write(recipe);
        EXPECT_NE(recipe.code().find("\177ELF"), std::string::npos);
      } catch (const Error& error) {
        ADD_FAILURE() << test.name << ", " << tactics[i].description.name << ": " << error.what();
      }
    }
  }
}

TEST_F(Compile, PortableCodeIsPtxForCapability8) {
  const cuda::Target portable = {80, 108, 99 << 10, nullptr, true};
  sdk::Region region{ir::parse_text(R"(graph(%q: float16[1,2,70,64]) {
    %y = attention(%q, %q, %q) causal=0 guard=0 scale=0.125  return %y })")};
  cuda::Recipe recipe(portable, region, std::nullopt);
  cuda::list_tactics(portable, region).at(0).write(recipe);
  EXPECT_NE(recipe.code().find(".target sm_80\n"), std::string::npos);
}

// The assembler gets that choice wrong; see sdk::size_parameters.
TEST_F(Compile, NoKernelChoosesBetweenSizesOf64Bits) {
  const cuda::Target portable = {80, 108, 99 << 10, nullptr, true};
  sdk::Region region{ir::parse_text(R"(symbol s0 1 9 900  symbol s1 1 9 900 graph(%x: int64[s0]) {
    %least = dims() values=[min(s0, s1)] shape=[1]  %y = div(%x, %least)  return %y })")};
  cuda::Recipe recipe(portable, region, std::nullopt);
  cuda::list_tactics(portable, region).back().write(recipe);
  EXPECT_NE(recipe.code().find("min.s32"), std::string::npos);
  EXPECT_EQ(recipe.code().find("selp.b64"), std::string::npos);
}

TEST_F(Compile, OwnTacticsSayWhetherTheyUseTensorCores) {
  cuda::Target as_ptx = kTargets[0];
  as_ptx.portable = true;
  std::set<std::string> kinds;
  for (const Case& test : all_cases()) {
    sdk::Region region{ir::parse_text(test.text), test.tf32};
    for (const cuda::Tactic& tactic : cuda::list_tactics(as_ptx, region)) {
      const auto& [name, source, flags] = tactic.description;
      std::string kind = name.substr(0, name.find_first_of("0123456789"));
      if (source != "own" || !kinds.insert(kind).second) continue;
      cuda::Recipe recipe(as_ptx, region, std::nullopt);
      tactic.write(recipe);
      EXPECT_EQ((flags & TEMPRA_TACTIC_TENSOR_CORES) != 0,
                recipe.code().find("mma.") != std::string::npos)
          << name;
    }
  }
  EXPECT_TRUE(kinds.contains("attention.float.") && kinds.contains("attention.flash."));
}

TEST_F(Compile, GeneratedKernelsKeepToTheirCaps) {
  sdk::Region region{
      ir::parse_text(R"(graph(%x: float32[3000,2048]) { %y = softmax(%x)  return %y })")};
  region.most_threads = 64;
  region.most_blocks = 5;
  for (const sdk::GeneratedTactic& tactic : sdk::generated_tactics(region)) {
    for (const sdk::KernelSource& kernel :
         sdk::generate(region, tactic.schedule, sdk::Dialect::cuda)) {
      EXPECT_LE(kernel.threads, 64);
      EXPECT_EQ(kernel.blocks.value(), 5);
      EXPECT_FALSE(cuda::compile_kernel(kernel.text, 90).empty());
    }
  }
}

TEST(Families, ClaimTheRegionsThatTheyAreFor) {
  for (const Case& test : all_cases()) {
    if (test.hopper_family.empty()) continue;
    auto tactics = cuda::list_tactics(kTargets[0], {ir::parse_text(test.text)});
    EXPECT_TRUE(!tactics.empty() && tactics[0].description.name.starts_with(test.hopper_family))
        << test.name;
  }
}

TEST(Families, RefuseCountsThatAnIntWouldCutShort) {
  EXPECT_EQ(cuda::kernel_count(1 << 30, "keys"), 1 << 30);
  EXPECT_THROW(cuda::kernel_count((1 << 30) + 1, "keys"), Error);
  EXPECT_THROW(cuda::kernel_count((int64_t{1} << 32) + 5, "keys"), Error);
}

TEST_F(Compile, AnotherUserOfNvrtcChangesNothing) {
  auto compile_product = [&] {
    fs::remove_all(folder_);
    sdk::Region region{ir::parse_text(R"(graph(%a: float16[64,64], %w "constant": float16[64,64]) {
      %y = matmul(%a, %w)  return %y })")};
    cuda::Recipe recipe(kTargets[0], region, std::nullopt);
    cuda::list_tactics(kTargets[0], region)[0].write(recipe);
    return recipe.code();
  };
  std::string before = compile_product();

  void* shared = dlopen("libnvrtc.so.13", RTLD_LAZY | RTLD_NOLOAD);
  ASSERT_NE(shared, nullptr);
  auto* create =
      reinterpret_cast<decltype(&nvrtcCreateProgram)>(dlsym(shared, "nvrtcCreateProgram"));
  auto* compile =
      reinterpret_cast<decltype(&nvrtcCompileProgram)>(dlsym(shared, "nvrtcCompileProgram"));
  nvrtcProgram program = nullptr;
  ASSERT_EQ(create(&program, kernel(1).c_str(), "other.cu", 0, nullptr, nullptr), NVRTC_SUCCESS);
  const char* option = "--Ofast-compile=max";
  ASSERT_EQ(compile(program, 1, &option), NVRTC_SUCCESS);
  EXPECT_TRUE(compile_product() == before);
}

TEST_F(Compile, ADamagedCacheEntryIsCompiledAgain) {
  std::string code = cuda::compile_kernel(kernel(0), 90);
  ASSERT_EQ(cached().size(), 1U);
  fs::resize_file(cached()[0], 100);
  EXPECT_EQ(cuda::compile_kernel(kernel(0), 90), code);
  EXPECT_GT(fs::file_size(cached()[0]), code.size());
}

TEST_F(Compile, TheCacheKeepsToItsLimit) {
  uint64_t size = fs::file_size(cached().at(0));
  effect_of("kernel_cache_limit", std::to_string(3 * size));
  for (int value = 1; value < 8; ++value) cuda::compile_kernel(kernel(value), 90);
  EXPECT_LE(cached().size(), 3U);
  EXPECT_GE(cached().size(), 2U);
}

TEST_F(Compile, ACacheThatCannotBeWrittenWarnsOnce) {
  std::ofstream(folder_ / "file") << "not a folder";
  effect_of("cache_dir", (folder_ / "file").string());
  EXPECT_FALSE(cuda::compile_kernel(kernel(1), 90).empty());
  EXPECT_FALSE(cuda::compile_kernel(kernel(2), 90).empty());
  ASSERT_EQ(host().warnings.size(), 1U);
  EXPECT_NE(host().warnings[0].find("not cached"), std::string::npos);
}

}  // namespace
}  // namespace tempra::test

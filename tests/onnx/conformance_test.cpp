// The importer, the passes and the reference evaluator, on the tests that ONNX publishes. Each one
// must pass or be refused as unsupported. Those that need ports are left to test_node_tests.py.
#include <gtest/gtest.h>

#include <cmath>
#include <filesystem>
#include <protozero/pbf_writer.hpp>
#include <set>

#include "base/dtype.h"
#include "base/error.h"
#include "onnx/import.h"
#include "onnx/model.h"
#include "passes/passes.h"
#include "reference/evaluate.h"

namespace tempra::onnx {
namespace {

namespace fs = std::filesystem;

std::string read_file(const fs::path& path) { return std::string(MappedFile::open(path)->bytes()); }

std::vector<std::string> read_tensors(const fs::path& test, std::string_view kind) {
  std::vector<std::string> tensors;
  while (true) {
    fs::path path = test / "test_data_set_0" / fmt::format("{}_{}.pb", kind, tensors.size());
    if (!fs::exists(path)) return tensors;
    tensors.push_back(read_file(path));
  }
}

void expect_close(const Tensor& found, const Tensor& expected) {
  ASSERT_EQ(dtype_name(found.dtype()), dtype_name(expected.dtype()));
  ASSERT_EQ(found.shape(), expected.shape());
  // ONNX's own tolerances. The expected 16-bit results were rounded at every step.
  double relative = found.dtype() == DType::bfloat16 ? 0x1p-6
                    : is_half(found.dtype())         ? 0x1p-9
                                                     : 1e-3;
  for (int64_t i = 0; i < found.size(); ++i) {
    double a = get_double(found, i);
    double b = get_double(expected, i);
    if (!is_float(carrier(found.dtype()))) {
      ASSERT_EQ(get_integer(found, i), get_integer(expected, i)) << "element " << i;
    } else if (a != b && !(std::isnan(a) && std::isnan(b))) {
      ASSERT_TRUE(std::isfinite(b)) << "element " << i;
      ASSERT_NEAR(a, b, 1e-7 + relative * std::fabs(b)) << "element " << i;
    }
  }
}

/// The tests give axes and the like as inputs, where exporters write constants. With `fix_lists`,
/// the small integer inputs after the first become initializers. Gives the refusal, or nothing.
std::string run(const fs::path& test, bool fix_lists) try {
  std::string model = read_file(test / "model.onnx");
  std::vector<std::string> names;
  GraphProto proto = parse_model(model, "the test").graph;
  for (const ValueProto& input : proto.inputs) {
    if (!proto.initializers.contains(input.name)) names.emplace_back(input.name);
  }
  auto import = [&] { return import_bytes(std::as_bytes(std::span(model))); };
  for (const ValueProto& input : proto.inputs) {
    if (!input.is_tensor) import();
  }
  std::vector<Tensor> inputs;
  std::vector<std::string> encoded = read_tensors(test, "input");
  for (size_t i = 0; i < encoded.size(); ++i) {
    Tensor input = TensorReader().read(encoded[i]);
    if (!fix_lists || i == 0 || is_float(input.dtype()) || input.shape().size() > 1) {
      inputs.push_back(input);
      continue;
    }
    // A second graph field merges into the first.
    std::string graph;
    protozero::pbf_writer(encoded[i]).add_string(8, names[i]);
    protozero::pbf_writer(graph).add_message(5, encoded[i]);
    protozero::pbf_writer(model).add_message(7, graph);
  }
  ir::Graph imported = import();
  std::vector<std::string> expected = read_tensors(test, "output");
  for (const ir::Graph& graph : {imported, passes::simplify(imported)}) {
    ir::verify(graph);
    ir::verify(passes::set_precision(graph, DType::float16));
    std::vector<Tensor> outputs = reference::evaluate(graph, inputs);
    EXPECT_EQ(outputs.size(), expected.size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      expect_close(outputs[i], TensorReader().read(expected.at(i)));
    }
  }
  return "";
} catch (const Error& error) {
  EXPECT_EQ(error.code(), ErrorCode::unsupported) << error.what();
  return error.what();
}

/// These expect another answer. test_node_tests.py says why, and checks that they still do.
const std::set<std::string> kDisputed = {
    "test_dft_inverse",
    "test_dft_inverse_opset19",
    "test_maxunpool_export_with_output_shape",
    "test_resize_downsample_scales_cubic_align_corners",
    "test_resize_downsample_scales_linear_align_corners",
};

void run_suite(std::string_view name, int fewest_passes) {
  fs::path folder = fs::path(ONNX_TEST_DATA) / name;
  if (!fs::exists(folder)) GTEST_SKIP() << "the onnx package's test files are not installed";
  int total = 0;
  int passes = 0;
  for (const auto& test : fs::directory_iterator(folder)) {
    SCOPED_TRACE(test.path().filename().string());
    ++total;
    if (kDisputed.contains(test.path().filename())) continue;
    bool as_given = run(test, false).empty();
    passes += run(test, true).empty() && as_given;
  }
  fmt::print("{} of {} run, both as given and with constant lists\n", passes, total);
  EXPECT_GE(passes, fewest_passes);
}

TEST(Conformance, NodeTests) { run_suite("node", 1673); }
TEST(Conformance, PyTorchModules) { run_suite("pytorch-converted", 78); }
TEST(Conformance, PyTorchOperators) { run_suite("pytorch-operator", 30); }

}  // namespace
}  // namespace tempra::onnx

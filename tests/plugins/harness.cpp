#include "plugins/harness.h"

#include <dlfcn.h>
#include <unistd.h>

#include <fstream>
#include <sstream>

#include "base/dtype.h"
#include "base/random.h"
#include "builder/builder.h"
#include "device/registry.h"
#include "ir/binary.h"
#include "ir/text.h"
#include "reference/evaluate.h"

namespace tempra::test {
namespace {

fake::State& fake_state() {
  void* library = dlopen(TEST_PLUGINS "/libtempra-fake.so", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail(ErrorCode::io, "{}", dlerror());
  return *reinterpret_cast<decltype(&tempra_fake_state)>(dlsym(library, "tempra_fake_state"))();
}

}  // namespace

Harness::Harness()
    : fake(fake_state()),
      folder(std::filesystem::temp_directory_path() / fmt::format("tempra-test-{}", getpid())) {
  std::filesystem::create_directories(folder);
  config::set("plugin_path", TEST_PLUGINS ":" REAL_PLUGINS);
  reset_counts();
}

Harness::~Harness() {
  std::filesystem::remove_all(folder);
  for (const SettingInfo& setting : config::list()) config::unset(setting.name);
  tracking::refresh();
  fake.offer = {};
  fake.on_launch = {};
  fake.on_copy = {};
  fake.on_call = {};
  fake.on_range = {};
  fake.on_pin = {};
  fake.saw_tf32 = false;
  for (device::Device* device : device::open_devices()) {
    EXPECT_EQ(device->allocator().statistics().in_use, 0u) << "a leak on " << device->text();
    device->allocator().trim_all();
  }
}

void Harness::reset_counts() { std::construct_at(&fake.counts); }

device::Device& Harness::find(const std::string& id) {
  return device::find_device(Device::parse(id));
}

Harness::Built Harness::build(const std::string& text) { return build(ir::parse_text(text)); }

Harness::Built Harness::build(const ir::Graph& given) {
  ir::Graph graph = given;
  for (size_t i = 0; i < graph.inputs.size(); ++i) graph.input_names[i] = fmt::format("in{}", i);
  for (size_t i = 0; i < graph.outputs.size(); ++i) graph.output_names[i] = fmt::format("out{}", i);
  auto model = std::make_shared<plan::Model>(graph, region_flags);
  auto plan = builder::make_plan(model, find(options.device), options);
  return start({model, {std::make_shared<plan::Plan>(std::move(plan))}});
}

Harness::Built Harness::start(plan::EngineFile file) {
  auto account = std::make_shared<device::Account>(device::Account{"a test", options.memory_limit});
  auto store = std::make_shared<runtime::WeightStore>(file.model, find(options.device), account);
  return {file, std::make_shared<runtime::Engine>(file.plans[0], store, options.threads)};
}

std::vector<std::string> Harness::Built::layers(bool views) const {
  std::vector<std::string> all;
  for (const plan::Step* layer : plan().layers(0)) {
    ir::Graph region = ir::from_binary(plan().kernels[layer->kernel].region);
    std::erase_if(region.nodes, [&](const ir::Node& node) {
      return node.op == ir::Op::constant || (!views && ir::is_view(node.op));
    });
    all.push_back(join(region.nodes, " ", [](const ir::Node& node) { return node.name(); }));
  }
  return all;
}

std::vector<std::string> Harness::Built::tactics() const {
  std::vector<std::string> all;
  for (const plan::Step* layer : plan().layers(0))
    all.push_back(plan().kernels[layer->kernel].tactic);
  return all;
}

TensorMap Harness::inputs_for(const Built& built, ir::Ints symbols, uint64_t seed) {
  const ir::Graph& graph = built.file.model->graph;
  if (symbols.empty()) symbols = graph.symbols->typical();
  TensorMap inputs;
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    Tensor tensor(graph.dtype(graph.inputs[i]), evaluate(graph.shape(graph.inputs[i]), symbols));
    fill_random(tensor, seed * 100 + i);
    inputs.emplace(graph.input_names[i], tensor);
  }
  return inputs;
}

void Harness::expect_right(const Built& built, const TensorMap& inputs, const TensorMap& outputs) {
  const ir::Graph& graph = built.file.model->graph;
  std::vector<Tensor> arguments;
  for (const std::string& name : graph.input_names) arguments.push_back(on_host(inputs.at(name)));
  std::vector<Tensor> expected = reference::evaluate(graph, arguments);
  ASSERT_EQ(outputs.size(), expected.size());
  for (size_t i = 0; i < expected.size(); ++i) {
    Tensor found = on_host(outputs.at(graph.output_names[i]));
    ASSERT_EQ(found.shape(), expected[i].shape()) << "output " << i;
    EXPECT_LE(relative_error(found, expected[i]), 1e-4) << "output " << i;
  }
}

void Harness::expect_runs_right(const Built& built, const ir::Ints& symbols) {
  runtime::Context context(built.engine);
  for (uint64_t seed = 0; seed < 3; ++seed) {
    TensorMap inputs = inputs_for(built, symbols, seed);
    expect_right(built, inputs, context.run(inputs));
  }
}

Tensor Harness::on_device(const Tensor& tensor) const {
  device::Stream stream(find(options.device), 1);
  Tensor result = stream.device().make_tensor(tensor.dtype(), tensor.shape());
  stream.upload(stream.device().locate(result), tensor.data(), tensor.byte_size());
  stream.synchronize();
  return result;
}

Tensor Harness::on_host(const Tensor& tensor) {
  if (tensor.device().is_host()) return tensor;
  device::Stream stream(device::find_device(tensor.device()), 1);
  Tensor result(tensor.dtype(), tensor.shape());
  stream.download(result.data(), stream.device().locate(tensor), tensor.byte_size());
  stream.synchronize();
  return result;
}

std::string error_of(ErrorCode code, const std::function<void()>& body) {
  try {
    body();
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), code) << error.what();
    return error.what();
  }
  ADD_FAILURE() << "nothing was thrown";
  return "";
}

Tensor integers(const ir::Ints& values, const ir::Ints& shape) {
  Tensor tensor(DType::int64, shape);
  std::copy(values.begin(), values.end(), tensor.data<int64_t>());
  return tensor;
}

std::string read_file(const std::filesystem::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

void write_file(const std::filesystem::path& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

}  // namespace tempra::test

#include "cuda/recipe.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "base/dtype.h"
#include "base/error.h"
#include "cuda/compiler.h"
#include "sdk/artifacts.h"

namespace tempra::cuda {
namespace {

using ir::ValueId;

uint64_t aligned(int64_t bytes) { return (bytes + 255) / 256 * 256; }

/// Copies a tensor between two sets of strides, writing in order.
class StridedCopy {
 public:
  StridedCopy(const ir::Type& type, const sdk::View& from, const Shape& to)
      : size_(static_cast<int64_t>(dtype_size(type.dtype))), offset_(from.offset.value() * size_) {
    for (int i = 0; i < type.rank(); ++i) {
      if (type.shape[i] == 1) continue;
      axes_.push_back(
          {to[i].value() * size_, from.strides[i].value() * size_, type.shape[i].value()});
    }
    std::sort(axes_.rbegin(), axes_.rend());
    if (axes_.empty()) axes_.push_back({0, 0, 1});
  }

  void operator()(const char* from, char* to) const { copy(0, from + offset_, to); }

 private:
  template <size_t Size>
  void copy_row(const char* from, char* to) const {
    auto [to_step, from_step, count] = axes_.back();
    for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * to_step, from + i * from_step, Size);
  }

  void copy(size_t axis, const char* from, char* to) const {
    auto [to_step, from_step, count] = axes_[axis];
    if (axis + 1 < axes_.size()) {
      for (int64_t i = 0; i < count; ++i) copy(axis + 1, from + i * from_step, to + i * to_step);
      return;
    }
    switch (size_) {
      case 1: return copy_row<1>(from, to);
      case 2: return copy_row<2>(from, to);
      case 4: return copy_row<4>(from, to);
      default: return copy_row<8>(from, to);
    }
  }

  int64_t size_;
  int64_t offset_;
  std::vector<std::array<int64_t, 3>> axes_;
};

std::string describe(const ir::Type& type, const sdk::View& view) {
  return fmt::format("{} at {} by {}", type.text(), view.offset.text(), shape_text(view.strides));
}

struct PreparedRecipe : sdk::Prepared {
  Stream& stream;
  CUcontext context;
  const sdk::Region& region;
  std::vector<int64_t> symbols;
  std::map<ValueId, uint64_t> scratch_offsets;
  std::vector<PreparedStep> steps;
  uint64_t scratch_bytes = 0;
  uint64_t step_bytes = 0;

  PreparedRecipe(Stream& stream, const sdk::Region& region, Symbols symbols)
      : stream(stream),
        context(stream.context()),
        region(region),
        symbols(symbols.begin(), symbols.end()) {}

  // A library's plan may hold kernels of its own.
  ~PreparedRecipe() override {
    SetupScope scope(context);
    steps.clear();
  }

  uint64_t workspace() const override { return scratch_bytes + step_bytes; }

  void launch(const tempra_launch& launch) override {
    Scope scope(context);
    Call call{stream,
              launch,
              region,
              scratch_offsets,
              static_cast<char*>(sdk::address(launch.workspace)) + scratch_bytes,
              launch.previous != nullptr};
    for (const PreparedStep& step : steps) {
      if (step.is_idle && step.is_idle(call)) continue;
      step.launch(call);
      call.follows_kernel = true;
    }
  }
};

}  // namespace

char* Call::buffer(ValueId id) const {
  if (auto scratch = scratch_offsets.find(id); scratch != scratch_offsets.end()) {
    return static_cast<char*>(sdk::address(launch.workspace)) + scratch->second;
  }
  int input = region.input_index(id);
  if (input >= 0) return static_cast<char*>(sdk::address(launch.inputs[input]));
  const auto& outputs = region.graph.outputs;
  auto output = std::find(outputs.begin(), outputs.end(), id);
  return static_cast<char*>(
      sdk::address(launch.outputs[output == outputs.end() ? 0 : output - outputs.begin()]));
}

char* Call::start(const sdk::View& view, DType dtype, Symbols symbols) const {
  return buffer(view.buffer) +
         view.offset.evaluate(symbols) * static_cast<int64_t>(dtype_size(dtype));
}

void Function::launch(const Call& call, int64_t blocks, std::vector<void*> arguments) const {
  if (blocks == 0) return;
  if (blocks > INT32_MAX)
    fail(ErrorCode::unsupported, "a kernel needs {} blocks, more than CUDA can launch", blocks);
  std::vector<CUlaunchAttribute> attributes;
  if (overlaps && call.follows_kernel) {
    auto& attribute = attributes.emplace_back();
    attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attribute.value.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster > 1) {
    auto& attribute = attributes.emplace_back();
    attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attribute.value.clusterDim = {static_cast<unsigned>(cluster), 1, 1};
  }
  CUlaunchConfig config{static_cast<unsigned>(blocks),
                        1,
                        1,
                        static_cast<unsigned>(threads),
                        1,
                        1,
                        static_cast<unsigned>(shared_memory),
                        call.stream.get(),
                        attributes.data(),
                        static_cast<unsigned>(attributes.size())};
  check(driver().cuLaunchKernelEx(&config, function, arguments.data(), nullptr),
        "launching a kernel");
}

GeneratedArguments::GeneratedArguments(const Call& call, const std::vector<ValueId>& buffers,
                                       Symbols symbols) {
  for (ValueId id : buffers) values_.push_back(reinterpret_cast<uint64_t>(call.buffer(id)));
  // The sizes and the tag are their slots' low halves: CUDA runs on little-endian hosts alone.
  values_.insert(values_.end(), symbols.begin(), symbols.end());
  values_.push_back(reinterpret_cast<uint64_t>(call.stream.fault()));
  values_.push_back(call.launch.tag);
}

std::vector<void*> GeneratedArguments::after(std::vector<void*> leading) {
  for (uint64_t& value : values_) leading.push_back(&value);
  return leading;
}

Recipe::Recipe(const Target& target, const sdk::Region& region,
               std::optional<std::string_view> code)
    : target(target), region(region), graph(region.graph), memory{region.graph}, code_(code) {}

std::string Recipe::artifact(const std::function<std::string()>& make) {
  return code_ ? std::string(sdk::take_artifact(*code_)) : artifacts_.emplace_back(make());
}

Function Recipe::function(const std::string& source, int threads, int shared_memory, int cluster) {
  if (artifact([&] { return digest(source); }) != digest(source)) {
    fail(ErrorCode::invalid_engine,
         "a kernel is from another build of Tempra; build the engine again");
  }
  std::string code =
      artifact([&] { return compile_kernel(source, target.capability, target.portable); });
  Function result{nullptr, nullptr, threads, shared_memory, cluster, target.capability >= 90};
  if (!code_) return result;
  if (target.portable) check_driver_cache();
  CUmodule module = nullptr;
  check(driver().cuModuleLoadData(&module, code.data()), "loading a kernel");
  result.module = own(target.context, module, driver().cuModuleUnload);
  check(driver().cuModuleGetFunction(&result.function, module, "run"), "finding a kernel");
  if (shared_memory > 0) {
    check(driver().cuFuncSetAttribute(
              result.function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_memory),
          "reserving shared memory");
  }
  return result;
}

void Recipe::add(const sdk::KernelSource& source) {
  scratch_.insert(source.scratch.begin(), source.scratch.end());
  add([kernel = function(source.text, source.threads), buffers = source.buffers,
       blocks = source.blocks, rounds = source.rounds](Stream& /*stream*/, Symbols symbols) {
    return PreparedStep{[&, symbols, count = blocks.evaluate(symbols),
                         turns = rounds.value_or(1).evaluate(symbols)](Call call) {
      GeneratedArguments arguments(call, buffers, symbols);
      for (int64_t turn = 0; turn < turns; ++turn) {
        kernel.launch(call, count, rounds ? arguments.after({&turn}) : arguments.after({}));
        call.follows_kernel = true;
      }
    }};
  });
}

void Recipe::add_copy(const sdk::KernelSource& source, ValueId input) {
  add(source);
  ValueId output = graph.outputs[0];
  may_overwrite(output, input);
  steps_.back() = [copy = steps_.back(), input, output](Stream& stream, Symbols symbols) {
    PreparedStep step = copy(stream, symbols);
    step.is_idle = [=](const Call& call) { return call.buffer(input) == call.buffer(output); };
    return step;
  };
}

void Recipe::add_if_empty(const Dim& count, const sdk::KernelSource& source) {
  add(source);
  steps_if_empty_.push_back(std::move(steps_.back()));
  steps_.pop_back();
  count_ = count;
}

std::optional<sdk::View> find_sole_weight(const sdk::Region& region, ValueId value) {
  const ir::Graph& graph = region.graph;
  auto view = sdk::find_view({graph}, value);
  if (!view || !region.is_constant(view->buffer) || !is_constant(graph.shape(value)) ||
      !is_constant(view->strides) || !view->offset.is_constant() || graph.type(value).size() == 0) {
    return std::nullopt;
  }
  auto users = ir::find_users(graph);
  for (ValueId link = value; users[link].size() == 1; link = graph.producer(link)->inputs[0]) {
    if (link == view->buffer) return view;
  }
  return std::nullopt;
}

sdk::View Recipe::arrange(ValueId value, const Shape& strides) {
  const ir::Type& type = graph.type(value);
  Dim span = 1;
  for (int i = 0; i < type.rank(); ++i) span = span + (type.shape[i] - 1) * strides[i];
  Dim bytes = max(span, 0) * static_cast<int64_t>(dtype_size(type.dtype));
  if (auto weight = find_sole_weight(region, value)) {
    packings_[region.input_index(weight->buffer)] = {
        {static_cast<uint64_t>(bytes.value()),
         fmt::format("{} to {}", describe(type, *weight), shape_text(strides))},
        [copy = StridedCopy(type, *weight, strides)](const char* from, sdk::Weights, char* to) {
          copy(from, to);
        }};
    return {weight->buffer, 0, strides};
  }
  sdk::LoopProgram program = sdk::lower_elementwise(memory, {value, strides});
  ValueId id = program.stores[0].buffer = scratch(bytes);
  add(sdk::generate_elementwise(region, std::move(program), sdk::Dialect::cuda));
  return {id, 0, strides};
}

ValueId Recipe::repack(ValueId value, sdk::Packing form, Fill fill) {
  sdk::View weight = find_sole_weight(region, value).value();
  const ir::Type& type = graph.type(value);
  form.name = fmt::format("{} as {}", describe(type, weight), form.name);
  if (weight.offset != 0 || !has_strides(weight, type.shape, dense_strides(type.shape))) {
    fill = [type, gather = StridedCopy(type, weight, dense_strides(type.shape)), fill](
               const char* from, sdk::Weights others, char* to) {
      Tensor dense(type.dtype, evaluate(type.shape));
      gather(from, dense.data<char>());
      fill(dense.data<char>(), others, to);
    };
  }
  packings_[region.input_index(weight.buffer)] = {std::move(form), std::move(fill)};
  return weight.buffer;
}

ValueId Recipe::scratch(const Dim& bytes) {
  ValueId id = sdk::kResult + 1 + static_cast<ValueId>(scratch_.size());
  scratch_[id] = bytes;
  return id;
}

sdk::View Recipe::hold(ValueId value, const Shape& strides) {
  scratch_[value] = graph.type(value).size() * static_cast<int64_t>(dtype_size(graph.dtype(value)));
  memory.placed.push_back({value, strides});
  return {value, 0, strides};
}

void Recipe::finish() {
  ValueId output = graph.outputs[0];
  sdk::LoopProgram program = sdk::lower_elementwise({graph, memory.placed}, {output});
  program.stores[0].buffer = sdk::kResult;  // The output itself may be what is held.
  add(sdk::generate_elementwise(region, std::move(program), sdk::Dialect::cuda));
}

std::string Recipe::code() const { return sdk::join_artifacts(artifacts_); }

sdk::Packing Recipe::packing(uint32_t input) const {
  auto found = packings_.find(input);
  return found == packings_.end() ? sdk::Packing() : found->second.form;
}

int Recipe::overwritable(uint32_t output) const noexcept {
  auto found = overwritable_.find(graph.outputs[output]);
  return found == overwritable_.end() ? -1 : region.input_index(found->second);
}

void Recipe::pack(uint32_t input, sdk::Weights from, void* to) const {
  std::memset(to, 0, packing(input).size);
  packings_.at(input).fill(static_cast<const char*>(from[input]), from, static_cast<char*>(to));
}

std::unique_ptr<sdk::Prepared> Recipe::prepare(sdk::Stream& stream, Symbols symbols) const {
  SetupScope scope(target.context);
  auto prepared = std::make_unique<PreparedRecipe>(static_cast<Stream&>(stream), region, symbols);
  for (const auto& [id, bytes] : scratch_) {
    prepared->scratch_offsets[id] = prepared->scratch_bytes;
    prepared->scratch_bytes += aligned(bytes.evaluate(symbols));
  }
  for (const Step& step : count_.evaluate(symbols) == 0 ? steps_if_empty_ : steps_) {
    prepared->steps.push_back(step(prepared->stream, prepared->symbols));
    prepared->step_bytes = std::max(prepared->step_bytes, prepared->steps.back().workspace);
  }
  return prepared;
}

}  // namespace tempra::cuda

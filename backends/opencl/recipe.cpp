#include "recipe.h"

#include <utility>

#include "base/dtype.h"
#include "base/error.h"

namespace tempra::opencl {
namespace {

Owned<cl_kernel> make_kernel(const Program& program) {
  return create(clReleaseKernel, clCreateKernel, program.get(), "run");
}

void enqueue(const Call& call, const sdk::KernelSource& source, cl_kernel kernel, int64_t turn) {
  cl_uint next = 0;
  auto pass = [&](const auto& value) {
    check(clSetKernelArg(kernel, next++, sizeof value, &value), "clSetKernelArg");
  };
  auto pass_buffer = [&](tempra_buffer buffer) {
    pass(buffer.handle);
    pass(buffer.offset);
  };
  if (source.rounds) pass(turn);
  for (ir::ValueId buffer : source.buffers) pass_buffer(call.buffer(buffer));
  for (int64_t size : call.symbols) pass(static_cast<cl_int>(size));
  pass_buffer(call.stream.fault());
  pass(call.launch.tag);
  size_t local = source.threads;
  size_t global = local * source.blocks.evaluate(call.symbols);
  if (global == 0) return;
  check(clEnqueueNDRangeKernel(call.stream.queue(), kernel, 1, nullptr, &global, &local, 0, nullptr,
                               nullptr),
        "clEnqueueNDRangeKernel");
}

struct Prepared : sdk::Prepared {
  Prepared(const sdk::Region& region, Stream& stream, Symbols symbols)
      : region(region), stream(stream), symbols(symbols.begin(), symbols.end()) {}

  uint64_t workspace() const override { return scratch_bytes; }

  void launch(const tempra_launch& launch) override {
    for (const Recipe::Launch& step : steps)
      step({stream, launch, region, scratch_offsets, symbols});
  }

  const sdk::Region& region;
  Stream& stream;
  std::vector<int64_t> symbols;
  std::vector<Recipe::Launch> steps;
  std::map<ir::ValueId, uint64_t> scratch_offsets;
  uint64_t scratch_bytes = 0;
};

Dim bytes_of(const ir::Type& type) {
  return type.size() * static_cast<int64_t>(dtype_size(type.dtype));
}

/// Unless it is asked, a driver may be off by 2.5 units in the last place of a quotient, and whole
/// numbers that are found by division then round down.
const char* build_options(cl_device_id device) {
  auto abilities = property<cl_device_fp_config>(device, CL_DEVICE_SINGLE_FP_CONFIG);
  bool exact = (abilities & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT) != 0;
  return exact ? "-w -cl-fp32-correctly-rounded-divide-sqrt" : "-w";
}

/// Empty if the driver has none.
std::string build_log(cl_program program, cl_device_id device) {
  size_t size = 0;
  clGetProgramBuildInfo(program, device, CL_PROGRAM_BUILD_LOG, 0, nullptr, &size);
  std::string log(size, '\0');
  clGetProgramBuildInfo(program, device, CL_PROGRAM_BUILD_LOG, size, log.data(), nullptr);
  return log.substr(0, log.find('\0'));
}

}  // namespace

Program Programs::find(const std::string& source) {
  sdk::dump(fmt::format("{:016x}.cl", std::hash<std::string>()(source)), source);
  if (std::lock_guard lock(mutex_); Program known = built_[source].lock()) return known;
  const char* text = source.c_str();
  Program program =
      create(clReleaseProgram, clCreateProgramWithSource, context_, 1, &text, nullptr);
  cl_int status =
      clBuildProgram(program.get(), 1, &device_, build_options(device_), nullptr, nullptr);
  if (status == CL_BUILD_PROGRAM_FAILURE)
    fail(ErrorCode::device, "OpenCL cannot build a kernel: {}", build_log(program.get(), device_));
  check(status, "clBuildProgram");
  std::lock_guard lock(mutex_);
  std::erase_if(built_, [](const auto& entry) { return entry.second.expired(); });
  built_[source] = program;
  return program;
}

size_t Programs::most_threads(const Program& program) const {
  size_t most = 0;
  check(clGetKernelWorkGroupInfo(make_kernel(program).get(), device_, CL_KERNEL_WORK_GROUP_SIZE,
                                 sizeof most, &most, nullptr),
        "clGetKernelWorkGroupInfo");
  return most;
}

tempra_buffer Call::buffer(ir::ValueId id) const {
  if (auto scratch = scratch_offsets.find(id); scratch != scratch_offsets.end()) {
    return {launch.workspace.handle, launch.workspace.offset + scratch->second};
  }
  int input = id == sdk::kResult ? -1 : region.input_index(id);
  return input >= 0 ? launch.inputs[input] : launch.outputs[0];
}

void Recipe::add(sdk::KernelSource given) {
  scratch_.insert(given.scratch.begin(), given.scratch.end());
  Program program = programs_.find(std::exchange(given.text, {}));
  if (size_t most = programs_.most_threads(program); std::cmp_less(most, given.threads))
    exceeded_limit_ = std::min(most, exceeded_limit_.value_or(most));
  steps_.emplace_back([program, source = std::move(given)]() -> Launch {
    std::shared_ptr kernel = make_kernel(program);
    return [kernel, &source](const Call& call) {
      int64_t turns = source.rounds.value_or(1).evaluate(call.symbols);
      for (int64_t turn = 0; turn < turns; ++turn) enqueue(call, source, kernel.get(), turn);
    };
  });
}

void Recipe::add(Launch launch) {
  steps_.emplace_back([launch = std::move(launch)] { return launch; });
}

void Recipe::store(sdk::LoopProgram program, ir::ValueId buffer) {
  program.stores[0].buffer = buffer;
  add(sdk::generate_elementwise(region, std::move(program), sdk::Dialect::opencl));
}

sdk::View Recipe::arrange(ir::ValueId value, const Shape& strides) {
  ir::ValueId id = sdk::kResult + 1 + static_cast<ir::ValueId>(scratch_.size());
  scratch_[id] = bytes_of(region.graph.type(value));
  store(sdk::lower_elementwise({region.graph}, {value, strides}), id);
  return {id, 0, strides};
}

sdk::View Recipe::hold(ir::ValueId value, const Shape& strides) {
  scratch_[value] = bytes_of(region.graph.type(value));
  held_.push_back({value, strides});
  return {value, 0, strides};
}

void Recipe::finish() {
  store(sdk::lower_elementwise({region.graph, held_}, {region.graph.outputs[0]}), sdk::kResult);
}

std::unique_ptr<sdk::Prepared> Recipe::prepare(sdk::Stream& stream, Symbols symbols) const {
  auto prepared = std::make_unique<Prepared>(region, static_cast<Stream&>(stream), symbols);
  for (const auto& [id, bytes] : scratch_) {
    prepared->scratch_offsets[id] = prepared->scratch_bytes;
    prepared->scratch_bytes += (ceil_div(bytes, kAlignment) * kAlignment).evaluate(symbols);
  }
  for (const auto& step : steps_) prepared->steps.push_back(step());
  return prepared;
}

}  // namespace tempra::opencl

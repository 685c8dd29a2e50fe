// Call steps: finding their functions, and running them.
#include "runtime/callee.h"

#include <chrono>
#include <exception>

#include "base/dtype.h"
#include "base/error.h"
#include "runtime/executor.h"

namespace tempra::runtime {

Callee::Callee(const plan::Step& step, const device::Device& device) {
  calls::Settings settings = calls::decode(step.settings);
  if (calls::is_built_in(step.callee)) {
    built_in = calls::make_built_in(step.callee, step.version, settings);
    return;
  }
  if (!step.on_host && (!device.has_addresses() || device.api().lend_stream == nullptr)) {
    fail(ErrorCode::unsupported,
         "{} has no addresses or no stream to give to the custom operator {}", device.text(),
         quote(step.callee));
  }
  custom.emplace(step.callee, step.version, step.on_host ? "cpu" : device.id().kind, settings);
}

void Executor::run_on_stream(const calls::Custom& custom, const std::vector<Tensor>& inputs,
                             const std::vector<Tensor>& outputs) {
  device::Device& device = engine_.device();
  std::exception_ptr failure;  // It cannot pass through the plugin, or the operator.
  auto attempt = [&](const auto& work) {
    try {
      work();
    } catch (...) {
      if (!failure) failure = std::current_exception();
    }
  };
  auto reserve = [&](uint64_t size, tempra_buffer* memory) {
    attempt(
        [&] { *memory = lent_.emplace_back(frame_.allocate(size, "libraries' workspace")).at(); });
    return failure ? TEMPRA_OUT_OF_MEMORY : TEMPRA_OK;
  };
  auto find_handle = [&](const char* name) {
    void* handle = nullptr;
    attempt([&] {
      if (device.api().lend_handle == nullptr)
        fail(ErrorCode::unsupported, "{} has no handles to lend", device.text());
      auto forward = [](void* user, uint64_t size, tempra_buffer* memory) -> int {
        return (*static_cast<decltype(reserve)*>(user))(size, memory);
      };
      device.check(device.api().lend_handle(stream().handle(), name, forward, &reserve, &handle));
    });
    return handle;
  };
  auto run = [&](void* native) {
    attempt([&] { custom.run(inputs, outputs, native, find_handle); });
  };
  auto body = [](void* user, void* native) { (*static_cast<decltype(run)*>(user))(native); };
  device.check(device.api().lend_stream(stream().handle(), body, &run));
  if (failure) std::rethrow_exception(failure);
}

void Executor::time_call(const plan::Step& step, Sizes& sizes) {
  stream().synchronize();
  auto start = std::chrono::steady_clock::now();
  run_call(step, sizes);
  stream().synchronize();
  std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
  note_call_(step, time.count());
}

void Executor::run_call(const plan::Step& step, Sizes& sizes) {
  const Callee& callee = engine_.callee(step);
  bool on_host = step.on_host || callee.built_in;
  bool copies = on_host && !engine_.device().shares_host_memory();
  auto operand = [&](ValueId value) {
    ir::Ints shape = sizes.shape(type(value));
    if (copies) return Tensor(type(value).dtype, shape);
    tempra_buffer place = frame_.place(value);
    return Tensor::view(static_cast<char*>(place.handle) + place.offset, type(value).dtype, shape,
                        on_host ? Device() : engine_.device().id());
  };
  std::vector<Tensor> inputs, outputs;
  try {
    for (ValueId value : step.inputs) {
      const Tensor& input = inputs.emplace_back(operand(value));
      if (copies) stream().download(input.data(), frame_.place(value), input.byte_size());
    }
    if (on_host) stream().synchronize();
    if (callee.built_in) {
      outputs = callee.built_in(inputs);
      if (outputs.size() != step.outputs.size()) fail(ErrorCode::invalid_engine, "a wrong call");
    }
    for (size_t i = 0; i < step.outputs.size(); ++i) {
      const ir::Type& wanted = type(step.outputs[i]);
      if (callee.built_in &&
          (outputs[i].dtype() != wanted.dtype || !sizes.match(wanted.shape, outputs[i].shape()))) {
        fail(ErrorCode::invalid_argument, "expected a result of shape {}, found {}",
             sizes.describe(wanted.shape), shape_text(outputs[i].shape()));
      }
      frame_.own(step.outputs[i], sizes.bytes(wanted));
      if (callee.custom) outputs.push_back(operand(step.outputs[i]));
    }
    if (callee.custom && !on_host) return run_on_stream(*callee.custom, inputs, outputs);
    if (callee.custom) callee.custom->run(inputs, outputs, nullptr);
    for (size_t i = 0; i < outputs.size() && (copies || callee.built_in); ++i) {
      stream().upload(frame_.place(step.outputs[i]), outputs[i].data(), outputs[i].byte_size());
    }
    stream().synchronize();
  } catch (const Error& error) {
    stream().drain();  // A copy may still use the host's tensors.
    throw Error(error.code(), fmt::format("layer {}: {}", quote(step.name), error.what()),
                step.nodes.empty() ? "" : step.nodes[0]);
  } catch (...) {
    stream().drain();
    throw;
  }
}

}  // namespace tempra::runtime

#include "context.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <deque>
#include <exception>
#include <mutex>
#include <utility>

#include "buffers.h"
#include "dlpack.h"
#include "objects.h"
#include "tempra/error.hpp"

namespace tempra::python {
namespace {

using Stream = std::optional<void*>;

/// A dict of Python tensors as the library takes them.
struct Binding {
  TensorMap tensors;
  std::vector<nb::object> owners;

  /// `convert` is `tempra._tensors.convert`, for whatever has no faster way.
  Binding(const nb::dict& values, nb::handle convert, Stream stream, bool writable) {
    owners.reserve(values.size());
    for (auto [key, value] : values) {
      std::string name;
      if (!nb::try_cast(key, name)) {
        throw Error(
            ErrorCode::invalid_argument,
            std::string("expected a str as a tensor's name, found ") + nb::repr(key).c_str());
      }
      try {
        tensors.emplace(name, take(key, value, convert, stream, writable));
      } catch (const Error& error) {
        throw Error(error.code(),
                    (writable ? "output '" : "input '") + name + "': " + error.what());
      }
    }
  }

  Tensor take(nb::handle name, nb::handle value, nb::handle convert, Stream stream, bool writable,
              bool is_item = false) {
    if (!writable && !is_item && value.is_none()) return Tensor::none();
    if (!writable && !is_item && (PyList_Check(value.ptr()) || PyTuple_Check(value.ptr()))) {
      std::vector<Tensor> items;
      for (nb::handle item : value) items.push_back(take(name, item, convert, stream, false, true));
      const DType dtype = items.empty() ? DType::float32 : items[0].dtype();
      return Tensor::sequence(dtype, std::move(items));
    }
    std::optional<Buffer> buffer = from_plain_array(value, writable);
    if (!buffer) buffer = from_exchange_table(value, stream, writable);
    if (!buffer) buffer = convert_slowly(name, value, convert, stream, writable);
    owners.push_back(std::move(buffer->owner));
    return std::move(buffer->tensor);
  }

  static Buffer convert_slowly(nb::handle name, nb::handle value, nb::handle convert, Stream stream,
                               bool writable) {
    // DLPack numbers CUDA's legacy default stream 1.
    const uintptr_t number = stream && *stream ? reinterpret_cast<uintptr_t>(*stream) : 1;
    const nb::object result = convert(name, value, number, writable);
    if (nb::isinstance<nb::capsule>(result)) {
      return from_capsule(nb::borrow<nb::capsule>(result), writable);
    }
    if (!nb::isinstance<Buffer>(result)) {
      throw Error(ErrorCode::invalid_argument, "__dlpack__ gave no DLPack capsule");
    }
    return {nb::cast<const Buffer&>(result).tensor, result};
  }

  /// The tensors' library has ordered its work before the caller's stream. Tempra's own streams
  /// have no handle to give it, so there it orders the default stream, which is waited for here.
  void wait_until_ready(Stream stream) const {
    if (stream) return;
    std::vector<Device> waited;
    auto wait = [&](const Device& device) {
      if (device.is_host() || std::ranges::count(waited, device) > 0) return;
      wait_for_default_stream(waited.emplace_back(device));
    };
    for (const auto& [name, tensor] : tensors) {
      wait(tensor.device());
      for (const Tensor& item : tensor.items()) wait(item.device());
    }
  }

  bool same_memory(const Binding& other) const {
    return std::equal(tensors.begin(), tensors.end(), other.tensors.begin(), other.tensors.end(),
                      [](const auto& a, const auto& b) {
                        return a.second.data() == b.second.data() &&
                               a.second.byte_size() == b.second.byte_size();
                      });
  }
};

/// Memory of Python's for the library to hold, and to let go of on any thread.
Tensor lend(const char* name, nb::handle value, nb::handle convert, Stream stream) {
  nb::dict values;
  values[name] = value;
  const Binding binding(values, convert, stream, true);
  unlocked([&] { binding.wait_until_ready(stream); });
  const Tensor& it = binding.tensors.at(name);
  return Tensor::view(it.data(), it.dtype(), it.shape(), it.device(),
                      share(nb::make_tuple(binding.owners[0], value)));
}

std::function<Tensor(uint64_t)> make_allocator(nb::handle allocator, nb::handle convert,
                                               Stream stream) {
  return [held = share(nb::make_tuple(allocator, convert)), stream](uint64_t bytes) {
    const nb::gil_scoped_acquire locked;
    try {
      return lend("allocator", (*held)[0](bytes), (*held)[1], stream);
    } catch (const nb::python_error& error) {
      throw Error(ErrorCode::out_of_memory, std::string("the context's allocator failed: ") +
                                                nb::repr(error.value()).c_str());
    }
  };
}

nb::object to_python(const Tensor& tensor) {
  if (tensor.kind() == Tensor::Kind::array) return nb::cast(Buffer{tensor, {}});
  if (tensor.kind() == Tensor::Kind::none) return nb::none();
  nb::list items;
  for (const Tensor& item : tensor.items()) items.append(to_python(item));
  return items;
}

nb::dict to_dict(const Engine& engine, const TensorMap& outputs) {
  nb::dict result;
  for (const TensorInfo& info : engine.outputs()) {
    result[nb::cast(info.name)] = to_python(outputs.at(info.name));
  }
  return result;
}

/// How an enqueued run ended. Any number of threads may wait for it, without the GIL.
class Outcome {
 public:
  Outcome(Event event, uint64_t number) : number(number), event_(std::move(event)) {}

  std::exception_ptr wait() {
    std::call_once(waited_, [&] {
      try {
        event_.wait();
      } catch (...) {
        error_ = std::current_exception();
      }
    });
    return error_;
  }

  const uint64_t number;  ///< A context's runs complete in the order of their numbers.

 private:
  Event event_;
  std::once_flag waited_;
  std::exception_ptr error_;
};

class PyContext {
 public:
  PyContext(Engine engine, Context context, Stream stream)
      : engine_(std::move(engine)), context_(std::move(context)), stream_(stream) {}
  PyContext(const PyContext&) = delete;
  ~PyContext() {
    while (!pending_.empty()) finish(pending_.back().outcome);
  }

  nb::dict run(const nb::dict& values, nb::handle convert) {
    const Binding inputs(values, convert, stream_, false);
    return to_dict(engine_, exclusively(inputs, [&] { return context_.run(inputs.tensors); }));
  }

  nb::list profile(const nb::dict& values, nb::handle convert) {
    const Binding inputs(values, convert, stream_, false);
    nb::list result;
    for (const auto& layer :
         exclusively(inputs, [&] { return context_.profile(inputs.tensors); })) {
      result.append(nb::make_tuple(layer.name, layer.tactic, layer.time_us));
    }
    return result;
  }

  std::shared_ptr<Outcome> enqueue(const nb::dict& input_values, const nb::dict& output_values,
                                   nb::handle convert) {
    Binding inputs(input_values, convert, stream_, false);
    Binding outputs(output_values, convert, stream_, true);
    if (pending_.size() >= most_pending) finish(pending_.front().outcome);
    auto outcome = exclusively(inputs, [&] {
      outputs.wait_until_ready(stream_);
      return std::make_shared<Outcome>(context_.enqueue(inputs.tensors, outputs.tensors), ++runs_);
    });
    // The new run keeps the same memory alive for longer, so a loop holds one entry.
    std::optional<Pending> replaced;
    if (!pending_.empty() && pending_.back().outcome->number < outcome->number &&
        pending_.back().inputs.same_memory(inputs) &&
        pending_.back().outputs.same_memory(outputs)) {
      replaced = std::move(pending_.back());
      pending_.pop_back();
    }
    pending_.push_back({outcome, std::move(inputs), std::move(outputs)});
    return outcome;
  }

  void trim() {
    while (!pending_.empty()) finish(pending_.back().outcome);
    const nb::gil_scoped_release unlocked;
    const std::lock_guard lock(mutex_);
    context_.trim();
  }

  /// Waits for a run, and lets go of its tensors and those of earlier runs.
  std::exception_ptr finish(std::shared_ptr<Outcome> outcome) {
    std::exception_ptr error;
    {
      const nb::gil_scoped_release unlocked;
      error = outcome->wait();
    }
    // Releasing a tensor can run Python code, so that waits until the queue is in order.
    std::deque<Pending> all = std::exchange(pending_, {});
    for (Pending& run : all) {
      if (run.outcome->number > outcome->number) pending_.push_back(std::move(run));
    }
    return error;
  }

 private:
  struct Pending {
    std::shared_ptr<Outcome> outcome;
    Binding inputs;
    Binding outputs;
  };
  /// Bounds the memory held for a caller that never waits.
  static constexpr size_t most_pending = 32;

  template <typename Call>
  auto exclusively(const Binding& inputs, Call call) -> decltype(call()) {
    const nb::gil_scoped_release unlocked;
    const std::lock_guard lock(mutex_);
    inputs.wait_until_ready(stream_);
    return call();
  }

  Engine engine_;
  Context context_;  // Guarded by mutex_, as is runs_.
  Stream stream_;
  std::mutex mutex_;
  uint64_t runs_ = 0;
  std::deque<Pending> pending_;  // Guarded by the GIL.
};

struct PyEvent {
  nb::object context;
  std::shared_ptr<Outcome> outcome;
};

}  // namespace

void add_sample(BuildOptions& options, const nb::dict& values, nb::handle convert) {
  const Binding binding(values, convert, {}, false);
  TensorMap sample;
  unlocked([&] {
    binding.wait_until_ready({});
    for (const auto& [name, tensor] : binding.tensors) sample.emplace(name, copy_to(tensor, {}));
  });
  options.samples.push_back(std::move(sample));
}

void bind_runs(nb::module_& module, nb::class_<Engine>& engine) {
  nb::class_<PyEvent>(module, "Event").def("wait", [](const PyEvent& event) {
    if (const auto error = nb::cast<PyContext&>(event.context).finish(event.outcome)) {
      std::rethrow_exception(error);
    }
  });

  nb::class_<PyContext>(module, "Context")
      .def("run", &PyContext::run)
      .def("profile", &PyContext::profile)
      .def("trim", &PyContext::trim)
      .def("enqueue", [](nb::pointer_and_handle<PyContext> self, const nb::dict& inputs,
                         const nb::dict& outputs, nb::handle convert) {
        return PyEvent{nb::borrow(self.h), self.p->enqueue(inputs, outputs, convert)};
      });

  engine.def("run", [](const Engine& self, const nb::dict& values, nb::handle convert) {
    const Binding inputs(values, convert, std::nullopt, false);
    TensorMap outputs;
    {
      const nb::gil_scoped_release unlocked;
      inputs.wait_until_ready(std::nullopt);
      outputs = self.run(inputs.tensors);
    }
    return to_dict(self, outputs);
  });
  engine.def(
      "context",
      [](const Engine& self, std::optional<uintptr_t> handle, const std::string& graph_mode,
         nb::handle arena, nb::handle allocator, nb::handle convert) {
        ContextOptions options{.graph_mode = graph_mode};
        if (handle) options.stream = reinterpret_cast<void*>(*handle);
        if (!arena.is_none()) options.arena = lend("arena", arena, convert, options.stream);
        if (!allocator.is_none())
          options.allocator = make_allocator(allocator, convert, options.stream);
        const nb::gil_scoped_release unlocked;
        return new PyContext(self, self.context(options), options.stream);
      },
      nb::arg("stream").none(), nb::arg("graph_mode"), nb::arg("arena").none(),
      nb::arg("allocator").none(), nb::arg("convert"), nb::rv_policy::take_ownership);
}

}  // namespace tempra::python

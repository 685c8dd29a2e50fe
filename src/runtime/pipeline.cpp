#include "runtime/pipeline.h"

#include <algorithm>
#include <chrono>

#include "base/error.h"
#include "base/settings.h"

namespace tempra::runtime {
namespace {

/// A smaller array is copied on the kernels' stream, where it costs less than a second wait would.
constexpr uint64_t kLeastStaged = uint64_t{128} << 10;
/// The device idles while the next run's thread wakes, so that thread stays awake for this long.
constexpr std::chrono::milliseconds kLongestSpin{2};

/// The inputs, then the outputs.
template <typename SomeRequest>
auto& operand(SomeRequest& request, size_t index) {
  size_t inputs = request.inputs.size();
  return index < inputs ? request.inputs[index] : request.outputs[index - inputs];
}

size_t operand_count(const Request& request) {
  return request.inputs.size() + request.outputs.size();
}

bool overwrites_an_input(const device::Device& device, const Request& request) {
  return std::any_of(request.inputs.begin(), request.inputs.end(), [&](const Tensor& input) {
    return std::any_of(request.outputs.begin(), request.outputs.end(),
                       [&](const Tensor& output) { return overlap(device, input, output); });
  });
}

}  // namespace

void Pipeline::Gate::wait_for(uint64_t count, bool spin) {
  if (spin && count_ + 1 == count) {
    auto end = std::chrono::steady_clock::now() + kLongestSpin;
    while (count_ < count && std::chrono::steady_clock::now() < end) std::this_thread::yield();
  }
  if (count_ >= count) return;
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return count_ >= count; });
}

void Pipeline::Gate::advance() {
  {
    std::lock_guard lock(mutex_);
    ++count_;
  }
  changed_.notify_all();
}

Pipeline::Pipeline(const Engine& engine, Compute compute)
    : engine_(engine), compute_(std::move(compute)), pins_(config::integer("cuda_pinned") != 0) {
  for (size_t i = 0; i < kCarriers; ++i) carriers_.emplace_back(engine.device());
}

Pipeline::~Pipeline() { finished_.wait_for(posted_); }

bool Pipeline::is_staged(const Tensor& tensor) const {
  device::Device& device = engine_.device();
  return tensor.device().is_host() && tensor.byte_size() >= kLeastStaged &&
         !device.shares_host_memory() && !device.is_synchronous() && !is_mapped(device, tensor);
}

/// The first that is idle, so that lone runs keep to one set of buffers and one graph.
Pipeline::Carrier& Pipeline::choose_carrier(const Request& request) {
  bool copies = false;
  for (size_t i = 0; i < operand_count(request); ++i) copies |= is_staged(operand(request, i));
  if (copies) {
    uint64_t finished = finished_.count();
    auto sooner = [&](const Carrier& a, const Carrier& b) {
      return std::max(a.last_posted, finished) < std::max(b.last_posted, finished);
    };
    last_carrier_ =
        std::min_element(carriers_.begin(), carriers_.end(), sooner) - carriers_.begin();
  }
  return carriers_[last_carrier_];
}

std::shared_future<void> Pipeline::post(Request request) {
  Carrier& carrier = choose_carrier(request);
  std::future<void> done = carrier.worker.post(std::packaged_task<void()>(
      [this, &carrier, request = std::move(request), number = posted_ + 1]() mutable {
        carry(carrier, std::move(request), number);
      }));
  carrier.last_posted = ++posted_;
  return done.share();
}

void Pipeline::carry(Carrier& carrier, Request request, uint64_t number) {
  Replaced replaced;
  // A run that has failed still takes its turns.
  std::exception_ptr failure;
  auto attempt = [&](const auto& phase) {
    try {
      phase();
    } catch (...) {
      if (!failure) failure = std::current_exception();
    }
  };

  sent_.wait_for(number - 1);
  attempt([&] {
    wait_for_writers(carrier, request, number);
    upload(carrier, request, replaced);
  });
  sent_.advance();

  computed_.wait_for(number - 1, true);
  if (!failure) {
    attempt([&] {
      if (!compute_in_line(carrier, request)) compute_alone(carrier, request, replaced);
    });
  }
  computed_.advance();
  if (failure) attempt([&] { carrier.uploaded.wait(); });

  finished_.wait_for(number - 1);
  if (!failure && !carrier.downloads.empty()) {
    attempt([&] {
      if (!downloader_) downloader_.emplace(engine_, pins_);
      downloader_->download(carrier.downloads);
    });
  }
  finished_.advance();
  if (failure) std::rethrow_exception(failure);
}

/// Waits for the earlier runs that have yet to write an array which this one would touch sooner.
void Pipeline::wait_for_writers(Carrier& carrier, const Request& request, uint64_t number) {
  carrier.number = number;
  carrier.host_outputs.clear();
  for (const Carrier& other : carriers_) {
    for (const Tensor& written : other.host_outputs) {
      auto reads = [&](const Tensor& input) { return overlap(engine_.device(), input, written); };
      auto writes = [&](const Tensor& output) { return !is_staged(output) && reads(output); };
      if (std::any_of(request.inputs.begin(), request.inputs.end(), reads) ||
          std::any_of(request.outputs.begin(), request.outputs.end(), writes)) {
        finished_.wait_for(other.number);
      }
    }
  }
  for (const Tensor& output : request.outputs) {
    if (!output.device().is_host() || engine_.device().is_synchronous()) continue;
    carrier.host_outputs.push_back(Tensor::view(output.data(), output.dtype(), output.shape()));
  }
}

void Pipeline::grow_buffers(Carrier& carrier, const Request& request) {
  carrier.buffers.resize(operand_count(request));
  for (size_t i = 0; i < carrier.buffers.size(); ++i) {
    const Tensor& tensor = operand(request, i);
    Tensor& buffer = carrier.buffers[i];
    if (!is_staged(tensor) || buffer.byte_size() >= tensor.byte_size()) continue;
    buffer = {};
    buffer = engine_.device().make_tensor(tensor.dtype(), tensor.shape(), engine_.account());
  }
}

/// Puts tensors on the device in the place of the large host arrays, which move to `replaced`.
void Pipeline::upload(Carrier& carrier, Request& request, Replaced& replaced) {
  std::lock_guard lock(buffers_mutex_);
  carrier.uploads.clear();
  carrier.downloads.clear();
  carrier.has_buffers = false;
  try {
    grow_buffers(carrier, request);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::out_of_memory) throw;
    carrier.buffers.clear();
    return;
  }
  carrier.has_buffers = true;
  for (size_t i = 0; i < carrier.buffers.size(); ++i) {
    Tensor& tensor = operand(request, i);
    if (!is_staged(tensor)) continue;
    const Tensor& buffer = carrier.buffers[i];
    (i < request.inputs.size() ? carrier.uploads : carrier.downloads)
        .push_back({tensor.data<char>(), engine_.device().locate(buffer), tensor.byte_size()});
    replaced.emplace_back(i, tensor);
    tensor = Tensor::view(buffer.data(), tensor.dtype(), tensor.shape(), buffer.device());
  }
  if (carrier.uploads.empty()) return;
  if (!uploader_) uploader_.emplace(engine_, pins_);
  uploader_->upload(carrier.uploads, carrier.uploaded);
}

/// False where memory is short, and the run may start again.
bool Pipeline::compute_in_line(Carrier& carrier, Request& request) {
  if (!carrier.has_buffers) return false;
  size_t mark = request.sizes.mark();
  try {
    compute_(request, carrier.uploads.empty() ? nullptr : &carrier.uploaded);
    return true;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::out_of_memory || overwrites_an_input(engine_.device(), request))
      throw;
    request.sizes.forget_since(mark);
    return false;
  }
}

void Pipeline::compute_alone(Carrier& carrier, Request& request, const Replaced& replaced) {
  finished_.wait_for(carrier.number - 1);
  std::lock_guard lock(buffers_mutex_);
  for (Carrier& each : carriers_) {
    each.uploaded.wait();
    each.buffers.clear();
    each.has_buffers = false;
  }
  for (const auto& [index, tensor] : replaced) operand(request, index) = tensor;
  carrier.downloads.clear();
  compute_(request, nullptr);
}

}  // namespace tempra::runtime

#include "runtime/context.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "device/timer.h"

namespace tempra::runtime {

Context::Context(std::shared_ptr<const Engine> engine, const ContextOptions& options)
    : engine_(std::move(engine)),
      own_stream_(!options.stream),
      life_(tracking::Kind::contexts, 0,
            [&] { return "a context of " + engine_->account()->name; }),
      executor_(*engine_, options) {
  executor_.reserve();
}

Context::~Context() {
  pipeline_.reset();
  try {
    // The event, not the stream: the caller's may be gone by now.
    if (last_event_) last_event_->wait();
  } catch (const Error& error) {
    log_line(Severity::debug, "a context's last run failed: {}", error.what());
  }
}

void Context::fail_on_index(uint32_t tag, bool certain) const {
  const auto& layers = engine_->program().layers;
  if (tag - 1 >= layers.size()) fail(ErrorCode::invalid_argument, "an index is out of range");
  const plan::Step& layer = *layers[tag - 1];
  throw Error(ErrorCode::invalid_argument,
              fmt::format("layer {}: an index is out of range{}", quote(layer.name),
                          certain ? "" : ", in this run or one that was in flight with it"),
              layer.name);
}

void Context::note_faults(uint64_t complete) {
  constexpr size_t kMostFaults = 1024;
  if (complete <= examined_) return;
  if (uint32_t tag = executor_.stream().take_fault()) {
    if (faults_.size() == kMostFaults) {
      faults_[1].first = faults_[0].first;
      faults_.pop_front();
    }
    faults_.push_back({examined_ + 1, enqueued_, tag});
  }
  examined_ = complete;
}

void Context::run_and_wait(Request& request, const Interceptor& interceptor,
                           const device::Event* ready) {
  std::lock_guard lock(mutex_);
  if (examined_ < enqueued_) {
    last_event_->wait();
    note_faults(enqueued_);
  }
  try {
    if (ready != nullptr) executor_.stream().follow(*ready);
    executor_.start(request, interceptor);
    executor_.stream().synchronize();
  } catch (...) {
    executor_.stream().drain();
    // A bad index leaves wrong values, which may be what a host step then refused.
    if (uint32_t tag = executor_.stream().take_fault()) fail_on_index(tag, true);
    throw;
  }
  if (uint32_t tag = executor_.stream().take_fault()) fail_on_index(tag, true);
}

TensorMap Context::run(const TensorMap& inputs, const Observer& observer) {
  if (executor_.stream().is_captured()) {
    fail(ErrorCode::invalid_argument,
         "the stream is being captured, so a run cannot wait for it; use enqueue");
  }
  Request request = make_request(*engine_, inputs, nullptr, callers_stream());
  if (last_job_.valid()) last_job_.wait();
  Interceptor observe;
  if (observer) {
    observe = [&](int layer, const Sizes& sizes, const auto& launch) {
      launch(false);
      observer(*engine_->program().layers[layer], sizes.values(),
               [&](ValueId value) { return executor_.read(value, sizes); });
    };
  }
  try {
    run_and_wait(request, observe);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::out_of_memory || !pipeline_) throw;
    pipeline_.reset();  // Its buffers are idle.
    return run(inputs, observer);
  }
  TensorMap outputs;
  for (size_t i = 0; i < request.outputs.size(); ++i) {
    outputs.emplace(engine_->model().graph.output_names[i], std::move(request.outputs[i]));
  }
  return outputs;
}

Context::Ticket Context::enqueue(const TensorMap& inputs, const TensorMap& outputs) {
  Request request = make_request(*engine_, inputs, &outputs, callers_stream());
  // The pipeline takes what would hold the caller up. Work on the caller's own stream cannot go
  // there: it must come before whatever the caller puts on that stream next.
  bool blocks = own_stream_ && (request.has_host_tensors || engine_->program().has_host_steps());
  bool busy =
      last_job_.valid() && last_job_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
  if (engine_->device().is_synchronous() || blocks || busy) {
    if (!pipeline_) {
      pipeline_.emplace(*engine_, [this](Request& taken, const device::Event* ready) {
        run_and_wait(taken, {}, ready);
      });
    }
    return {last_job_ = pipeline_->post(std::move(request))};
  }
  last_job_ = {};

  std::lock_guard lock(mutex_);
  if (executor_.stream().is_captured()) {
    executor_.start(request, {}, true);
    return {};
  }
  try {
    executor_.start(request);
  } catch (...) {
    // The stream is drained, so any fault is now on record. It must not wait for a later run.
    if (last_event_ && examined_ < enqueued_) note_faults(enqueued_);
    executor_.stream().take_fault();
    throw;
  }
  last_event_.reset();
  auto unused = std::find_if(events_.begin(), events_.end(),
                             [](const auto& event) { return event.use_count() == 1; });
  last_event_ = unused != events_.end()
                    ? *unused
                    : events_.emplace_back(std::make_shared<device::Event>(engine_->device()));
  executor_.stream().record(*last_event_);
  return {{}, last_event_, ++enqueued_};
}

void Context::wait(const Ticket& ticket) {
  if (ticket.job.valid()) return std::shared_future(ticket.job).get();
  if (!ticket.event) return;
  ticket.event->wait();
  std::lock_guard lock(mutex_);
  note_faults(ticket.number);
  for (const Fault& fault : faults_) {
    if (fault.first <= ticket.number && ticket.number <= fault.last) {
      fail_on_index(fault.tag, fault.first == fault.last);
    }
  }
}

void Context::trim() {
  pipeline_.reset();
  std::lock_guard lock(mutex_);
  if (last_event_) last_event_->wait();
  executor_.release();
}

std::vector<LayerTime> Context::profile(const TensorMap& inputs) {
  constexpr int kSamples = 5;
  run(inputs);
  const auto& layers = engine_->program().layers;
  const plan::Plan& plan = engine_->plan();
  std::vector<LayerTime> rows;
  std::map<const plan::Step*, size_t> places;
  int point = executor_.point();
  for (int block = plan.points[point].block; block < plan.end_block(point); ++block) {
    for (const plan::Step& step : plan.blocks[block].steps) {
      bool calls = step.kind == plan::Step::Kind::call;
      if (!calls && step.kind != plan::Step::Kind::launch) continue;
      places[&step] = rows.size();
      rows.push_back({step.name, calls ? tactic_of_call(step) : plan.kernels[step.kernel].tactic});
    }
  }
  std::vector<double> times;
  auto stop_timing = [](Executor* executor) { executor->time_calls({}); };
  std::unique_ptr<Executor, decltype(stop_timing)> timed(&executor_);
  timed->time_calls([&](const plan::Step& call, double time) { times[places.at(&call)] += time; });
  // A synchronous device is timed in whole runs, where each layer finds the caches as it would.
  // Elsewhere a lone launch would be lost in the cost of starting it.
  bool synchronous = engine_->device().is_synchronous();
  for (int round = 0; round < (synchronous ? kSamples : 1); ++round) {
    times.assign(rows.size(), 0);
    Request request = make_request(*engine_, inputs, nullptr);
    run_and_wait(request, [&](int layer, const Sizes&, const auto& launch) {
      uint32_t flags = engine_->plan().kernels[layers[layer]->kernel].tactic_flags;
      device::Timer timer(executor_.stream(), launch, (flags & TEMPRA_TACTIC_CAPTURABLE) != 0);
      double time = synchronous ? timer.first_time() : timer.sample();
      for (int i = 1; !synchronous && i < kSamples; ++i) time = std::min(time, timer.sample());
      times[places.at(layers[layer])] += time;
    });
    for (size_t i = 0; i < rows.size(); ++i) {
      rows[i].time_us = round == 0 ? times[i] : std::min(rows[i].time_us, times[i]);
    }
  }
  return rows;
}

}  // namespace tempra::runtime

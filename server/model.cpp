#include "model.h"

#include <algorithm>

#include "refusal.h"
#include "tempra/error.hpp"

namespace tempra::server {

Model::Model(std::string name, std::vector<Engine> engines, const Options& options,
             Metrics& metrics)
    : name_(std::move(name)),
      engines_(std::move(engines)),
      options_(options),
      metrics_(metrics),
      batching_(find_batching(engine(), options.max_batch)),
      failed_(engines_.size()) {
  std::string devices;
  try {
    for (size_t i = 0; i < engines_.size(); ++i) {
      const Device& device = engines_[i].device();
      devices += (i > 0 ? ", " : "") + device.id();
      // With two, one's copies lie under the other's kernels.
      int contexts = options.contexts > 0 ? options.contexts : device.is_host() ? 1 : 2;
      while (contexts-- > 0) workers_.emplace_back(&Model::work, this, i, engines_[i].context());
    }
  } catch (...) {
    stop();
    throw;
  }
  options.log(fmt::format("'{}' runs on {}, {}", name_, devices,
                          batching_.most > 0 ? fmt::format("in batches of up to {}", batching_.most)
                                             : "each request alone: " + batching_.why_not));
}

Model::~Model() { stop(); }

void Model::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

std::string Model::problem() const {
  std::lock_guard lock(mutex_);
  return problem_;
}

TensorMap Model::infer(TensorMap inputs) {
  const int64_t rows = rows_of(inputs);
  Job job{std::move(inputs), rows >= batching_.least && rows < batching_.most ? rows : 0,
          Clock::now()};
  std::future<TensorMap> outputs = job.outputs.get_future();
  {
    std::lock_guard lock(mutex_);
    if (!problem_.empty()) throw Refusal(503, "{}", problem_);
    if (queue_.size() >= options_.max_queue)
      throw Refusal(429, "the queue of '{}' is full, with {} requests", name_, queue_.size());
    queue_.push_back(std::move(job));
  }
  changed_.notify_all();
  return outputs.get();
}

Model::Jobs Model::take_batch(Jobs::iterator first) {
  std::vector<Jobs::iterator> chosen = {first};
  int64_t room = first->rows > 0 ? batching_.most - first->rows : 0;
  for (auto job = std::next(first); job != queue_.end() && room > 0; ++job) {
    if (job->rows == 0 || job->rows > room || !can_join(first->inputs, job->inputs)) continue;
    room -= job->rows;
    chosen.push_back(job);
  }
  Jobs jobs;
  if (room > 0 && Clock::now() < first->arrival + options_.batch_delay) return jobs;
  for (Jobs::iterator job : chosen) jobs.splice(jobs.end(), queue_, job);
  return jobs;
}

Model::Jobs Model::take(size_t device) {
  std::unique_lock lock(mutex_);
  while (!stopping_ && !failed_[device]) {
    for (auto first = queue_.begin(); first != queue_.end(); ++first) {
      if (Jobs jobs = take_batch(first); !jobs.empty()) return jobs;
    }
    if (queue_.empty()) {
      changed_.wait(lock);
    } else {
      changed_.wait_until(lock, queue_.front().arrival + options_.batch_delay);
    }
  }
  return {};
}

void Model::run(size_t device, Context& context, Jobs& jobs) {
  const auto start = Clock::now();
  std::vector<TensorMap> results;
  try {
    std::vector<const TensorMap*> requests;
    for (const Job& job : jobs) requests.push_back(&job.inputs);
    results = run_joined(context, requests);
  } catch (const std::exception& failure) {
    const auto* error = dynamic_cast<const Error*>(&failure);
    if (error != nullptr && error->code() == ErrorCode::device) throw;
    if (jobs.size() == 1) {
      jobs.front().outputs.set_exception(std::current_exception());
      return jobs.clear();
    }
    // A bad index in one request must not fail the others.
    for (Jobs one; !jobs.empty();) {
      one.splice(one.end(), jobs, jobs.begin());
      try {
        run(device, context, one);
      } catch (...) {
        jobs.splice(jobs.begin(), one);
        throw;
      }
    }
    return;
  }
  const std::string labels = Metrics::labels(name_, "device", engines_[device].device().id());
  metrics_.add(Metrics::runs, labels, 1);
  metrics_.add(Metrics::run_requests, labels, static_cast<double>(jobs.size()));
  metrics_.add(Metrics::run_seconds, labels,
               std::chrono::duration<double>(Clock::now() - start).count());
  for (auto result = results.begin(); Job & job : jobs) job.outputs.set_value(std::move(*result++));
  jobs.clear();
}

void Model::work(size_t device, Context context) {
  for (Jobs jobs; !(jobs = take(device)).empty();) {
    // A device that is lost fails every later call, so one more try tells that from a passing
    // fault.
    for (int tries = 2; !jobs.empty();) {
      try {
        run(device, context, jobs);
      } catch (const std::exception& error) {
        if (--tries == 0) return retire(device, error.what(), jobs);
      }
    }
  }
}

void Model::retire(size_t device, const std::string& why, Jobs& unanswered) {
  const std::string problem =
      fmt::format("'{}' has lost {}: {}", name_, engines_[device].device().id(), why);
  options_.log(problem);
  std::lock_guard lock(mutex_);
  failed_[device] = true;
  queue_.splice(queue_.begin(), unanswered);
  changed_.notify_all();
  if (std::find(failed_.begin(), failed_.end(), false) != failed_.end()) return;
  problem_ = problem;
  for (Job& job : queue_)
    job.outputs.set_exception(std::make_exception_ptr(Refusal(503, "{}", problem)));
  queue_.clear();
}

void Model::add_gauges(Metrics& gauges) const {
  std::lock_guard lock(mutex_);
  gauges.add(Metrics::queued, Metrics::labels(name_), static_cast<double>(queue_.size()));
  for (size_t i = 0; i < engines_.size(); ++i) {
    const std::string labels = Metrics::labels(name_, "device", engines_[i].device().id());
    gauges.add(Metrics::up, labels, failed_[i] ? 0 : 1);
    gauges.add(Metrics::memory, labels, static_cast<double>(engines_[i].memory_stats().in_use));
  }
}

}  // namespace tempra::server

// What every tactic prepares: a list of steps, and the workspace that they share.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <span>
#include <vector>

#include "pool.h"
#include "sdk/backend.h"

namespace tempra::cpu {

using ir::Ints;
using Symbols = std::span<const int64_t>;

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

/// Part `index` of `count` nearly equal parts of [0, size), cut at multiples of `unit`.
struct Part {
  Part(int64_t size, int64_t count, int64_t index, int64_t unit = 1)
      : begin(divide_up(size, unit) * index / count * unit),
        size(std::min(divide_up(size, unit) * (index + 1) / count * unit, size) - begin) {}
  int64_t begin;
  int64_t size;
};

/// Work is done by the time that a call returns.
class Stream : public sdk::Stream {
 public:
  explicit Stream(int threads) : team(threads) {}

  void copy(tempra_buffer to, tempra_buffer from, uint64_t size, int kind) override;
  uint32_t take_fault() override { return fault.exchange(0); }
  std::unique_ptr<sdk::Event> make_event() override;
  void record(sdk::Event& event) override;

  Team team;
  const int64_t elementwise_threshold = sdk::setting_number("elementwise_threshold").value();
  const int64_t reduction_threshold = sdk::setting_number("reduction_threshold").value();
  std::atomic<uint32_t> fault = 0;
};

/// A place in the workspace. Each member of the team has its own, `step` bytes after the last.
struct Area {
  int64_t offset = 0;
  int64_t step = 0;
};

/// One launch, as its steps see it.
struct Launch {
  Stream& stream;
  std::span<void* const> buffers;  ///< By value, for those in memory.
  void* output;
  char* workspace;
  Area registers;
  uint32_t tag;

  template <typename T = void>
  T* at(Area area, int member = 0) const {
    return reinterpret_cast<T*>(workspace + area.offset + area.step * member);
  }
  template <typename Body>
  void parallel(int64_t tasks, const Body& body) const {
    stream.team.run(tasks, body);
  }
  void report_bad_index() const {
    uint32_t none = 0;
    stream.fault.compare_exchange_strong(none, tag);
  }
};

class Schedule : public sdk::Prepared {
 public:
  using Step = std::function<void(const Launch&)>;

  Schedule(const ir::Graph& graph, Stream& stream, Symbols symbols);

  Team& team() const { return stream_.team; }
  int threads() const { return stream_.team.threads(); }
  Symbols symbols() const { return symbols_; }
  int64_t size(const Dim& dim) const { return dim.evaluate(symbols_); }
  Ints sizes(const Shape& shape) const { return evaluate(shape, symbols_); }
  /// Into how many tasks to cut work on this many elements, where each costs about a cycle.
  int64_t tasks_for(int64_t elements) const { return cut(elements, stream_.elementwise_threshold); }
  /// The same for work that folds them.
  int64_t tasks_for_terms(int64_t terms) const { return cut(terms, stream_.reduction_threshold); }

  Area reserve(int64_t bytes);
  Area reserve_for_each_thread(int64_t bytes);
  /// Launch::registers is shared by all nests, as a thread is in one at a time.
  void need_registers(int64_t bytes);
  void add(Step step) { steps_.push_back(std::move(step)); }
  /// The output of the steps so far goes to the workspace, where later ones find it as `value`.
  void divert(ir::ValueId value);

  uint64_t workspace() const override { return workspace_ + registers_ * threads(); }
  void launch(const tempra_launch& launch) override;

 private:
  int64_t cut(int64_t work, int64_t threshold) const;

  const ir::Graph& graph_;
  Stream& stream_;
  Ints symbols_;
  std::vector<void*> buffers_;
  std::vector<Step> steps_;
  int64_t workspace_ = 0;
  int64_t registers_ = 0;
  ir::ValueId diverted_ = -1;
  size_t diverted_steps_ = 0;
  Area diverted_area_;
};

/// A tactic for one region, at any sizes.
class Kernel : public sdk::Kernel {
 public:
  explicit Kernel(const sdk::Region& region) : region_(region), graph_(region.graph) {}
  std::unique_ptr<sdk::Prepared> prepare(sdk::Stream& stream, Symbols symbols) const final;
  virtual void plan(Schedule& schedule) const = 0;

 protected:
  ir::ValueId result() const { return graph_.outputs[0]; }

  const sdk::Region& region_;
  const ir::Graph& graph_;
};

}  // namespace tempra::cpu

#include "schedule.h"

#include <chrono>
#include <cstring>

namespace tempra::cpu {
namespace {

constexpr int64_t kLine = 64;

struct Event : sdk::Event {
  void wait() override {}
  double microseconds_since(sdk::Event& earlier) override {
    return std::chrono::duration<double, std::micro>(time - static_cast<Event&>(earlier).time)
        .count();
  }

  std::chrono::steady_clock::time_point time;
};

}  // namespace

void Stream::copy(tempra_buffer to, tempra_buffer from, uint64_t size, int /*kind*/) {
  std::memmove(sdk::address(to), sdk::address(from), size);
}

std::unique_ptr<sdk::Event> Stream::make_event() { return std::make_unique<Event>(); }

void Stream::record(sdk::Event& event) {
  static_cast<Event&>(event).time = std::chrono::steady_clock::now();
}

Schedule::Schedule(const ir::Graph& graph, Stream& stream, Symbols symbols)
    : graph_(graph),
      stream_(stream),
      symbols_(symbols.begin(), symbols.end()),
      buffers_(graph.values.size()) {}

int64_t Schedule::cut(int64_t work, int64_t threshold) const {
  if (threads() == 1) return 1;
  return std::clamp<int64_t>(work / divide_up(threshold, 2), 1, int64_t{4} * threads());
}

Area Schedule::reserve(int64_t bytes) {
  Area area{workspace_};
  workspace_ += round_up(bytes, kLine);
  return area;
}

Area Schedule::reserve_for_each_thread(int64_t bytes) {
  int64_t step = round_up(bytes, kLine);
  return {reserve(step * threads()).offset, step};
}

void Schedule::need_registers(int64_t bytes) {
  registers_ = std::max(registers_, round_up(bytes, kLine));
}

void Schedule::divert(ir::ValueId value) {
  const ir::Type& type = graph_.type(value);
  diverted_ = value;
  diverted_steps_ = steps_.size();
  diverted_area_ = reserve(size(type.size()) * static_cast<int64_t>(dtype_size(type.dtype)));
}

void Schedule::launch(const tempra_launch& launch) {
  for (size_t i = 0; i < graph_.inputs.size(); ++i) {
    buffers_[graph_.inputs[i]] = sdk::address(launch.inputs[i]);
  }
  auto* workspace = static_cast<char*>(sdk::address(launch.workspace));
  Launch state{stream_, buffers_, nullptr, workspace, {workspace_, registers_}, launch.tag};
  if (diverted_ >= 0) buffers_[diverted_] = state.at(diverted_area_);
  for (size_t i = 0; i < steps_.size(); ++i) {
    state.output = i < diverted_steps_ ? buffers_[diverted_] : sdk::address(launch.outputs[0]);
    steps_[i](state);
  }
}

std::unique_ptr<sdk::Prepared> Kernel::prepare(sdk::Stream& stream, Symbols symbols) const {
  auto schedule = std::make_unique<Schedule>(graph_, static_cast<Stream&>(stream), symbols);
  plan(*schedule);
  return schedule;
}

}  // namespace tempra::cpu

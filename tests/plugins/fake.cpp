#include "fake.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>

#include "base/dtype.h"
#include "base/error.h"
#include "fake_graph.h"
#include "reference/evaluate.h"
#include "sdk/backend.h"

tempra::fake::State* tempra_fake_state() {
  static tempra::fake::State state;
  return &state;
}

namespace tempra::fake {
namespace {

Counts& counts() { return tempra_fake_state()->counts; }

bool overlap(const Tensor& a, const Tensor& b) {
  return a.size() > 0 && b.size() > 0 && a.data<char>() < b.data<char>() + b.byte_size() &&
         b.data<char>() < a.data<char>() + a.byte_size();
}

/// Live allocations. Work that strays outside them, or outlives them, fails.
class Memory {
 public:
  explicit Memory(bool addresses) : mask_(addresses ? 0 : uintptr_t{1} << 62) {}

  void* allocate(uint64_t size) {
    ++counts().allocations;
    auto* data = static_cast<char*>(std::aligned_alloc(256, (size + 255) / 256 * 256));
    std::memset(data, 0xff, size);
    std::lock_guard lock(mutex_);
    live_[data] = size;
    return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(data) ^ mask_);
  }

  void release(void* handle) {
    std::lock_guard lock(mutex_);
    live_.erase(start({handle, 0}));
    std::free(start({handle, 0}));
  }

  char* at(tempra_buffer buffer, uint64_t size) {
    char* data = start(buffer);
    std::lock_guard lock(mutex_);
    auto block = live_.upper_bound(data);
    if (size > 0 && (block-- == live_.begin() || data + size > block->first + block->second)) {
      fail(ErrorCode::device, "{} bytes lie outside the device's memory", size);
    }
    return data;
  }

  void* pin(uint64_t size) {
    auto* data = static_cast<char*>(std::malloc(size));
    counts().pinned_bytes += static_cast<int>(size);
    std::lock_guard lock(mutex_);
    pinned_[data] = size;
    return data;
  }

  void unpin(void* address) {
    std::lock_guard lock(mutex_);
    pinned_.erase(static_cast<char*>(address));
    std::free(address);
  }

  bool is_pinned(const void* address, uint64_t size) {
    const auto* data = static_cast<const char*>(address);
    std::lock_guard lock(mutex_);
    auto block = pinned_.upper_bound(data);
    if (block == pinned_.begin()) return false;
    --block;
    return data + size <= block->first + block->second;
  }

 private:
  char* start(tempra_buffer buffer) const {
    return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(buffer.handle) ^ mask_) +
           buffer.offset;
  }

  uintptr_t mask_;
  std::mutex mutex_;
  std::map<char*, uint64_t> live_;
  std::map<const char*, uint64_t> pinned_;
};

struct Queue {
  std::recursive_mutex mutex;
  std::deque<Work> work;
  double clock = 0;
  uint32_t fault = 0;
};

void run_until(Queue& queue, const double& time) {
  std::lock_guard lock(queue.mutex);
  while (time < 0) {
    Work next = std::move(queue.work.front());
    queue.work.pop_front();
    next();
  }
}

struct Event : sdk::Event {
  void wait() override { run_until(*queue, *time); }

  double microseconds_since(sdk::Event& earlier) override {
    ++counts().timings;
    return *time - *static_cast<Event&>(earlier).time;
  }

  std::shared_ptr<Queue> queue;
  std::shared_ptr<double> time;
  Graph::Mark mark;
};

struct Stream : sdk::Stream {
  Stream(Memory& memory, bool captures) : memory(memory), captures(captures) {}

  void push(Work work, std::vector<Graph::Access> accesses = {}) {
    std::lock_guard lock(queue->mutex);
    if (capture) return capture->add(std::move(work), std::move(accesses));
    queue->work.push_back(std::move(work));
  }

  void copy(tempra_buffer to, tempra_buffer from, uint64_t size, int kind) override {
    counts().uploads += kind == TEMPRA_COPY_TO_DEVICE;
    if (kind != TEMPRA_COPY_ON_DEVICE) {
      bool pinned = memory.is_pinned(sdk::address(kind == TEMPRA_COPY_TO_HOST ? to : from), size);
      ++(pinned ? counts().pinned_copies : counts().pageable_copies);
    }
    push([=, &memory = memory] {
      if (const auto& hook = tempra_fake_state()->on_copy) hook(kind);
      std::memcpy(kind == TEMPRA_COPY_TO_HOST ? sdk::address(to) : memory.at(to, size),
                  kind == TEMPRA_COPY_TO_DEVICE ? sdk::address(from) : memory.at(from, size), size);
    });
  }

  uint32_t take_fault() override {
    std::lock_guard lock(queue->mutex);
    return std::exchange(queue->fault, 0);
  }

  std::unique_ptr<sdk::Event> make_event() override { return std::make_unique<Event>(); }

  void record(sdk::Event& given) override {
    auto& event = static_cast<Event&>(given);
    if (capture) {
      event.mark = capture->mark();
      return;
    }
    event.queue = queue;
    event.time = std::make_shared<double>(-1);
    push([time = event.time, &clock = queue->clock] { *time = clock; });
  }

  void follow(sdk::Event& given) override {
    auto& event = static_cast<Event&>(given);
    if (capture) return capture->follow(event.mark);
    push([other = event.queue, time = event.time] { run_until(*other, *time); });
  }

  void begin_capture(uint32_t lanes) override {
    if (!captures) fail(ErrorCode::unsupported, "this stream cannot be captured");
    ++counts().captures;
    capture = std::make_unique<Graph>(lanes);
  }

  void select_lane(uint32_t lane) noexcept override { capture->lane = lane; }

  std::unique_ptr<sdk::CapturedGraph> end_capture() override { return std::move(capture); }

  void launch(sdk::CapturedGraph& graph) override {
    ++counts().replays;
    for (Work& work : static_cast<Graph&>(graph).replay()) push(std::move(work));
  }

  Memory& memory;
  bool captures;
  std::shared_ptr<Queue> queue = std::make_shared<Queue>();
  std::unique_ptr<Graph> capture;
  const sdk::Prepared* last = nullptr;
};

struct Prepared : sdk::Prepared {
  Prepared(const sdk::Region& region, Tactic tactic, Stream& stream, ir::Ints symbols)
      : region(region), tactic(std::move(tactic)), stream(stream), symbols(std::move(symbols)) {}

  uint64_t workspace() const override { return tactic.workspace; }

  void launch(const tempra_launch& launch) override {
    ++counts().launches;
    if (stream.capture && (tactic.flags & TEMPRA_TACTIC_CAPTURABLE) == 0) {
      fail(ErrorCode::device, "{} was captured", tactic.name);
    }
    std::vector<tempra_buffer> inputs(launch.inputs, launch.inputs + region.graph.inputs.size());
    std::vector<tempra_buffer> outputs(launch.outputs,
                                       launch.outputs + region.graph.outputs.size());
    std::vector<Graph::Access> accesses;
    if (stream.capture) {
      check_lane(launch);
      accesses = find_accesses(launch);
    }
    bool after_another = std::exchange(stream.last, this) != this && launch.previous != nullptr;
    stream.push(
        [this, alive = std::weak_ptr(life), inputs, outputs, workspace = launch.workspace,
         tag = launch.tag, after_another] {
          if (alive.expired()) fail(ErrorCode::device, "a launch outlived its kernel");
          if (const auto& hook = tempra_fake_state()->on_launch) hook();
          stream.queue->clock += tactic.time_us + (after_another ? tactic.after_another_us : 0);
          std::memset(stream.memory.at(workspace, tactic.workspace), 0xff, tactic.workspace);
          run(inputs, outputs, tag);
        },
        std::move(accesses));
  }

  void check_lane(const tempra_launch& launch) const {
    bool aside = stream.capture->lane > 0;
    counts().side_launches += aside;
    if (aside && (tactic.flags & TEMPRA_TACTIC_ANY_LANE) == 0) {
      fail(ErrorCode::device, "{} left the first lane", tactic.name);
    }
    if (launch.previous != nullptr && !stream.capture->follows_work()) {
      fail(ErrorCode::device, "a launch names a kernel before it, where there is none or a wait");
    }
  }

  std::vector<Graph::Access> find_accesses(const tempra_launch& launch) const {
    std::vector<Graph::Access> all = {
        {stream.memory.at(launch.workspace, 0), tactic.workspace, true}};
    auto add = [&](const std::vector<ir::ValueId>& values, const tempra_buffer* at, bool writes) {
      for (size_t i = 0; i < values.size(); ++i) {
        Tensor tensor = view(values[i], at[i]);
        all.push_back({tensor.data<char>(), tensor.byte_size(), writes});
      }
    };
    add(region.graph.inputs, launch.inputs, false);
    add(region.graph.outputs, launch.outputs, true);
    return all;
  }

  Tensor view(ir::ValueId value, tempra_buffer buffer) const {
    const ir::Type& type = region.graph.type(value);
    ir::Ints shape = evaluate(type.shape, symbols);
    char* data = stream.memory.at(buffer, element_count(shape) * dtype_size(type.dtype));
    return Tensor::view(data, type.dtype, shape);
  }

  void run(const std::vector<tempra_buffer>& buffers, const std::vector<tempra_buffer>& places,
           uint32_t tag) const {
    std::vector<Tensor> outputs;
    auto view_apart = [&](ir::ValueId value, tempra_buffer buffer) {
      Tensor tensor = view(value, buffer);
      for (const Tensor& output : outputs) {
        bool allowed =
            tactic.in_place && value == region.graph.inputs[0] && tensor.data() == output.data();
        if (overlap(tensor, output) && !allowed)
          fail(ErrorCode::device, "an operand overlaps an output");
      }
      return tensor;
    };
    for (size_t i = 0; i < places.size(); ++i) {
      outputs.push_back(view_apart(region.graph.outputs[i], places[i]));
    }
    if (std::all_of(outputs.begin(), outputs.end(), [](auto& each) { return each.size() == 0; })) {
      fail(ErrorCode::device, "a launch has nothing to do");
    }
    std::vector<Tensor> inputs;
    for (size_t i = 0; i < buffers.size(); ++i) {
      Tensor input = view_apart(region.graph.inputs[i], buffers[i]);
      char* bytes = input.data<char>();
      if (reinterpret_cast<uintptr_t>(bytes) % 16 != 0) fail(ErrorCode::device, "misaligned");
      if (tactic.packs && region.is_constant(region.graph.inputs[i])) {
        Tensor plain(input.dtype(), input.shape());
        std::reverse_copy(bytes, bytes + input.byte_size(), plain.data<char>());
        input = plain;
      }
      inputs.push_back(input);
    }
    if (tactic.flaw == Tactic::writes_nothing) return;
    try {
      std::vector<Tensor> results = reference::evaluate(region.graph, inputs, symbols);
      for (size_t i = 0; i < outputs.size(); ++i) {
        std::copy_n(results[i].data<char>(), outputs[i].byte_size(), outputs[i].data<char>());
      }
    } catch (const Error& error) {
      if (std::strstr(error.what(), "index") == nullptr) throw;
      stream.queue->fault = tag;
      for (Tensor& output : outputs) std::fill_n(output.data<char>(), output.byte_size(), 0);
    }
    Tensor& last = outputs.back();
    if (tactic.flaw == Tactic::wrong_at_the_end) set_double(last, last.size() - 1, 1000);
  }

  const sdk::Region& region;
  Tactic tactic;
  Stream& stream;
  ir::Ints symbols;
  std::shared_ptr<int> life = std::make_shared<int>();
};

struct Kernel : sdk::Kernel {
  Kernel(const sdk::Region& region, Tactic tactic) : region(region), tactic(std::move(tactic)) {}

  int overwritable(uint32_t output) const noexcept override {
    return tactic.in_place && output == 0 ? 0 : -1;
  }

  sdk::Packing packing(uint32_t input) const override {
    if (!tactic.packs) return {};
    const ir::Type& type = region.graph.type(region.graph.inputs[input]);
    return {type.size().value() * dtype_size(type.dtype), tactic.packing, tactic.reads};
  }

  void pack(uint32_t input, sdk::Weights from, void* to) const override {
    const auto* bytes = static_cast<const char*>(from[input]);
    std::reverse_copy(bytes, bytes + packing(input).size, static_cast<char*>(to));
  }

  std::unique_ptr<sdk::Prepared> prepare(sdk::Stream& stream,
                                         std::span<const int64_t> symbols) const override {
    ++counts().prepares;
    if (tactic.flaw == Tactic::no_prepare) fail(ErrorCode::unsupported, "it does not prepare");
    return std::make_unique<Prepared>(region, tactic, static_cast<Stream&>(stream),
                                      ir::Ints(symbols.begin(), symbols.end()));
  }

  const sdk::Region& region;
  Tactic tactic;
};

std::vector<Tactic> offers(const sdk::Region& region) {
  State& state = *tempra_fake_state();
  if (region.tf32) state.saw_tf32 = true;
  if (state.offer) return state.offer(region.graph);
  return {{.name = "packed", .workspace = 300, .packs = true}, {"slow", 500, kFallback}};
}

Tactic find_offer(const sdk::Region& region, std::string_view name) {
  for (const Tactic& tactic : offers(region)) {
    if (tactic.name == name) return tactic;
  }
  fail(ErrorCode::unsupported, "there is no tactic {}", name);
}

class Device : public sdk::Device {
 public:
  explicit Device(bool addresses) : addresses_(addresses), memory_(addresses) {}

  uint64_t memory_free() override { return uint64_t{1} << 30; }
  void* allocate(uint64_t size) override { return memory_.allocate(size); }
  void release(void* handle) override { memory_.release(handle); }
  void* allocate_pinned(uint64_t size) override { return memory_.pin(size); }
  void release_pinned(void* address) override { memory_.unpin(address); }
  bool is_pinned(const void* address, uint64_t size) noexcept override {
    return memory_.is_pinned(address, size);
  }

  /// The caller's null stream cannot be captured, like CUDA's.
  std::unique_ptr<sdk::Stream> make_stream(std::optional<void*> native, int /*threads*/) override {
    return std::make_unique<Stream>(memory_, addresses_ && native != nullptr);
  }

  std::vector<sdk::Tactic> list_tactics(const sdk::Region& region) override {
    std::vector<sdk::Tactic> all;
    for (const Tactic& tactic : offers(region)) {
      all.push_back({tactic.name, tactic.source, tactic.flags});
    }
    return all;
  }

  std::string compile(const sdk::Region& region, std::string_view name) override {
    ++counts().compiles;
    if (find_offer(region, name).flaw == Tactic::no_compile) {
      fail(ErrorCode::unsupported, "it does not compile");
    }
    return code_of(name);
  }

  std::unique_ptr<sdk::Kernel> load(const sdk::Region& region, std::string_view name,
                                    std::string_view code) override {
    Tactic tactic = find_offer(region, name);
    if (code != code_of(name) || tactic.flaw == Tactic::no_load) {
      fail(ErrorCode::unsupported, "it does not load");
    }
    return std::make_unique<Kernel>(region, tactic);
  }

 private:
  static std::string code_of(std::string_view name) {
    return std::string("\0\xff", 2).append(name);
  }

  bool addresses_;
  Memory memory_;
};

class Backend : public sdk::Backend {
 public:
  std::vector<sdk::DeviceDescription> describe_devices() override {
    const char* version = std::getenv("FAKE_LIBRARY_VERSION");
    sdk::DeviceDescription first{.name = "Fake",
                                 .architecture = "plain",
                                 .libraries = fmt::format("fakelib {}\n", version ? version : "1"),
                                 .flags = TEMPRA_DEVICE_ADDRESSES,
                                 .rank = 50,
                                 .alignment = 256,
                                 .memory_total = uint64_t{2} << 30};
    std::vector all(3, first);
    all[1].architecture = "joining";
    all[1].max_layers = 3;
    all[2].architecture = "opaque";
    all[2].flags = 0;
    all[1].rank = all[2].rank = -1;
    return all;
  }

  std::unique_ptr<sdk::Device> open(int index) override {
    return std::make_unique<Device>(index != 2);
  }
  bool captures() const override { return true; }
  bool pins() const override { return true; }
};

}  // namespace
}  // namespace tempra::fake

const tempra_plugin* tempra_plugin_entry(const tempra_host* host) {
  return tempra::sdk::make_plugin(host, "fake", std::make_unique<tempra::fake::Backend>());
}

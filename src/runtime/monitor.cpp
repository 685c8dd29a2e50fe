#include "runtime/monitor.h"

#include <algorithm>
#include <cmath>

#include "base/dtype.h"
#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "runtime/trace.h"

namespace tempra::runtime {

Monitor::~Monitor() {
  if (totals_.empty()) return;
  log_times();
  write_trace();
}

const Interceptor& Monitor::interceptor() {
  if (uint64_t now = config::generation(); std::exchange(generation_, now) != now) {
    debug_ = config::is_on("debug");
    profile_ = config::is_on("profile");
    check_inputs_ = config::is_on("check_inputs");
    check_outputs_ = config::is_on("check_outputs");
    interceptor_ = {};
    if (debug_ || profile_ || check_inputs_ || check_outputs_ || !config::is_on("asynchronous")) {
      interceptor_ = std::bind_front(&Monitor::watch, this);
    }
  }
  return interceptor_;
}

void Monitor::blame(int layer, ErrorCode code, const std::string& what) const {
  const plan::Step& step = *frame_.engine.program().layers[layer];
  throw Error(code,
              fmt::format("layer {} (tactic {}): {}", quote(step.name),
                          quote(frame_.engine.plan().kernels[step.kernel].tactic), what),
              step.nodes.empty() ? "" : step.nodes[0]);
}

void Monitor::watch(int layer, const Sizes& sizes, const Launch& launch) {
  const Engine& engine = frame_.engine;
  const plan::Step& step = *engine.program().layers[layer];
  auto operand = [&](ValueId value) {
    return Operand{frame_.place(value), sizes.bytes(engine.plan().values[value].type)};
  };
  std::vector<Operand> outputs;
  for (ValueId output : step.outputs) outputs.push_back(operand(output));

  bool updates = false;
  std::vector<std::tuple<size_t, Operand, std::string>> before;
  for (size_t i = 0; i < step.inputs.size(); ++i) {
    const WeightStore::Resident& weight = engine.weights(layer)[i];
    Operand input = weight ? Operand{weight->at(), weight->size()} : operand(step.inputs[i]);
    bool is_output = std::ranges::any_of(outputs, [&](const Operand& output) {
      return output.size > 0 && output.place.handle == input.place.handle &&
             output.place.offset == input.place.offset;
    });
    updates = updates || is_output;
    if (!check_inputs_ || is_output || (weight && engine.kernel(layer).host_region() != nullptr))
      continue;
    before.emplace_back(i, input, frame_.stream.read(input.place, input.size));
  }

  // An output that starts as an input cannot be poisoned, and need not all be written.
  check_outputs_ && !updates ? run_over_poison(layer, outputs, launch) : run(layer, launch);

  for (const auto& [index, input, bytes] : before) {
    if (frame_.stream.read(input.place, input.size) == bytes) continue;
    blame(layer, ErrorCode::internal, fmt::format("it changed its input {}", index));
  }
  if (debug_) look_for_nan(layer, sizes);
}

void Monitor::run(int layer, const Launch& launch) {
  device::Stream& stream = frame_.stream;
  const plan::Step& step = *frame_.engine.program().layers[layer];
  auto* mark = profile_ ? stream.device().api().mark_range : nullptr;
  auto close = [&](device::Stream*) { mark(stream.handle(), nullptr); };
  if (mark != nullptr) mark(stream.handle(), step.name.c_str());
  std::unique_ptr<device::Stream, decltype(close)> range(mark != nullptr ? &stream : nullptr,
                                                         close);

  double began = trace_clock();
  stream.record(start_);
  launch(false);
  double time = 0;
  try {
    stream.record(stop_);
    time = stop_.microseconds_since(start_);
  } catch (const Error& error) {
    blame(layer, error.code(), error.what());
  }
  if (debug_ && stream.has_fault())
    blame(layer, ErrorCode::invalid_argument, "an index is out of range");
  if (!profile_) return;
  const std::string& tactic = frame_.engine.plan().kernels[step.kernel].tactic;
  Total& total = totals_[{step.name, tactic}];
  total.microseconds += time;
  ++total.runs;
  add_to_trace({step.name, tactic, stream.device().id().id(), began, time});
}

/// Any one pattern may be a right result, but no element comes out as two different ones.
void Monitor::run_over_poison(int layer, const std::vector<Operand>& outputs,
                              const Launch& launch) {
  constexpr char kPatterns[] = {'\xa5', '\x5a'};
  std::vector<std::string> seen[2];
  for (int turn : {0, 1}) {
    for (const Operand& output : outputs)
      frame_.stream.fill(output.place, output.size, kPatterns[turn]);
    turn == 0 ? run(layer, launch) : launch(false);
    for (const Operand& output : outputs)
      seen[turn].push_back(frame_.stream.read(output.place, output.size));
  }
  if (frame_.stream.has_fault()) return;
  const plan::Step& step = *frame_.engine.program().layers[layer];
  for (size_t i = 0; i < outputs.size(); ++i) {
    size_t element = dtype_size(frame_.engine.plan().values[step.outputs[i]].type.dtype);
    for (size_t at = 0; at < outputs[i].size; at += element) {
      auto kept = [&](int turn) {
        return std::string_view(seen[turn][i])
                   .substr(at, element)
                   .find_first_not_of(kPatterns[turn]) == std::string::npos;
      };
      if (!kept(0) || !kept(1)) continue;
      blame(layer, ErrorCode::internal,
            fmt::format("it left element {} of its output {} unwritten", at / element, i));
    }
  }
}

void Monitor::look_for_nan(int layer, const Sizes& sizes) {
  const plan::Plan& plan = frame_.engine.plan();
  auto first_nan = [&](ValueId value) -> std::optional<int64_t> {
    const ir::Type& type = plan.values[value].type;
    if (!is_float(type.dtype) || plan.values[value].weight >= 0) return std::nullopt;
    std::string bytes = frame_.stream.read(frame_.place(value), sizes.bytes(type));
    Tensor tensor = Tensor::view(bytes.data(), type.dtype, sizes.shape(type));
    for (int64_t i = 0; i < tensor.size(); ++i) {
      if (std::isnan(get_double(tensor, i))) return i;
    }
    return std::nullopt;
  };
  const plan::Step& step = *frame_.engine.program().layers[layer];
  for (ValueId output : step.outputs) {
    std::optional<int64_t> at = first_nan(output);
    if (!at) continue;
    bool given = std::ranges::any_of(step.inputs,
                                     [&](ValueId input) { return first_nan(input).has_value(); });
    blame(layer, ErrorCode::invalid_argument,
          fmt::format("element {} of its output is NaN{}", *at,
                      given ? ", and it was given NaN" : ""));
  }
}

void Monitor::log_times() const {
  std::vector<std::pair<double, std::string>> rows;
  for (const auto& [layer, total] : totals_) {
    rows.emplace_back(total.microseconds,
                      fmt::format("{:10.1f} us x {}  {}  {}",
                                  total.microseconds / static_cast<double>(total.runs), total.runs,
                                  quote(layer.first), layer.second));
  }
  std::sort(rows.rbegin(), rows.rend());
  log_line(Severity::info, "the layers of {}, the costliest first:\n{}",
           frame_.engine.account()->name,
           join(rows, "\n", [](const auto& row) { return row.second; }));
}

}  // namespace tempra::runtime

#include "epilogue.h"

#include <cmath>

namespace tempra::cpu {
namespace {

using ir::Opcode;
using sdk::Instruction;
using sdk::kNoRegister;
using sdk::Register;

/// Follows a program from its anchor for as long as a Sink can do the work.
class Matcher {
 public:
  Matcher(Symbols symbols, const sdk::LoopProgram& program, const Sweep& sweep)
      : symbols_(symbols), program_(program), sweep_(sweep), users_(program.instructions.size()) {
    for (size_t r = 0; r < users_.size(); ++r) {
      for (Register operand : program.instructions[r].operands) {
        users_[operand].push_back(static_cast<Register>(r));
      }
    }
    for (int loop : sweep.columns) one_column_ &= program.loops[loop].extent.evaluate(symbols) == 1;
  }

  /// Nothing if tiles cannot go straight to the output. `end` is the last register that it covers.
  std::optional<Fused> match(Register& end) const {
    end = program_.anchor;
    auto output = rows_of(program_.stores[0].address);
    if (!output) return std::nullopt;
    Fused fused{.offset = output->offset, .row_step = output->row_step};
    while (take_addend(end, fused)) {
    }
    if (Activation clamp; take_clamp(end, clamp)) {
      fused.activation = clamp;
    } else {
      take_gate(end, fused.activation);
    }
    return fused;
  }

 private:
  const Instruction& at(Register r) const { return program_.instructions[r]; }

  bool is(Register r, Opcode fn) const {
    return r != kNoRegister && at(r).kind == Instruction::apply && at(r).fn == fn;
  }

  Register only_user(Register r) const {
    return users_[r].size() == 1 ? users_[r][0] : kNoRegister;
  }

  const Instruction& other(Register user, Register operand) const {
    return at(at(user).operands[at(user).operands[0] == operand ? 1 : 0]);
  }

  /// The constant, where `user` is `fn` of `operand` and one.
  std::optional<float> constant(Register user, Opcode fn, Register operand) const {
    if (!is(user, fn)) return std::nullopt;
    const Instruction& value = other(user, operand);
    if (value.kind != Instruction::constant || std::isnan(value.real)) return std::nullopt;
    return static_cast<float>(value.real);
  }

  std::optional<Fused::Addend> rows_of(const sdk::Address& address) const {
    auto rows = single_step(symbols_, program_, address, sweep_.rows);
    auto columns = single_step(symbols_, program_, address, sweep_.columns);
    if (!rows || (columns != 1 && !one_column_)) return std::nullopt;
    return Fused::Addend{-1, address.offset.evaluate(symbols_), *rows};
  }

  bool take_addend(Register& x, Fused& fused) const {
    Register sum = only_user(x);
    if (!is(sum, Opcode::add)) return false;
    const Instruction& load = other(sum, x);
    if (load.kind != Instruction::load || load.dtype != DType::float32 ||
        load.guard != kNoRegister) {
      return false;
    }
    auto addend = rows_of(load.address);
    if (!addend) return false;
    Fused::Addend& place =
        addend->row_step == 0 && fused.bias.buffer < 0 ? fused.bias : fused.residual;
    if (place.buffer >= 0) return false;
    place = {load.buffer, addend->offset, addend->row_step};
    x = sum;
    return true;
  }

  bool take_clamp(Register& x, Activation& activation) const {
    float low = -INFINITY;
    float high = INFINITY;
    Register start = x;
    for (Register user = only_user(x); user != kNoRegister; x = user, user = only_user(x)) {
      if (auto least = is(user, Opcode::relu) ? 0.0f : constant(user, Opcode::max, x)) {
        low = std::max(low, *least);
        high = std::max(high, *least);
      } else if (auto most = constant(user, Opcode::min, x)) {
        high = std::min(high, *most);
      } else {
        break;
      }
    }
    activation.kind = Activation::clamp;
    activation.low = low;
    activation.high = high;
    return x != start;
  }

  /// x * clamp(x * scale + shift), where the scale or the shift may be missing.
  void take_gate(Register& x, Activation& activation) const {
    if (users_[x].size() != 2 || !is(users_[x][1], Opcode::mul)) return;
    Activation gate;
    Register last = x;
    Register next = users_[x][0];
    if (auto scale = constant(next, Opcode::mul, last)) {
      gate.scale = *scale;
      next = only_user(last = next);
    }
    if (auto shift = constant(next, Opcode::add, last)) {
      gate.shift = *shift;
      last = next;
    }
    if (!take_clamp(last, gate) || only_user(last) != users_[x][1]) return;
    activation = gate;
    activation.kind = Activation::gate;
    x = users_[x][1];
  }

  Symbols symbols_;
  const sdk::LoopProgram& program_;
  const Sweep& sweep_;
  std::vector<std::vector<Register>> users_;
  bool one_column_ = true;
};

}  // namespace

Sink Outlet::open(const Launch& launch, int member, const Rect& rect) const {
  if (!fused_) return {launch.at<float>(tile_, member), round_up(rect.columns, simd().lanes)};
  auto find = [&](const Fused::Addend& addend) -> const float* {
    if (addend.buffer < 0) return nullptr;
    return static_cast<float*>(launch.buffers[addend.buffer]) + addend.offset;
  };
  Sink whole = {static_cast<float*>(launch.output) + fused_->offset,
                fused_->row_step,
                find(fused_->bias),
                find(fused_->residual),
                fused_->residual.row_step,
                fused_->activation.kind != Activation::none ? &fused_->activation : nullptr};
  return whole.at(rect.row, rect.column);
}

void Outlet::close(const Launch& launch, int member, const Rect& rect, const Sink& sink) const {
  if (rest_) rest_->store(launch, member, rect, launch.output, dtype_, {sink.data, sink.step});
}

Epilogue::Epilogue(const ir::Graph& graph, const ir::Node& anchor, int column_axis,
                   const sdk::Placed& target)
    : program_(sdk::lower_epilogue({graph}, anchor, target).value()),
      dtype_(graph.dtype(target.value)) {
  for (int k = 0; k < std::ssize(program_.loops); ++k) {
    (program_.loops[k].axis == column_axis ? sweep_.columns : sweep_.rows).push_back(k);
  }
}

bool Epilogue::columns_are_adjacent() const {
  return sweep_.columns.empty() || program_.stores[0].address.steps[sweep_.columns.back()] == 1;
}

std::optional<Epilogue::Split> Epilogue::split(Symbols symbols) const {
  if (dtype_ != DType::float32) return std::nullopt;
  Register end = kNoRegister;
  auto fused = Matcher(symbols, program_, sweep_).match(end);
  if (!fused) return std::nullopt;
  if (end == program_.stores[0].value) return Split{*fused};
  sdk::LoopProgram rest = program_;
  rest.instructions[end] = {.kind = Instruction::anchor};
  return Split{*fused, std::move(rest)};
}

Outlet Epilogue::bind(Schedule& schedule, int64_t tile_floats, bool spills) const {
  // The general way's memory is reserved at any size, so that the workspace never shrinks.
  Outlet outlet;
  outlet.dtype_ = dtype_;
  outlet.tile_ = schedule.reserve_for_each_thread(tile_floats * int64_t{sizeof(float)});
  outlet.rest_.emplace(schedule, program_, sweep_);
  if (auto parts = spills ? std::nullopt : split(schedule.symbols())) {
    outlet.fused_ = parts->fused;
    outlet.rest_.reset();
    if (parts->rest) outlet.rest_.emplace(schedule, *parts->rest, sweep_);
  }
  return outlet;
}

}  // namespace tempra::cpu

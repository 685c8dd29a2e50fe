#include "sdk/loop_builder.h"

#include <algorithm>
#include <bit>

#include "base/dtype.h"
#include "base/error.h"

namespace tempra::sdk {

using ir::Op;
using ir::Opcode;
using ir::ValueId;

Address operator+(Address a, const Address& b) {
  a.offset = a.offset + b.offset;
  for (size_t k = 0; k < a.steps.size(); ++k) a.steps[k] = a.steps[k] + b.steps[k];
  a.indirect.insert(a.indirect.end(), b.indirect.begin(), b.indirect.end());
  return a;
}

Address operator+(Address a, const Dim& b) {
  a.offset = a.offset + b;
  return a;
}

Address operator*(Address a, const Dim& b) {
  a.offset = a.offset * b;
  for (Dim& step : a.steps) step = step * b;
  for (auto& term : a.indirect) term.second = term.second * b;
  if (b == 0) a.indirect.clear();
  return a;
}

LoopBuilder::LoopBuilder(const Memory& memory, std::vector<Loop> loops, bool split_folded)
    : memory_(memory), graph_(memory.graph), split_folded_(split_folded) {
  program_.loops = std::move(loops);
}

Address LoopBuilder::counter(int axis) const {
  Address address = zero();
  Dim step = 1;
  for (size_t k = program_.loops.size(); k-- > 0;) {
    if (program_.loops[k].axis != axis) continue;
    address.steps[k] = step;
    step = step * program_.loops[k].extent;
  }
  return address;
}

Index LoopBuilder::counters(int rank) const {
  Index index;
  for (int axis = 0; axis < rank; ++axis) index.push_back(counter(axis));
  return index;
}

Address LoopBuilder::from_register(Register value) const {
  Address address = zero();
  address.indirect.emplace_back(value, 1);
  return address;
}

Address LoopBuilder::locate(const Index& index, const Shape& strides) const {
  Address address = zero();
  for (size_t i = 0; i < index.size(); ++i) address = address + index[i] * strides[i];
  return address;
}

std::optional<std::pair<Dim, Dim>> LoopBuilder::range(const Address& address) const {
  if (!address.indirect.empty()) return std::nullopt;
  Dim least = address.offset;
  Dim most = address.offset;
  for (size_t k = 0; k < address.steps.size(); ++k) {
    const Dim& step = address.steps[k];
    if (step.lower() < 0 && step.upper() > 0) return std::nullopt;
    Dim& end = step.lower() >= 0 ? most : least;
    end = end + step * (program_.loops[k].extent - 1);
  }
  return std::pair(least, most);
}

std::pair<Address, Address> LoopBuilder::divide(const Address& address, const Dim& size) {
  Address quotient = zero();
  Address rest = zero();
  auto sort = [&](const Dim& term, Dim& whole, Dim& left) {
    auto exact = exact_div(term, size);
    (exact ? whole : left) = exact.value_or(term);
  };
  for (size_t k = 0; k < address.steps.size(); ++k)
    sort(address.steps[k], quotient.steps[k], rest.steps[k]);
  for (const auto& [value, factor] : address.indirect) {
    auto exact = exact_div(factor, size);
    (exact ? quotient : rest).indirect.emplace_back(value, exact.value_or(factor));
  }
  if (address.offset.is_constant() && size.is_constant()) {
    quotient.offset = floor_div(address.offset, size);
    rest.offset = floor_mod(address.offset, size);
  } else {
    sort(address.offset, quotient.offset, rest.offset);
  }
  auto ends = range(rest);
  if (ends && provably_le(0, ends->first) && provably_le(ends->second, size - 1))
    return {quotient, rest};

  for (size_t k = 0; k < rest.steps.size(); ++k) {
    const Loop& loop = program_.loops[k];
    auto inner = exact_div(size, rest.steps[k]);
    if (!inner || inner->lower() < 0 || *inner == 1 || (loop.folded && !split_folded_)) continue;
    auto outer = exact_div(loop.extent, *inner);
    if (outer && *outer != 1 && loop.extent != 0) throw SplitRequest{k, *outer, *inner};
  }
  std::vector<Register> operands = {integer(address), integer(zero() + size)};
  return {from_register(apply(Opcode::div, DType::int64, operands)),
          from_register(apply(Opcode::fmod, DType::int64, operands))};
}

Index LoopBuilder::reshape(const Index& index, const Shape& from, const Shape& to) {
  Index result(to.size(), zero());
  // Runs of axes with equal products are reshaped apart from each other, shortest first.
  size_t i = 0;
  size_t j = 0;
  while (i < from.size() && j < to.size()) {
    if (from[i] == 1 || to[j] == 1) {
      ++(from[i] == 1 ? i : j);
      continue;
    }
    auto [from_end, to_end] = [&] {
      for (size_t a = i + 1; a <= from.size(); ++a) {
        Dim size = product(std::span(from).subspan(i, a - i));
        for (size_t b = j + 1; b <= to.size(); ++b) {
          if (size == product(std::span(to).subspan(j, b - j))) return std::pair(a, b);
        }
      }
      return std::pair(from.size(), to.size());
    }();
    Address linear = zero();
    for (; i < from_end; ++i) linear = linear * from[i] + index[i];
    for (size_t b = to_end - 1; b > j; --b) {
      if (to[b] != 1) std::tie(linear, result[b]) = divide(linear, to[b]);
    }
    result[j] = linear;
    j = to_end;
  }
  return result;
}

std::optional<Shape> LoopBuilder::strides_in_memory(ValueId value) const {
  bool in_memory = graph_.producer(value) == nullptr;
  for (const Placed& placed : memory_.placed) {
    if (placed.value != value) continue;
    if (!placed.strides.empty()) return placed.strides;
    in_memory = true;
  }
  return in_memory ? std::optional(dense_strides(graph_.shape(value))) : std::nullopt;
}

Register LoopBuilder::emit(Instruction instruction) {
  auto& all = program_.instructions;
  // Nothing is shared across the anchor: what stands before it may live in another loop.
  for (Register r = program_.anchor + 1; r < std::ssize(all); ++r) {
    const Instruction& other = all[r];
    if (other.kind == instruction.kind && other.dtype == instruction.dtype &&
        other.fn == instruction.fn && other.operands == instruction.operands &&
        other.guard == instruction.guard && other.buffer == instruction.buffer &&
        other.integer == instruction.integer && other.address == instruction.address &&
        std::bit_cast<uint64_t>(other.real) == std::bit_cast<uint64_t>(instruction.real)) {
      return r;
    }
  }
  all.push_back(std::move(instruction));
  return static_cast<Register>(all.size()) - 1;
}

Register LoopBuilder::constant(DType dtype, double value) {
  Tensor element(dtype, {});
  set_double(element, 0, value);
  if (is_float(dtype)) return emit({.dtype = dtype, .real = get_double(element, 0)});
  return emit({.dtype = dtype, .integer = get_integer(element, 0)});
}

Register LoopBuilder::apply(Opcode fn, DType dtype, std::vector<Register> operands,
                            Register guard) {
  return emit({Instruction::apply, dtype, fn, std::move(operands),
               fn == Opcode::wrap_index ? guard : kNoRegister});
}

Register LoopBuilder::integer(const Address& address) {
  if (address.offset.is_constant() && address == zero() + address.offset) {
    return emit({.dtype = DType::int64, .integer = address.offset.value()});
  }
  return emit({.kind = Instruction::index, .dtype = DType::int64, .address = address});
}

Register LoopBuilder::both(Register a, Register b) {
  if (a == kNoRegister || b == kNoRegister) return std::max(a, b);
  return apply(Opcode::bit_and, DType::boolean, {a, b});
}

Register LoopBuilder::inside(const Index& index, const Shape& shape) {
  Register holds = kNoRegister;
  for (size_t i = 0; i < index.size(); ++i) {
    auto ends = range(index[i]);
    if (!ends || !provably_le(0, ends->first)) {
      holds = both(holds,
                   apply(Opcode::less_equal, DType::boolean, {integer(zero()), integer(index[i])}));
    }
    if (!ends || !provably_le(ends->second, shape[i] - 1)) {
      holds = both(holds, apply(Opcode::less, DType::boolean,
                                {integer(index[i]), integer(zero() + shape[i])}));
    }
  }
  return holds;
}

Register LoopBuilder::load(ValueId buffer, const Address& address, Register guard) {
  return emit({.kind = Instruction::load,
               .dtype = graph_.dtype(buffer),
               .guard = guard,
               .buffer = buffer,
               .address = address});
}

Register LoopBuilder::pull(ValueId value, const Index& index, Register guard) {
  if (value == anchor_value_) return program_.anchor;
  auto link = chain_.find(value);
  const Index& at = link != chain_.end() ? link->second : index;
  for (auto [known, end] = pulled_.equal_range(value); known != end; ++known) {
    if (known->second.guard == guard && known->second.index == at) return known->second.result;
  }
  auto strides = strides_in_memory(value);
  Register result = strides ? load(value, locate(at, *strides), guard)
                            : compute(*graph_.producer(value), at, guard);
  pulled_.emplace(value, Pulled{at, guard, result});
  return result;
}

Register LoopBuilder::pull_broadcast(ValueId value, const Index& index, Register guard) {
  const Shape& shape = graph_.shape(value);
  Index own(index.end() - static_cast<int>(shape.size()), index.end());
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] == 1) own[i] = zero();
  }
  return pull(value, own, guard);
}

Register LoopBuilder::pull_or(ValueId value, const Index& index, Register fill, Register guard) {
  Register within = inside(index, graph_.shape(value));
  if (within == kNoRegister) return pull(value, index, guard);
  Register result = pull(value, index, both(guard, within));
  const Instruction& filler = program_.instructions[fill];
  bool zero_fill = filler.kind == Instruction::constant && filler.integer == 0 &&
                   std::bit_cast<uint64_t>(filler.real) == 0;
  if (zero_fill && program_.instructions[result].kind == Instruction::load) return result;
  return apply(Opcode::select, graph_.dtype(value), {within, result, fill});
}

Register LoopBuilder::compute(const ir::Node& node, const Index& index, Register guard) {
  if (ir::is_view(node.op)) return view(node, index, guard);
  switch (node.op) {
    case Op::constant:
    case Op::dims: return table(node, index);
    case Op::iota: return integer(index[node.integer("axis")]);
    case Op::concat: return concat(node, index, guard);
    case Op::gather: return gather(node, index, guard);
    case Op::unpack: return unpack(node, index, guard);
    case Op::map: {
      std::vector<Register> operands;
      for (ValueId input : node.inputs) operands.push_back(pull_broadcast(input, index, guard));
      const Instruction& first = program_.instructions[operands[0]];
      if (node.has("loose") && first.kind == Instruction::apply && first.fn == Opcode::mul) {
        return apply(first.fn, graph_.dtype(node.output()), first.operands);
      }
      return apply(node.fn, graph_.dtype(node.output()), operands, guard);
    }
    case Op::pad: {
      Index inner = index;
      for (size_t i = 0; i < inner.size(); ++i) inner[i] = inner[i] + -node.dims("before")[i];
      return pull_or(node.inputs[0], inner, pull(node.inputs[1], {}, guard), guard);
    }
    default:
      fail(ErrorCode::unsupported, "{} cannot be computed within another operator's loops",
           node.name());
  }
}

Register LoopBuilder::unpack(const ir::Node& node, const Index& index, Register guard) {
  int64_t bits = node.integer("bits");
  auto as = [&](DType dtype, Register x) {
    return program_.instructions[x].dtype == dtype ? x : apply(Opcode::cast, dtype, {x});
  };
  auto [byte, place] = divide(index[0], 8 / bits);
  Register code = pull(node.inputs[0], {byte, index[1]}, guard);
  if (bits < 8) {
    code =
        apply(Opcode::shift_right, DType::uint8, {code, as(DType::uint8, integer(place * bits))});
    code = apply(Opcode::bit_and, DType::uint8, {code, constant(DType::uint8, (1 << bits) - 1)});
  }
  Index block = {divide(index[0], node.integer("block")).first, index[1]};
  auto parameter = [&](int input) {
    return as(DType::float32, pull_broadcast(node.inputs[input], block, guard));
  };
  Register steps = apply(Opcode::sub, DType::float32, {as(DType::float32, code), parameter(2)});
  return apply(Opcode::mul, graph_.dtype(node.output()), {steps, parameter(1)});
}

Register LoopBuilder::table(const ir::Node& node, const Index& index) {
  const ir::Type& type = graph_.type(node.output());
  auto element = [&](int64_t i) {
    if (node.op == Op::dims) return integer(zero() + node.dims("values")[i]);
    if (is_float(type.dtype)) return constant(type.dtype, get_double(node.tensor(), i));
    return emit({.dtype = type.dtype, .integer = get_integer(node.tensor(), i)});
  };
  constexpr int64_t kMostElements = 256;
  int64_t size = type.size().value();
  if (size > kMostElements)
    fail(ErrorCode::unsupported, "a large constant must be a region's input");
  Register result = size == 0 ? constant(type.dtype, 0) : element(0);
  for (int64_t i = 1; i < size; ++i) {
    Register position = integer(locate(index, dense_strides(type.shape)));
    Register here = apply(Opcode::equal, DType::boolean, {position, integer(zero() + i)});
    result = apply(Opcode::select, type.dtype, {here, element(i), result});
  }
  return result;
}

Register LoopBuilder::view(const ir::Node& node, const Index& index, Register guard) {
  ValueId source = node.inputs[0];
  const Shape& from = graph_.shape(source);
  const Shape& to = graph_.shape(node.output());
  if (chain_.contains(source)) return pull(source, {}, guard);
  Index inner(from.size(), zero());
  if (node.op == Op::reshape) {
    if (strides_in_memory(source) == dense_strides(from)) {
      return load(source, locate(index, dense_strides(to)), guard);
    }
    inner = reshape(index, to, from);
  }
  for (size_t i = 0; node.op != Op::reshape && i < from.size(); ++i) {
    if (node.op == Op::transpose) {
      inner[node.dims("perm")[i].value()] = index[i];
    } else if (node.op == Op::slice) {
      inner[i] = index[i] * node.dims("steps")[i] + node.dims("starts")[i];
    } else {
      size_t j = i + to.size() - from.size();
      // The factor is 0 where the size is 1 at run time, and else 1.
      inner[i] = from[i] == to[j] ? index[j] : index[j] * min(max(from[i] - 1, 0), 1);
    }
  }
  return pull(source, inner, guard);
}

Register LoopBuilder::concat(const ir::Node& node, const Index& index, Register guard) {
  int64_t axis = node.integer("axis");
  DType dtype = graph_.dtype(node.output());
  Index inner = index;
  Register result = kNoRegister;
  for (ValueId part : node.inputs) {
    const Dim& size = graph_.shape(part)[axis];
    auto ends = range(inner[axis]);
    bool missed =
        size == 0 || (ends && (provably_le(ends->second, -1) || provably_le(size, ends->first)));
    if (!missed) {
      Register within = inside({inner[axis]}, {size});
      Register value = pull(part, inner, both(guard, within));
      bool alone = result == kNoRegister || within == kNoRegister;
      result = alone ? value : apply(Opcode::select, dtype, {within, value, result});
    }
    inner[axis] = inner[axis] + -size;
  }
  return result == kNoRegister ? constant(dtype, 0) : result;
}

Address LoopBuilder::position(ValueId indices, const Index& index, const Dim& size,
                              Register guard) {
  Register value = pull(indices, index, guard);
  if (graph_.dtype(indices) != DType::int64) value = apply(Opcode::cast, DType::int64, {value});
  return from_register(
      apply(Opcode::wrap_index, DType::int64, {value, integer(zero() + size)}, guard));
}

Register LoopBuilder::gather(const ir::Node& node, const Index& index, Register guard) {
  auto first = index.begin() + node.integer("axis");
  auto last = first + graph_.type(node.inputs[1]).rank();
  const Dim& size = graph_.shape(node.inputs[0])[node.integer("axis")];
  Address row = position(node.inputs[1], {first, last}, size, guard);
  // A bad index becomes 0, which an empty axis lacks too.
  guard = both(guard, inside({zero()}, {size}));
  Index inner(index.begin(), first);
  inner.push_back(row);
  inner.insert(inner.end(), last, index.end());
  return pull(node.inputs[0], inner, guard);
}

std::optional<Index> LoopBuilder::set_anchor(const ir::Node& anchor, const Index& index,
                                             std::vector<Register> operands, ValueId target) {
  anchor_value_ = anchor.output();
  program_.instructions.push_back({.kind = Instruction::anchor,
                                   .dtype = graph_.dtype(anchor_value_),
                                   .operands = std::move(operands)});
  program_.anchor = static_cast<Register>(program_.instructions.size()) - 1;
  pulled_.clear();
  chain_[anchor_value_] = index;
  for (const ir::Node& node : graph_.nodes) {
    if (chain_.contains(target)) break;
    for (ValueId input : node.inputs) {
      auto link = chain_.find(input);
      if (link == chain_.end()) continue;
      const Shape& to = graph_.shape(node.output());
      Index next;
      if (node.op == Op::transpose) {
        for (int64_t axis : node.ints("perm")) next.push_back(link->second[axis]);
      } else if (node.op == Op::reshape) {
        next = reshape(link->second, graph_.shape(input), to);
      } else if ((node.op == Op::map || node.op == Op::broadcast) &&
                 product(to) == graph_.type(input).size()) {
        next = link->second;
        next.insert(next.begin(), to.size() - next.size(), zero());
      } else {
        return std::nullopt;
      }
      if (chain_.emplace(node.output(), next).first->second != next) return std::nullopt;
    }
  }
  auto end = chain_.find(target);
  return end != chain_.end() ? std::optional(end->second) : std::nullopt;
}

void LoopBuilder::store(const Placed& target, const Index& index, Register value) {
  Shape strides =
      target.strides.empty() ? dense_strides(graph_.shape(target.value)) : target.strides;
  program_.stores.push_back({target.value, value, locate(index, strides)});
}

}  // namespace tempra::sdk

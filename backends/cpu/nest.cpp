#include "nest.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace tempra::cpu {
namespace {

using Kind = sdk::Instruction::Kind;

/// The extra lines keep the slots out of each other's cache sets.
constexpr int64_t kSlotBytes = Nest::kBlock * 8 + 320;
/// The width of a block that is read or written across its rows.
constexpr int64_t kTurnedColumns = 64;
/// Loops have at least two passes each, and their product fits an int64.
constexpr size_t kMostLoops = 66;

template <typename T>
T& element(const Strided& block, int64_t row, int64_t column) {
  return block.row<T>(row)[column * block.column_step];
}

/// The 8-bit integers that are only on their way between floats and memory. Held as floats, they
/// are converted a vector at a time.
std::vector<bool> find_passing_bytes(const sdk::LoopProgram& program, sdk::Register root,
                                     bool stores) {
  const auto& all = program.instructions;
  auto casts = [](const sdk::Instruction& it) {
    return it.kind == Kind::apply && it.fn == ir::Opcode::cast;
  };
  std::vector<bool> passing(all.size());
  for (size_t r = 0; r < all.size(); ++r) {
    const sdk::Instruction& it = all[r];
    bool plain =
        it.kind == Kind::load && it.guard == sdk::kNoRegister && it.address.indirect.empty();
    passing[r] = (it.dtype == DType::int8 || it.dtype == DType::uint8) &&
                 (plain || (casts(it) && wide(all[it.operands[0]].dtype) == DType::float32));
    if (casts(it) && it.dtype == DType::float32) continue;
    for (sdk::Register operand : it.operands) passing[operand] = false;
  }
  if (!stores || !program.stores[0].address.indirect.empty()) passing[root] = false;
  return passing;
}

}  // namespace

std::optional<int64_t> single_step(Symbols symbols, const sdk::LoopProgram& program,
                                   const sdk::Address& address, const std::vector<int>& loops) {
  if (!address.indirect.empty()) return std::nullopt;
  int64_t step = 0;
  int64_t covered = 1;
  for (size_t i = loops.size(); i-- > 0;) {
    int64_t extent = program.loops[loops[i]].extent.evaluate(symbols);
    int64_t own = address.steps[loops[i]].evaluate(symbols);
    if (extent == 1) continue;
    if (covered == 1) step = own;
    if (own != step * covered) return std::nullopt;
    covered *= extent;
  }
  return step;
}

Nest::Nest(Schedule& schedule, const sdk::LoopProgram& program, const Sweep& sweep,
           sdk::Register root) {
  translate(schedule, program, sweep, root);
  merge_loops();
  find_variation();
  // After the values come a row of offsets, and the slots.
  schedule.need_registers(round_up(std::ssize(instructions_) * int64_t{sizeof(Strided)}, 64) +
                          (1 + assign_slots()) * kSlotBytes);
}

void Nest::translate(const Schedule& schedule, const sdk::LoopProgram& program, const Sweep& sweep,
                     sdk::Register root) {
  std::vector<int> loops;
  auto take = [&](const std::vector<int>& given, int64_t& total) {
    loops.push_back(-1);  // A loop of one pass, which merges away if there is any other.
    extents_.push_back(1);
    for (int loop : given) {
      int64_t extent = schedule.size(program.loops[loop].extent);
      if (extent == 1) continue;
      loops.push_back(loop);
      extents_.push_back(extent);
      total *= extent;
    }
  };
  take(sweep.rows, rows_);
  row_loops_ = loops.size();
  take(sweep.columns, columns_);

  std::vector<bool> needed(program.instructions.size());
  bool stores = root == sdk::kNoRegister;
  if (stores) {
    root = program.stores[0].value;
    for (const auto& term : program.stores[0].address.indirect) needed[term.first] = true;
  }
  needed[root] = true;
  for (size_t r = needed.size(); r-- > 0;) {
    const sdk::Instruction& source = program.instructions[r];
    if (!needed[r] || source.kind == Kind::anchor) continue;
    for (sdk::Register operand : source.operands) needed[operand] = true;
    for (const auto& term : source.address.indirect) needed[term.first] = true;
    if (source.guard != sdk::kNoRegister) needed[source.guard] = true;
  }

  std::vector<bool> passing = find_passing_bytes(program, root, stores);
  std::vector<int> place(needed.size(), -1);
  auto bind = [&](const sdk::Address& address) {
    Address bound{schedule.size(address.offset)};
    for (int loop : loops) {
      bound.steps.push_back(loop < 0 || address.steps.empty() ? 0
                                                              : schedule.size(address.steps[loop]));
    }
    for (const auto& [value, factor] : address.indirect) {
      bound.indirect.emplace_back(place[value], schedule.size(factor));
    }
    return bound;
  };
  for (size_t r = 0; r < needed.size(); ++r) {
    if (!needed[r]) continue;
    const sdk::Instruction& source = program.instructions[r];
    place[r] = static_cast<int>(instructions_.size());
    Instruction& next = instructions_.emplace_back(Instruction{source.kind, source.dtype});
    DType form = passing[r] ? DType::float32 : wide(source.dtype);
    if (passing[r]) next.bytes = source.dtype == DType::int8 ? &simd().int8 : &simd().uint8;
    next.size = static_cast<int64_t>(dtype_size(source.dtype));
    next.wide_size = static_cast<int64_t>(dtype_size(form));
    next.is_wide = form == source.dtype;
    next.guard = source.guard == sdk::kNoRegister ? -1 : place[source.guard];
    next.buffer = source.buffer;
    next.address = bind(source.address);
    if (source.kind == Kind::constant) {
      double value = is_float(source.dtype) ? source.real : static_cast<double>(source.integer);
      next.constant.integer = source.integer;
      if (form == DType::float32) next.constant.single = static_cast<float>(value);
      if (form == DType::float64) next.constant.real = value;
    } else if (source.kind == Kind::apply) {
      for (sdk::Register operand : source.operands) next.operands.push_back(place[operand]);
      if (source.fn == ir::Opcode::wrap_index) continue;
      DType operand = program.instructions[source.operands.back()].dtype;
      if (passing[source.operands.back()]) operand = DType::float32;
      next.function =
          passing[r] ? next.bytes->saturate : find_function(source.fn, operand, source.dtype);
      if (source.fn != ir::Opcode::cast) next.wrap = find_wrap(source.dtype);
    }
  }
  root_ = place[root];
  destination_ = bind(stores ? program.stores[0].address : sdk::Address());
}

void Nest::merge_loops() {
  std::vector<Address*> addresses = {&destination_};
  for (Instruction& instruction : instructions_) addresses.push_back(&instruction.address);
  for (size_t k = extents_.size() - 1; k > 0; --k) {
    if (k == row_loops_) continue;
    bool joins = extents_[k - 1] == 1 ||
                 std::all_of(addresses.begin(), addresses.end(), [&](const Address* address) {
                   return address->steps[k - 1] == address->steps[k] * extents_[k];
                 });
    if (!joins) continue;
    extents_[k] *= extents_[k - 1];
    auto outer = static_cast<int64_t>(k) - 1;
    extents_.erase(extents_.begin() + outer);
    for (Address* address : addresses) address->steps.erase(address->steps.begin() + outer);
    if (k < row_loops_) --row_loops_;
  }
  for (const Address* address : addresses) {
    bool turned = std::abs(address->steps.back()) > 1 && row_step(*address) == 1;
    if (turned && extents_[row_loops_ - 1] >= 8) block_columns_ = kTurnedColumns;
  }
}

std::vector<int> Nest::uses(const Instruction& instruction) const {
  std::vector<int> used = instruction.operands;
  if (instruction.guard >= 0) used.push_back(instruction.guard);
  for (const auto& term : instruction.address.indirect) used.push_back(term.first);
  return used;
}

void Nest::find_variation() {
  for (Instruction& instruction : instructions_) {
    bool anchor = instruction.kind == Kind::anchor;
    instruction.by_row = anchor || row_step(instruction.address) != 0;
    instruction.by_column = anchor || instruction.address.steps.back() != 0;
    for (int used : uses(instruction)) {
      instruction.by_row |= instructions_[used].by_row;
      instruction.by_column |= instructions_[used].by_column;
    }
  }
}

int Nest::assign_slots() {
  auto count = static_cast<int>(instructions_.size());
  std::vector<int> last_use(count, count);
  for (int i = 0; i < count; ++i) {
    for (int used : uses(instructions_[i])) last_use[used] = i;
  }
  last_use[root_] = count;
  for (const auto& term : destination_.indirect) last_use[term.first] = count;

  std::vector<int> busy_until;
  for (int i = 0; i < count; ++i) {
    Instruction& instruction = instructions_[i];
    if (instruction.kind == Kind::constant || instruction.kind == Kind::anchor) continue;
    auto free =
        std::find_if(busy_until.begin(), busy_until.end(), [&](int end) { return end < i; });
    instruction.slot = static_cast<int>(free - busy_until.begin());
    if (free == busy_until.end()) busy_until.emplace_back();
    busy_until[instruction.slot] = last_use[i];
  }
  return static_cast<int>(busy_until.size());
}

/// One thread's pass over a rectangle.
class Nest::Runner {
 public:
  Runner(const Nest& nest, const Launch& launch, int member)
      : nest_(nest), launch_(launch), values_(launch.at<Strided>(launch.registers, member)) {
    char* rest = launch.at<char>(launch.registers, member) +
                 round_up(std::ssize(nest.instructions_) * int64_t{sizeof(Strided)}, 64);
    offsets_ = reinterpret_cast<int64_t*>(rest);
    slots_ = rest + kSlotBytes;
  }

  /// Calls `visit(row, column)` for each block, with its corner's place within `rect`.
  template <typename Visit>
  void for_each_block(const Rect& rect, Visit visit) {
    int64_t widest = std::min({rect.columns, nest_.extents_.back(), nest_.block_columns_});
    if (widest == 0) return;
    for (int64_t row = 0; row < rect.rows; row += rows_) {
      rows_ = seek(0, nest_.row_loops_, rect.row + row);
      rows_ = std::min({rows_, rect.rows - row, kBlock / widest});
      for (int64_t column = 0; column < rect.columns; column += columns_) {
        columns_ = seek(nest_.row_loops_, nest_.extents_.size(), rect.column + column);
        columns_ = std::min({columns_, rect.columns - column, widest});
        visit(row, column);
      }
    }
  }

  /// Computes the block's root, and leaves it at `to` as `dtype`.
  void run(Strided anchor, Strided to, DType dtype) {
    const Instruction& root = nest_.instructions_[nest_.root_];
    bool direct = dtype == wide(root.dtype) && root.bytes == nullptr && to.column_step == 1 &&
                  (root.by_row || rows_ == 1) && (root.by_column || columns_ == 1);
    compute(anchor, direct ? to : Strided());
    const Strided& result = values_[nest_.root_];
    if (root.bytes != nullptr) {
      if (dtype == root.dtype) return store_bytes(*root.bytes, result, to, rows_, columns_);
      for (int64_t i = 0; i < rows_ * columns_; ++i) {  // The caller wants the wide form.
        element<int64_t>(to, i / columns_, i % columns_) =
            static_cast<int64_t>(element<float>(result, i / columns_, i % columns_));
      }
      return;
    }
    if (result.data != to.data) cpu::store(dtype, result, to, rows_, columns_);
  }

  void run_scattered(Strided anchor, void* buffer, DType dtype) {
    compute(anchor, {});
    const Strided& result = values_[nest_.root_];
    int64_t wide_size = nest_.instructions_[nest_.root_].wide_size;
    auto size = static_cast<int64_t>(dtype_size(dtype));
    for (int64_t row = 0; row < rows_; ++row) {
      locate(nest_.destination_, row, columns_, offsets_);
      for (int64_t i = 0; i < columns_; ++i) {
        void* from =
            advance(result.data, row * result.row_step + i * result.column_step, wide_size);
        cpu::store(dtype, {from}, {advance(buffer, offsets_[i], size)}, 1, 1);
      }
    }
  }

  /// The block's part of a buffer, leaving out the address's indirect terms.
  Strided block(void* buffer, const Address& address, int64_t size) const {
    return {advance(buffer, corner(address), size), nest_.row_step(address), address.steps.back()};
  }

 private:
  /// Sets these loops' counters, and gives the passes left in the innermost.
  int64_t seek(size_t first, size_t end, int64_t position) {
    for (size_t k = end - 1; k > first; --k) {
      counters_[k] = position % nest_.extents_[k];
      position /= nest_.extents_[k];
    }
    counters_[first] = position;
    return nest_.extents_[end - 1] - counters_[end - 1];
  }

  int64_t corner(const Address& address) const {
    int64_t offset = address.offset;
    for (size_t k = 0; k < address.steps.size(); ++k) offset += address.steps[k] * counters_[k];
    return offset;
  }

  void locate(const Address& address, int64_t row, int64_t columns, int64_t* to) const {
    int64_t first = corner(address) + row * nest_.row_step(address);
    int64_t step = address.steps.back();
    for (int64_t i = 0; i < columns; ++i) to[i] = first + i * step;
    for (const auto& [value, factor] : address.indirect) {
      for (int64_t i = 0; i < columns; ++i)
        to[i] += element<int64_t>(values_[value], row, i) * factor;
    }
  }

  void compute(Strided anchor, Strided root) {
    for (size_t i = 0; i < nest_.instructions_.size(); ++i) {
      const Instruction& instruction = nest_.instructions_[i];
      int64_t rows = instruction.by_row ? rows_ : 1;
      int64_t columns = instruction.by_column ? columns_ : 1;
      Strided to = {slots_ + instruction.slot * kSlotBytes, columns};
      if (static_cast<int>(i) == nest_.root_ && root.data != nullptr) to = root;
      switch (instruction.kind) {
        case Kind::constant:
          to.data = const_cast<void*>(static_cast<const void*>(&instruction.constant));
          break;
        case Kind::anchor: to = anchor; break;
        case Kind::index:
          for (int64_t row = 0; row < rows; ++row) {
            locate(instruction.address, row, columns, to.row<int64_t>(row));
          }
          break;
        case Kind::load: to = load(instruction, to, rows, columns); break;
        case Kind::apply: apply(instruction, to, rows, columns); break;
      }
      values_[i] = {to.data, instruction.by_row ? to.row_step : 0, instruction.by_column ? 1 : 0};
    }
  }

  bool allowed(const Instruction& instruction, int64_t row, int64_t column) const {
    return instruction.guard < 0 || element<float>(values_[instruction.guard], row, column) != 0;
  }

  Strided load(const Instruction& instruction, Strided to, int64_t rows, int64_t columns) {
    const Address& address = instruction.address;
    void* buffer = launch_.buffers[instruction.buffer];
    Strided from = block(buffer, address, instruction.size);
    if (instruction.bytes != nullptr) {
      load_bytes(*instruction.bytes, from, to, rows, columns);
      return to;
    }
    if (instruction.guard < 0 && address.indirect.empty()) {
      if (instruction.is_wide && (from.column_step == 1 || columns == 1)) return from;
      cpu::load(instruction.dtype, from, to, rows, columns);
      return to;
    }
    bool scattered = columns < 8;
    for (const auto& term : address.indirect) scattered |= values_[term.first].column_step != 0;
    for (int64_t row = 0; row < rows; ++row) {
      void* out = advance(to.data, row * to.row_step, instruction.wide_size);
      locate(address, row, scattered ? columns : 1, offsets_);
      if (scattered) {
        for (int64_t i = 0; i < columns; ++i) {
          if (!allowed(instruction, row, i)) offsets_[i] = kNowhere;
        }
        gather(instruction.dtype, buffer, offsets_, out, columns);
      } else {
        from.data = advance(buffer, offsets_[0], instruction.size);
        load_runs(instruction, row, from, out, columns);
      }
    }
    return to;
  }

  /// Loads one row, in runs over which the guard does not change.
  void load_runs(const Instruction& instruction, int64_t row, Strided from, void* to,
                 int64_t columns) const {
    bool varies = instruction.guard >= 0 && values_[instruction.guard].column_step != 0;
    for (int64_t begin = 0, end = 0; begin < columns; begin = end) {
      bool inside = allowed(instruction, row, begin);
      end = varies ? begin + 1 : columns;
      while (end < columns && allowed(instruction, row, end) == inside) ++end;
      void* out = advance(to, begin, instruction.wide_size);
      if (inside) {
        void* in = advance(from.data, begin * from.column_step, instruction.size);
        cpu::load(instruction.dtype, {in, 0, from.column_step}, {out}, 1, end - begin);
      } else {
        std::memset(out, 0, (end - begin) * instruction.wide_size);
      }
    }
  }

  void apply(const Instruction& instruction, Strided to, int64_t rows, int64_t columns) const {
    Strided operands[3];
    bool one_row = to.row_step == columns;
    for (size_t k = 0; k < instruction.operands.size(); ++k) {
      Strided& operand = operands[k] = values_[instruction.operands[k]];
      if (columns == 1) operand.column_step = operand.row_step == 1 ? 1 : 0;
      one_row = one_row && operand.row_step == operand.column_step * columns;
    }
    if (instruction.function == nullptr)
      return wrap_index(instruction, operands, to, rows, columns);
    if (one_row) columns *= std::exchange(rows, 1);
    instruction.function(operands, to, rows, columns);
    if (instruction.wrap != nullptr) instruction.wrap(&to, to, rows, columns);
  }

  void wrap_index(const Instruction& instruction, const Strided* operands, Strided to, int64_t rows,
                  int64_t columns) const {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < columns; ++i) {
        int64_t index = element<int64_t>(operands[0], row, i);
        int64_t size = std::max<int64_t>(element<int64_t>(operands[1], row, i), 0);
        bool live = allowed(instruction, row, i);
        bool valid = index >= -size && index < size;
        if (live && !valid) launch_.report_bad_index();
        to.row<int64_t>(row)[i] = !live || !valid ? 0 : index < 0 ? index + size : index;
      }
    }
  }

  const Nest& nest_;
  const Launch& launch_;
  Strided* values_;
  int64_t* offsets_;
  char* slots_;
  int64_t counters_[kMostLoops];
  int64_t rows_ = 0;
  int64_t columns_ = 0;
};

void Nest::evaluate(const Launch& launch, int member, const Rect& rect, Strided to) const {
  const Instruction& root = instructions_[root_];
  DType dtype = wide(root.dtype);
  Runner runner(*this, launch, member);
  runner.for_each_block(rect, [&](int64_t row, int64_t column) {
    runner.run({}, {advance(to.data, row * to.row_step + column, root.wide_size), to.row_step},
               dtype);
  });
}

void Nest::store(const Launch& launch, int member, const Rect& rect, void* buffer, DType dtype,
                 Strided anchor) const {
  auto found = std::find_if(instructions_.begin(), instructions_.end(),
                            [](const Instruction& i) { return i.kind == Kind::anchor; });
  int64_t anchor_size = found != instructions_.end() ? found->wide_size : 0;
  auto size = static_cast<int64_t>(dtype_size(dtype));
  Runner runner(*this, launch, member);
  runner.for_each_block(rect, [&](int64_t row, int64_t column) {
    Strided part = {advance(anchor.data, row * anchor.row_step + column, anchor_size),
                    anchor.row_step};
    if (destination_.indirect.empty()) {
      runner.run(part, runner.block(buffer, destination_, size), dtype);
    } else {
      runner.run_scattered(part, buffer, dtype);
    }
  });
}

}  // namespace tempra::cpu

#include "pieces.h"

#include <numeric>

namespace tempra::cpu {
namespace {

using ir::Opcode;
using sdk::Instruction;
using sdk::kNoRegister;
using sdk::LoopProgram;
using sdk::Register;

constexpr int kMostCuts = 48;

template <typename Visit>
void for_each_address(LoopProgram& program, Visit visit) {
  for (Instruction& it : program.instructions) {
    if (!it.address.steps.empty()) visit(it.address);
  }
  visit(program.stores[0].address);
}

bool is(const Instruction& it, Opcode fn) { return it.kind == Instruction::apply && it.fn == fn; }

/// Whether it compares two linear functions of the loops' counters.
bool compares_places(const LoopProgram& program, const Instruction& it) {
  return (is(it, Opcode::less) || is(it, Opcode::less_equal)) &&
         std::ranges::all_of(it.operands, [&](Register r) {
           const Instruction& side = program.instructions[r];
           constexpr int64_t kFar = int64_t{1} << 48;
           if (side.kind == Instruction::index) return side.address.indirect.empty();
           return side.kind == Instruction::constant && side.dtype == DType::int64 &&
                  side.integer > -kFar && side.integer < kFar;
         });
}

/// Such a comparison holds where offset + dot(steps, counters) is not negative.
struct Margin {
  Margin(const LoopProgram& program, const Instruction& comparison)
      : offset(comparison.fn == Opcode::less ? -1 : 0), steps(program.loops.size()) {
    for (int64_t side : {0, 1}) {
      const Instruction& it = program.instructions[comparison.operands[side]];
      bool constant = it.kind == Instruction::constant;
      offset += (2 * side - 1) * (constant ? it.integer : it.address.offset.value());
      for (size_t k = 0; !constant && k < steps.size(); ++k)
        steps[k] += (2 * side - 1) * it.address.steps[k].value();
    }
    least = most = offset;
    for (size_t k = 0; k < steps.size(); ++k) {
      int64_t reach = steps[k] * (program.loops[k].extent.value() - 1);
      (reach < 0 ? least : most) += reach;
      if (reach != 0) loops.push_back(k);
    }
  }

  int64_t offset;
  Ints steps;
  int64_t least;
  int64_t most;
  std::vector<size_t> loops;  ///< Those that it depends on.
};

/// Drops what the bools that are now known leave unused.
void fold_known(LoopProgram& program) {
  auto& all = program.instructions;
  std::vector<Register> same(all.size());
  std::iota(same.begin(), same.end(), 0);
  auto known = [&](Register r, bool value) {
    return r != kNoRegister && all[r].kind == Instruction::constant &&
           (all[r].integer != 0) == value;
  };
  for (size_t r = 0; r < all.size(); ++r) {
    Instruction& it = all[r];
    for (Register& operand : it.operands) operand = same[operand];
    for (auto& term : it.address.indirect) term.first = same[term.first];
    if (it.guard != kNoRegister) it.guard = same[it.guard];
    if (known(it.guard, true)) it.guard = kNoRegister;
    if (known(it.guard, false)) it = {.dtype = it.dtype};
    for (int side : {0, 1}) {
      if (is(it, Opcode::select) && known(it.operands[0], side == 0))
        same[r] = it.operands[1 + side];
      if (!is(it, Opcode::bit_and) || it.dtype != DType::boolean) continue;
      if (known(it.operands[side], false)) same[r] = it.operands[side];
      if (known(it.operands[side], true)) same[r] = it.operands[1 - side];
    }
  }
  program.stores[0].value = same[program.stores[0].value];
}

void drop_single_passes(LoopProgram& program) {
  for (auto k = std::ssize(program.loops); k-- > 0;) {
    if (program.loops[k].extent != 1) continue;
    program.loops.erase(program.loops.begin() + k);
    for_each_address(program, [&](sdk::Address& it) { it.steps.erase(it.steps.begin() + k); });
  }
}

void cut(LoopProgram program, int& cuts, std::vector<LoopProgram>& pieces) {
  for (Instruction& it : program.instructions) {
    if (!compares_places(program, it)) continue;
    if (Margin margin(program, it);
        margin.least < 0 && margin.most >= 0 && margin.loops.size() == 1 && ++cuts <= kMostCuts) {
      size_t k = margin.loops[0];
      int64_t step = margin.steps[k];
      int64_t front = step > 0 ? divide_up(-margin.offset, step) : margin.offset / -step + 1;
      LoopProgram back = program;
      back.loops[k].extent = program.loops[k].extent - front;
      for_each_address(back,
                       [&](sdk::Address& at) { at.offset = at.offset + at.steps[k] * front; });
      cut(std::move(back), cuts, pieces);
      program.loops[k].extent = front;
    }
    if (Margin margin(program, it); margin.least >= 0 || margin.most < 0) {
      it = {.dtype = DType::boolean, .integer = margin.least >= 0};
    }
  }
  fold_known(program);
  drop_single_passes(program);
  pieces.push_back(std::move(program));
}

}  // namespace

std::vector<LoopProgram> cut_into_pieces(const LoopProgram& given, Symbols symbols) {
  auto compares = [&](const Instruction& it) { return compares_places(given, it); };
  if (!given.stores[0].address.indirect.empty() ||
      std::ranges::none_of(given.instructions, compares)) {
    return {};
  }
  LoopProgram program = given;
  for (sdk::Loop& loop : program.loops) loop.extent = loop.extent.evaluate(symbols);
  for_each_address(program, [&](sdk::Address& address) {
    address.offset = address.offset.evaluate(symbols);
    for (Dim& step : address.steps) step = step.evaluate(symbols);
  });
  std::vector<LoopProgram> pieces;
  int cuts = 0;
  cut(std::move(program), cuts, pieces);
  return pieces;
}

}  // namespace tempra::cpu

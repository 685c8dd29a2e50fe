#include "sdk/printer.h"

#include <algorithm>
#include <set>

#include "base/dtype.h"
#include "base/error.h"

namespace tempra::sdk {
namespace {

constexpr const char* kCudaPrelude =
#include "prelude.cuh.inc"
    ;
constexpr const char* kOpenClPrelude =
#include "prelude.cl.inc"
    ;
constexpr const char* kScalarFunctions =
#include "scalar.cuh.inc"
    ;

std::string decode(DType dtype, const std::string& stored) {
  return is_half(dtype) ? fmt::format("from_{}({})", dtype_name(dtype), stored) : stored;
}

std::string encode(DType dtype, const std::string& value) {
  return is_half(dtype) ? fmt::format("to_{}({})", dtype_name(dtype), value) : value;
}

bool makes_whole(const Instruction& it) {
  return it.fn == ir::Opcode::floor || it.fn == ir::Opcode::ceil || it.fn == ir::Opcode::round ||
         (it.fn == ir::Opcode::cast && is_integer(it.dtype));
}

}  // namespace

Printer::Printer(const Region& region, LoopProgram program, int vector_loop, int lanes)
    : region_(region),
      program_(std::move(program)),
      vector_loop_(lanes > 1 ? vector_loop : -1),
      lanes_(lanes) {
  bool anchor_varies = vector_loop_ >= 0 && (!program_.loops[vector_loop_].folded ||
                                             program_.stores[0].address.steps[vector_loop_] != 0);
  for (const Instruction& instruction : program_.instructions) {
    bool lanes_differ = instruction.guard != kNoRegister && varies(instruction.guard);
    for (Register operand : instruction.operands) lanes_differ = lanes_differ || varies(operand);
    if (instruction.kind == Instruction::load || instruction.kind == Instruction::index) {
      lanes_differ = lanes_differ || varies(instruction.address);
    }
    lanes_differ = lanes_differ && !compares_whole_vectors(instruction);
    varies_.push_back(instruction.kind == Instruction::anchor ? anchor_varies : lanes_differ);
    packed_.push_back(is_packed(static_cast<Register>(packed_.size())));
    if (instruction.kind == Instruction::load) add_buffer(instruction.buffer);
  }
  rounded_.resize(program_.instructions.size());
  for (size_t r = rounded_.size(); r-- > 0;) {
    const Instruction& it = program_.instructions[r];
    if (it.kind != Instruction::apply || !(rounded_[r] || makes_whole(it))) continue;
    for (Register operand : it.operands) rounded_[operand] = true;
  }
  for (Store& store : program_.stores) {
    if (region.input_index(store.buffer) >= 0) store.buffer = kResult;
    add_buffer(store.buffer);
  }
}

int Printer::widest_lanes(const LoopProgram& program, int loop, int most) {
  if (loop < 0) return 1;
  auto fit = [&](DType dtype, const Address& address) {
    if (address.steps[loop] == 1) most = std::min(most, static_cast<int>(16 / dtype_size(dtype)));
  };
  for (const Instruction& instruction : program.instructions) {
    if (instruction.kind == Instruction::load) fit(instruction.dtype, instruction.address);
  }
  for (const Store& store : program.stores)
    fit(program.instructions[store.value].dtype, store.address);
  while (!program.loops[loop].extent.divisible_by(most)) most /= 2;
  return most;
}

void Printer::add_buffer(ir::ValueId buffer) {
  if (std::find(buffers_.begin(), buffers_.end(), buffer) == buffers_.end())
    buffers_.push_back(buffer);
}

DType Printer::dtype_of(ir::ValueId buffer) const {
  for (const Store& store : program_.stores) {
    if (store.buffer == buffer) return program_.instructions[store.value].dtype;
  }
  return region_.graph.dtype(buffer);
}

bool Printer::needs_wide_index() const {
  // Half of int32's range leaves room for padding and for the last block's idle threads.
  auto wide = [](const Dim& dim) { return dim.lower() < -(1 << 30) || dim.upper() > 1 << 30; };
  const ir::Graph& graph = region_.graph;
  bool any = false;
  for (const ir::Value& value : graph.values) any = any || wide(value.type.size());
  for (size_t id = 0; id < graph.symbols->table.size(); ++id) {
    any = any || wide(graph.symbols->dim(static_cast<int>(id)));
  }
  for (const Instruction& instruction : program_.instructions)
    any = any || wide(instruction.address.offset);
  return any;
}

std::string Printer::vector_type(DType dtype) const {
  return fmt::format("{}_x{}", storage_type(dtype), lanes_);
}

std::string Printer::common_prelude(Dialect dialect, bool narrow) {
  return std::string(narrow ? "#define NARROW_RESULT\n" : "") +
         (dialect == Dialect::cuda ? kCudaPrelude : kOpenClPrelude) + kScalarFunctions;
}

std::string Printer::prelude(Dialect dialect) const {
  return common_prelude(dialect, is_narrow(region_.graph, dtype_of(program_.stores[0].buffer))) +
         types();
}

bool Printer::is_narrow(const ir::Graph& graph, DType result) {
  auto encodes = [](const ir::Node& node) { return node.has("encodes"); };
  return is_half(result) || (dtype_size(result) == 1 && std::ranges::any_of(graph.nodes, encodes));
}

std::string Printer::types() const {
  std::string text = fmt::format("\ntypedef {} idx;\n", needs_wide_index() ? "i64" : "i32");
  std::set<std::string> declared;
  for (ir::ValueId buffer : buffers_) {
    DType dtype = dtype_of(buffer);
    if (lanes_ == 1 || !declared.insert(vector_type(dtype)).second) continue;
    text += fmt::format("typedef struct __attribute__((aligned({}))) {{ {} e[{}]; }} {};\n",
                        std::min<size_t>(16, dtype_size(dtype) * lanes_), storage_type(dtype),
                        lanes_, vector_type(dtype));
  }
  return text;
}

std::string size_parameters(const ir::Graph& graph) {
  std::string text;
  for (size_t id = 0; id < graph.symbols->table.size(); ++id)
    text += fmt::format("i32 size{}, ", id);
  return text;
}

std::string Printer::parameters() const {
  std::string text;
  for (ir::ValueId buffer : buffers_) {
    bool stored = std::any_of(program_.stores.begin(), program_.stores.end(),
                              [&](const Store& store) { return store.buffer == buffer; });
    std::string_view role = region_.is_constant(buffer) ? "WEIGHT" : "INPUT";
    text += fmt::format("{}({}, b{}), ", stored ? "OUTPUT" : role, storage_type(dtype_of(buffer)),
                        buffer);
  }
  return text + size_parameters(region_.graph) + "OUTPUT(u32, fault), u32 tag";
}

std::string Printer::bindings() const {
  std::string text = "BIND(u32, fault);\n";
  for (ir::ValueId buffer : buffers_) {
    text += fmt::format("BIND({}, b{});\n", storage_type(dtype_of(buffer)), buffer);
  }
  for (size_t id = 0; id < region_.graph.symbols->table.size(); ++id) {
    text += fmt::format("const idx s{0} = (idx)size{0};\n", id);
  }
  return text;
}

Dim Printer::passes(const std::vector<int>& loops) const {
  Dim count = 1;
  for (int k : loops)
    count = count * floor_div(program_.loops[k].extent, k == vector_loop_ ? lanes_ : 1);
  return count;
}

std::string Printer::counters(const std::vector<int>& loops, const std::string& pass) const {
  std::string text;
  std::string rest = fmt::format("({})({})", needs_wide_index() ? "u64" : "u32", pass);
  for (size_t n = loops.size(); n-- > 0;) {
    int k = loops[n];
    std::string extent = passes({k}).text();
    text += fmt::format("const idx i{} = (idx)({}) * {};\n", k,
                        n == 0 ? rest : fmt::format("{} % ({})", rest, extent),
                        k == vector_loop_ ? lanes_ : 1);
    rest += fmt::format(" / ({})", extent);
  }
  return text;
}

std::string Printer::open_loops(const std::vector<int>& loops) const {
  constexpr int64_t kMostUnrolled = 32;
  std::string text;
  for (size_t n = 0; n < loops.size(); ++n) {
    int k = loops[n];
    Dim within = passes({loops.begin() + static_cast<int>(n), loops.end()});
    text += fmt::format("{0}for (idx i{1} = 0; i{1} < {2}; i{1} += {3}) {{\n",
                        within.is_constant() && within.value() <= kMostUnrolled ? "UNROLL " : "", k,
                        program_.loops[k].extent.text(), k == vector_loop_ ? lanes_ : 1);
  }
  return text;
}

bool Printer::varies(const Address& address) const {
  return (vector_loop_ >= 0 && address.steps[vector_loop_] != 0) ||
         std::any_of(address.indirect.begin(), address.indirect.end(),
                     [&](const auto& term) { return varies(term.first); });
}

bool Printer::is_vector(const Address& address) const {
  bool vector =
      vector_loop_ >= 0 && address.steps[vector_loop_] == 1 && address.offset.divisible_by(lanes_);
  for (size_t k = 0; k < address.steps.size(); ++k) {
    vector =
        vector && (static_cast<int>(k) == vector_loop_ || address.steps[k].divisible_by(lanes_));
  }
  for (const auto& [value, factor] : address.indirect) {
    vector = vector && !varies(value) && factor.divisible_by(lanes_);
  }
  return vector;
}

/// Whether it tests a position against a bound that lies between vectors, as a concat's parts do.
bool Printer::compares_whole_vectors(const Instruction& it) const {
  bool below = it.fn == ir::Opcode::less;
  if (it.kind != Instruction::apply || (!below && it.fn != ir::Opcode::less_equal)) return false;
  const Instruction& position = program_.instructions[it.operands[below ? 0 : 1]];
  const Instruction& bound = program_.instructions[it.operands[below ? 1 : 0]];
  if (position.kind != Instruction::index || !is_vector(position.address)) return false;
  if (bound.kind == Instruction::constant) return bound.integer % lanes_ == 0;
  const Address& size = bound.address;
  return bound.kind == Instruction::index && size.offset.divisible_by(lanes_) &&
         size == Address{size.offset, Shape(size.steps.size(), 0), {}};
}

/// Whether the register is unpacked from `v<register>`: a guarded vector, or a choice of such.
bool Printer::is_packed(Register value) const {
  const Instruction& it = program_.instructions[value];
  if (it.kind == Instruction::load) {
    return it.guard != kNoRegister && !varies(it.guard) && is_vector(it.address);
  }
  return it.kind == Instruction::apply && it.fn == ir::Opcode::select && !varies(it.operands[0]) &&
         packed_[it.operands[1]] && packed_[it.operands[2]];
}

std::string Printer::address(const Address& address, bool with_lane) const {
  std::vector<std::string> terms;
  auto add = [&](const std::string& value, const Dim& factor) {
    if (factor != 0)
      terms.push_back(factor == 1 ? value : fmt::format("{} * ({})", value, factor.text()));
  };
  for (size_t k = 0; k < address.steps.size(); ++k) {
    bool lane = with_lane && static_cast<int>(k) == vector_loop_;
    add(lane ? fmt::format("(i{} + l)", k) : fmt::format("i{}", k), address.steps[k]);
  }
  for (const auto& [value, factor] : address.indirect) add("(idx)" + (*this)[value], factor);
  if (address.offset != 0 || terms.empty()) terms.push_back("(" + address.offset.text() + ")");
  return join(terms, " + ");
}

std::string Printer::operator[](Register value) const {
  return fmt::format("r{}{}", value, varies(value) ? "[l]" : "");
}

std::string Printer::each_lane(const std::string& statement) const {
  return fmt::format("UNROLL for (int l = 0; l < {}; ++l) {{ {} }}\n", lanes_, statement);
}

std::string Printer::define(Register value, const std::string& expression) const {
  std::string type = register_type(program_.instructions[value].dtype);
  if (!varies(value)) return fmt::format("const {} r{} = {};\n", type, value, expression);
  return fmt::format("{} r{}[{}]; ", type, value, lanes_) +
         each_lane(fmt::format("r{}[l] = {};", value, expression));
}

bool Printer::is_plain_vector_load(Register value) const {
  const Instruction& it = program_.instructions[value];
  return it.kind == Instruction::load && it.guard == kNoRegister && it.address.indirect.empty() &&
         is_vector(it.address);
}

std::string Printer::vector_load(Register value) const {
  const Instruction& load = program_.instructions[value];
  return fmt::format("*(GLOBAL const {}*)(b{} + ({}))", vector_type(load.dtype), load.buffer,
                     address(load.address, false));
}

std::string Printer::unpack(Register value, const std::string& vector) const {
  return define(value, decode(program_.instructions[value].dtype, vector + ".e[l]"));
}

std::string Printer::load(Register value) const {
  const Instruction& load = program_.instructions[value];
  bool guarded = load.guard != kNoRegister;
  if (is_vector(load.address) && !(guarded && varies(load.guard))) {
    return fmt::format("{0} v{1} = {{{{0}}}}; if ({2}) v{1} = {3};\n", vector_type(load.dtype),
                       value, guarded ? (*this)[load.guard] : "1", vector_load(value)) +
           unpack(value, fmt::format("v{}", value));
  }
  std::string element =
      decode(load.dtype, fmt::format("b{}[{}]", load.buffer, address(load.address, true)));
  return define(value,
                guarded ? fmt::format("{} ? {} : 0", (*this)[load.guard], element) : element);
}

std::string Printer::instruction(Register value) const {
  const Instruction& it = program_.instructions[value];
  if (it.kind == Instruction::load) return load(value);
  if (it.kind == Instruction::index) return define(value, address(it.address, true));
  if (it.kind == Instruction::constant) {
    return define(value, is_float(it.dtype) ? literal(it.dtype, it.real)
                                            : fmt::format("({}){:#x}", storage_type(it.dtype),
                                                          static_cast<uint64_t>(it.integer)));
  }
  if (packed_[value]) {
    return fmt::format("{} v{} = v{}; if (r{}) v{} = v{};\n", vector_type(it.dtype), value,
                       it.operands[2], it.operands[0], value, it.operands[1]) +
           unpack(value, fmt::format("v{}", value));
  }
  std::vector<std::string> operands;
  for (Register operand : it.operands) {
    bool first_lane = varies(operand) && !varies(value);
    operands.push_back(first_lane ? fmt::format("r{}[0]", operand) : (*this)[operand]);
  }
  if (it.fn == ir::Opcode::wrap_index) {
    return define(value, fmt::format("wrap_index({}, {}, fault, tag)", join(operands, ", "),
                                     it.guard == kNoRegister ? "true" : (*this)[it.guard]));
  }
  DType from = program_.instructions[it.operands.back()].dtype;
  // An approximate quotient may fall just short of a whole one, and so pick another pixel.
  if (it.fn == ir::Opcode::div && is_float(from) && rounded_[value]) {
    return define(value, join(operands, " / "));
  }
  return define(value, scalar_call(it.fn, from, it.dtype, operands));
}

std::string Printer::instructions(Register begin, Register end) const {
  std::string text;
  for (Register value = begin; value < end; ++value) text += instruction(value);
  return text;
}

std::string Printer::ending() const {
  return instructions(program_.anchor + 1, static_cast<Register>(program_.instructions.size())) +
         stores();
}

std::string Printer::stores() const {
  std::string text;
  for (const Store& store : program_.stores) {
    DType dtype = dtype_of(store.buffer);
    std::string value = encode(dtype, (*this)[store.value]);
    if (is_vector(store.address)) {
      std::string place = fmt::format("(b{} + ({}))", store.buffer, address(store.address, false));
      std::string plain =
          fmt::format("{{ {0} v; {1}*(GLOBAL {0}*){2} = v; }}\n", vector_type(dtype),
                      each_lane("v.e[l] = " + value + ";"), place);
      auto steps = lanes_ >= 4 ? find_unencoded(program_, store.value) : std::nullopt;
      if (!steps || !varies(*steps)) {
        text += plain;
        continue;
      }
      // As words: a vector of bytes would be taken apart and put together again.
      text += fmt::format(
          "\n#ifdef ENCODES_{0}\n{{ struct __align__({5}) Words {{ u32 e[{1} / 4]; }} v;\n"
          "UNROLL for (int l = 0; l < {1}; l += 4) v.e[l / 4] = encode_{0}(r{2}[l], r{2}[l + 1], "
          "r{2}[l + 2], r{2}[l + 3]);\n*(Words*){3} = v; }}\n#else\n{4}#endif\n",
          dtype_name(dtype), lanes_, *steps, place, plain, std::min(lanes_, 16));
    } else {
      std::string statement =
          fmt::format("b{}[{}] = {};", store.buffer, address(store.address, true), value);
      text += varies(store.address) ? each_lane(statement) : statement + "\n";
    }
  }
  return text;
}

}  // namespace tempra::sdk

#include "cuda/epilogue.h"

#include <algorithm>
#include <array>

#include "base/dtype.h"
#include "base/error.h"
#include "cuda/product.h"
#include "ir/encoding.h"

namespace tempra::cuda {
namespace {

using sdk::Instruction;

constexpr int kRowAxis = 0;
constexpr int kColumnAxis = 1;

std::optional<Epilogue> as_matrix(sdk::LoopProgram program, int64_t column_axis, int lanes) {
  for (sdk::Loop& loop : program.loops)
    loop.axis = loop.axis == column_axis ? kColumnAxis : kRowAxis;
  sdk::merge_loops(program, false);
  if (program.loops.empty() || program.loops.back().axis != kColumnAxis ||
      !program.loops.back().extent.divisible_by(lanes)) {
    return std::nullopt;
  }
  return Epilogue{std::move(program), lanes};
}

std::vector<int> loops_of(const sdk::LoopProgram& program, int axis) {
  std::vector<int> loops;
  for (int k = 0; k < std::ssize(program.loops); ++k) {
    if (program.loops[k].axis == axis) loops.push_back(k);
  }
  return loops;
}

}  // namespace

std::optional<Epilogue> Epilogue::of(const ir::Graph& graph, const ir::Node& anchor, int lanes,
                                     const sdk::Placed& target, ir::Ints order) {
  if (order.empty()) order = result_order(graph, anchor);
  if (!is_elementwise_from(graph, anchor.output(), target.value)) return std::nullopt;
  auto program = sdk::lower_epilogue({graph}, anchor, target, order);
  return program ? as_matrix(std::move(*program), order.back(), lanes) : std::nullopt;
}

std::optional<Epilogue> Epilogue::of(const ir::Graph& graph, const ir::Node& anchor, int lanes) {
  return of(graph, anchor, lanes, sdk::target_of(graph));
}

std::optional<Epilogue> Epilogue::spreading(const ir::Graph& graph, ir::ValueId gate, int lanes) {
  const Shape& shape = graph.shape(graph.outputs[0]);
  auto rank = static_cast<int>(shape.size());
  if (rank < 3 || !is_elementwise_from(graph, gate, graph.outputs[0])) return std::nullopt;
  Shape wanted(rank, 0);
  wanted.front() = shape.back();
  wanted.back() = 1;
  sdk::LoopProgram program = sdk::lower_elementwise({graph, {{gate}}}, {graph.outputs[0]});
  for (sdk::Register r = 0; r < std::ssize(program.instructions); ++r) {
    Instruction& it = program.instructions[r];
    if (it.kind != Instruction::load || it.buffer != gate) continue;
    auto view = sdk::address_view(program, it.address, rank);
    if (program.anchor != sdk::kNoRegister || it.guard != sdk::kNoRegister || !view ||
        view->offset != 0 || !has_strides(*view, shape, wanted)) {
      return std::nullopt;
    }
    it = {.kind = Instruction::anchor, .dtype = it.dtype};
    program.anchor = r;
  }
  if (program.anchor == sdk::kNoRegister) return std::nullopt;
  return as_matrix(std::move(program), rank - 1, lanes);
}

bool Epilogue::keeps_order() const {
  const sdk::Address& address = program.stores[0].address;
  Dim covered = 1;
  for (size_t k = program.loops.size(); k-- > 0;) {
    if (address.steps[k] != covered) return false;
    covered = covered * program.loops[k].extent;
  }
  return address.offset == 0 && address.indirect.empty();
}

void Epilogue::allow_in_place(Recipe& recipe) const {
  const ir::Graph& graph = recipe.graph;
  const sdk::Store& store = program.stores[0];
  auto users = ir::find_users(graph);
  auto is_read_once = [&](ir::ValueId value) {
    for (; users[value].size() == 1 && users[value][0] >= 0;
         value = graph.nodes[users[value][0]].output()) {
      if (!ir::is_view(graph.nodes[users[value][0]].op)) return true;
    }
    return false;
  };
  for (const Instruction& it : program.instructions) {
    auto is_same = [&](const Instruction& other) { return other.buffer == it.buffer; };
    if (it.kind == Instruction::load && it.guard == sdk::kNoRegister &&
        it.address == store.address && !recipe.region.is_constant(it.buffer) &&
        graph.dtype(it.buffer) == graph.dtype(store.buffer) &&
        graph.type(it.buffer).size() == graph.type(store.buffer).size() &&
        is_read_once(it.buffer) &&
        std::count_if(program.instructions.begin(), program.instructions.end(), is_same) == 1) {
      return recipe.may_overwrite(store.buffer, it.buffer);
    }
  }
}

ir::ValueId under_views(const ir::Graph& graph, ir::ValueId value) {
  const ir::Node* node = graph.producer(value);
  return node != nullptr && ir::is_view(node->op) ? under_views(graph, node->inputs[0]) : value;
}

int GeneratedCode::add(const std::string& name, const Epilogue& epilogue, bool stores) {
  const sdk::LoopProgram& program = epilogue.program;
  int lanes = epilogue.lanes;
  sdk::Printer printer(region_, program, static_cast<int>(program.loops.size()) - 1, lanes);
  std::string opening =
      printer.bindings() + printer.counters(loops_of(program, kRowAxis), "row") +
      printer.counters(loops_of(program, kColumnAxis), fmt::format("column / {}", lanes));
  std::string members;
  std::string fetches;
  std::string body;
  int registers = 0;
  auto are_codes = [&](sdk::Register r) {
    DType dtype = program.instructions[r].dtype;
    return lanes == 8 && printer.is_plain_vector_load(r) && ir::has_byte_product(region_.graph) &&
           (dtype == DType::int8 || dtype == DType::uint8 || dtype == DType::float8_e4m3fn);
  };
  for (sdk::Register r = 0; r < std::ssize(program.instructions); ++r) {
    const Instruction& it = program.instructions[r];
    if (r == program.anchor) {
      body += printer.define(r, lanes > 1 ? "values[l]" : "values[0]");
    } else if (are_codes(r)) {
      // As words, which the compiler would otherwise take apart and put together again.
      members += fmt::format("uint2 v{};\n", r);
      fetches += fmt::format("fetched.v{} = *(const uint2*)&{};\n", r, printer.vector_load(r));
      body += printer.define(r, fmt::format("byte_at(fetched.v{}, l)", r));
      registers += 2;
    } else if (it.kind == Instruction::apply && it.fn == ir::Opcode::cast &&
               it.dtype == DType::float32 && are_codes(it.operands[0])) {
      body += printer.define(
          r, fmt::format("{}_at(fetched.v{}, l)",
                         dtype_name(program.instructions[it.operands[0]].dtype), it.operands[0]));
    } else if (printer.is_plain_vector_load(r)) {
      members += fmt::format("{} v{};\n", printer.vector_type(it.dtype), r);
      fetches += fmt::format("fetched.v{} = {};\n", r, printer.vector_load(r));
      body += printer.unpack(r, fmt::format("fetched.v{}", r));
      // A quantized product has several vectors along its columns, and chunks share those loads.
      int sharers = region_.is_constant(it.buffer) && ir::has_byte_product(region_.graph) ? 2 : 1;
      registers += static_cast<int>(dtype_size(it.dtype)) * lanes / 4 / sharers;
    } else if (it.kind == Instruction::load && it.guard == sdk::kNoRegister &&
               it.address.indirect.empty() &&
               (lanes == 1 || (!printer.varies(r) && region_.is_constant(it.buffer)))) {
      members += fmt::format("{} v{};\n", sdk::register_type(it.dtype), r);
      fetches += printer.instruction(r) + fmt::format("fetched.v{0} = r{0};\n", r);
      body += printer.define(r, fmt::format("fetched.v{}", r));
      registers += lanes == 1 ? 1 : 0;  // Chunks share a scale.
    } else {
      body += printer.instruction(r);
    }
  }
  const sdk::Store& store = program.stores[0];
  body += printer.each_lane(fmt::format("values[l] = {};", printer[store.value]));
  use(printer, name,
      fmt::format(
          "struct Fetched {{\n{}}};\n"
          "FUNCTION void fetch(Fetched& fetched, idx row, u32 column, PARAMETERS) {{\n{}{}}}\n"
          "FUNCTION void finish(float (&values)[{}], const Fetched& fetched, idx row, u32 column, "
          "PARAMETERS) {{\n{}{}{}}}\n",
          members, opening, fetches, lanes, opening, body, stores ? printer.stores() : ""));
  for (size_t i = 0; stores && i < program.stores.size(); ++i)
    buffers_.push_back(program.stores[i].buffer);
  return registers;
}

void GeneratedCode::add_element(const std::string& name, ir::ValueId value) {
  sdk::LoopProgram program = sdk::lower_elementwise({region_.graph}, {value});
  sdk::Printer printer(region_, program);
  std::string indices;
  std::string body = printer.bindings();
  for (int axis = 0; axis < region_.graph.type(value).rank(); ++axis) {
    indices += fmt::format("idx at{}, ", axis);
    body += printer.counters(loops_of(program, axis), fmt::format("at{}", axis));
  }
  body += printer.instructions(0, static_cast<sdk::Register>(program.instructions.size()));
  use(printer, name + "_parts",
      fmt::format("FUNCTION float {}({}PARAMETERS) {{\n{}return {};\n}}\n", name, indices, body,
                  printer[program.stores[0].value]));
  text_ += fmt::format("using {0}_parts::{0};\n", name);
}

void GeneratedCode::use(const sdk::Printer& printer, const std::string& name,
                        const std::string& functions) {
  std::string text = printer.types() + functions;
  text_ += name.empty() ? text : fmt::format("namespace {} {{{}}}\n", name, text);
  for (const Instruction& it : printer.program().instructions) {
    if (it.kind == Instruction::load &&
        std::count(buffers_.begin(), buffers_.end(), it.buffer) == 0)
      buffers_.push_back(it.buffer);
  }
}

std::string GeneratedCode::source() const {
  const ir::Graph& graph = region_.graph;
  std::string parameters;
  std::string arguments;
  for (ir::ValueId buffer : buffers_) {
    std::string_view role = region_.is_constant(buffer) ? "WEIGHT" : "INPUT";
    parameters += fmt::format("{}({}, b{}), ", region_.input_index(buffer) < 0 ? "OUTPUT" : role,
                              sdk::storage_type(graph.dtype(buffer)), buffer);
    arguments += fmt::format("b{}, ", buffer);
  }
  parameters += sdk::size_parameters(graph);
  for (size_t id = 0; id < graph.symbols->table.size(); ++id)
    arguments += fmt::format("size{}, ", id);
  bool narrow = sdk::Printer::is_narrow(graph, graph.dtype(graph.outputs[0]));
  return sdk::Printer::common_prelude(sdk::Dialect::cuda, narrow) +
         fmt::format(
             "\n#define PARAMETERS {}OUTPUT(u32, fault), u32 tag\n#define ARGUMENTS {}fault, tag\n",
             parameters, arguments) +
         text_;
}

}  // namespace tempra::cuda

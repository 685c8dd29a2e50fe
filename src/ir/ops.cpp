#include "ir/ops.h"

#include <iterator>

namespace tempra::ir {
namespace {

constexpr std::string_view kOps[] = {
    "constant",    "dims",     "iota",          "map",         "reshape",   "transpose",
    "broadcast",   "slice",    "pad",           "concat",      "gather",    "unpack",
    "scatter",     "reduce",   "window_reduce", "prefix_scan", "matmul",    "conv",
    "sort",        "suppress", "resample",      "softmax",     "normalize", "attention",
    "determinant", "inverse",  "require",       "bind",        "if",        "while",
    "call"};
static_assert(std::size(kOps) == static_cast<size_t>(Op::call) + 1);

constexpr std::string_view kReductions[] = {"none", "sum", "mean",   "product",
                                            "max",  "min", "argmax", "argmin"};

constexpr OpcodeInfo kOpcodes[] = {
#define TEMPRA_DESCRIBE(name, arity, signature) {#name, arity, Signature::signature},
    TEMPRA_OPCODES(TEMPRA_DESCRIBE)
#undef TEMPRA_DESCRIBE
};

std::string_view name_of(std::string_view name) { return name; }
std::string_view name_of(const OpcodeInfo& info) { return info.name; }

template <typename Enum, typename Table>
std::optional<Enum> find(const Table& table, std::string_view name) {
  for (size_t i = 0; i < std::size(table); ++i) {
    if (name_of(table[i]) == name) return static_cast<Enum>(i);
  }
  return std::nullopt;
}

}  // namespace

const OpcodeInfo& info(Opcode fn) { return kOpcodes[static_cast<size_t>(fn)]; }
std::string_view name(Op op) { return kOps[static_cast<size_t>(op)]; }
std::string_view name(Reduction reduction) { return kReductions[static_cast<size_t>(reduction)]; }

std::optional<Op> op_from_name(std::string_view name) { return find<Op>(kOps, name); }
std::optional<Opcode> opcode_from_name(std::string_view name) {
  return find<Opcode>(kOpcodes, name);
}
std::optional<Reduction> reduction_from_name(std::string_view name) {
  return find<Reduction>(kReductions, name);
}

bool is_view(Op op) {
  return op == Op::reshape || op == Op::transpose || op == Op::broadcast || op == Op::slice;
}

bool is_composite(Op op) { return op >= Op::softmax && op <= Op::inverse; }

bool is_host(Op op) {
  return op == Op::require || op == Op::bind || op == Op::if_ || op == Op::while_ || op == Op::call;
}

}  // namespace tempra::ir

// The machinery under loop.h: index arithmetic, and pulling a value's element through its nodes.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "sdk/loop.h"

namespace tempra::sdk {

/// An element of a value: one Address for each axis.
using Index = std::vector<Address>;

Address operator+(Address a, const Address& b);
Address operator+(Address a, const Dim& b);
Address operator*(Address a, const Dim& b);

/// Thrown where splitting a loop would keep an address linear. Lowering then starts again.
struct SplitRequest {
  size_t loop;
  Dim outer;
  Dim inner;
};

/// One attempt at a program over a given nest of loops.
class LoopBuilder {
 public:
  LoopBuilder(const Memory& memory, std::vector<Loop> loops, bool split_folded);

  /// The position along one axis of the root.
  Address counter(int axis) const;
  Index counters(int rank) const;
  /// Quotient and remainder.
  std::pair<Address, Address> divide(const Address& address, const Dim& size);

  Register pull(ir::ValueId value, const Index& index, Register guard = kNoRegister);
  /// As pull, for an index into a shape that the value broadcasts to.
  Register pull_broadcast(ir::ValueId value, const Index& index, Register guard = kNoRegister);
  /// As pull, with `fill` where the index lies outside the value.
  Register pull_or(ir::ValueId value, const Index& index, Register fill,
                   Register guard = kNoRegister);

  /// An element of `indices`, wrapped and checked against `size`.
  Address position(ir::ValueId indices, const Index& index, const Dim& size,
                   Register guard = kNoRegister);

  Register constant(DType dtype, double value);
  Register apply(ir::Opcode fn, DType dtype, std::vector<Register> operands,
                 Register guard = kNoRegister);

  /// Makes `anchor`'s result at `index` the anchor instruction, and follows it to `target`.
  /// Gives the target's index, or nothing where the two are not related element for element.
  std::optional<Index> set_anchor(const ir::Node& anchor, const Index& index,
                                  std::vector<Register> operands, ir::ValueId target);
  /// The index of a value that lies between the two.
  std::optional<Index> place_of(ir::ValueId value) const {
    return chain_.contains(value) ? std::optional(chain_.at(value)) : std::nullopt;
  }
  void store(const Placed& target, const Index& index, Register value);
  LoopProgram finish() && { return std::move(program_); }

 private:
  struct Pulled {
    Index index;
    Register guard;
    Register result;
  };

  Address zero() const { return {0, Shape(program_.loops.size(), 0), {}}; }
  Address from_register(Register value) const;
  Address locate(const Index& index, const Shape& strides) const;
  /// The least and greatest values of an address, where they can be told.
  std::optional<std::pair<Dim, Dim>> range(const Address& address) const;
  Index reshape(const Index& index, const Shape& from, const Shape& to);
  std::optional<Shape> strides_in_memory(ir::ValueId value) const;

  Register emit(Instruction instruction);
  Register integer(const Address& address);
  Register both(Register a, Register b);
  Register inside(const Index& index, const Shape& shape);
  Register load(ir::ValueId buffer, const Address& address, Register guard);
  Register compute(const ir::Node& node, const Index& index, Register guard);
  Register table(const ir::Node& node, const Index& index);
  Register view(const ir::Node& node, const Index& index, Register guard);
  Register concat(const ir::Node& node, const Index& index, Register guard);
  Register gather(const ir::Node& node, const Index& index, Register guard);
  Register unpack(const ir::Node& node, const Index& index, Register guard);

  const Memory& memory_;
  const ir::Graph& graph_;
  bool split_folded_;
  LoopProgram program_;
  std::multimap<ir::ValueId, Pulled> pulled_;
  /// The values that follow from the anchor, each at the one element that this pass computes.
  std::map<ir::ValueId, Index> chain_;
  ir::ValueId anchor_value_ = -1;
};

}  // namespace tempra::sdk

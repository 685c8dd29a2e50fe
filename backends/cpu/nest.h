// The interpreter of loop programs.
//
// It sees a program's loops as rows and columns, and runs one instruction at a time over a block of
// them that stays in the first-level cache. A value that is the same along the rows or along the
// columns is computed once, and adjacent elements are read in place.
#pragma once

#include <optional>
#include <vector>

#include "elements.h"
#include "schedule.h"
#include "sdk/loop.h"

namespace tempra::cpu {

struct Rect {
  int64_t row;
  int64_t rows;
  int64_t column;
  int64_t columns;
};

/// Which of a program's loops count the rows, and which the columns, outermost first. Any others
/// stay at 0.
struct Sweep {
  std::vector<int> rows;
  std::vector<int> columns;
};

/// The step of an address that walks these loops as one; 0 if they make one pass in all.
std::optional<int64_t> single_step(Symbols symbols, const sdk::LoopProgram& program,
                                   const sdk::Address& address, const std::vector<int>& loops);

/// A program at fixed sizes.
class Nest {
 public:
  /// The elements in a block.
  static constexpr int64_t kBlock = 2048;

  /// It computes `root`, for `evaluate`; with none, what the program stores, for `store`.
  Nest(Schedule& schedule, const sdk::LoopProgram& program, const Sweep& sweep,
       sdk::Register root = sdk::kNoRegister);

  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }

  /// Writes the root's wide form to `to`, which starts at the corner of `rect`.
  void evaluate(const Launch& launch, int member, const Rect& rect, Strided to) const;
  /// Makes the program's store in `buffer`, as `dtype`. `anchor` holds the anchor's results from
  /// the corner of `rect` on. It may lie where they are to be stored.
  void store(const Launch& launch, int member, const Rect& rect, void* buffer, DType dtype,
             Strided anchor = {}) const;

 private:
  struct Address {
    int64_t offset = 0;
    Ints steps;  ///< For the loops of the rows, then those of the columns.
    std::vector<std::pair<int, int64_t>> indirect;
  };

  struct Instruction {
    sdk::Instruction::Kind kind;
    DType dtype;
    int64_t size = 0;  ///< Of an element in memory.
    int64_t wide_size = 0;
    bool is_wide = false;
    const ByteFloats* bytes = nullptr;  ///< For an 8-bit integer that is held as a float.
    MapFunction function = nullptr;     ///< Null for wrap_index.
    MapFunction wrap = nullptr;
    std::vector<int> operands;
    int guard = -1;
    ir::ValueId buffer = -1;
    Address address;
    union {
      float single;
      double real;
      int64_t integer;
    } constant{};
    bool by_row = false;  ///< Whether it varies within a block.
    bool by_column = false;
    int slot = 0;
  };

  class Runner;

  void translate(const Schedule& schedule, const sdk::LoopProgram& program, const Sweep& sweep,
                 sdk::Register root);
  void merge_loops();
  void find_variation();
  int assign_slots();
  std::vector<int> uses(const Instruction& instruction) const;
  int64_t row_step(const Address& address) const { return address.steps[row_loops_ - 1]; }

  Ints extents_;
  size_t row_loops_ = 0;  ///< At least one, as there is for the columns.
  std::vector<Instruction> instructions_;
  int root_ = 0;
  Address destination_;
  int64_t rows_ = 1;
  int64_t columns_ = 1;
  int64_t block_columns_ = kBlock;
};

}  // namespace tempra::cpu

// Prints the pieces of a LoopProgram as CUDA C++ or OpenCL C. No text from a model is printed.
#pragma once

#include <string>
#include <vector>

#include "sdk/backend.h"
#include "sdk/loop.h"

namespace tempra::sdk {

enum class Dialect { cuda, opencl };

/// Stands for the region's output among a kernel's buffers where that output is also its input.
constexpr ir::ValueId kResult = 1 << 30;
/// The first id for a generated kernel's scratch memory that holds no value of the graph.
constexpr ir::ValueId kScratch = kResult + (1 << 20);

/// A kernel named `run`. Its parameters are the buffers, then each of the region's symbols as an
/// int32, then a fault word (a buffer) and the uint32 tag to write there.
struct KernelSource {
  std::string text;
  std::vector<ir::ValueId> buffers;
  int threads = 1;
  Dim blocks = 1;
  /// If given, it is launched this often, with the launch's number as a first parameter, an int64.
  std::optional<Dim> rounds;
  /// Buffers, and their bytes, that lie in the workspace for all kernels of the tactic.
  std::vector<std::pair<ir::ValueId, Dim>> scratch;
};

/// The C type in which a dtype is computed, and the one in which it is stored.
std::string register_type(DType dtype);
std::string storage_type(DType dtype);
/// `fn` on C expressions of dtype `from`, giving `to`. Not wrap_index, which needs a kernel.
std::string scalar_call(ir::Opcode fn, DType from, DType to,
                        const std::vector<std::string>& operands);
std::string literal(DType dtype, double value);
/// Declares `size<n>` for each symbol, with a comma after each. They must stay of 32 bits: where a
/// kernel takes the lesser or greater of two 64-bit parameters' low halves, NVIDIA's assembler
/// (12.8 and 13.0) may keep only 16 bits of it.
std::string size_parameters(const ir::Graph& graph);

/// Loop k's counter is `i<k>`, symbol n is `s<n>`, and sizes and counters are of type `idx`. A
/// thread handles `lanes` neighbouring passes of one loop: a register that varies along that loop
/// is an array over the lane `l`, and is loaded and stored as one vector where it can be.
class Printer {
 public:
  Printer(const Region& region, LoopProgram program, int vector_loop = -1, int lanes = 1);

  /// The most lanes, a power of two up to `most`, that divide the loop and suit the widest dtype.
  static int widest_lanes(const LoopProgram& program, int loop, int most);

  const LoopProgram& program() const { return program_; }
  /// Those that the program loads, then those that it stores. Buffer v is named `b<v>`.
  const std::vector<ir::ValueId>& buffers() const { return buffers_; }

  /// The dialect's types and functions. A `narrow` result allows the hardware's approximations.
  static std::string common_prelude(Dialect dialect, bool narrow);
  /// Whether a region rounds its result so far that fast approximations do not show.
  static bool is_narrow(const ir::Graph& graph, DType result);
  /// `idx` and the vector types.
  std::string types() const;
  /// The two together.
  std::string prelude(Dialect dialect) const;
  std::string parameters() const;
  /// What must open a function that has these parameters.
  std::string bindings() const;

  /// The passes that one thread makes of these loops together: lanes count once.
  Dim passes(const std::vector<int>& loops) const;
  /// Declares the loops' counters, given the C expression for the number of the pass.
  std::string counters(const std::vector<int>& loops, const std::string& pass) const;
  /// Opens one `for` a loop, to be closed by as many braces.
  std::string open_loops(const std::vector<int>& loops) const;

  bool varies(Register value) const { return varies_[value]; }
  /// The register's name, indexed by `l` if it varies.
  std::string operator[](Register value) const;
  /// `statement` for each lane `l`.
  std::string each_lane(const std::string& statement) const;
  /// Defines a register by an expression, which may use `l` if the register varies.
  std::string define(Register value, const std::string& expression) const;
  std::string instruction(Register value) const;
  /// Instructions [begin, end), none of them the anchor.
  std::string instructions(Register begin, Register end) const;
  /// What follows the anchor (all, where there is none), and the stores.
  std::string ending() const;
  std::string stores() const;

  // A load in two halves, for a kernel that issues it early.
  /// Whether the register is one vector's load, at an address that needs no other register.
  bool is_plain_vector_load(Register value) const;
  std::string vector_type(DType dtype) const;
  std::string vector_load(Register value) const;
  /// Defines the register from the vector that vector_load gave.
  std::string unpack(Register value, const std::string& vector) const;

 private:
  void add_buffer(ir::ValueId buffer);
  bool varies(const Address& address) const;
  bool is_vector(const Address& address) const;
  bool compares_whole_vectors(const Instruction& it) const;
  bool is_packed(Register value) const;
  std::string address(const Address& address, bool with_lane) const;
  std::string load(Register value) const;
  DType dtype_of(ir::ValueId buffer) const;
  bool needs_wide_index() const;

  const Region& region_;
  LoopProgram program_;
  int vector_loop_;
  int lanes_;
  std::vector<bool> varies_;
  std::vector<bool> packed_;
  std::vector<bool> rounded_;  ///< Whether a register goes into one that is made a whole number.
  std::vector<ir::ValueId> buffers_;
};

}  // namespace tempra::sdk

// What a build gives, a file keeps and the runtime runs.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "base/file.h"
#include "ir/graph.h"
#include "ir/ports.h"
#include "tempra/engine.hpp"

namespace tempra::plan {

/// A value's place in `Plan::values`.
using ValueId = int;

/// The device that a plan was tuned on.
struct Fingerprint {
  Device device;  ///< Its index is only a hint.
  std::string name;
  std::string architecture;
  std::string libraries;
  int compute_units = 0;
  bool portable =
      false;  ///< Its code runs on a family of architectures, which `architecture` names.

  bool same_hardware(const Fingerprint& other) const {
    return device.kind == other.device.kind && architecture == other.architecture;
  }
  bool runs_on(const Fingerprint& other) const {
    return same_hardware(other) && libraries == other.libraries;
  }
  std::string text() const;
};

struct Candidate {
  std::string tactic;
  std::optional<double> time_us;
  uint64_t workspace = 0;
  std::string rejected;  ///< The reason, or empty.
};

/// A region and the tactic that won it. Identical layers share one.
struct Kernel {
  std::string region;  ///< In the IR's binary form, with one output.
  std::string tactic;
  uint32_t tactic_flags = 0;
  std::string code;
  std::string precision;
  std::vector<Candidate> candidates;
  bool on_host = false;  ///< The device does not claim it, so it runs on the CPU between copies.
};

/// A dense array in the device's memory. One that is always empty needs no step to make it.
struct Value {
  ir::Type type;
  int weight = -1;      ///< Its place in `Model::weights`, if it is a constant.
  ValueId shares = -1;  ///< An earlier value of the same size, which itself shares with none.
};

/// A launch, or one of the IR's host operators with the meaning that ir/ops.h gives it.
struct Step {
  enum class Kind { launch, require, bind, branch, loop, call };

  Kind kind = Kind::launch;
  std::string name;
  std::vector<std::string> nodes;  ///< ONNX names.
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  int kernel = -1;
  /// For a launch, the model's symbol for each of the region's. For a bind, those that it sets.
  std::vector<int> symbols;
  std::vector<int> blocks;  ///< Then and else, or a loop's body.
  int carried = 0;
  Dim zero;  ///< What a require checks.
  std::string message;
  /// A branch's condition or a loop's trips, where the host knows that without asking the device.
  std::optional<Dim> count;
  // For a call.
  std::string callee;
  int64_t version = 0;
  std::string settings;
  bool on_host = false;  ///< Whether it has its operands copied there.
};

struct Block {
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  std::vector<Step> steps;
};

/// The whole graph as it is planned at one set of sizes. It is right for all sizes in its profile.
/// Its blocks and its values run from the first ones given here up to the next point's.
struct Point {
  int profile = 0;
  /// The typical values that it was tuned at, and the bounds that its types and kernels rely on.
  ir::Symbols symbols;
  int block = 0;  ///< The model's graph.
  ValueId first_value = 0;
  /// The most `Plan::work` that it is meant for. Its profile's highest point takes all that is
  /// left.
  int64_t reach = 0;
  /// What it needs at its own sizes for the layers whose sizes all have ranges.
  uint64_t arena_bytes = 0;
};

struct Plan {
  Fingerprint target;
  std::vector<Kernel> kernels;
  std::vector<Value> values;
  std::vector<Block> blocks;  ///< A subgraph's lies after its user.
  std::vector<Point> points;  ///< The first is at the first profile's opt sizes.
  Dim work;                   ///< Of one run, from the inputs' sizes. It chooses among the points.
  uint64_t weight_bytes = 0;  ///< As packed on the device.
  uint64_t arena_bytes = 0;   ///< At the largest sizes, or the typical where they have no range.
  /// The most that a context holds beside its arena; absent where sizes have no bound.
  std::optional<uint64_t> buffer_bytes;
  // The builder's own notes, in JSON. A run needs neither.
  std::string constraints;  ///< Which tactics were allowed.
  std::string record;       ///< The times of all regions that were considered, and the choices.

  /// The most that the engine and one context ever hold, if there is such a figure.
  std::optional<uint64_t> total_bytes() const {
    return buffer_bytes ? std::optional(weight_bytes + arena_bytes + *buffer_bytes) : std::nullopt;
  }
  /// The value whose memory this one lies in.
  ValueId root(ValueId value) const {
    return values[value].shares < 0 ? value : values[value].shares;
  }
  /// For each input of the step, its weight or -1.
  std::vector<int> weights_of(const Step& step) const;
  /// The launches of all points, in order.
  std::vector<const Step*> layers() const;
  std::vector<const Step*> layers(int point) const;
  /// One past the point's last block, and its last value.
  int end_block(int point) const;
  ValueId end_value(int point) const;
  /// Adds the one point of `other` and the kernels that are not here yet. Gives each one's place.
  std::vector<int> append(Plan other);
};

struct Weight {
  Tensor tensor;
  std::vector<std::string> names;  ///< The ONNX tensors that it came from.
};

/// All that holds on any device.
struct Model {
  Model() = default;
  /// Lists the graph's constants as weights.
  Model(ir::Graph graph, uint32_t region_flags);

  /// The place of a constant among the weights, or -1.
  int find_weight(const Tensor& tensor) const;
  void add_weight(Weight weight);

  std::vector<TensorInfo> inputs() const;
  std::vector<TensorInfo> outputs() const;
  /// What to add to the message for an unknown input.
  std::string_view hint_to_feed(const std::string& name) const;

  ir::Graph graph;
  ir::Ports ports;
  uint32_t region_flags = 0;
  std::string origin;  ///< In JSON, the options that made the graph from its ONNX file.
  std::vector<Weight> weights;
  std::shared_ptr<MappedFile> file;  ///< Where the weights lie, if the model was loaded.

 private:
  std::map<std::tuple<const void*, DType, ir::Ints>, int> places_;
};

/// "fp32", or for a type that is no float, its own name.
std::string precision_name(DType dtype);
/// What reports show for a call in the place of a tactic.
std::string tactic_of_call(const Step& call);

/// For each kernel, the first that can stand in for it: one with the same tactic and code, whose
/// region differs at most in its typical sizes.
std::vector<int> find_twins(const std::vector<Kernel>& kernels);

/// Checks that running the plan stays within its buffers, given kernels that keep to their regions.
void validate(const Model& model, const Plan& plan);
void validate_ports(const Model& model);

/// The JSON of `tempra inspect --json`: the first plan in full, as it is on `device`, and the
/// targets of all.
std::string inspect(const Model& model, const std::vector<std::shared_ptr<const Plan>>& plans,
                    const Device& device);

}  // namespace tempra::plan

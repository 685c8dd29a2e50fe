// The ranges that a graph's values take on sample inputs.
#pragma once

#include <filesystem>
#include <map>

#include "passes/passes.h"
#include "tempra/engine.hpp"

namespace tempra::precision {

/// Of the graph's own values: those inside its branches and loops are not seen.
struct Calibration {
  std::map<ir::ValueId, double> largest;  ///< The largest finite size of each of `find_measured`.
  std::map<ir::NodeId, passes::ChannelRanges> operands;  ///< For each of `find_products`.
};

/// The floats that are neither constants nor views.
std::vector<ir::ValueId> find_measured(const ir::Graph& graph);
/// The products with constant weights that can be quantized.
std::vector<ir::NodeId> find_products(const ir::Graph& graph);

/// Gathers a calibration from runs of a graph that has statistics as further outputs.
class Probe {
 public:
  explicit Probe(const ir::Graph& graph);

  const ir::Graph& graph() const { return graph_; }
  /// Takes in the outputs of one run.
  void add(const TensorMap& outputs);
  Calibration result() const;

 private:
  struct Operand {
    size_t output;  // The first of: largest, sum of squares, least, elements.
    std::vector<double> largest;
    std::vector<double> squares;
    double count = 0;
    bool negative = false;
  };

  ir::Graph graph_;
  std::map<ir::ValueId, std::pair<size_t, double>> values_;  // The output, and the largest so far.
  std::map<ir::NodeId, Operand> operands_;
};

void save_calibration(const Calibration& calibration, const ir::Graph& graph,
                      const std::filesystem::path& path);
/// Fails unless it was made for this model, though perhaps at other shapes.
Calibration load_calibration(const ir::Graph& graph, const std::filesystem::path& path);

}  // namespace tempra::precision

// Finds the products that are worth quantizing.
#pragma once

#include "precision/workshop.h"

namespace tempra::precision {

/// The sum of the layers' tuned times, in microseconds.
double total_time(const plan::Plan& plan);

struct Fastest {
  Built built;
  std::optional<Built> unquantized;    ///< Where it was tuned, to compare with.
  std::map<ir::NodeId, double> gains;  ///< For each of its `quantized`, the microseconds saved.
};

/// Tunes the recipe, less those of its quantized products that are faster as they were.
Fastest quantize_where_faster(Workshop& workshop, const Recipe& recipe);

}  // namespace tempra::precision

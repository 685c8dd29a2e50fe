// Makes, tunes and runs one model at several precisions.
#pragma once

#include "builder/builder.h"
#include "precision/recipe.h"
#include "precision/samples.h"

namespace tempra::precision {

struct Built {
  Recipe recipe;
  std::shared_ptr<plan::Model> model;
  std::shared_ptr<const plan::Plan> plan;
};

class Workshop {
 public:
  /// `graph` is the optimizer's simplified one, perhaps with marks.
  Workshop(const builder::Optimizer& optimizer, ir::Graph graph, device::Device& device,
           builder::Tuning tuning);

  const ir::Graph& graph() const { return graph_; }
  const device::Device& device() const { return device_; }
  int effort() const { return tuning_.effort; }
  /// Whether the device has a tactic of its own for products in int8, fp8, fp16 or tf32.
  bool is_fast_in(std::string_view precision) const;

  /// Learns the ranges from runs in fp32.
  void calibrate(const Samples& samples);
  /// With the user's options. Regions that were timed before are not timed again.
  Built tune(const Recipe& recipe);
  /// As quickly as can be, for its answers alone.
  Built sketch(const Recipe& recipe) const;
  /// The outputs for each sample.
  Samples run(const Built& built, const Samples& samples) const;

  Calibration calibration;

 private:
  Built make(const Recipe& recipe, ir::Graph graph, const builder::Tuning& tuning) const;
  builder::Tuning quick_tuning() const;

  const builder::Optimizer& optimizer_;
  const ir::Graph graph_;
  device::Device& device_;
  builder::Tuning tuning_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace tempra::precision

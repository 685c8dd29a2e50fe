#pragma once

#include <memory>
#include <string_view>

#include "builder/tuning.h"
#include "device/device.h"
#include "plan/plan.h"
#include "tempra/tempra.hpp"

namespace tempra::builder {

/// The type that a precision such as "fp16" or "tf32" keeps its values in.
DType float_dtype(std::string_view precision);

/// Simplifies an imported graph once, to give it one precision or several.
class Optimizer {
 public:
  /// `imported` must outlive it.
  explicit Optimizer(const ir::Graph& imported);

  const ir::Graph& simplified() const { return simplified_; }
  /// `graph` is the simplified one, with any marks of passes.h. The precision is "fp16", say, or
  /// none for the graph's own types. `boost` is the setting precision_boost.
  std::shared_ptr<plan::Model> finish(ir::Graph graph, std::string_view precision,
                                      bool boost = false) const;

 private:
  const ir::Graph& imported_;
  int traced_ = 0;
  ir::Graph simplified_;
};

/// Whether the device has an allowed tactic with this flag for a model of one layer.
bool has_tactic(const plan::Model& model, device::Device& device, const Tuning& options,
                uint32_t flag);

/// Tunes the model for the device.
plan::Plan make_plan(const std::shared_ptr<const plan::Model>& model, device::Device& device,
                     const Tuning& options);

/// Writes a file into the folder of the `dump` setting, if that is set.
void dump(const std::string& name, const std::function<std::string()>& text);

}  // namespace tempra::builder

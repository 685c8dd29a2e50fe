// The elementwise parts of a region, as functions for an own kernel to call.
#pragma once

#include <optional>
#include <string>

#include "cuda/recipe.h"

namespace tempra::cuda {

/// What follows an anchor, whose result is seen as a matrix and finished `lanes` columns at a time.
struct Epilogue {
  sdk::LoopProgram program;
  int lanes = 1;

  /// As far as `target`. The columns are the last axis of `order`, which defaults to result_order.
  /// Nothing where the lanes do not fit.
  static std::optional<Epilogue> of(const ir::Graph& graph, const ir::Node& anchor, int lanes,
                                    const sdk::Placed& target, ir::Ints order = {});
  /// As far as the region's first output.
  static std::optional<Epilogue> of(const ir::Graph& graph, const ir::Node& anchor, int lanes);
  /// The region's first output, an [image, pixel..., channel] tensor, from `gate`, which stands in
  /// for the anchor and has one element for each image and channel.
  static std::optional<Epilogue> spreading(const ir::Graph& graph, ir::ValueId gate, int lanes);

  /// Whether the target lies just as the anchor's matrix would, row after row.
  bool keeps_order() const;
  /// Lets the target take the place of a residual, where there is one that nothing else reads.
  void allow_in_place(Recipe& recipe) const;
};

/// The value under any views.
ir::ValueId under_views(const ir::Graph& graph, ir::ValueId value);

/// Collects a kernel's generated functions. Its source defines the macros PARAMETERS and ARGUMENTS:
/// the kernel's trailing parameters (see GeneratedArguments), and their names.
class GeneratedCode {
 public:
  explicit GeneratedCode(const sdk::Region& region) : region_(region) {}

  /// Defines these in the namespace `name`, or with none if it is empty:
  ///
  ///     Fetched   registers for the loads that can be issued early
  ///     fetch(fetched, row, column, ARGUMENTS)
  ///     finish(values, fetched, row, column, ARGUMENTS)   leaves the results in `values`
  ///
  /// It gives the number of those registers.
  int add(const std::string& name, const Epilogue& epilogue, bool stores = true);
  /// Defines `float name(index along each axis..., ARGUMENTS)`, which computes one element of a
  /// value that needs no anchor.
  void add_element(const std::string& name, ir::ValueId value);

  /// It opens with the generator's prelude.
  std::string source() const;
  const std::vector<ir::ValueId>& buffers() const { return buffers_; }

 private:
  void use(const sdk::Printer& printer, const std::string& name, const std::string& functions);

  const sdk::Region& region_;
  std::string text_;
  std::vector<ir::ValueId> buffers_;
};

}  // namespace tempra::cuda

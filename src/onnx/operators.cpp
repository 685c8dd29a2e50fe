#include "onnx/operators.h"

#include <map>

namespace tempra::onnx {

// Declared here alone, so that a new family compiles no other again.
std::span<const Lowering> elementwise_operators();
std::span<const Lowering> shape_operators();
std::span<const Lowering> indexing_operators();
std::span<const Lowering> reduction_operators();
std::span<const Lowering> normalization_operators();
std::span<const Lowering> window_operators();
std::span<const Lowering> resize_operators();
std::span<const Lowering> sampling_operators();
std::span<const Lowering> ordering_operators();
std::span<const Lowering> signal_operators();
std::span<const Lowering> elimination_operators();
std::span<const Lowering> product_operators();
std::span<const Lowering> attention_operators();
std::span<const Lowering> loss_operators();
std::span<const Lowering> recurrent_operators();
std::span<const Lowering> quantized_operators();
std::span<const Lowering> packed_operators();
std::span<const Lowering> fused_operators();
std::span<const Lowering> fused_attention_operators();
std::span<const Lowering> control_operators();
std::span<const Lowering> sequence_operators();
std::span<const Lowering> random_operators();
std::span<const Lowering> text_operators();

std::span<const Family> families() {
  static constexpr Family kFamilies[] = {
      {"Elementwise", elementwise_operators},
      {"Shapes", shape_operators},
      {"Indexing", indexing_operators},
      {"Reductions", reduction_operators},
      {"Normalization", normalization_operators},
      {"Windows", window_operators},
      {"Images", resize_operators},
      {"Images", sampling_operators},
      {"Sorting", ordering_operators},
      {"Signals", signal_operators},
      {"Products", product_operators},
      {"Products", elimination_operators},
      {"Attention", attention_operators},
      {"Losses", loss_operators},
      {"Recurrent", recurrent_operators},
      {"Quantization", quantized_operators},
      {"Quantization", packed_operators},
      {"Fused", fused_operators},
      {"Fused", fused_attention_operators},
      {"Control flow", control_operators},
      {"Sequences and optionals", sequence_operators},
      {"Random numbers", random_operators},
      {"Strings", text_operators},
  };
  return kFamilies;
}

const Lowering* find_lowering(const NodeProto& node) {
  static const auto by_name = [] {
    std::map<std::string_view, const Lowering*> all;
    for (const Family& family : families()) {
      for (const Lowering& lowering : family.operators()) all[lowering.name] = &lowering;
    }
    return all;
  }();
  // A dot in the type itself must not pass for a domain.
  if (node.type.find('.') != std::string_view::npos) return nullptr;
  auto found = by_name.find(node.full_type());
  return found != by_name.end() ? found->second : nullptr;
}

}  // namespace tempra::onnx

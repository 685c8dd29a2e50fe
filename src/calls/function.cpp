#include "calls/function.h"

#include "base/error.h"
#include "calls/custom.h"

namespace tempra::calls {

bool is_built_in(std::string_view callee) { return callee.find('.') == std::string_view::npos; }

bool runs_on_host(const ir::Node& call, std::string_view device_kind) {
  const std::string& callee = call.text("callee");
  int64_t version = call.integer("version");
  if (is_built_in(callee)) return true;
  if (is_registered(callee, version, device_kind)) return device_kind == "cpu";
  if (is_registered(callee, version, "cpu")) return true;
  throw Error(ErrorCode::unsupported,
              fmt::format("version {} of the custom operator {} has no function for {}{}", version,
                          quote(callee), device_kind, device_kind == "cpu" ? "" : " or cpu"),
              call.origins.empty() ? "" : call.origins[0]);
}

std::vector<Tensor> evaluate(const ir::Graph& graph, const ir::Node& call,
                             const std::vector<Tensor>& inputs, std::span<const int64_t> symbols) {
  const std::string& callee = call.text("callee");
  Settings settings = decode(call.text("settings"));
  if (is_built_in(callee)) return make_built_in(callee, call.integer("version"), settings)(inputs);
  std::vector<Tensor> outputs;
  for (ir::ValueId output : call.outputs) {
    outputs.emplace_back(graph.dtype(output), tempra::evaluate(graph.shape(output), symbols));
  }
  Custom(callee, call.integer("version"), "cpu", settings).run(inputs, outputs, nullptr);
  return outputs;
}

}  // namespace tempra::calls

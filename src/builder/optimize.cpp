#include <cstring>

#include "base/error.h"
#include "base/file.h"
#include "base/settings.h"
#include "base/threads.h"
#include "builder/builder.h"
#include "ir/builder.h"
#include "ir/text.h"
#include "passes/passes.h"

namespace tempra::builder {
namespace {

/// Numbers the files from `count`.
passes::Trace dumper(int& count) {
  return [&count](std::string_view pass, const ir::Graph& graph) {
    dump(fmt::format("{:02}-{}.ir", count++, pass), [&] { return ir::to_text(graph); });
  };
}

/// Copies the constants that lie in the imported graph's memory. That may be a mapped file, which
/// its owner is free to overwrite once the build is over. A large model stays mapped instead.
ir::Graph detach(const ir::Graph& graph, const ir::Graph& imported) {
  constexpr size_t kMostCopied = size_t{1} << 30;
  constexpr size_t kLeastLater = size_t{1} << 20;  // Worth a thread.
  std::map<const char*, size_t> spans;
  for (const plan::Weight& weight : plan::Model(imported, 0).weights) {
    size_t& size = spans[weight.tensor.data<char>()];
    size = std::max(size, weight.tensor.byte_size());
  }
  size_t total = 0;
  for (auto [start, size] : spans) total += size;
  if (total > kMostCopied) return graph;
  std::map<std::pair<const char*, size_t>, std::shared_ptr<Tensor>> copies;
  std::vector<std::pair<Tensor, void*>> later;
  auto rule = [&](ir::Builder& builder, const ir::Graph&, const ir::Node& node,
                  const std::vector<ir::ValueId>&) -> std::optional<std::vector<ir::ValueId>> {
    if (node.op != ir::Op::constant || node.tensor().size() == 0) return std::nullopt;
    const Tensor& tensor = node.tensor();
    const char* data = tensor.data<char>();
    auto span = spans.upper_bound(data);
    if (span == spans.begin()) return std::nullopt;
    if (--span; !std::less()(data, span->first + span->second)) return std::nullopt;
    auto& copy = copies[{data, tensor.byte_size()}];
    if (!copy) {
      copy = std::make_shared<Tensor>(tensor.dtype(), tensor.shape());
      if (tensor.byte_size() < kLeastLater) {
        std::memcpy(copy->data(), data, tensor.byte_size());
      } else {
        later.emplace_back(tensor, copy->data());
      }
    }
    return {
        {builder.constant(Tensor::view(copy->data(), tensor.dtype(), tensor.shape(), {}, copy))}};
  };
  ir::Graph detached = ir::rewrite(graph, rule);
  run_in_parallel(later.size(), config::build_threads(), [&](size_t i) {
    std::memcpy(later[i].second, later[i].first.data(), later[i].first.byte_size());
  });
  return detached;
}

}  // namespace

void dump(const std::string& name, const std::function<std::string()>& text) {
  std::filesystem::path folder = config::text("dump");
  if (!folder.empty()) write_scratch_file(folder / name, text());
}

DType float_dtype(std::string_view precision) {
  if (precision == "fp64") return DType::float64;
  if (precision == "fp32" || precision == "tf32") return DType::float32;
  if (precision == "fp16") return DType::float16;
  if (precision == "bf16") return DType::bfloat16;
  fail(ErrorCode::invalid_argument, "expected a float precision, found {}", quote(precision));
}

Optimizer::Optimizer(const ir::Graph& imported) : imported_(imported) {
  passes::Trace trace = dumper(traced_);
  trace("import", imported);
  simplified_ = passes::simplify(imported, trace);
}

std::shared_ptr<plan::Model> Optimizer::finish(ir::Graph graph, std::string_view precision,
                                               bool boost) const {
  int count = traced_;
  passes::Trace trace = dumper(count);
  if (!precision.empty()) {
    graph = passes::set_precision(graph, float_dtype(precision), boost);
    trace("precision", graph);
  }
  graph = passes::quantize_products(std::move(graph), trace);
  graph = passes::use_float_products(std::move(graph), trace);
  return std::make_shared<plan::Model>(detach(graph, imported_),
                                       precision == "tf32" ? TEMPRA_REGION_TF32 : 0);
}

}  // namespace tempra::builder

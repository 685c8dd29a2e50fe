// The host's side of kernels/flash_attention.cu.
#include "base/dtype.h"
#include "base/error.h"
#include "cuda/own_kernels.h"
#include "cuda/product.h"
#include "cuda/tactics.h"

namespace tempra::cuda {
namespace {

constexpr const char* kSource =
#include "flash_attention.cu.inc"
    ;

struct Tiling {
  int warps;
  int keys;
};

// As the kernel declares them.
struct Operand {
  char* data;
  int64_t batch, head, row, column;
};

struct Arguments {
  std::array<Operand, 5> operands;  // q, k, v, out, mask
  int heads, group, queries, keys;
  float scale;
};

int shared_memory(const ir::Graph& graph, const ir::Node& anchor, Tiling tiling) {
  auto pitch = [&](int operand) {
    return (graph.shape(anchor.inputs[operand])[3].value() + 15) / 16 * 32 + 16;
  };
  int buffers = graph.shape(anchor.inputs[1])[2].upper() <= tiling.keys ? 1 : 2;
  return static_cast<int>(pitch(0) * 16 * tiling.warps +
                          (pitch(1) + pitch(2)) * buffers * tiling.keys);
}

bool has_vector_rows(const sdk::View& view, DType dtype) {
  bool fits = view.strides[3] == 1 && is_vector_multiple(view.offset, dtype);
  for (int i = 0; i < 3; ++i) fits = fits && is_vector_multiple(view.strides[i], dtype);
  return fits;
}

std::string mask_definitions(DType dtype, const sdk::View& mask) {
  std::string value = "(float)(stored)";
  if (dtype == DType::boolean) value = "((stored) ? 0.0f : NEGATIVE_INFINITY)";
  if (is_half(dtype)) value = fmt::format("from_{}(stored)", dtype_name(dtype));
  return fmt::format(
      "#define MASK_TYPE {}\n#define MASK_VALUE(stored) {}\n#define MASK_HAS_ROWS {}\n",
      sdk::storage_type(dtype), value, mask.strides[2] != 0);
}

void write(Recipe& recipe, const ir::Node& anchor, Tiling tiling) {
  const ir::Graph& graph = recipe.graph;
  DType dtype = graph.dtype(anchor.output());
  std::vector<std::pair<sdk::View, DType>> views;
  for (int i = 0; i < 3; ++i) {
    auto view = sdk::find_view(recipe.memory, anchor.inputs[i]);
    if (!view || !has_vector_rows(*view, dtype)) {
      view = recipe.arrange(anchor.inputs[i], dense_strides(graph.shape(anchor.inputs[i])));
    }
    views.emplace_back(*view, dtype);
  }
  auto epilogue = match_epilogue(recipe.region, anchor);
  bool direct = epilogue && epilogue->is_empty() && has_vector_rows(epilogue->output, dtype);
  views.emplace_back(
      direct ? epilogue->output
             : recipe.hold(anchor.output(), dense_strides(graph.shape(anchor.output()))),
      dtype);

  const Shape& q = graph.shape(anchor.inputs[0]);
  const Shape& v = graph.shape(anchor.inputs[2]);
  std::string source =
      sdk::Printer::common_prelude(sdk::Dialect::cuda, true) + tensor_core_source(dtype);
  source += fmt::format(
      "#define DEPTH {}\n#define VALUE_DEPTH {}\n#define WARPS {}\n#define KEYS {}\n#define CAUSAL "
      "{}\n#define GUARD {}\n",
      q[3].value(), v[3].value(), tiling.warps, tiling.keys, anchor.integer("causal"),
      anchor.integer("guard"));
  if (anchor.inputs.size() == 4) {
    const ir::Type& type = graph.type(anchor.inputs[3]);
    auto mask = sdk::find_view(recipe.memory, anchor.inputs[3]);
    if (!mask) mask = recipe.arrange(anchor.inputs[3], dense_strides(type.shape));
    for (int i = 0; i < type.rank(); ++i) {
      if (type.shape[i] == 1) mask->strides[i] = 0;
    }
    mask->strides.insert(mask->strides.begin(), 4 - type.rank(), 0);
    source += mask_definitions(type.dtype, *mask);
    views.emplace_back(*mask, type.dtype);
  }
  Function kernel =
      recipe.function(source + kSource, tiling.warps * 32, shared_memory(graph, anchor, tiling));

  recipe.add([=, scale = anchor.real("scale")](Stream& /*stream*/, Symbols symbols) {
    auto size = [&](const Dim& dim) { return static_cast<int>(dim.evaluate(symbols)); };
    Arguments sized{{},         size(q[1]), size(q[1]) / std::max(size(v[1]), 1),
                    size(q[2]), size(v[2]), static_cast<float>(scale)};
    for (size_t i = 0; i < views.size(); ++i) {
      ir::Ints strides = evaluate(views[i].first.strides, symbols);
      for (int64_t& stride : strides) stride *= static_cast<int64_t>(dtype_size(views[i].second));
      sized.operands[i] = {nullptr, strides[0], strides[1], strides[2], strides[3]};
    }
    int64_t blocks = (q[0] * q[1] * ceil_div(q[2], int64_t{16} * tiling.warps)).evaluate(symbols);
    return PreparedStep{[&, sized, blocks, symbols](const Call& call) {
      Arguments arguments = sized;
      for (size_t i = 0; i < views.size(); ++i) {
        arguments.operands[i].data = call.start(views[i].first, views[i].second, symbols);
      }
      kernel.launch(call, blocks, {&arguments});
    }};
  });
  if (!direct) recipe.finish();
}

Tactics list(const Target& target, const sdk::Region& region, const ir::Node& anchor) {
  const ir::Graph& graph = region.graph;
  if (anchor.op != ir::Op::attention || target.capability < 80 ||
      !is_half(graph.dtype(anchor.output())))
    return {};
  constexpr int64_t kDeepest = 256;
  int64_t deepest = 0;
  for (int operand : {0, 2}) {
    const Dim& depth = graph.shape(anchor.inputs[operand])[3];
    if (!depth.is_constant() || !depth.divisible_by(8) || depth == 0 || depth.value() > kDeepest)
      return {};
    deepest = std::max(deepest, depth.value());
  }
  Tactics tactics;
  for (Tiling tiling : {Tiling{4, 64}, {8, 64}, {4, 128}, {2, 128}, {8, 128}, {2, 64}, {4, 32}}) {
    // Wide tiles of deep heads would not fit in registers, and narrow ones serve only those.
    if ((tiling.keys == 128 && deepest > 64) || (tiling.keys == 32 && deepest <= 64) ||
        shared_memory(graph, anchor, tiling) > target.shared_memory) {
      continue;
    }
    tactics.push_back({{fmt::format("flash.{}x{}", tiling.warps * 16, tiling.keys), "own"},
                       [&anchor, tiling](Recipe& recipe) { write(recipe, anchor, tiling); }});
  }
  return tactics;
}

}  // namespace

const Family kFlashAttention = {"flash.", list};

}  // namespace tempra::cuda

// The host's side of kernels/depthwise.cu.
#include "base/dtype.h"
#include "base/error.h"
#include "cuda/epilogue.h"
#include "cuda/own_kernels.h"
#include "cuda/tactics.h"
#include "cuda/window.h"

namespace tempra::cuda {
namespace {

constexpr const char* kSource =
#include "depthwise.cu.inc"
    ;

constexpr int kThreads = 128;

struct Tiling {
  int lanes;
  int height;
  int width;

  Dim threads(const Shape& result) const {
    auto size = spatial(result);
    return result[0] * ceil_div(size[0], height) * ceil_div(size[1], width) *
           floor_div(result[1], lanes);
  }
};

void write(Recipe& recipe, const ir::Node& conv, Tiling tiling) {
  const ir::Graph& graph = recipe.graph;
  const ir::Type& input = graph.type(conv.inputs[0]);
  const Shape& result = graph.shape(conv.output());
  sdk::View image = place_channels_last(recipe, conv.inputs[0]);
  // With the channels innermost: [tap, channel].
  const Shape& weight_shape = graph.shape(conv.inputs[1]);
  ir::Ints order = channels_last(input.rank());
  std::rotate(order.begin(), order.begin() + 1, order.end());
  sdk::View weights = recipe.arrange(conv.inputs[1], strides_in_order(weight_shape, order));

  GeneratedCode code(recipe.region);
  code.add("", Epilogue::of(graph, conv, tiling.lanes).value());
  std::string source = code.source() + Window::of(graph, conv).value().definitions();
  source += fmt::format(
      "#define LANES {}\n#define TILE_H {}\n#define TILE_W {}\n#define THREADS {}\n#define "
      "CHANNELS {}\n",
      tiling.lanes, tiling.height, tiling.width, kThreads, result[1].value());
  source += vector_source(input.dtype) + sizes_source({{"batches", result[0]},
                                                       {"height", spatial(input.shape)[0]},
                                                       {"width", spatial(input.shape)[1]},
                                                       {"result_height", spatial(result)[0]},
                                                       {"result_width", spatial(result)[1]}});
  recipe.add([=, kernel = recipe.function(source + kSource, kThreads), buffers = code.buffers(),
              blocks = ceil_div(tiling.threads(result), kThreads),
              dtype = input.dtype](Stream& /*stream*/, Symbols symbols) {
    return PreparedStep{[&, symbols](const Call& call) {
      void* pixels = call.start(image, dtype, symbols);
      void* taps = call.buffer(weights.buffer);
      kernel.launch(call, blocks.evaluate(symbols),
                    GeneratedArguments(call, buffers, symbols)
                        .after({static_cast<void*>(&pixels), static_cast<void*>(&taps)}));
    }};
  });
}

Tactics list(const Target& target, const sdk::Region& region, const ir::Node& anchor) {
  const ir::Graph& graph = region.graph;
  auto window = anchor.op == ir::Op::conv ? Window::of(graph, anchor) : std::nullopt;
  if (!window) return {};
  const ir::Type& result = graph.type(anchor.output());
  if (result.shape[1] != anchor.integer("groups") || graph.shape(anchor.inputs[1])[1] != 1 ||
      (!is_half(result.dtype) && result.dtype != DType::float32) ||
      !find_sole_weight(region, anchor.inputs[1]) || is_plain_convolution(region, anchor)) {
    return {};
  }
  constexpr int64_t kMostWeights = 100;  // They all stay in registers.
  constexpr size_t kMostTactics = 4;
  ir::Ints typical = graph.symbols->typical();
  auto bytes = static_cast<int>(dtype_size(result.dtype));
  int64_t width = spatial(result.shape)[1].evaluate(typical);
  int wide = width % 7 == 0 && width % 4 != 0 ? 7 : 4;
  // Large patches first, which read least, for as long as they leave enough threads to fill the
  // GPU.
  std::vector<Tiling> tilings = {{4, 2, wide}, {2, 4, wide}, {8, 2, 2},    {8, 1, 4}, {4, 1, wide},
                                 {2, 2, wide}, {4, 2, 2},    {2, 1, wide}, {8, 1, 1}, {4, 1, 2},
                                 {2, 1, 2},    {4, 1, 1},    {2, 1, 1}};
  std::erase_if(tilings, [&](const Tiling& it) {
    return it.lanes * bytes > 16 || window->taps[0] * window->taps[1] * it.lanes > kMostWeights ||
           it.height > spatial(result.shape)[0].upper() || !Epilogue::of(graph, anchor, it.lanes);
  });
  Tactics tactics;
  for (size_t i = 0; i < tilings.size() && tactics.size() < kMostTactics; ++i) {
    Tiling tiling = tilings[i];
    bool fills =
        tiling.threads(result.shape).evaluate(typical) >= int64_t{target.multiprocessors} * 192;
    if (!fills && tilings.size() - i > kMostTactics - tactics.size()) continue;
    tactics.push_back(
        {{fmt::format("depthwise.v{}.{}x{}", tiling.lanes, tiling.height, tiling.width), "own"},
         [&anchor, tiling](Recipe& recipe) { write(recipe, anchor, tiling); }});
  }
  return tactics;
}

}  // namespace

const Family kDepthwise = {"depthwise.", list};

}  // namespace tempra::cuda

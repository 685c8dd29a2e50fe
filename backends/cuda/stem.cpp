// The host's side of kernels/stem.cu.
#include <algorithm>

#include "base/dtype.h"
#include "base/error.h"
#include "cuda/epilogue.h"
#include "cuda/own_kernels.h"
#include "cuda/tactics.h"
#include "cuda/window.h"

namespace tempra::cuda {
namespace {

constexpr const char* kSource =
#include "stem.cu.inc"
    ;

constexpr int kLanes = 8;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Stem {
  const ir::Node* conv;
  Window window;
  int64_t channels;
  int64_t columns;

  int64_t taps() const { return window.taps[0] * window.taps[1]; }
  int64_t steps() const { return divide_up(taps(), 4); }
  int64_t weight_bytes() const { return divide_up(columns, 32) * steps() * 1024; }
};

struct Tiling {
  int64_t height;
  int64_t width;
  int64_t slabs;

  int64_t shared_memory(const Stem& stem) const {
    auto span = [&](int axis, int64_t size) {
      return (size - 1) * stem.window.strides[axis] +
             (stem.window.taps[axis] - 1) * stem.window.dilations[axis] + 1;
    };
    return stem.weight_bytes() + span(0, height) * span(1, width) * 8;
  }
  /// As few as take the turns in the fewest rounds that eight would.
  int64_t warps(const Stem& stem) const {
    int64_t turns = divide_up(height * width, slabs * 16) * divide_up(stem.columns, 32);
    return std::max<int64_t>(divide_up(turns, divide_up(turns, 8)), 4);
  }
  Dim blocks(const Shape& result) const {
    return result[0] * ceil_div(result[2], height) * ceil_div(result[3], width);
  }
};

void pack(const Stem& stem, const uint16_t* from, uint16_t* to) {
  for (int64_t column = 0; column < stem.columns; ++column) {
    // A column's quad, in the one of the four products that leaves it beside its neighbours.
    int64_t product = column % 8 / 2;
    int64_t quad = column % 32 / 8 * 2 + column % 2;
    for (int64_t c = 0; c < stem.channels; ++c) {
      for (int64_t tap = 0; tap < stem.taps(); ++tap) {
        int64_t vector =
            ((column / 32 * stem.steps() + tap / 4) * 2 + product / 2) * 32 + quad * 4 + tap % 4;
        to[vector * 8 + product % 2 * 4 + c] = *from++;
      }
    }
  }
}

void write(Recipe& recipe, const Stem& stem, Tiling tiling) {
  const ir::Graph& graph = recipe.graph;
  const ir::Node& conv = *stem.conv;
  const ir::Type& image = graph.type(conv.inputs[0]);
  const Shape& result = graph.shape(conv.output());
  ir::ValueId weights = recipe.repack(
      conv.inputs[1], {static_cast<uint64_t>(stem.weight_bytes()), "stem"},
      [stem](const char* from, sdk::Weights, char* to) {
        pack(stem, reinterpret_cast<const uint16_t*>(from), reinterpret_cast<uint16_t*>(to));
      });
  GeneratedCode code(recipe.region);
  code.add("", Epilogue::of(graph, conv, kLanes).value());
  code.add_element("element", conv.inputs[0]);
  std::string source = code.source() + tensor_core_source(image.dtype) + stem.window.definitions() +
                       sizes_source({{"height", image.shape[2]},
                                     {"width", image.shape[3]},
                                     {"result_height", result[2]},
                                     {"result_width", result[3]}});
  source += fmt::format(
      "#define TILE_H {}\n#define TILE_W {}\n#define SLABS {}\n#define WARPS {}\n"
      "#define CHANNELS {}\n#define COLUMNS {}\n",
      tiling.height, tiling.width, tiling.slabs, tiling.warps(stem), stem.channels, stem.columns);
  Function kernel = recipe.function(source + kSource, static_cast<int>(tiling.warps(stem)) * 32,
                                    static_cast<int>(tiling.shared_memory(stem)));
  recipe.add([=, buffers = code.buffers(), blocks = tiling.blocks(result)](Stream& /*stream*/,
                                                                           Symbols symbols) {
    return PreparedStep{[&, symbols](const Call& call) {
      void* packed = call.buffer(weights);
      kernel.launch(
          call, blocks.evaluate(symbols),
          GeneratedArguments(call, buffers, symbols).after({static_cast<void*>(&packed)}));
    }};
  });
}

Tactics list(const Target& target, const sdk::Region& region, const ir::Node& anchor) {
  constexpr int64_t kMostWeightBytes = 64 << 10;
  constexpr size_t kMostTactics = 3;
  const ir::Graph& graph = region.graph;
  const ir::Type& image = graph.type(anchor.inputs[0]);
  if (target.capability < 80 || anchor.op != ir::Op::conv || image.rank() != 4) return {};
  auto window = Window::of(graph, anchor);
  if (!window || anchor.integer("groups") != 1 || !is_half(image.dtype) ||
      !find_sole_weight(region, anchor.inputs[1]) || is_plain_convolution(region, anchor) ||
      !Epilogue::of(graph, anchor, kLanes)) {
    return {};
  }
  const Shape& weights = graph.shape(anchor.inputs[1]);
  Stem stem{&anchor, *window, weights[1].value(), weights[0].value()};
  // The kernel reads the nearest pixel in place of padding, so there must be one.
  auto has_pixels = [&](int axis) {
    return image.shape[axis + 2].lower() > 0 ||
           window->before[axis] + window->after[axis] <=
               (window->taps[axis] - 1) * window->dilations[axis];
  };
  if (stem.channels > 4 || stem.weight_bytes() > kMostWeightBytes || !has_pixels(0) ||
      !has_pixels(1)) {
    return {};
  }
  const Shape& result = graph.shape(anchor.output());
  ir::Ints typical = graph.symbols->typical();
  int64_t across = std::max<int64_t>(result[3].evaluate(typical), 1);
  int64_t width = divide_up(across, divide_up(across, 64));
  // Large tiles first, which read least, for as long as they fill the GPU.
  std::vector<Tiling> tilings = {{8, width, 4}, {8, width, 2}, {4, width, 2},
                                 {2, width, 2}, {2, width, 1}, {1, width, 1}};
  std::erase_if(
      tilings, [&](const Tiling& it) { return it.shared_memory(stem) > target.shared_memory / 2; });
  Tactics tactics;
  for (size_t i = 0; i < tilings.size() && tactics.size() < kMostTactics; ++i) {
    Tiling tiling = tilings[i];
    bool fills = tiling.blocks(result).evaluate(typical) >= target.multiprocessors;
    if (!fills && tilings.size() - i > kMostTactics - tactics.size()) continue;
    tactics.push_back(
        {{fmt::format("stem.{}x{}.by{}", tiling.height, width, tiling.slabs * 16), "own"},
         [=](Recipe& recipe) { write(recipe, stem, tiling); }});
  }
  return tactics;
}

}  // namespace

const Family kStem = {"stem.", list, nullptr, true};

}  // namespace tempra::cuda

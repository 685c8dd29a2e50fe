#include "cuda/hopper_operands.h"

#include <algorithm>

#include "base/error.h"
#include "cuda/own_kernels.h"
#include "cuda/tensor_map.h"
#include "ir/builder.h"

namespace tempra::cuda {
namespace {

using ir::Op;
using Pair = Window::Pair;

/// The limits of the copy engine's im2col mode.
bool fits_copy_engine(const Window& w) {
  bool fits = true;
  for (int i : {0, 1}) {
    int64_t reach = (w.taps[i] - 1) * w.dilations[i];
    fits = fits && w.strides[i] <= 8 && reach <= 127 && w.before[i] >= 0 && w.before[i] <= 127 &&
           w.after[i] >= 0 && w.after[i] <= 127;
  }
  return fits;
}

std::optional<Windows> convolution(const ir::Graph& graph, const ir::Node& conv) {
  auto window = Window::of(graph, conv);
  if (!window || conv.integer("groups") != 1) return std::nullopt;
  const Shape& result = graph.shape(conv.output());
  Windows windows{&conv,
                  static_cast<int64_t>(dtype_size(graph.dtype(conv.output()))),
                  result[0] * spatial(result)[0] * spatial(result)[1],
                  result[1].value(),
                  graph.shape(conv.inputs[1])[1].value(),
                  true,
                  *window,
                  spatial(result)};
  if (windows.channels % windows.vector() == 0 && windows.channels > windows.vector() &&
      fits_copy_engine(*window))
    return windows;
  if (window->dilations != Pair{1, 1} || std::min(window->before[0], window->before[1]) < 0)
    return std::nullopt;
  auto [band, step] = window->strides;
  windows.folded_channels = windows.channels;
  while (band * step * windows.folded_channels % windows.vector() != 0) ++windows.folded_channels;
  windows.channels = window->taps[1] * band * windows.folded_channels;
  windows.window = {{(window->taps[0] + band - 1) / band, 1}};
  return fits_copy_engine(windows.window) ? std::optional(windows) : std::nullopt;
}

/// Copies an image to [batch, row / stride, column, row % stride, channel], with its padding.
Image fold_image(Recipe& recipe, const Windows& windows) {
  const ir::Graph& graph = recipe.graph;
  const ir::Node& conv = *windows.anchor;
  ir::Builder b(graph.symbols);
  std::vector<ir::ValueId> inputs;
  for (size_t i = 0; i < graph.inputs.size(); ++i)
    inputs.push_back(b.input(graph.type(graph.inputs[i]), graph.input_names[i]));
  ir::ValueId x = -1;
  ir::inline_graph(b, graph, inputs,
                   [&](ir::Builder&, const ir::Graph&, const ir::Node& node, const auto& operands) {
                     if (&node == &conv) x = operands[0];
                     return std::nullopt;
                   });

  Shape shape = b.shape(x);
  auto size = spatial(shape);
  auto [taps, strides, dilations, before, after] = Window::of(graph, conv).value();
  int64_t pixel = strides[0] * windows.folded_channels;
  Dim bands = windows.result[0] + windows.window.taps[0] - 1;
  // Whole strides across, so that every row starts on 16 bytes.
  Dim across = (windows.result[1] - 1 + ceil_div(taps[1], strides[1])) * strides[1];
  Shape wanted = {shape[0], windows.folded_channels, bands * strides[0], across};
  x = b.reshape(x, {shape[0], shape[1], size[0], size[1]});
  x = b.pad(x, b.scalar(b.dtype(x), 0), {0, 0, before[0], before[1]},
            {0, wanted[1] - shape[1], max(wanted[2] - size[0] - before[0], 0),
             max(across - size[1] - before[1], 0)});
  x = b.slice(x, Shape(4, 0), ir::Ints(4, 1), wanted);
  x = b.transpose(b.reshape(x, {wanted[0], wanted[1], bands, strides[0], across}), {0, 2, 4, 3, 1});
  b.output(x);

  sdk::Region copy{std::move(b).finish()};
  sdk::LoopProgram program = sdk::lower_elementwise({copy.graph}, {copy.graph.outputs[0]});
  ir::ValueId buffer = program.stores[0].buffer = recipe.scratch(product(wanted) * windows.element);
  recipe.add(sdk::generate_elementwise(copy, std::move(program), sdk::Dialect::cuda));
  return {{buffer, 0, {bands * across * pixel, across * pixel, strides[1] * pixel}},
          {shape[0], bands, windows.result[1]}};
}

bool is_aligned(const sdk::View& view, int64_t vector) {
  return view.offset.divisible_by(vector) &&
         std::all_of(view.strides.begin(), view.strides.end(), [&](const Dim& stride) {
           return stride == 1 || (stride.divisible_by(vector) && stride.lower() >= 0);
         });
}

uint16_t rounded(uint16_t bits) { return bits; }

/// To TF32: tensor cores would truncate.
uint32_t rounded(uint32_t bits) {
  constexpr uint32_t kExponent = 0x7f800000;
  return (bits & kExponent) == kExponent ? bits : bits + 0x1000;
}

template <typename Bits>
void swizzle_weights(const Bits* from, Bits* to, const ir::Ints& offsets, int64_t columns,
                     int64_t column_stride, int64_t padded) {
  constexpr int64_t kStep = 128 / sizeof(Bits);
  for (int64_t step = 0; step < std::ssize(offsets) / kStep; ++step) {
    const int64_t* depth = &offsets[step * kStep];
    for (int64_t column = 0; column < columns; ++column) {
      // A thread's sums are pairs 8 columns apart; give it 8 neighbours in their place.
      int64_t place = column / 32 * 32 + column % 8 / 2 * 8 + column % 32 / 8 * 2 + column % 2;
      Bits* row = to + (step * padded + place) * kStep;
      for (int64_t k = 0; k < kStep; ++k) {
        if (depth[k] >= 0)
          row[k ^ (place % 8 * kStep / 8)] = rounded(from[column * column_stride + depth[k]]);
      }
    }
  }
}

/// For each place along the packed depth, the offset of that weight within a column's; -1 for none.
ir::Ints depth_offsets(const ir::Graph& graph, const Windows& windows) {
  const ir::Node& anchor = *windows.anchor;
  int64_t per_tap =
      windows.steps() * windows.step() / (windows.window.taps[0] * windows.window.taps[1]);
  ir::Ints offsets(windows.steps() * windows.step(), -1);
  if (anchor.op == Op::matmul) {
    for (int64_t k = 0; k < windows.channels; ++k) offsets[k] = k * windows.columns;
    return offsets;
  }
  Pair window = Window::of(graph, anchor).value().taps;
  int64_t band = Window::of(graph, anchor).value().strides[0];
  int64_t offset = 0;
  for (int64_t c = 0; c < graph.shape(anchor.inputs[1])[1].value(); ++c) {
    for (int64_t r = 0; r < window[0]; ++r) {
      for (int64_t s = 0; s < window[1]; ++s) {
        offsets[windows.folded_channels == 0
                    ? (r * window[1] + s) * per_tap + c
                    : r / band * per_tap + (s * band + r % band) * windows.folded_channels + c] =
            offset++;
      }
    }
  }
  return offsets;
}

}  // namespace

std::optional<Windows> Windows::of(const sdk::Region& region, const ir::Node& anchor) {
  const ir::Graph& graph = region.graph;
  if ((anchor.op != Op::matmul && anchor.op != Op::conv) ||
      !suits_tensor_cores(region, graph.dtype(anchor.output())) ||
      !find_sole_weight(region, anchor.inputs[1])) {
    return std::nullopt;
  }
  auto plain = Product::of(graph, anchor);
  if (plain && plain->batch == 1 && is_vector_multiple(plain->k, plain->dtype)) {
    return Windows{&anchor, static_cast<int64_t>(dtype_size(plain->dtype)), plain->m,
                   plain->n.value(), plain->k.value()};
  }
  return anchor.op == Op::conv ? convolution(graph, anchor) : std::nullopt;
}

std::string Windows::definitions() const {
  std::string text = fmt::format("#define COLUMNS {}\n#define STEPS {}\n", columns, steps());
  return slides ? text + window.definitions() : text;
}

Image place_left(Recipe& recipe, const Windows& windows) {
  if (windows.folded_channels != 0) return fold_image(recipe, windows);
  const ir::Graph& graph = recipe.graph;
  ir::ValueId left = windows.anchor->inputs[0];
  if (!windows.slides) {
    auto view = sdk::find_view(recipe.memory, left);
    if (view && !is_aligned(*view, windows.vector())) view.reset();
    Product plain = Product::of(graph, *windows.anchor).value();
    auto matrix = view ? plain.operand(graph, 0, *view) : std::nullopt;
    if (!matrix || matrix->column_stride() != 1 ||
        (windows.rows != 1 && !provably_le(plain.k, matrix->row_stride()))) {
      matrix = plain.operand(graph, 0, recipe.arrange(left, plain.depth_major_strides(graph, 0)));
    }
    return {{matrix.value().view.buffer, matrix->view.offset, {matrix->row_stride()}},
            {windows.rows}};
  }
  const Shape& shape = graph.shape(left);
  sdk::View view = place_channels_last(recipe, left);
  auto size = spatial(shape);
  return {{view.buffer, view.offset, {view.strides[0], size[1] * shape[1], shape[1]}},
          {shape[0], size[0], size[1]}};
}

CUtensorMap map_left(const Windows& windows, const Image& image, DType dtype, int tile_rows,
                     char* start, Symbols symbols) {
  StridedTensor tensor{dtype, start, evaluate(image.sizes, symbols),
                       evaluate(image.view.strides, symbols)};
  tensor.sizes.push_back(windows.channels);
  if (!windows.slides) return map_tiles(tensor, tile_rows);
  auto sweep = [&](int i) {
    return Sweep{
        -windows.window.before[i],
        windows.window.after[i] - (windows.window.taps[i] - 1) * windows.window.dilations[i],
        windows.window.strides[i]};
  };
  return map_windows(tensor, tile_rows, sweep(0), sweep(1));
}

ir::ValueId pack_weights(Recipe& recipe, const Windows& windows, int tile_columns) {
  ir::ValueId weights = windows.anchor->inputs[1];
  int64_t columns = windows.columns;
  int64_t padded = (columns + tile_columns - 1) / tile_columns * tile_columns;
  int64_t column_stride =
      windows.anchor->op == Op::matmul ? 1 : recipe.graph.type(weights).size().value() / columns;
  auto fill = [=, offsets = depth_offsets(recipe.graph, windows)](const char* from, char* to) {
    auto pack_as = [&]<typename Bits>(Bits /*type*/) {
      swizzle_weights(reinterpret_cast<const Bits*>(from), reinterpret_cast<Bits*>(to), offsets,
                      columns, column_stride, padded);
    };
    windows.element == 2 ? pack_as(uint16_t{}) : pack_as(uint32_t{});
  };
  return recipe.repack(weights, windows.steps() * padded * 128, fill);
}

}  // namespace tempra::cuda

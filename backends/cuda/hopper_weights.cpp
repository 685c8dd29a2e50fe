#include "cuda/hopper_weights.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/dtype.h"
#include "base/error.h"
#include "cuda/compiler.h"

namespace tempra::cuda {
namespace {

int64_t padded(int64_t columns) { return (columns + 31) / 32 * 32; }

uint8_t rounded(uint8_t bits) { return bits; }
uint16_t rounded(uint16_t bits) { return bits; }

/// To TF32: tensor cores would truncate.
uint32_t rounded(uint32_t bits) {
  constexpr uint32_t kExponent = 0x7f800000;
  return (bits & kExponent) == kExponent ? bits : bits + 0x1000;
}

/// Where each packed weight comes from in the dense ones.
struct Source {
  int64_t columns = 0;
  int64_t column_stride = 1;
  int64_t group_width = 0;
  ir::Ints offsets;  ///< For each place along the packed depth; -1 for none.

  Source(const ir::Graph& graph, const Windows& windows)
      : columns(windows.columns),
        group_width(windows.group_width),
        offsets(windows.steps() * windows.step(), -1) {
    const ir::Node& anchor = *windows.anchor;
    if (anchor.op == ir::Op::matmul) {
      for (int64_t k = 0; k < windows.channels; ++k) offsets[k] = k * columns;
      return;
    }
    int64_t per_tap = std::ssize(offsets) / (windows.window.taps[0] * windows.window.taps[1]);
    Window window = Window::of(graph, anchor).value();
    int64_t band = window.strides[0];
    column_stride = 0;
    for (int64_t c = 0; c < graph.shape(anchor.inputs[1])[1].value(); ++c) {
      for (int64_t r = 0; r < window.taps[0]; ++r) {
        for (int64_t s = 0; s < window.taps[1]; ++s) {
          offsets[windows.folded_channels == 0
                      ? (r * window.taps[1] + s) * per_tap + c
                      : r / band * per_tap + (s * band + r % band) * windows.folded_channels + c] =
              column_stride++;
        }
      }
    }
  }

  std::string name() const {
    return digest({reinterpret_cast<const char*>(offsets.data()), offsets.size() * 8}) +
           (group_width != 0 ? " grouped" : "");
  }

  /// Calls `visit(depth, column, place in the dense weights, place in the packed ones)`.
  template <typename Bits, typename Visit>
  void for_each(Visit visit) const {
    constexpr int64_t kStep = 128 / sizeof(Bits);
    for (int64_t first = 0; first < std::ssize(offsets); first += kStep) {
      for (int64_t column = 0; column < columns; ++column) {
        int64_t place = packed_place(column);
        int64_t row = first * padded(columns) + place * kStep;
        int64_t group = group_width != 0 ? column % kStep / group_width * group_width : 0;
        for (int64_t k = 0; k < kStep; ++k) {
          if (offsets[first + k] < 0) continue;
          visit(first + k, column, column * column_stride + offsets[first + k],
                row + ((group + k) ^ (place % 8 * kStep / 8)));
        }
      }
    }
  }

  template <typename Bits>
  void copy(const char* from, char* to) const {
    for_each<Bits>([=](int64_t, int64_t, int64_t dense, int64_t packed) {
      reinterpret_cast<Bits*>(to)[packed] = rounded(reinterpret_cast<const Bits*>(from)[dense]);
    });
  }
};

/// Every value of a 16-bit type, by its bits.
const std::vector<float>& decoded(DType dtype) {
  auto table = [](float (*decode)(uint16_t)) {
    std::vector<float> values(1 << 16);
    for (size_t bits = 0; bits < values.size(); ++bits) values[bits] = decode(bits);
    return values;
  };
  static const std::vector<float> float16 = table(from_float16);
  static const std::vector<float> bfloat16 = table(from_bfloat16);
  return dtype == DType::float16 ? float16 : bfloat16;
}

std::vector<float> read(const std::optional<RowNorm::Vector>& vector, sdk::Weights others,
                        int64_t count, float otherwise) {
  std::vector<float> values(count, otherwise);
  if (!vector) return values;
  Tensor tensor(vector->dtype, {count});
  std::memcpy(tensor.data(),
              static_cast<const char*>(others[vector->input]) +
                  vector->offset * static_cast<int64_t>(dtype_size(vector->dtype)),
              tensor.byte_size());
  for (int64_t k = 0; k < count; ++k) values[k] = static_cast<float>(get_double(tensor, k));
  return values;
}

void fold_norm(const Source& source, const RowNorm& norm, DType dtype, const uint16_t* from,
               sdk::Weights others, uint16_t* to, char* table) {
  std::vector<float> scales = read(norm.scale, others, norm.depth, 1);
  std::vector<float> shifts = read(norm.shift, others, norm.depth, 0);
  // With every scale under a half, a weight less its column's mean cannot overflow.
  float largest = 0;
  for (float scale : scales) largest = std::max(largest, std::fabs(scale));
  float restore = std::isnormal(largest) ? std::ldexp(1.0F, std::ilogb(largest) + 2) : 1;
  for (float& scale : scales) scale /= restore;

  const std::vector<float>& decode = decoded(dtype);
  auto* encode = dtype == DType::float16 ? to_float16 : to_bfloat16;
  std::vector<double> means(source.columns), biases(source.columns), totals(source.columns);
  for (int64_t k = 0; k < norm.depth; ++k) {
    for (int64_t column = 0; column < source.columns; ++column) {
      float weight = decode[from[column * source.column_stride + source.offsets[k]]];
      means[column] += weight * scales[k];
      biases[column] += weight * shifts[k];
    }
  }
  for (double& mean : means) mean = norm.centered ? mean / static_cast<double>(norm.depth) : 0;
  source.for_each<uint16_t>([&](int64_t k, int64_t column, int64_t dense, int64_t packed) {
    to[packed] = encode(decode[from[dense]] * scales[k] - static_cast<float>(means[column]));
    totals[column] += decode[to[packed]];
  });
  std::memcpy(table, &restore, sizeof restore);
  auto* entries = reinterpret_cast<uint16_t*>(table + 16);
  for (int64_t column = 0; column < source.columns; ++column) {
    entries[column / 8 * 16 + column % 8] = to_bfloat16(static_cast<float>(totals[column]));
    entries[column / 8 * 16 + column % 8 + 8] = encode(static_cast<float>(biases[column]));
  }
}

}  // namespace

int64_t packed_bytes(const Windows& windows) {
  // A tile starts before the last column, and is at most this wide.
  int64_t widest = std::min<int64_t>(256, padded(windows.columns) + 96);
  return (windows.steps() * padded(windows.columns) + widest - 32) * 128;
}

ir::ValueId pack_weights(Recipe& recipe, const Windows& windows, bool after_product) {
  Source source(recipe.graph, windows);
  ir::Ints plain = source.offsets;
  for (int64_t k = 0; after_product && k < std::ssize(plain); ++k) {
    source.offsets[packed_place(k)] = plain[k];
  }
  return recipe.repack(
      windows.operands[1],
      {static_cast<uint64_t>(packed_bytes(windows)), "hopper " + source.name()},
      [source, element = windows.element](const char* from, sdk::Weights, char* to) {
        if (element == 1) return source.copy<uint8_t>(from, to);
        element == 2 ? source.copy<uint16_t>(from, to) : source.copy<uint32_t>(from, to);
      });
}

ir::ValueId pack_weights(Recipe& recipe, const Windows& windows, const RowNorm& norm) {
  Source source(recipe.graph, windows);
  int64_t table = packed_bytes(windows);
  sdk::Packing form{static_cast<uint64_t>(table + 16 + windows.columns * 4),
                    fmt::format("hopper {} after norm {}", source.name(), norm.centered)};
  for (const auto& vector : {norm.scale, norm.shift}) {
    form.name += vector ? fmt::format(" {}", vector->offset) : " none";
    if (vector) form.reads |= uint64_t{1} << vector->input;
  }
  form.name += norm.scale && norm.shift && norm.shift->input < norm.scale->input ? " swapped" : "";
  return recipe.repack(windows.anchor->inputs[1], form,
                       [=, dtype = recipe.graph.dtype(windows.anchor->output())](
                           const char* from, sdk::Weights others, char* to) {
                         fold_norm(source, norm, dtype, reinterpret_cast<const uint16_t*>(from),
                                   others, reinterpret_cast<uint16_t*>(to), to + table);
                       });
}

}  // namespace tempra::cuda

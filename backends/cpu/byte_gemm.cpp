#include "byte_gemm.h"

#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "base/error.h"

namespace tempra::cpu {
namespace {

constexpr int kTileRows = 6;
constexpr int kVectors = 4;
constexpr int64_t kWidth = int64_t{16} * kVectors;
constexpr int64_t kMostRows = int64_t{16} * kTileRows;
constexpr int64_t kMostColumns = 4 * kWidth;

struct Tile {
  const uint8_t* rows;  ///< `depth` apart.
  int64_t depth;
  const int8_t* panel;
  const int32_t* starts;
  Sink sink;
  int64_t columns;
};

#ifdef __x86_64__
template <int rows>
__attribute__((target("avx512f,avx512vnni"))) void multiply(const Tile& tile) {
  __m512i sums[rows][kVectors];
#pragma GCC unroll 24
  for (int64_t i = 0; i < int64_t{rows} * kVectors; ++i)
    sums[i / kVectors][i % kVectors] = _mm512_loadu_si512(tile.starts + i % kVectors * 16);
  for (int64_t k = 0; k < tile.depth; k += 4) {
    __m512i weights[kVectors];
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v)
      weights[v] = _mm512_loadu_si512(tile.panel + k * kWidth + v * 64);
#pragma GCC unroll 6
    for (int r = 0; r < rows; ++r) {
      int32_t terms = 0;
      std::memcpy(&terms, tile.rows + r * tile.depth + k, sizeof terms);
      __m512i left = _mm512_set1_epi32(terms);
      // With the intrinsic, GCC copies every sum to another register and back.
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        asm("vpdpbusd %2, %1, %0" : "+v"(sums[r][v]) : "v"(left), "v"(weights[v]));
    }
  }
#pragma GCC unroll 24
  for (int64_t i = 0; i < int64_t{rows} * kVectors; ++i) {
    if (i % kVectors * 16 >= tile.columns) continue;
    _mm512_storeu_ps(tile.sink.at(i / kVectors, i % kVectors * 16).data,
                     _mm512_maskz_cvtepi32_ps(0xffff, sums[i / kVectors][i % kVectors]));
  }
}

constexpr void (*kTiles[kTileRows])(const Tile&) = {multiply<1>, multiply<2>, multiply<3>,
                                                    multiply<4>, multiply<5>, multiply<6>};
#else
constexpr void (*kTiles[kTileRows])(const Tile&) = {};
#endif

/// Copies the terms of these rows side by side, as unsigned bytes.
void gather_rows(const Gemm& gemm, const uint8_t* a, const Part& rows, int64_t depth, uint8_t* to) {
  for (int64_t row = 0; row < rows.size; ++row) {
    const uint8_t* start = a + gemm.rows.offset(rows.begin + row);
    uint8_t* next = to + row * depth;
    for (const Segment& it : gemm.segments) next = std::copy_n(start + it.offset, it.depth, next);
    std::fill(next, to + (row + 1) * depth, 0);
  }
  for (int64_t i = 0; gemm.a.dtype == DType::int8 && i < rows.size * depth; i += 8) {
    uint64_t eight = 0;
    std::memcpy(&eight, to + i, sizeof eight);
    eight ^= 0x8080808080808080;
    std::memcpy(to + i, &eight, sizeof eight);
  }
}

}  // namespace

bool multiplies_bytes() {
#ifdef __x86_64__
  return simd().name == "avx512" && __builtin_cpu_supports("avx512vnni");
#else
  return false;
#endif
}

BytePanels::BytePanels(Matrices layout, bool signed_left)
    : layout_(std::move(layout)),
      signed_left_(signed_left),
      depth_(round_up(layout_.depth(), 8)),
      columns_(round_up(layout_.columns, kWidth)) {}

sdk::Packing BytePanels::packing() const {
  std::string name =
      fmt::format("bytes for {}: {} by {}, {} by {};", signed_left_ ? "int8" : "uint8",
                  layout_.rows, layout_.row_step, layout_.columns, layout_.column_step);
  for (int64_t i = 0; i < layout_.taps.size(); ++i)
    name += fmt::format(" {}", layout_.taps.offset(i));
  return {static_cast<uint64_t>((depth_ + 4) * columns_), std::move(name)};
}

void BytePanels::pack(const int8_t* from, int8_t* to) const {
  std::memset(to, 0, (depth_ + 4) * columns_);
  auto* starts = reinterpret_cast<int32_t*>(to + depth_ * columns_);
  for (int64_t k = 0; k < layout_.depth(); ++k) {
    const int8_t* row =
        from + layout_.taps.offset(k / layout_.rows) + k % layout_.rows * layout_.row_step;
    for (int64_t column = 0; column < layout_.columns; ++column) {
      int8_t weight = row[column * layout_.column_step];
      to[column / kWidth * kWidth * depth_ + k / 4 * 4 * kWidth + column % kWidth * 4 + k % 4] =
          weight;
      if (signed_left_) starts[column] -= 128 * weight;
    }
  }
}

void BytePanels::add_product(Schedule& schedule, Gemm gemm, const Epilogue& epilogue) const {
  Outlet outlet = epilogue.bind(schedule, kMostRows * kMostColumns, true);
  Area gathered = schedule.reserve_for_each_thread(kMostRows * depth_);
  int64_t all_rows = gemm.rows.size();
  int64_t row_parts = divide_up(all_rows, kMostRows);
  int64_t column_parts = divide_up(columns_, kMostColumns);
  while (row_parts * column_parts % schedule.threads() != 0 && column_parts < columns_ / kWidth &&
         row_parts * column_parts < int64_t{4} * schedule.threads()) {
    ++column_parts;
  }
  schedule.add(
      [=, gemm = std::move(gemm), depth = depth_, padded = columns_](const Launch& launch) {
        const auto* panels = gemm.b.data<int8_t>(launch);
        const auto* starts = reinterpret_cast<const int32_t*>(panels + depth * padded);
        launch.parallel(row_parts * column_parts, [&](int64_t task, int member) {
          Part rows(all_rows, row_parts, task / column_parts, kTileRows);
          Part columns(gemm.columns, column_parts, task % column_parts, kWidth);
          auto* own = launch.at<uint8_t>(gathered, member);
          gather_rows(gemm, gemm.a.data<uint8_t>(launch), rows, depth, own);
          Rect rect = {rows.begin, rows.size, columns.begin, columns.size};
          Sink sink = outlet.open(launch, member, rect);
          for (int64_t j = 0; j < columns.size; j += kWidth) {
            for (int64_t i = 0; i < rows.size; i += kTileRows) {
              kTiles[std::min<int64_t>(rows.size - i, kTileRows) - 1](
                  {own + i * depth, depth, panels + (columns.begin + j) * depth,
                   starts + columns.begin + j, sink.at(i, j), columns.size - j});
            }
          }
          outlet.close(launch, member, rect, sink);
        });
      });
}

}  // namespace tempra::cpu

// One function for each operator. It fills `result`, which has its dtype and shape.
#pragma once

#include <span>
#include <vector>

#include "ir/graph.h"
#include "reference/elements.h"

namespace tempra::reference {

struct Call {
  const ir::Node& node;
  const std::vector<Tensor>& inputs;
  const Tensor& result;
  std::span<const int64_t> symbols;

  Ints sizes(std::string_view attribute) const {
    return tempra::evaluate(node.dims(attribute), symbols);
  }
};

/// The index, counted from the end if negative. One outside the `size` is an error.
int64_t wrap_index(int64_t index, int64_t size);

void map(const Call& call);

void iota(const Call& call);
void transpose(const Call& call);
void broadcast(const Call& call);
void slice(const Call& call);
void pad(const Call& call);
void concat(const Call& call);
void gather(const Call& call);
void unpack(const Call& call);

void scatter(const Call& call);
void reduce(const Call& call);
void window_reduce(const Call& call);
void prefix_scan(const Call& call);

void sort(const Call& call);
void suppress(const Call& call);
void resample(const Call& call);

/// For each place in the window, then each result pixel: the input pixel, or -1 in the padding.
Ints window_pixels(const Call& call, const Ints& window);

void matmul(const Call& call);
void conv(const Call& call);
void softmax(const Call& call);
void normalize(const Call& call);
void attention(const Call& call);
void determinant(const Call& call);
void inverse(const Call& call);

}  // namespace tempra::reference

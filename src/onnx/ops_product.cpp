// Matrix products, and the attention operators.
#include <algorithm>
#include <cmath>

#include "onnx/call.h"

namespace tempra::onnx {
namespace {

Results matrix_product(Call& c) {
  Value a = c[0];
  Value b = c[1];
  Value y = matmul(a.rank() == 1 ? a.reshape({1, a.size()}) : a,
                   b.rank() == 1 ? b.reshape({b.size(), 1}) : b);
  Shape shape = y.dims(0, y.rank() - 2);
  if (a.rank() > 1) shape.push_back(y.dim(-2));
  if (b.rank() > 1) shape.push_back(y.dim(-1));
  return y.reshape(shape);
}

Results gemm(Call& c) {
  expect(c[0].rank() == 2 && c[1].rank() == 2, "two matrices");
  c.accept("broadcast");  // Before opset 7 it allows what is now always allowed.
  auto scaled = [](Value x, double factor) {
    if (factor == 1) return x;
    return (is_float(x.dtype()) ? x * factor : x.cast(DType::float64) * factor).cast(x.dtype());
  };
  Value y = matmul(c.flag("transA") ? c[0].transpose({1, 0}) : c[0],
                   c.flag("transB") ? c[1].transpose({1, 0}) : c[1]);
  y = scaled(y, c.real("alpha", 1));
  double beta = c.real("beta", 1);
  return c.has(2) && beta != 0 ? (y + scaled(c[2], beta)).expect(y.shape()) : y;
}

/// An operand of Einsum, with a label for each axis.
struct Labelled {
  Value value;
  std::string labels;

  bool has(char label) const { return labels.find(label) != std::string::npos; }

  Shape sizes(std::string_view some) const {
    Shape shape;
    for (char label : some) shape.push_back(value.dim(static_cast<int64_t>(labels.find(label))));
    return shape;
  }

  /// With its axes in this order, and summed over those that it leaves out.
  Value arranged(const std::string& order) const {
    Ints perm;
    for (char label : order) {
      expect(has(label), "output labels that the inputs have");
      perm.push_back(static_cast<int64_t>(labels.find(label)));
    }
    for (size_t i = 0; i < labels.size(); ++i) {
      if (order.find(labels[i]) == std::string::npos) perm.push_back(static_cast<int64_t>(i));
    }
    Ints summed = axes_between(std::ssize(order), value.rank());
    return value.transpose(perm).reduce(Reduction::sum, summed).reshape(sizes(order));
  }
};

/// Multiplies two operands, and sums over the labels that are not `needed` later.
Labelled contract(const Labelled& a, const Labelled& b, const std::string& needed) {
  auto is_needed = [&](char label) { return needed.find(label) != std::string::npos; };
  std::string batch, rows, inner, columns;
  for (char label : a.labels) {
    if (b.has(label)) (is_needed(label) ? batch : inner) += label;
    if (!b.has(label) && is_needed(label)) rows += label;
  }
  for (char label : b.labels) {
    if (!a.has(label) && is_needed(label)) columns += label;
  }
  auto matrices = [&](const Labelled& x, const std::string& first, const std::string& second) {
    return x.arranged(batch + first + second)
        .reshape(x.sizes(batch) + Shape{product(x.sizes(first)), product(x.sizes(second))});
  };
  Value y = matmul(matrices(a, rows, inner), matrices(b, inner, columns));
  return {y.reshape(y.dims(0, y.rank() - 2) + a.sizes(rows) + b.sizes(columns)),
          batch + rows + columns};
}

/// Replaces "..." by `count` labels that no equation uses, aligned at the end.
std::string expand_ellipsis(std::string term, int64_t count) {
  size_t place = term.find("...");
  if (place == std::string::npos) return term;
  expect(count >= 0 && count < ' ', "as many labels as axes");
  std::string labels;
  while (count > 0) labels += static_cast<char>(count--);
  return term.replace(place, 3, labels);
}

Results einsum(Call& c) {
  const AttributeProto* attribute = c.find("equation");
  std::string equation(attribute != nullptr ? attribute->text : "");
  std::erase(equation, ' ');
  size_t arrow = equation.find("->");
  std::string terms = equation.substr(0, arrow) + ",";
  std::vector<Labelled> operands;
  int64_t hidden = 0;
  for (const Value& input : c.inputs()) {
    std::string term = terms.substr(0, terms.find(','));
    terms.erase(0, term.size() + 1);
    int64_t count = input.rank() + 3 - std::ssize(term);
    if (term.find("...") != std::string::npos) hidden = std::max(hidden, count);
    term = expand_ellipsis(term, count);
    expect(std::ssize(term) == input.rank(), "as many labels as axes");
    for (char label : term) {
      if (std::count(term.begin(), term.end(), label) > 1) unsupported("taking a diagonal");
    }
    operands.push_back({input, term});
  }
  expect(terms.empty(), "one term for each input");
  std::string output = arrow == std::string::npos ? "..." : equation.substr(arrow + 2);
  for (char label = 'A'; arrow == std::string::npos && label <= 'z'; ++label) {
    if (std::count(equation.begin(), equation.end(), label) == 1) output += label;
  }
  output = expand_ellipsis(output, hidden);
  for (size_t i = 1; i < operands.size(); ++i) {
    std::string needed = output;
    for (size_t later = i + 1; later < operands.size(); ++later) needed += operands[later].labels;
    operands[0] = contract(operands[0], operands[i], needed);
  }
  return operands[0].arranged(output);
}

/// [batch, length, heads * size] as [batch, heads, length, size]; rank 4 stays as it is.
Value split_heads(Value x, int64_t heads) {
  if (x.rank() == 4) return x;
  expect(heads > 0, "a number of heads for an input of rank 3");
  Dim size = floor_div(x.dim(2), heads);
  return x.expect({x.dim(0), x.dim(1), size * heads})
      .reshape({x.dim(0), x.dim(1), heads, size})
      .move_axis(2, 1);
}

Value join_heads(Value x) {
  return x.move_axis(1, 2).reshape({x.dim(0), x.dim(2), x.dim(1) * x.dim(3)});
}

/// The mask, which hides the keys that are not `seen` as well.
Value restrict_mask(const std::optional<Value>& mask, Value seen) {
  if (!mask) return seen;
  if (mask->dtype() == DType::boolean) return map(Opcode::bit_and, {*mask, seen});
  return where(seen, *mask, -INFINITY);
}

Results attention(Call& c) {
  if (c.real("softcap", 0) != 0) unsupported("softcap");
  if (c.has(6)) unsupported("nonpad_kv_seqlen");
  c.accept("softmax_precision");      // It is never less than float32.
  c.accept("qk_matmul_output_mode");  // It is for the fourth output, which is refused.
  Value q = split_heads(c[0], c.integer("q_num_heads", 0));
  Value k = split_heads(c[1], c.integer("kv_num_heads", 0));
  Value v = split_heads(c[2], c.integer("kv_num_heads", 0));
  Dim past = c.has(4) ? c[4].dim(2) : 0;
  if (c.has(4)) k = concat({c[4], k}, 2);
  if (c.has(5)) v = concat({c[5], v}, 2);
  k = k.expect({q.dim(0), k.dim(1), k.dim(2), q.dim(3)});
  v = v.expect(k.dims(0, 3) + Shape{v.dim(3)});
  if (!exact_div(q.dim(1), k.dim(1)) && !is_constant(Shape{q.dim(1), k.dim(1)})) {
    unsupported("a dynamic ratio of query heads to key heads");
  }
  Value scores = q.like(0).broadcast(q.dims(0, 3) + Shape{k.dim(2)});
  std::optional<Value> mask;
  if (c.has(3)) {
    mask = is_integer(c[3].dtype()) ? c[3].cast(q.dtype()) : c[3];
    if (c.opset >= 24 && mask->dim(-1) != k.dim(2)) {
      Shape after(mask->rank(), 0);
      after.back() = k.dim(2) - mask->dim(-1);
      Value hidden = mask->like(mask->dtype() == DType::boolean ? 0 : -INFINITY);
      mask = mask->pad(hidden, Shape(mask->rank(), 0), after);
    }
    mask = mask->broadcast(scores.shape());
  }
  ir::AttentionOptions options;
  options.scale = c.find("scale") != nullptr ? c.real("scale", 1) : 1 / std::sqrt(q.dim(3).value());
  options.guard = mask.has_value();
  options.causal = c.flag("is_causal") && past + q.dim(2) == k.dim(2);
  if (c.flag("is_causal") && !options.causal) {
    mask = restrict_mask(mask, scores.positions(3) <= scores.positions(2) + q.number(past));
  }
  auto mask_id = mask ? std::optional(mask->id) : std::nullopt;
  Value y = q.with(c.builder.attention(q.id, k.id, v.cast(q.dtype()).id, mask_id, options));
  return {c[0].rank() == 3 ? join_heads(y) : y, k, v};
}

Results rotary_embedding(Call& c) {
  Value x = split_heads(c[0], c.integer("num_heads", 0));
  int64_t given = c.integer("rotary_embedding_dim", 0);
  Dim rotated = given == 0 ? x.dim(3) : given;
  Dim half = floor_div(rotated, 2);
  c.builder.require(rotated - half * 2, "the number of features to rotate must be even");
  auto angles = [&](Value table) {
    if (c.has(3)) table = table.gather(c[3], 0);
    table = table.narrow(2, 0, half);
    return table.reshape({table.dim(0), 1, table.dim(1), half});
  };
  // Each pair of features lies along an axis of size 2.
  bool interleaved = c.flag("interleaved");
  int64_t pair = interleaved ? 4 : 3;
  Shape rows = x.dims(0, 3);
  Value pairs =
      x.narrow(3, 0, half * 2).reshape(rows + (interleaved ? Shape{half, 2} : Shape{2, half}));
  Value a = pairs.narrow(pair, 0, 1).reshape(rows + Shape{half});
  Value b = pairs.narrow(pair, 1, 1).reshape(rows + Shape{half});
  Value cos = angles(c[1]);
  Value sin = angles(c[2]);
  Shape one = pairs.narrow(pair, 0, 1).shape();
  Value y = concat({(a * cos - b * sin).expect(a.shape()).reshape(one),
                    (a * sin + b * cos).expect(a.shape()).reshape(one)},
                   pair)
                .reshape(rows + Shape{half * 2});
  if (half * 2 != x.dim(3)) y = concat({y, x.narrow(3, half * 2, x.dim(3) - half * 2)}, 3);
  return c[0].rank() == 3 ? join_heads(y) : y;
}

constexpr Lowering kOperators[] = {
    {"Attention", attention},
    {"Einsum", einsum},
    {"Gemm", gemm},
    {"MatMul", matrix_product},
    {"RotaryEmbedding", rotary_embedding},
};

}  // namespace

std::span<const Lowering> product_operators() { return kOperators; }

}  // namespace tempra::onnx

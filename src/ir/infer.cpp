#include "ir/infer.h"

#include <algorithm>
#include <utility>

#include "base/dtype.h"
#include "base/error.h"

namespace tempra::ir {
namespace {

class Inference {
 public:
  Inference(const Graph& graph, const Node& node) : graph_(graph), node_(node) {}

  std::vector<Type> run(const std::vector<Type>& declared) const {
    if (computes()) {
      for (ValueId input : node_.inputs) {
        expect(!is_storage(graph_.dtype(input)), "a dtype that has arithmetic, by way of a cast");
      }
    }
    switch (node_.op) {
      case Op::constant: return {constant()};
      case Op::dims: return {dims()};
      case Op::iota: return {iota()};
      case Op::map: return {map()};
      case Op::reshape: return {reshape()};
      case Op::transpose: return {transpose()};
      case Op::broadcast: return {broadcast()};
      case Op::slice: return {slice()};
      case Op::pad: return {pad()};
      case Op::concat: return {concat()};
      case Op::gather: return {gather()};
      case Op::unpack: return {unpack()};
      case Op::scatter: return {scatter()};
      case Op::reduce: return {reduce()};
      case Op::window_reduce: return {window_reduce()};
      case Op::prefix_scan: return {prefix_scan()};
      case Op::matmul: return {matmul()};
      case Op::conv: return {conv()};
      case Op::sort: return {sort()};
      case Op::suppress: return {suppress()};
      case Op::resample: return {resample()};
      case Op::softmax:
      case Op::normalize: return {row_operator()};
      case Op::attention: return {attention()};
      case Op::determinant: return {{matrices().dtype, {matrices().shape[0]}}};
      case Op::inverse: return {matrices()};
      case Op::require: require(); return {};
      case Op::bind: bind(); return {};
      case Op::if_: branch(declared); return declared;
      case Op::while_: loop(declared); return declared;
      case Op::call: call(); return declared;
    }
    return {};
  }

 private:
  void expect(bool holds, std::string_view what) const {
    if (holds) return;
    auto name = [&](int id) { return graph_.symbols->name(id); };
    fail(ErrorCode::invalid_model, "{}: expected {}; its operands are {}", node_.name(), what,
         join(node_.inputs, ", ", [&](ValueId value) {
           return std::string(dtype_name(graph_.dtype(value))) +
                  shape_text(graph_.shape(value), name);
         }));
  }

  bool computes() const {
    switch (node_.op) {
      case Op::map: return info(node_.fn).signature < Signature::select;
      case Op::scatter: return node_.reduction() != Reduction::none;
      case Op::pad:
      case Op::concat:
      case Op::unpack:
      case Op::gather: return false;
      default: return !is_view(node_.op) && !is_host(node_.op);
    }
  }

  void operands(size_t count) const {
    expect(node_.inputs.size() == count, "another number of operands");
  }

  const Type& in(size_t i) const {
    expect(i < node_.inputs.size(), "more operands");
    return graph_.type(node_.inputs[i]);
  }

  const Type& only() const {
    operands(1);
    return in(0);
  }

  const Type& matrices() const {
    const Type& x = only();
    expect(is_float(x.dtype) && !is_half(x.dtype) && x.rank() == 3 && x.shape[1] == x.shape[2],
           "a batch of square matrices of float32 or float64");
    return x;
  }

  size_t axis(int rank) const {
    int64_t axis = node_.integer("axis");
    expect(axis >= 0 && axis < rank, "an axis within the rank");
    return axis;
  }

  const Shape& list(std::string_view name, size_t length) const {
    expect(node_.dims(name).size() == length, fmt::format("{} entries in {}", length, name));
    return node_.dims(name);
  }

  const Shape& sizes(const Shape& shape) const {
    for (const Dim& dim : shape) expect(dim.upper() >= 0, "no negative size");
    return shape;
  }

  Shape broadcast_to(const Shape& a, const Shape& b) const {
    auto shape = broadcast_shapes(a, b);
    expect(shape.has_value(), "shapes that broadcast");
    return shape.value_or(Shape());
  }

  Type constant() const {
    operands(0);
    return {node_.tensor().dtype(), to_shape(node_.tensor().shape())};
  }

  Type dims() const {
    operands(0);
    list("values", element_count(node_.ints("shape")));
    return {DType::int64, node_.dims("shape")};
  }

  Type iota() const {
    operands(0);
    Type type{DType::int64, sizes(node_.dims("shape"))};
    axis(type.rank());
    return type;
  }

  Type map() const {
    const OpcodeInfo& opcode = info(node_.fn);
    operands(opcode.arity);
    Type type{in(opcode.arity - 1).dtype, {}};
    for (size_t i = 0; i < opcode.arity; ++i) {
      bool condition = opcode.signature == Signature::select && i == 0;
      expect(in(i).dtype == (condition ? DType::boolean : type.dtype), "matching dtypes");
      type.shape = broadcast_to(type.shape, in(i).shape);
    }
    switch (opcode.signature) {
      case Signature::number: expect(type.dtype != DType::boolean, "numbers"); break;
      case Signature::real: expect(is_float(type.dtype), "floats"); break;
      case Signature::bits: expect(!is_float(type.dtype), "integers or bools"); break;
      case Signature::index: expect(type.dtype == DType::int64, "int64"); break;
      case Signature::test: type.dtype = DType::boolean; break;
      case Signature::cast: {
        auto target = dtype_from_name(node_.text("dtype"));
        expect(target.has_value(), "a known dtype to cast to");
        DType from = std::exchange(type.dtype, target.value_or(type.dtype));
        if (node_.fn == Opcode::bitcast) {
          expect(dtype_bits(from) == dtype_bits(type.dtype), "a dtype with as many bits");
        } else if (is_storage(from) || is_storage(type.dtype)) {
          expect(carrier(from) == type.dtype || carrier(type.dtype) == from,
                 "a cast between a storage type and its carrier");
        }
        break;
      }
      default: break;
    }
    return type;
  }

  Type reshape() const {
    Type type{only().dtype, sizes(node_.dims("shape"))};
    Dim difference = type.size() - in(0).size();
    expect(!difference.is_constant() || difference == 0,
           fmt::format("as many elements as in {}", shape_text(type.shape)));
    return type;
  }

  Type transpose() const {
    Type type{only().dtype, {}};
    Ints perm = node_.ints("perm");
    Ints sorted = perm;
    std::sort(sorted.begin(), sorted.end());
    expect(perm.size() == in(0).shape.size(), "a permutation of the axes");
    for (size_t i = 0; i < perm.size(); ++i) {
      expect(sorted[i] == static_cast<int64_t>(i), "a permutation of the axes");
    }
    for (int64_t from : perm) type.shape.push_back(in(0).shape[from]);
    return type;
  }

  Type broadcast() const {
    Type type{only().dtype, sizes(node_.dims("shape"))};
    int added = type.rank() - in(0).rank();
    expect(added >= 0, "a result of no lower rank");
    for (int i = 0; i < in(0).rank(); ++i) {
      const Dim& from = in(0).shape[i];
      const Dim& to = type.shape[i + added];
      expect(from == to || from == 1 || !from.is_constant() || !to.is_constant(),
             fmt::format("a shape that broadcasts to {}", shape_text(type.shape)));
    }
    return type;
  }

  Type slice() const {
    size_t rank = only().shape.size();
    Type type{in(0).dtype, sizes(list("shape", rank))};
    for (size_t i = 0; i < rank; ++i) {
      const Dim& first = list("starts", rank)[i];
      Dim last = first + (type.shape[i] - 1) * list("steps", rank)[i].value();
      if (type.shape[i].lower() < 1) continue;
      for (const Dim& end : {first, last}) {
        expect(end.upper() >= 0 && end.lower() < in(0).shape[i].upper(), "a slice within it");
      }
    }
    return type;
  }

  Type pad() const {
    operands(2);
    Type type = in(0);
    expect(in(1).dtype == type.dtype && in(1).rank() == 0, "a scalar of the same dtype");
    const Shape& before = sizes(list("before", type.rank()));
    const Shape& after = sizes(list("after", type.rank()));
    for (int i = 0; i < type.rank(); ++i) type.shape[i] = type.shape[i] + before[i] + after[i];
    return type;
  }

  Type concat() const {
    Type type = in(0);
    size_t along = axis(type.rank());
    for (size_t i = 1; i < node_.inputs.size(); ++i) {
      expect(in(i).rank() == type.rank(), "operands of one rank");
      Dim total = type.shape[along] + in(i).shape[along];
      type.shape[along] = in(i).shape[along];
      expect(type == in(i), "operands that differ only along the axis");
      type.shape[along] = total;
    }
    return type;
  }

  void expect_indices(const Type& type) const {
    expect(type.dtype == DType::int64 || type.dtype == DType::int32, "int32 or int64 indices");
  }

  Type gather() const {
    operands(2);
    expect_indices(in(1));
    Type type = in(0);
    auto place = type.shape.erase(type.shape.begin() + static_cast<int>(axis(type.rank())));
    type.shape.insert(place, in(1).shape.begin(), in(1).shape.end());
    return type;
  }

  Type scatter() const {
    operands(3);
    expect_indices(in(1));
    expect(in(0).rank() >= 1 && in(1).rank() == 1, "rows and a list of indices");
    Type updates = in(0);
    updates.shape[0] = in(1).shape[0];
    expect(in(2) == updates, "one row of updates for each index");
    Reduction reduction = node_.reduction();
    expect(reduction != Reduction::mean && reduction < Reduction::argmax, "another reduction");
    return in(0);
  }

  Type reduce() const {
    Type type = only();
    Ints axes = node_.ints("axes");
    int64_t last = -1;
    for (int64_t reduced : axes) {
      expect(reduced > last && reduced < type.rank(), "ascending axes within the rank");
      type.shape[last = reduced] = 1;
    }
    Reduction reduction = node_.reduction();
    expect(reduction != Reduction::none, "a reduction");
    expect(type.dtype != DType::boolean || reduction >= Reduction::max, "numbers");
    if (reduction >= Reduction::argmax) {
      expect(axes.size() == 1, "one axis");
      type.dtype = DType::int64;
    }
    return type;
  }

  /// [n, channels, ...] with each spatial size of x after sliding `window` over it.
  Shape slide(const Dim& channels, std::span<const Dim> window) const {
    size_t count = window.size();
    expect(in(0).shape.size() == count + 2, "two axes more than the window has");
    Shape shape = {in(0).shape[0], channels};
    for (size_t i = 0; i < count; ++i) {
      int64_t stride = list("strides", count)[i].value();
      int64_t dilation = list("dilations", count)[i].value();
      expect(stride > 0 && dilation > 0 && window[i].upper() > 0, "a positive window and steps");
      Dim padded = in(0).shape[i + 2] + list("before", count)[i] + list("after", count)[i];
      shape.push_back(floor_div(padded - (window[i] - 1) * dilation - 1, stride) + 1);
      expect(shape.back().upper() >= 0, "a window no larger than the padded input");
    }
    return shape;
  }

  Type window_reduce() const {
    expect(only().rank() >= 3, "batch, channel and spatial axes");
    expect(node_.reduction() == Reduction::sum || node_.reduction() == Reduction::max,
           "sum or max");
    return {in(0).dtype, slide(in(0).shape[1], node_.dims("window"))};
  }

  Type prefix_scan() const {
    axis(only().rank());
    expect(in(0).dtype != DType::boolean, "numbers");
    expect(node_.reduction() == Reduction::sum || node_.reduction() == Reduction::product,
           "sum or product");
    return in(0);
  }

  Type unpack() const {
    operands(3);
    int64_t bits = node_.integer("bits");
    int64_t block = node_.integer("block");
    auto dtype = dtype_from_name(node_.text("dtype"));
    bool whole = in(0).dtype == DType::uint8 && (bits == 2 || bits == 4 || bits == 8);
    expect((whole || (in(0).dtype == DType::float8_e4m3fn && bits == 8)) && in(0).rank() == 2 &&
               is_constant(in(0).shape) && block > 0 && dtype && is_float(*dtype),
           "a matrix of codes, a block's size and a float dtype");
    Shape shape = {in(0).shape[0] * (8 / bits), in(0).shape[1]};
    Shape blocks = {ceil_div(shape[0], block), shape[1]};
    for (size_t i : {1, 2}) {
      expect(in(i).rank() == 2 && broadcast_to(in(i).shape, blocks) == blocks &&
                 (is_float(in(i).dtype) || in(i).dtype == DType::uint8),
             "a scale and a zero for each block");
    }
    return {dtype.value_or(DType::float32), shape};
  }

  void expect_product(int least_rank) const {
    operands(2);
    expect(in(0).dtype == in(1).dtype && in(0).dtype != DType::boolean, "numbers of one dtype");
    expect(in(0).rank() >= least_rank && in(1).rank() >= least_rank, "operands of higher rank");
  }

  Type matmul() const {
    expect_product(2);
    const Shape& a = in(0).shape;
    const Shape& b = in(1).shape;
    expect(a.back() == b[b.size() - 2], "as many columns on the left as rows on the right");
    Shape shape = broadcast_to({a.begin(), a.end() - 2}, {b.begin(), b.end() - 2});
    shape.insert(shape.end(), {a[a.size() - 2], b.back()});
    return {in(0).dtype, shape};
  }

  Type conv() const {
    expect_product(3);
    const Shape& w = in(1).shape;
    int64_t groups = node_.integer("groups");
    expect(groups > 0 && w[1] * groups == in(0).shape[1] && w[0].divisible_by(groups),
           "channels that match the weights and the groups");
    return {in(0).dtype, slide(w[0], std::span(w).subspan(2))};
  }

  const Dim& count() const { return sizes(list("count", 1))[0]; }

  Type sort() const {
    expect(only().rank() >= 1, "rows");
    node_.integer("descending");
    Shape shape = in(0).shape;
    expect(count().lower() <= shape.back().upper(), "a count no larger than a row");
    shape.back() = count();
    return {DType::int64, shape};
  }

  Type suppress() const {
    operands(3);
    expect(is_float(in(0).dtype) && in(0).rank() == 3 && in(0).shape[2] == 4, "rows of boxes");
    expect(in(1) == Type{DType::int64, {in(0).shape[0]}}, "an int64 length for each row");
    expect(in(2) == Type{in(0).dtype, {}}, "a scalar of the boxes' dtype");
    return {DType::int64, {in(0).shape[0], count()}};
  }

  Type resample() const {
    operands(5);
    expect(is_float(in(0).dtype) && in(0).rank() == 2, "a table of floats");
    for (size_t i : {1, 2}) {
      expect(in(i).dtype == DType::int64 && in(i).rank() == 3 && in(i).shape[0] == in(1).shape[0],
             "as many sets of int64 taps down as across");
      expect(in(i + 2) == Type{in(0).dtype, in(i).shape}, "a weight for each tap");
    }
    expect(node_.reduction() == Reduction::sum || node_.reduction() == Reduction::max,
           "sum or max");
    return {in(0).dtype, {in(1).shape[0], in(1).shape[1], in(2).shape[1], in(0).shape[1]}};
  }

  Type row_operator() const {
    expect(is_float(only().dtype) && in(0).rank() >= 1, "rows of floats");
    if (node_.op == Op::normalize) {
      node_.real("epsilon");
      node_.integer("center");
    }
    return in(0);
  }

  Type attention() const {
    expect(node_.inputs.size() <= 4, "at most four operands");
    node_.real("scale");
    node_.integer("causal");
    node_.integer("guard");
    for (size_t i = 0; i < 3; ++i) {
      expect(in(i).rank() == 4 && in(i).dtype == in(0).dtype && is_float(in(i).dtype) &&
                 in(i).shape[0] == in(0).shape[0],
             "q, k and v of rank 4, with one float dtype and batch");
    }
    const Shape& q = in(0).shape;
    const Shape& k = in(1).shape;
    const Shape& v = in(2).shape;
    expect(q[3] == k[3] && k[1] == v[1] && k[2] == v[2] && exact_div(q[1], k[1]).has_value(),
           "heads, lengths and head sizes that agree");
    if (node_.inputs.size() == 4) {
      Shape scores = {q[0], q[1], q[2], k[2]};
      expect(!is_integer(in(3).dtype) && broadcast_to(scores, in(3).shape) == scores,
             "a float or bool mask that broadcasts to the scores");
    }
    return {in(0).dtype, {q[0], q[1], q[2], v[3]}};
  }

  void require() const {
    operands(0);
    list("values", 1);
    node_.text("message");
  }

  void bind() const {
    expect(only().dtype == DType::int64, "int64");
    list("symbols", in(0).size().value());
    for (int64_t id : node_.ints("symbols")) graph_.symbols->dim(static_cast<int>(id));
  }

  void call() const {
    node_.text("callee");
    node_.integer("version");
    node_.text("settings");
  }

  void expect_condition(const Type& type) const {
    expect(type.dtype == DType::boolean && type.size() == 1, "one bool as the condition");
  }

  /// Sizes may differ across the edge of a subgraph, where symbols take their values.
  void expect_alike(const Type& a, const Type& b, int added_axes = 0) const {
    expect(a.dtype == b.dtype && a.rank() + added_axes == b.rank(),
           fmt::format("{} and {} to be of one dtype and rank", a.text(), b.text()));
  }

  void expect_arguments(const Graph& body) const {
    expect_condition(in(0));
    operands(body.inputs.size() + 1);
    for (size_t i = 0; i < body.inputs.size(); ++i)
      expect_alike(in(i + 1), body.type(body.inputs[i]));
  }

  void branch(const std::vector<Type>& results) const {
    for (const Graph* body : {&node_.graph("then"), &node_.graph("else")}) {
      expect_arguments(*body);
      expect(body->outputs.size() == results.size(), "branches with as many results as the node");
      for (size_t i = 0; i < results.size(); ++i)
        expect_alike(body->type(body->outputs[i]), results[i]);
    }
  }

  void loop(const std::vector<Type>& results) const {
    const Graph& body = node_.graph("body");
    expect_arguments(body);
    if (node_.has("trips")) list("trips", 1);
    auto carried = static_cast<size_t>(node_.integer("carried"));
    expect(body.outputs.size() == results.size() + 1 && carried <= results.size(),
           "a body that gives the condition and each result");
    expect_condition(body.type(body.outputs[0]));
    for (size_t i = 0; i < results.size(); ++i) {
      expect_alike(body.type(body.outputs[i + 1]), results[i], i < carried ? 0 : 1);
      if (i < carried) expect_alike(in(i + 1), results[i]);
    }
  }

  const Graph& graph_;
  const Node& node_;
};

}  // namespace

std::vector<Type> infer_types(const Graph& graph, const Node& node,
                              const std::vector<Type>& declared) {
  return Inference(graph, node).run(declared);
}

std::optional<Shape> broadcast_shapes(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcast_shapes(b, a);
  Shape shape = a;
  for (size_t i = 0; i < b.size(); ++i) {
    Dim& dim = shape[a.size() - b.size() + i];
    if (dim == 1) {
      dim = b[i];
    } else if (b[i] != 1 && b[i] != dim) {
      return std::nullopt;
    }
  }
  return shape;
}

}  // namespace tempra::ir

#include "passes/rewriter.h"

#include "base/error.h"
#include "passes/rules.h"

namespace tempra::passes {

bool Expr::is(Op op) const { return builder->graph().producer(id, op) != nullptr; }
bool Expr::is(Opcode fn) const { return builder->graph().producer(id, fn) != nullptr; }
bool Expr::is(Reduction reduction) const {
  return is(Op::reduce) && node().reduction() == reduction;
}

bool Expr::is_view() const {
  return builder->graph().producer(id) != nullptr && ir::is_view(node().op);
}

const Node& Expr::node() const { return *builder->graph().producer(id); }
std::optional<double> Expr::scalar() const { return builder->graph().scalar(id); }
bool Expr::has_uses(int most) const { return builder->uses(id) <= most; }
Shape Expr::shape() const { return builder->shape(id); }
Dim Expr::dim(int axis) const {
  return builder->graph().shape(id)[axis < 0 ? axis + rank() : axis];
}
int Expr::rank() const { return builder->rank(id); }
DType Expr::dtype() const { return builder->dtype(id); }
Expr Expr::like(double number) const { return with(builder->scalar(dtype(), number)); }
Expr Expr::cast(DType to) const { return with(builder->cast(id, to)); }
Expr Expr::reshape(Shape to) const { return with(builder->reshape(id, std::move(to))); }
Expr Expr::transpose(const Ints& perm) const { return with(builder->transpose(id, perm)); }
Expr Expr::broadcast(Shape to) const { return with(builder->broadcast(id, std::move(to))); }

Expr Expr::at_rank(int rank) const {
  Shape to = shape();
  to.insert(to.begin(), rank - to.size(), 1);
  return reshape(to);
}

Expr Expr::rebuilt(const std::vector<Expr>& operands) const {
  Node copy = node();
  for (size_t i = 0; i < operands.size(); ++i) copy.inputs[i] = operands[i].id;
  return with(builder->add(std::move(copy), {})[0]);
}

Expr map(Opcode fn, const std::vector<Expr>& operands) {
  std::vector<ValueId> ids;
  for (const Expr& operand : operands) ids.push_back(operand.id);
  return operands[0].with(operands[0].builder->map(fn, ids));
}

Rewriter::Rewriter(const ir::Graph& source, int64_t growth_limit)
    : FoldingBuilder(source.symbols, growth_limit),
      source_(source),
      users_(ir::find_users(source)),
      mapped_(source.values.size(), -1) {}

ir::Graph Rewriter::run(const ir::Graph& graph, Rule rule, int64_t growth_limit) {
  Rewriter builder(graph, growth_limit);
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    ValueId input = builder.input(graph.type(graph.inputs[i]), graph.input_names[i]);
    builder.settle(graph.inputs[i], builder.expr(input));
  }
  for (const Node& node : graph.nodes) builder.rebuild(node, rule, growth_limit);
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    builder.output(builder.mapped_[graph.outputs[i]], graph.output_names[i]);
  }
  builder.pass_on_origins();
  return std::move(builder).finish();
}

void Rewriter::settle(ValueId source_value, Expr value) {
  mapped_[source_value] = value.id;
  uses_.resize(graph().values.size());
  uses_[value.id] += static_cast<int>(users_[source_value].size());
}

void Rewriter::rebuild(const Node& node, Rule rule, int64_t growth_limit) {
  if (!node.outputs.empty() && mapped_[node.output()] >= 0) return;
  source_node_ = &node;
  set_origins(node.origins);
  Node copied = node;
  for (ValueId& input : copied.inputs) input = mapped_[input];
  for (auto& [name, value] : copied.attributes) {
    if (auto* body = std::get_if<ir::GraphPtr>(&value)) {
      *body = std::make_shared<const ir::Graph>(run(**body, rule, growth_limit));
    }
  }
  std::vector<ValueId> results = copy(source_, copied, copied.inputs);
  for (size_t i = 0; i < results.size(); ++i) {
    bool tried = rule != nullptr && !ir::is_host(node.op);
    settle(node.outputs[i], expr(tried ? replace(results[i], rule) : results[i]));
  }
}

std::vector<ValueId> Rewriter::add(Node node, const std::vector<ir::Type>& declared) {
  bool is_final = verbatim_ || ir::is_host(node.op);
  std::vector<ValueId> results = FoldingBuilder::add(std::move(node), declared);
  if (!is_final) results[0] = replace(results[0], apply_local_rules);
  return results;
}

ValueId Rewriter::replace(ValueId value, Rule rule) {
  if (graph().producer(value) == nullptr) return value;
  std::optional<Expr> result = rule(expr(value));
  if (!result || result->id == value) return value;
  if (type(result->id) != type(value)) {
    fail(ErrorCode::internal, "a rule changed {} from {} to {}", expr(value).node().name(),
         type(value).text(), type(result->id).text());
  }
  replacements_.resize(graph().values.size(), -1);
  replacements_[value] = result->id;
  return result->id;
}

void Rewriter::pass_on_origins() {
  // A value's heir is itself if it is live, else the heir of its replacement or of a reader.
  std::vector<ValueId> heirs(graph().values.size(), -1);
  replacements_.resize(heirs.size(), -1);
  for (ValueId output : graph().outputs) heirs[output] = output;
  for (size_t i = graph().nodes.size(); i-- > 0;) {
    const Node& node = graph().nodes[i];
    if (!ir::is_host(node.op) && heirs[node.output()] < 0) continue;
    for (ValueId input : node.inputs) heirs[input] = input;
  }
  for (size_t i = graph().nodes.size(); i-- > 0;) {
    const Node& node = graph().nodes[i];
    if (ir::is_host(node.op) || node.op == Op::constant) continue;
    ValueId value = node.output();
    if (heirs[value] == value) continue;
    if (replacements_[value] >= 0 && heirs[replacements_[value]] >= 0) {
      heirs[value] = heirs[replacements_[value]];
    }
    ValueId heir = heirs[value];
    if (heir < 0) continue;
    if (graph().constant(heir) == nullptr) add_origins(heir, node.origins);
    for (ValueId input : node.inputs) {
      if (heirs[input] < 0) heirs[input] = heir;
    }
  }
}

}  // namespace tempra::passes

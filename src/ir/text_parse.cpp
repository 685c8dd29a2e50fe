#include <cctype>
#include <charconv>
#include <map>

#include "base/dtype.h"
#include "base/error.h"
#include "base/random.h"
#include "ir/builder.h"
#include "ir/text.h"

namespace tempra::ir {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) {}

  Graph module() {
    while (accept("symbol")) {
      expect(fmt::format("s{}", symbols_->table.size()));
      Symbol symbol{optional_name()};
      symbol.lower = number<int64_t>(word());
      symbol.typical = number<int64_t>(word());
      symbol.upper = number<int64_t>(word());
      symbols_->add(symbol);
    }
    expect("graph");
    return graph();
  }

 private:
  using Scope = std::map<std::string, ValueId, std::less<>>;

  Graph graph() {
    Builder builder(symbols_);
    Scope scope;
    expect("(");
    list(")", [&] {
      std::string value = value_name();
      std::string name = optional_name();
      expect(":");
      scope[value] = builder.input(type(), name);
    });
    expect("{");
    while (!accept("return")) node(builder, scope);
    list("}", [&] {
      ValueId value = use(scope);
      builder.output(value, optional_name());
    });
    return std::move(builder).finish();
  }

  void node(Builder& builder, Scope& scope) {
    std::vector<std::string> results;
    if (next_is("%")) list("=", [&] { results.push_back(value_name()); });
    Node node;
    std::string_view name = word();
    if (auto op = op_from_name(name)) {
      node.op = *op;
    } else if (auto fn = opcode_from_name(name)) {
      node.fn = *fn;
    } else {
      refuse("an operator before this");
    }
    expect("(");
    list(")", [&] { node.inputs.push_back(use(scope)); });
    while (true) {
      std::string_view before = text_;
      std::string_view key = word();
      if (key.empty() || !accept("=")) {
        text_ = before;
        break;
      }
      node.set(key, attribute());
    }
    std::vector<Type> declared;
    if (accept(":")) {
      do declared.push_back(type());
      while (accept(","));
    }
    std::vector<ValueId> outputs = builder.add(std::move(node), declared);
    if (outputs.size() != results.size()) refuse("a name for each result before this");
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (i < declared.size() && declared[i] != builder.type(outputs[i])) {
        refuse(fmt::format("the type {} before this", builder.type(outputs[i]).text()));
      }
      scope[results[i]] = outputs[i];
    }
  }

  Attribute attribute() {
    if (next_is("\"")) return optional_name();
    if (next_is("[")) return shape();
    if (accept("graph")) return std::make_shared<const Graph>(graph());
    std::string_view token = word();
    if (auto dtype = dtype_from_name(token)) return tensor(*dtype);
    if (token.find_first_of(".en") != std::string_view::npos) return number<double>(token);
    return number<int64_t>(token);
  }

  Tensor tensor(DType dtype) {
    Tensor result(dtype, evaluate(shape()));
    expect("{");
    if (accept("...")) {
      fill_random(result, seed_++);
      expect("}");
      return result;
    }
    int64_t count = 0;
    list("}", [&] {
      if (count == result.size()) refuse("fewer elements");
      if (is_float(dtype)) {
        set_double(result, count++, number<double>(word()));
      } else {
        set_integer(result, count++, number<int64_t>(word()));
      }
    });
    if (count != result.size()) refuse("more elements before this");
    return result;
  }

  Type type() {
    if (auto dtype = dtype_from_name(word())) return {*dtype, shape()};
    refuse("a dtype before this");
  }

  Shape shape() {
    Shape dims;
    expect("[");
    list("]",
         [&] { dims.push_back(Dim::parse(text_, [&](int id) { return symbols_->dim(id); })); });
    return dims;
  }

  ValueId use(const Scope& scope) {
    auto found = scope.find(value_name());
    if (found == scope.end()) refuse("a defined value before this");
    return found->second;
  }

  std::string value_name() {
    expect("%");
    return std::string(word());
  }

  std::string optional_name() {
    std::string name;
    if (!accept("\"")) return name;
    while (!text_.empty() && text_[0] != '"') {
      bool escaped = text_[0] == '\\' && text_.size() >= 3;
      int byte = static_cast<unsigned char>(text_[0]);
      if (escaped) std::from_chars(text_.data() + 1, text_.data() + 3, byte, 16);
      name += static_cast<char>(byte);
      text_.remove_prefix(escaped ? 3 : 1);
    }
    expect("\"");
    return name;
  }

  template <typename T>
  T number(std::string_view token) const {
    T value{};
    auto parsed = std::from_chars(token.data(), token.data() + token.size(), value);
    if (parsed.ec != std::errc() || parsed.ptr != token.data() + token.size()) {
      refuse("a number before this");
    }
    return value;
  }

  template <typename Item>
  void list(std::string_view close, Item item) {
    if (accept(close)) return;
    do item();
    while (accept(","));
    expect(close);
  }

  std::string_view word() {
    next_is("");
    size_t length = 0;
    while (length < text_.size() &&
           (std::isalnum(static_cast<unsigned char>(text_[length])) != 0 ||
            std::string_view("_.+-").find(text_[length]) != std::string_view::npos)) {
      ++length;
    }
    std::string_view result = text_.substr(0, length);
    text_.remove_prefix(length);
    return result;
  }

  bool next_is(std::string_view token) {
    text_.remove_prefix(std::min(text_.find_first_not_of(" \n\t"), text_.size()));
    return text_.starts_with(token);
  }

  bool accept(std::string_view token) {
    if (!next_is(token)) return false;
    text_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) refuse(quote(token));
  }

  [[noreturn]] void refuse(std::string_view expected) const {
    fail(ErrorCode::invalid_argument, "IR text: expected {}, at {}", expected,
         quote(text_.substr(0, 40)));
  }

  std::string_view text_;
  std::shared_ptr<Symbols> symbols_ = std::make_shared<Symbols>();
  uint64_t seed_ = 1000;
};

}  // namespace

Graph parse_text(std::string_view text) { return Parser(text).module(); }

}  // namespace tempra::ir

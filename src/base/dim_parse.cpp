#include <charconv>
#include <limits>

#include "base/dim.h"
#include "base/error.h"

namespace tempra {
namespace {

class DimParser {
 public:
  DimParser(std::string_view& text, const std::function<Dim(int)>& symbol)
      : text_(text), symbol_(symbol) {}

  Dim sum() {
    constexpr int kMaxDepth = 200;
    if (++depth_ > kMaxDepth) refuse("less nesting");
    Dim result = term(accept("-"));
    while (true) {
      bool negative = accept("-");
      if (!negative && !accept("+")) break;
      result = result + term(negative);
    }
    --depth_;
    return result;
  }

 private:
  Dim term(bool negative) {
    Dim result = factor(negative);
    while (accept("*")) result = result * factor(false);
    return result;
  }

  Dim factor(bool negative) {
    Dim sign = negative ? -1 : 1;
    if (accept("floor_div(")) return sign * call(floor_div);
    if (accept("min(")) return sign * call(min);
    if (accept("max(")) return sign * call(max);
    if (accept("s")) return sign * symbol_(number<int>());
    auto size = number<uint64_t>();
    if (size > uint64_t{std::numeric_limits<int64_t>::max()} + negative) refuse("a smaller number");
    return static_cast<int64_t>(negative ? -size : size);
  }

  Dim call(Dim (*function)(const Dim&, const Dim&)) {
    Dim a = sum();
    if (!accept(",")) refuse("a comma");
    Dim b = sum();
    if (!accept(")")) refuse("a closing bracket");
    return function(a, b);
  }

  template <typename T>
  T number() {
    T value{};
    auto parsed = std::from_chars(text_.data(), text_.data() + text_.size(), value);
    if (parsed.ec != std::errc()) refuse("a number");
    text_.remove_prefix(parsed.ptr - text_.data());
    return value;
  }

  bool accept(std::string_view word) {
    while (text_.starts_with(' ')) text_.remove_prefix(1);
    if (!text_.starts_with(word)) return false;
    text_.remove_prefix(word.size());
    return true;
  }

  [[noreturn]] void refuse(std::string_view expected) const {
    fail(ErrorCode::invalid_argument, "expected {} in a size expression, found {}", expected,
         quote(text_.substr(0, 20)));
  }

  std::string_view& text_;
  const std::function<Dim(int)>& symbol_;
  int depth_ = 0;
};

}  // namespace

Dim Dim::parse(std::string_view& text, const std::function<Dim(int)>& symbol) {
  return DimParser(text, symbol).sum();
}

}  // namespace tempra

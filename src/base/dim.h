#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tempra {

/// An integer expression over run-time sizes, with bounds.
///
/// It is kept as a polynomial in a canonical order over symbols, floor divisions, minima and
/// maxima, so `==` proves equality; `!=` says only that no proof was found. A constant that
/// overflows int64 is an error.
class Dim {
 public:
  /// The upper bound of a size that was given none.
  static constexpr int64_t kUnbounded = 0x7fffffff;

  Dim(int64_t value = 0) : constant_(value) {}  // NOLINT(google-explicit-constructor)
  /// A symbol whose value lies in [lower, upper]; a constant if they meet.
  static Dim symbol(int id, int64_t lower, int64_t upper);

  bool is_constant() const { return terms_ == nullptr; }
  /// The value of a constant.
  int64_t value() const;
  /// The id, where the expression is one bare symbol.
  std::optional<int> symbol_id() const;
  /// Bounds that hold for all values of the symbols. They saturate at int64's range.
  int64_t lower() const;
  int64_t upper() const;
  /// Whether every value is a multiple of `factor`, as far as the coefficients show.
  bool divisible_by(int64_t factor) const;

  /// The value, given each symbol's by id. Division by zero gives zero.
  int64_t evaluate(std::span<const int64_t> symbols) const;
  Dim substitute(const std::function<Dim(int id)>& replacement) const;
  void collect_symbols(std::set<int>& ids) const;

  /// Such as "2*s0*s1 + floor_div(s2, 4) - 1": a C expression, given floor_div, min and max.
  std::string text(const std::function<std::string(int id)>& name = {}) const;
  /// Reads one expression as `text()` writes it from the front of `text`, and removes it.
  static Dim parse(std::string_view& text, const std::function<Dim(int id)>& symbol);

  friend Dim operator+(const Dim& a, const Dim& b);
  friend Dim operator*(const Dim& a, const Dim& b);
  friend Dim floor_div(const Dim& a, const Dim& b);
  friend Dim min(const Dim& a, const Dim& b);
  friend Dim max(const Dim& a, const Dim& b);
  friend std::optional<Dim> exact_div(const Dim& a, const Dim& b);
  friend bool provably_le(const Dim& a, const Dim& b);

  /// A structural order, for use as a key. It says nothing of which is larger: see provably_le.
  static std::strong_ordering order(const Dim& a, const Dim& b);
  friend bool operator==(const Dim& a, const Dim& b) { return order(a, b) == 0; }

 private:
  struct Atom;
  struct Term;
  struct Algebra;

  int64_t constant_ = 0;
  std::shared_ptr<const std::vector<Term>> terms_;
};

inline Dim operator-(const Dim& a) { return a * Dim(-1); }
inline Dim operator-(const Dim& a, const Dim& b) { return a + -b; }
Dim floor_div(const Dim& a, const Dim& b);
Dim min(const Dim& a, const Dim& b);
Dim max(const Dim& a, const Dim& b);
/// For a positive `b`.
inline Dim ceil_div(const Dim& a, const Dim& b) { return floor_div(a + b - 1, b); }
/// The remainder of floor_div.
inline Dim floor_mod(const Dim& a, const Dim& b) { return a - b * floor_div(a, b); }
/// `a / b` where it is a polynomial. It takes `b` not to be zero.
std::optional<Dim> exact_div(const Dim& a, const Dim& b);
/// Whether `a <= b` for all values of the symbols. False may mean unknown.
bool provably_le(const Dim& a, const Dim& b);

using Shape = std::vector<Dim>;

Dim product(std::span<const Dim> dims);
/// Row-major strides, in elements.
Shape dense_strides(const Shape& shape);
bool is_constant(const Shape& shape);
Shape to_shape(const std::vector<int64_t>& sizes);
std::vector<int64_t> evaluate(const Shape& shape, std::span<const int64_t> symbols = {});
/// "[s0,3,224,224]"
std::string shape_text(const Shape& shape, const std::function<std::string(int id)>& name = {});

}  // namespace tempra

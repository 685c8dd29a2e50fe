// The functions on strings. Strings come and go as their codes: see base/text.h.
#include <re2/re2.h>

#include <algorithm>
#include <charconv>
#include <climits>
#include <clocale>
#include <cmath>
#include <cwchar>
#include <cwctype>
#include <memory>
#include <unordered_map>
#include <unordered_set>

#include "base/dtype.h"
#include "base/error.h"
#include "base/text.h"
#include "calls/function.h"

namespace tempra::calls {
namespace {

using Tensors = std::vector<Tensor>;
using Strings = std::vector<std::string>;
using ir::Ints;

constexpr std::string_view kSpaces = " \t\n\v\f\r";

void expect(bool holds, std::string_view what) {
  if (!holds) fail(ErrorCode::invalid_model, "expected {}", what);
}

const Setting& get(const Settings& settings, std::string_view name) {
  auto found = settings.find(name);
  expect(found != settings.end(), fmt::format("the setting {}", name));
  return found->second;
}

int64_t integer(const Settings& settings, std::string_view name) {
  expect(get(settings, name).ints.size() == 1, fmt::format("one integer as {}", name));
  return get(settings, name).ints[0];
}

const std::string& text(const Settings& settings, std::string_view name) {
  expect(get(settings, name).texts.size() == 1, fmt::format("one string as {}", name));
  return get(settings, name).texts[0];
}

const Tensor& operand(const Tensors& inputs, size_t index) {
  expect(index < inputs.size(), "more operands");
  return inputs[index];
}

std::span<std::string> strings_of(const Tensor& tensor) {
  return {tensor.data<std::string>(), static_cast<size_t>(tensor.size())};
}

/// A function from each string of the first operand to a number of type T.
template <typename T, typename Convert>
BuiltIn for_each_string(DType dtype, Convert convert) {
  return [=](const Tensors& inputs) {
    Tensor strings = decode_text(operand(inputs, 0));
    Tensor result(dtype, strings.shape());
    std::ranges::transform(strings_of(strings), result.data<T>(), convert);
    return Tensors{result};
  };
}

/// (a, b) of one shape -> each a followed by its b.
BuiltIn concat(const Settings&) {
  return [](const Tensors& inputs) {
    Tensor a = decode_text(operand(inputs, 0));
    Tensor b = decode_text(operand(inputs, 1));
    expect(a.shape() == b.shape(), "operands of one shape");
    for (int64_t i = 0; i < a.size(); ++i) strings_of(a)[i] += strings_of(b)[i];
    return Tensors{encode_text(a)};
  };
}

Strings split_one(std::string_view rest, std::string_view delimiter, int64_t most) {
  Strings pieces;
  auto skip_spaces = [&] {
    rest.remove_prefix(std::min(rest.find_first_not_of(kSpaces), rest.size()));
  };
  if (delimiter.empty()) {
    skip_spaces();
    rest = rest.substr(0, rest.find_last_not_of(kSpaces) + 1);
  }
  if (rest.empty()) return pieces;
  while (most < 0 || std::ssize(pieces) < most) {
    size_t end = delimiter.empty() ? rest.find_first_of(kSpaces) : rest.find(delimiter);
    if (end == std::string_view::npos) break;
    pieces.emplace_back(rest.substr(0, end));
    rest.remove_prefix(end + delimiter.size());
    if (delimiter.empty()) skip_spaces();
  }
  pieces.emplace_back(rest);
  return pieces;
}

/// (x) delimiter, most -> the pieces along a new last axis, and how many each string has.
BuiltIn split(const Settings& settings) {
  return [delimiter = text(settings, "delimiter"),
          most = integer(settings, "most")](const Tensors& inputs) {
    Tensor strings = decode_text(operand(inputs, 0));
    Tensor counts(DType::int64, strings.shape());
    std::vector<Strings> all;
    int64_t longest = 0;
    for (int64_t i = 0; i < strings.size(); ++i) {
      all.push_back(split_one(strings_of(strings)[i], delimiter, most));
      longest = std::max(longest, counts.data<int64_t>()[i] = std::ssize(all.back()));
    }
    Ints shape = strings.shape();
    shape.push_back(longest);
    Tensor pieces(DType::string, shape);
    for (int64_t i = 0; i < strings.size(); ++i) {
      std::ranges::move(all[i], pieces.data<std::string>() + i * longest);
    }
    return Tensors{encode_text(pieces), counts};
  };
}

/// Changes the case of UTF-8 text.
class Caser {
 public:
  explicit Caser(const std::string& name) : locale_(open(name), freelocale) {}

  std::string change(std::string_view text, bool upper) const {
    std::unique_ptr<Locale, decltype(&uselocale)> restore(uselocale(locale_.get()), uselocale);
    std::string result;
    std::mbstate_t reading{};
    std::mbstate_t writing{};
    for (std::string_view rest = text; !rest.empty();) {
      wchar_t letter = 0;
      size_t size = std::mbrtowc(&letter, rest.data(), rest.size(), &reading);
      if (size > rest.size()) fail(ErrorCode::invalid_argument, "{} is not UTF-8", quote(text));
      rest.remove_prefix(std::max<size_t>(size, 1));
      char bytes[MB_LEN_MAX];
      letter = static_cast<wchar_t>(upper ? std::towupper(letter) : std::towlower(letter));
      result.append(bytes, std::wcrtomb(bytes, letter, &writing));
    }
    return result;
  }

 private:
  using Locale = std::remove_pointer_t<locale_t>;

  /// All languages share one mapping but the two that have a dotless i.
  static locale_t open(const std::string& name) {
    bool own = name.starts_with("tr_") || name.starts_with("az_");
    std::string wanted = own ? name.substr(0, name.find('.')) + ".UTF-8" : "C.UTF-8";
    locale_t locale = wanted.find('/') == std::string::npos
                          ? newlocale(LC_CTYPE_MASK, wanted.c_str(), nullptr)
                          : nullptr;
    if (locale == nullptr) {
      fail(ErrorCode::unsupported, "the locale {} is not installed", quote(wanted));
    }
    return locale;
  }

  std::shared_ptr<Locale> locale_;
};

/// (x [n]) stopwords, exact, change (1 lower, 2 upper), locale -> the rest, or one empty string.
BuiltIn normalize(const Settings& settings) {
  Caser caser(text(settings, "locale"));
  bool exact = integer(settings, "exact") != 0;
  std::unordered_set<std::string> stopwords;
  for (const std::string& word : get(settings, "stopwords").texts) {
    stopwords.insert(exact ? word : caser.change(word, false));
  }
  return [=, change = integer(settings, "change")](const Tensors& inputs) {
    Tensor strings = decode_text(operand(inputs, 0));
    Strings kept;
    for (const std::string& word : strings_of(strings)) {
      if (!stopwords.empty() && stopwords.contains(exact ? word : caser.change(word, false))) {
        continue;
      }
      kept.push_back(change == 0 ? word : caser.change(word, change == 2));
    }
    if (kept.empty()) kept.emplace_back();
    return Tensors{encode_text(Tensor::view(kept.data(), DType::string, {std::ssize(kept)}))};
  };
}

/// (x) pattern -> bool.
BuiltIn match(const Settings& settings) {
  auto pattern = std::make_shared<RE2>(text(settings, "pattern"), RE2::Quiet);
  expect(pattern->ok(), "a pattern in RE2's syntax, but found " + quote(pattern->error()));
  return for_each_string<uint8_t>(
      DType::boolean, [pattern](const std::string& x) { return RE2::FullMatch(x, *pattern); });
}

/// (x) keys -> the int64 place of the last equal key, or -1.
BuiltIn look_up(const Settings& settings) {
  auto places = std::make_shared<std::unordered_map<std::string, int64_t>>();
  const Strings& keys = get(settings, "keys").texts;
  for (int64_t i = 0; i < std::ssize(keys); ++i) (*places)[keys[i]] = i;
  return for_each_string<int64_t>(DType::int64, [places](const std::string& x) {
    auto found = places->find(x);
    return found == places->end() ? -1 : found->second;
  });
}

template <typename T>
T parse_number(std::string_view text) {
  std::string_view digits = text.substr(0, text.find_last_not_of(kSpaces) + 1);
  digits.remove_prefix(std::min(digits.find_first_not_of(kSpaces), digits.size()));
  if (digits.starts_with('+')) digits.remove_prefix(1);
  auto read = [&](auto& value) {
    auto [end, problem] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    return problem == std::errc() && end == digits.data() + digits.size();
  };
  T exact = 0;
  if (read(exact)) return exact;
  long double wide = 0;
  bool fits = read(wide);
  if constexpr (std::is_integral_v<T>) {
    fits = fits && std::trunc(wide) >= std::numeric_limits<T>::min() &&
           std::trunc(wide) <= std::numeric_limits<T>::max();
  }
  if (!fits) fail(ErrorCode::invalid_argument, "{} is not a number of the type", quote(text));
  return static_cast<T>(wide);
}

/// (x) dtype (float32, float64, int64 or uint64) -> the numbers that the strings spell.
BuiltIn parse(const Settings& settings) {
  switch (auto dtype = static_cast<DType>(integer(settings, "dtype"))) {
    case DType::float32: return for_each_string<float>(dtype, parse_number<float>);
    case DType::float64: return for_each_string<double>(dtype, parse_number<double>);
    case DType::uint64: return for_each_string<uint64_t>(dtype, parse_number<uint64_t>);
    default: return for_each_string<int64_t>(DType::int64, parse_number<int64_t>);
  }
}

std::string print_number(const Tensor& numbers, int64_t i) {
  if (numbers.dtype() == DType::uint64) return std::to_string(numbers.data<uint64_t>()[i]);
  if (!is_float(numbers.dtype())) return std::to_string(get_integer(numbers, i));
  double value = get_double(numbers, i);
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value < 0 ? "-INF" : "INF";
  return fmt::format("{:.8g}", value);
}

/// (numbers) -> strings, with 8 significant digits for floats.
BuiltIn print(const Settings&) {
  return [](const Tensors& inputs) {
    Tensor strings(DType::string, operand(inputs, 0).shape());
    for (int64_t i = 0; i < strings.size(); ++i)
      strings_of(strings)[i] = print_number(inputs[0], i);
    return Tensors{encode_text(strings)};
  };
}

/// (tokens: int64 [rows, n]) grams (each its length, tokens and column), columns, skips -> float32
/// [rows, columns]: how often each gram occurs, with up to `skips` tokens between its own.
BuiltIn count_grams(const Settings& settings) {
  int64_t columns = integer(settings, "columns");
  auto grams = std::make_shared<std::map<Ints, int64_t>>();
  std::set<int64_t> lengths;
  const Ints& list = get(settings, "grams").ints;
  for (auto next = list.begin(); next != list.end(); next += *next + 2) {
    expect(*next > 0 && *next <= list.end() - next - 2, "whole n-grams");
    int64_t column = next[*next + 1];
    expect(column >= 0 && column < columns, "n-gram indexes that are not negative");
    (*grams)[{next + 1, next + 1 + *next}] = column;
    lengths.insert(*next);
  }
  return [=, skips = integer(settings, "skips")](const Tensors& inputs) {
    const Tensor& tokens = operand(inputs, 0);
    expect(tokens.dtype() == DType::int64 && tokens.shape().size() == 2, "rows of tokens");
    int64_t n = tokens.shape()[1];
    Tensor counts(DType::float32, {tokens.shape()[0], columns});
    std::fill_n(counts.data<float>(), counts.size(), 0.0F);
    for (int64_t length : lengths) {
      Ints gram(length);
      for (int64_t step = 1; step - 1 <= (length == 1 ? 0 : std::min(skips, n)); ++step) {
        for (int64_t at = 0; at < tokens.size(); ++at) {
          if (at % n + (length - 1) * step >= n) continue;
          for (int64_t k = 0; k < length; ++k) gram[k] = tokens.data<int64_t>()[at + k * step];
          auto found = grams->find(gram);
          if (found != grams->end()) ++counts.data<float>()[at / n * columns + found->second];
        }
      }
    }
    return Tensors{counts};
  };
}

}  // namespace

BuiltIn make_built_in(std::string_view callee, int64_t version, const Settings& settings) {
  constexpr std::pair<std::string_view, BuiltIn (*)(const Settings&)> kMakers[] = {
      {"concat", concat},       {"count_grams", count_grams},
      {"look_up", look_up},     {"match", match},
      {"normalize", normalize}, {"parse", parse},
      {"print", print},         {"split", split}};
  for (const auto& [name, make] : kMakers) {
    if (name == callee && version == 1) return make(settings);
  }
  fail(ErrorCode::invalid_engine, "this release lacks version {} of the function {}", version,
       quote(callee));
}

}  // namespace tempra::calls

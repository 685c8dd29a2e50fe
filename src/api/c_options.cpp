#include <charconv>

#include "c_api.h"

using namespace tempra;
using api::required;

namespace {

using Setter = std::function<void(BuildOptions&, std::string_view)>;

template <typename Number>
Number read_number(std::string_view text) {
  Number number = 0;
  auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end())
    fail(ErrorCode::invalid_argument, "expected a number, found {}", quote(text));
  return number;
}

bool read_flag(std::string_view text) {
  if (text == "1" || text == "true") return true;
  if (text == "0" || text == "false") return false;
  fail(ErrorCode::invalid_argument, "expected true, false, 1 or 0, found {}", quote(text));
}

template <typename Member, typename Read = std::identity>
Setter field(Member member, Read read = {}) {
  return [=](BuildOptions& options, std::string_view text) { options.*member = read(text); };
}

void add_layer_precision(BuildOptions& options, std::string_view text) {
  size_t equals = text.rfind('=');
  if (equals == text.npos)
    fail(ErrorCode::invalid_argument, "expected PATTERN=PRECISION, found {}", quote(text));
  options.layer_precisions.push_back(
      {std::string(text.substr(0, equals)), std::string(text.substr(equals + 1))});
}

const std::map<std::string_view, Setter>& setters() {
  static const std::map<std::string_view, Setter> all = {
      {"calibration", field(&BuildOptions::calibration)},
      {"data_folder", field(&BuildOptions::data_folder)},
      {"deterministic", field(&BuildOptions::deterministic, read_flag)},
      {"device", field(&BuildOptions::device)},
      {"effort", field(&BuildOptions::effort, read_number<int>)},
      {"feed", [](BuildOptions& to, std::string_view name) { to.feed.emplace_back(name); }},
      {"hardware_compatible", field(&BuildOptions::hardware_compatible, read_flag)},
      {"layer_precision", add_layer_precision},
      {"memory_limit", field(&BuildOptions::memory_limit, parse_size)},
      {"precision", field(&BuildOptions::precision)},
      {"require_cache", field(&BuildOptions::require_cache, read_flag)},
      {"retune", field(&BuildOptions::retune, read_flag)},
      {"save_calibration", field(&BuildOptions::save_calibration)},
      {"tactic_sources", field(&BuildOptions::tactic_sources)},
      {"tactics", field(&BuildOptions::tactics)},
      {"threads", field(&BuildOptions::threads, read_number<int>)},
      {"time_limit", field(&BuildOptions::time_limit, read_number<double>)},
      {"timing_cache", field(&BuildOptions::timing_cache)},
      {"tolerance", field(&BuildOptions::tolerance, read_number<double>)},
      {"workspace", field(&BuildOptions::workspace, parse_size)},
  };
  return all;
}

}  // namespace

int tempra_options_create(tempra_options** options) {
  return api::create(options, [] { return new tempra_options; });
}

void tempra_options_destroy(tempra_options* options) { delete options; }

int tempra_options_set(tempra_options* options, const char* name, const char* value) {
  return api::to_status([&] {
    auto found = setters().find(required(name, "name"));
    if (found == setters().end()) {
      fail(ErrorCode::invalid_argument, "there is no option {}; the options are {}", quote(name),
           join(setters(), ", ", [](const auto& setter) { return std::string(setter.first); }));
    }
    try {
      found->second(required(options, "options")->options, required(value, "value"));
    } catch (const Error& error) {
      fail(error.code(), "{}: {}", name, error.what());
    }
  });
}

int tempra_options_add_shape(tempra_options* options, const char* input, size_t rank,
                             const int64_t* min, const int64_t* opt, const int64_t* max) {
  return api::to_status([&] {
    auto& profiles = required(options, "options")->options.profiles;
    std::string name = required(input, "input");
    ShapeRange range{api::shape_of(rank, min), api::shape_of(rank, opt), api::shape_of(rank, max)};
    if (profiles.empty() || profiles.back().contains(name)) profiles.emplace_back();
    profiles.back().emplace(name, std::move(range));
  });
}

int tempra_options_add_sample(tempra_options* options, const tempra_tensors* inputs) {
  return api::to_status([&] {
    TensorMap sample;
    for (const auto& [name, tensor] : required(inputs, "inputs")->map)
      sample.emplace(name, copy_to(tensor, {}));
    required(options, "options")->options.samples.push_back(std::move(sample));
  });
}

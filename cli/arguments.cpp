#include "arguments.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <charconv>
#include <cstring>
#include <fstream>

#include "npy.h"

namespace tempra::cli {
namespace {

namespace fs = std::filesystem;

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (size_t end = 0; (end = text.find(separator)) != text.npos; text.remove_prefix(end + 1)) {
    parts.push_back(text.substr(0, end));
  }
  parts.push_back(text);
  return parts;
}

std::optional<std::vector<int64_t>> parse_shape(std::string_view text) {
  std::vector<int64_t> shape;
  for (const std::string_view part : split(text, 'x')) {
    int64_t size = 0;
    const auto [end, error] = std::from_chars(part.begin(), part.end(), size);
    if (error != std::errc() || end != part.end() || size < 0) return std::nullopt;
    shape.push_back(size);
  }
  return shape;
}

/// Shapes hold no '=', so the name is all that comes before the last one. A name that is
/// repeated starts the next profile.
void add_shape(std::string_view text, BuildOptions& options) {
  const auto malformed = [&] {
    return UsageError(fmt::format(
        "--shape: expected NAME=SHAPE or NAME=MIN:OPT:MAX with shapes like 1x3x224x224, found '{}'",
        text));
  };
  const size_t equals = text.rfind('=');
  if (equals == text.npos || equals == 0) throw malformed();
  std::vector<std::vector<int64_t>> shapes;
  for (const std::string_view part : split(text.substr(equals + 1), ':')) {
    auto shape = parse_shape(part);
    if (!shape) throw malformed();
    shapes.push_back(std::move(*shape));
  }
  if (shapes.size() != 1 && shapes.size() != 3) throw malformed();
  const std::string name(text.substr(0, equals));
  const ShapeRange range{shapes.front(), shapes[shapes.size() / 2], shapes.back()};
  if (options.profiles.empty() || options.profiles.back().contains(name))
    options.profiles.emplace_back();
  options.profiles.back().emplace(name, range);
}

/// Both a name and a path may hold '=': the path is the longest ending that names a file.
size_t find_input_separator(const std::string& text) {
  std::error_code ignored;
  for (size_t at = text.find('='); at != text.npos; at = text.find('=', at + 1)) {
    if (fs::exists(text.substr(at + 1), ignored)) return at;
  }
  return text.rfind('=');
}

/// Neither need exist yet.
bool is_same_file(const fs::path& a, const fs::path& b) {
  std::error_code ignored;
  const auto full = [&](const fs::path& path) {
    return fs::weakly_canonical(fs::absolute(path, ignored), ignored);
  };
  return a == b || fs::equivalent(a, b, ignored) || (!full(a).empty() && full(a) == full(b));
}

uint64_t size_of(std::string_view flag, const std::string& text) {
  try {
    return parse_size(text);
  } catch (const Error& error) {
    throw UsageError(fmt::format("{}: {}", flag, error.what()));
  }
}

}  // namespace

BuildOptions build_options(const Arguments& arguments) {
  BuildOptions options;
  options.device = arguments.device;
  options.precision = arguments.precision;
  options.threads = arguments.threads;
  options.timing_cache = arguments.timing_cache;
  options.effort = arguments.effort;
  options.time_limit = arguments.time_limit;
  options.require_cache = arguments.require_cache;
  options.retune = !arguments.no_retune;
  options.tactics = arguments.tactics;
  options.tactic_sources = arguments.tactic_sources;
  options.deterministic = arguments.deterministic;
  options.feed = arguments.feed;
  options.hardware_compatible = arguments.hardware_compatible;
  for (const std::string& shape : arguments.shapes) add_shape(shape, options);
  try {
    if (!arguments.device.empty()) Device::parse(arguments.device);
  } catch (const Error& error) {
    throw UsageError(fmt::format("--device: {}", error.what()));
  }
  if (options.require_cache && options.timing_cache.empty()) {
    throw UsageError("--require-cache needs --timing-cache");
  }
  if (!arguments.workspace.empty()) options.workspace = size_of("--workspace", arguments.workspace);
  if (arguments.memory_limit.empty()) return options;
  options.memory_limit = size_of("--memory-limit", arguments.memory_limit);
  if (options.memory_limit == 0) throw UsageError("--memory-limit: expected a size above zero");
  return options;
}

TensorMap read_inputs(const Arguments& arguments) {
  const auto read = [](std::string_view flag, const std::string& text) {
    const size_t equals = find_input_separator(text);
    if (equals == text.npos || equals == 0 || equals + 1 == text.size()) {
      throw UsageError(fmt::format("{}: expected NAME=FILE.npy, found '{}'", flag, text));
    }
    return std::pair(text.substr(0, equals), text.substr(equals + 1));
  };
  std::map<std::string, std::vector<Tensor>> sequences;
  for (const std::string& text : arguments.items) {
    const auto [name, path] = read("--item", text);
    sequences[name].push_back(read_npy(path));
  }
  TensorMap inputs;
  for (const auto& [name, items] : sequences) {
    inputs.emplace(name, Tensor::sequence(items[0].dtype(), items));
  }
  for (const std::string& text : arguments.inputs) {
    const auto [name, path] = read("--input", text);
    if (inputs.contains(name)) throw UsageError(fmt::format("--input: '{}' is given twice", name));
    inputs.emplace(name, read_npy(path));
  }
  return inputs;
}

void check_output(const Arguments& arguments, bool writes_engine) {
  const fs::path path = arguments.output;
  if (path.empty()) throw UsageError("--output: expected a path, found nothing");
  std::error_code ignored;
  const bool updates = writes_engine && is_engine_file(arguments.model);
  for (const auto& [input, what] : {std::pair(updates ? arguments.refit : arguments.model, "model"),
                                    std::pair(arguments.tactics, "policy"),
                                    std::pair(arguments.timing_cache, "timing cache")}) {
    if (!is_same_file(path, input)) continue;
    throw UsageError(fmt::format("--output: '{}' is the {} itself", arguments.output, what));
  }
  std::vector<std::string> files = arguments.inputs;
  files.insert(files.end(), arguments.items.begin(), arguments.items.end());
  for (const std::string& text : files) {
    if (!is_same_file(path, text.substr(find_input_separator(text) + 1))) continue;
    throw UsageError(fmt::format("--output: '{}' is an input itself", arguments.output));
  }
  const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
  const int problem = fs::is_directory(path, ignored)     ? EISDIR
                      : access(folder.c_str(), W_OK) != 0 ? errno
                                                          : 0;
  if (problem != 0) {
    throw Error(ErrorCode::io,
                fmt::format("cannot write '{}': {}", arguments.output, std::strerror(problem)));
  }
  if (fs::is_other(path, ignored)) {
    throw Error(ErrorCode::io,
                fmt::format("cannot write '{}': it is not a regular file", arguments.output));
  }
}

bool is_engine_file(const std::string& path) {
  constexpr std::string_view magic("TEMPRA\0\0", 8);
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored)) return false;  // The build says what is wrong.
  std::string start(magic.size(), '?');
  std::ifstream(path, std::ios::binary).read(start.data(), magic.size());
  return start == magic;
}

}  // namespace tempra::cli

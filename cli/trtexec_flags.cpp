#include "trtexec_flags.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <set>

#include "arguments.h"

namespace tempra::cli {
namespace {

using Flags = TrtexecFlags;

struct Flag {
  std::string_view name;
  std::string_view value;  ///< As the help shows it; empty for a switch.
  std::function<void(Flags&, std::string_view)> read;
};

[[noreturn]] void refuse(std::string_view expected, std::string_view found) {
  throw UsageError(fmt::format("expected {}, found '{}'", expected, found));
}

template <typename Number>
Number number(std::string_view text, Number least, Number most) {
  Number value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error == std::errc() && end == text.end() && value >= least && value <= most) return value;
  refuse(fmt::format("a number from {} to {}", least, most), text);
}

/// NAME:VALUE,... where a name with commas, or any name, may stand in single quotes.
std::map<std::string, std::string> named_values(std::string_view text, std::string_view form) {
  std::map<std::string, std::string> all;
  while (!text.empty()) {
    const size_t quote = text.starts_with('\'') ? text.find("':", 1) : text.npos;
    const std::string_view item = text.substr(0, text.find(',', quote == text.npos ? 0 : quote));
    const size_t colon = quote == text.npos ? item.rfind(':') : quote + 1;
    if (colon == item.npos || colon == 0 || colon + 1 == item.size()) refuse(form, item);
    const std::string name(quote == text.npos ? item.substr(0, colon) : item.substr(1, quote - 1));
    if (!all.emplace(name, item.substr(colon + 1)).second)
      throw UsageError(fmt::format("'{}' is given twice", name));
    text.remove_prefix(std::min(item.size() + 1, text.size()));
  }
  return all;
}

Flags::Shapes read_shapes(std::string_view text) {
  Flags::Shapes shapes;
  for (const auto& [name, sizes] : named_values(text, "NAME:1x3x224x224")) {
    const auto shape = sizes == "scalar" ? std::vector<int64_t>() : parse_shape(sizes);
    if (!shape) refuse("a shape such as 1x3x224x224", sizes);
    shapes.emplace(name, *shape);
  }
  return shapes;
}

/// With no suffix, a size is in MiB.
void read_pools(Flags& flags, std::string_view text) {
  for (const auto& [pool, size] : named_values(text, "workspace:SIZE")) {
    if (pool != "workspace") refuse("the pool 'workspace', which is Tempra's only one", pool);
    const size_t end = std::min(size.find_first_not_of("0123456789."), size.size());
    const std::string unit = size.substr(end);
    const size_t power = unit.empty() ? 2 : std::string_view("BKMG").find(unit[0]);
    if (power == unit.npos || (unit.size() > 1 && unit.substr(1) != "iB"))
      refuse("a size such as 1024, 512M or 2G", size);
    const double bytes = number(size.substr(0, end), 0.0, 4e12) * (1 << 10 * power);
    flags.workspace = static_cast<uint64_t>(std::min(bytes, 1e18));
  }
}

/// Every source is on to begin with, so only those that end up off are passed on.
void read_sources(Flags& flags, std::string_view text) {
  const std::map<std::string_view, std::string_view> known = {{"CUBLAS", ""},
                                                              {"CUBLAS_LT", "-cublaslt"},
                                                              {"CUDNN", "-cudnn"},
                                                              {"EDGE_MASK_CONVOLUTIONS", ""},
                                                              {"JIT_CONVOLUTIONS", ""}};
  std::set<std::string_view> off;
  for (const std::string_view item : split(text, ',')) {
    std::string name(item.substr(!item.empty()));
    for (char& c : name) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
    if (item.find_first_of("+-") != 0 || !known.contains(name))
      refuse("+ or - before CUBLAS, CUBLAS_LT, CUDNN or another of TensorRT's sources", item);
    if (item[0] == '-' && !known.at(name).empty()) off.insert(known.at(name));
    if (item[0] == '+') off.erase(known.at(name));
  }
  flags.tactic_sources = fmt::format("{}", fmt::join(off, ","));
}

Flag on(std::string_view name, bool Flags::*member) {
  return {name, "", [member](Flags& flags, std::string_view) { flags.*member = true; }};
}

template <typename T, typename Read = std::identity>
Flag with(std::string_view name, std::string_view value, T Flags::*member, Read read = {}) {
  return {name, value, [=](Flags& flags, std::string_view text) { flags.*member = read(text); }};
}

template <typename Number>
auto within(Number least, Number most) {
  return [=](std::string_view text) { return number(text, least, most); };
}

const std::vector<Flag>& all_flags() {
  static const std::vector<Flag> all = {
      with("onnx", "FILE", &Flags::onnx),
      with("saveEngine", "FILE", &Flags::save_engine),
      with("loadEngine", "FILE", &Flags::load_engine),
      on("fp16", &Flags::fp16),
      on("bf16", &Flags::bf16),
      on("int8", &Flags::int8),
      on("fp8", &Flags::fp8),
      on("best", &Flags::best),
      on("noTF32", &Flags::no_tf32),
      with("minShapes", "NAME:1x3,...", &Flags::min_shapes, read_shapes),
      with("optShapes", "NAME:8x3,...", &Flags::opt_shapes, read_shapes),
      with("maxShapes", "NAME:32x3,...", &Flags::max_shapes, read_shapes),
      with("shapes", "NAME:8x3,...", &Flags::shapes, read_shapes),
      {"memPoolSize", "workspace:SIZE", read_pools},
      with("timingCacheFile", "FILE", &Flags::timing_cache),
      with("builderOptimizationLevel", "0..5", &Flags::effort,
           [](std::string_view text) { return "011233"[number(text, 0, 5)] - '0'; }),
      {"tacticSources", "-CUDNN,+CUBLAS_LT", read_sources},
      on("useCudaGraph", &Flags::use_graph),
      on("noDataTransfers", &Flags::no_transfers),
      on("useSpinWait", &Flags::spin_wait),
      on("skipInference", &Flags::skip_inference),
      with("device", "N", &Flags::device,
           [](std::string_view text) { return fmt::format("cuda:{}", number(text, 0, 4095)); }),
      with("streams", "N", &Flags::streams, within(1, 256)),
      with("iterations", "N", &Flags::iterations, within(0, 100'000'000)),
      with("warmUp", "MS", &Flags::warm_up_ms, within(0.0, 1e9)),
      with("duration", "SECONDS", &Flags::duration_s, within(0.0, 1e6)),
      with("loadInputs", "NAME:FILE,...", &Flags::input_files,
           [](std::string_view text) { return named_values(text, "NAME:FILE"); }),
      on("dumpOutput", &Flags::dump_output),
      on("dumpProfile", &Flags::dump_profile),
      with("exportProfile", "FILE", &Flags::export_profile),
      on("dumpLayerInfo", &Flags::dump_layers),
      on("verbose", &Flags::verbose),
      on("help", &Flags::help),
  };
  return all;
}

void check_together(const Flags& flags) {
  if (flags.onnx.empty() == flags.load_engine.empty())
    throw UsageError("expected either --onnx=FILE or --loadEngine=FILE");
  const auto same_names = [](const Flags::Shapes& a, const Flags::Shapes& b) {
    return std::ranges::equal(a, b,
                              [](const auto& x, const auto& y) { return x.first == y.first; });
  };
  const bool ranges = !flags.min_shapes.empty() || !flags.max_shapes.empty();
  if (ranges && !(same_names(flags.min_shapes, flags.opt_shapes) &&
                  same_names(flags.max_shapes, flags.opt_shapes))) {
    throw UsageError("--minShapes, --optShapes and --maxShapes must name the same inputs");
  }
  if (flags.skip_inference &&
      (flags.dump_output || flags.dump_profile || !flags.export_profile.empty())) {
    throw UsageError("--skipInference leaves nothing for --dumpOutput or a profile to show");
  }
}

}  // namespace

TrtexecFlags read_trtexec_flags(const std::vector<std::string>& words) {
  Flags flags;
  std::vector<std::string_view> unknown;
  std::set<std::string_view> seen;
  for (const std::string_view word : words) {
    const std::string_view name = word == "-h" ? "--help" : word.substr(0, word.find('='));
    const auto flag = std::ranges::find_if(all_flags(), [&](const Flag& it) {
      return name.starts_with("--") && name.substr(2) == it.name;
    });
    if (flag == all_flags().end()) {
      unknown.push_back(name);
      continue;
    }
    const std::string_view value = word.substr(std::min(name.size() + 1, word.size()));
    try {
      if (flag->value.empty() && word.size() > name.size()) refuse("no value", value);
      if (!flag->value.empty() && value.empty())
        throw UsageError(fmt::format("expected {}={}", name, flag->value));
      if (!flag->value.empty() && !seen.insert(name).second) throw UsageError("it is given twice");
      flag->read(flags, value);
    } catch (const UsageError& error) {
      throw UsageError(fmt::format("{}: {}", name, error.what()));
    }
  }
  if (!unknown.empty()) {
    throw UsageError(fmt::format("trtexec: Tempra does not take {}; --help lists what it takes",
                                 fmt::join(unknown, ", ")));
  }
  if (!flags.help) check_together(flags);
  return flags;
}

std::string trtexec_help() {
  std::string text = "Builds and times an engine, with these flags of TensorRT's trtexec:\n";
  for (const Flag& flag : all_flags())
    text += fmt::format("  --{}{}{}\n", flag.name, flag.value.empty() ? "" : "=", flag.value);
  return text;
}

}  // namespace tempra::cli

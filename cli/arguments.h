// The command line's values, and their meaning to the library.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "server/server.h"
#include "tempra/tempra.hpp"

namespace tempra::cli {

/// A wrong use of the command, as opposed to a failure of what it asks for.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Every command's options, as they were typed.
struct Arguments {
  std::string model;
  std::string output;
  std::string device;
  std::string precision;
  std::string timing_cache;
  std::string memory_limit;
  std::string tactics;
  std::string tactic_sources;
  std::string workspace;
  std::string refit;
  std::string plugin;
  std::string save_calibration;
  std::string save_layer;
  std::vector<std::string> calibration;
  std::vector<std::string> layer_precisions;
  std::vector<std::string> shapes;
  std::vector<std::string> inputs;
  std::vector<std::string> items;
  std::vector<std::string> feed;
  std::vector<std::string> operators;
  int threads = 0;
  int runs = 0;  ///< Zero leaves the number to `bench`.
  int effort = LoadOptions().effort;
  double time_limit = 0;
  double tolerance = 0;
  bool deterministic = false;
  bool hardware_compatible = false;
  bool require_cache = false;
  bool no_retune = false;
  bool tunes = false;  ///< Whether any of the options that all commands share was given.
  bool candidates = false;
  bool pins = false;
  bool json = false;
  bool profile = false;
  std::string html;

  // For `serve`.
  std::vector<std::string> models;
  std::string token_file;
  std::string max_request;
  double batch_delay_ms = 0;
  server::Options serving;
};

std::vector<std::string_view> split(std::string_view text, char separator);
/// Such as "1x3x224x224".
std::optional<std::vector<int64_t>> parse_shape(std::string_view text);
uint64_t size_of(std::string_view flag, const std::string& text);

BuildOptions build_options(const Arguments& arguments);

/// Reads the files of `--input` and `--item`.
TensorMap read_inputs(const Arguments& arguments);

/// Fails now, rather than after a long build, if the flag's file cannot be written or is one of the
/// command's inputs. An engine may take the place of an engine.
void check_output(const Arguments& arguments, std::string_view flag, const std::string& output,
                  bool writes_engine = false);

/// Tells an engine file from an ONNX one by its first bytes.
bool is_engine_file(const std::string& path);

}  // namespace tempra::cli

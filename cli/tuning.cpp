#include "tuning.h"

#include <fmt/core.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>

namespace tempra::cli {
namespace {

std::atomic<bool> interrupted = false;

void catch_once(int signal, struct sigaction& previous) {
  struct sigaction action = {};
  action.sa_handler = [](int) { interrupted = true; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  sigaction(signal, nullptr, &previous);
  if (previous.sa_handler != SIG_IGN) sigaction(signal, &action, nullptr);
}

}  // namespace

void refuse_fixed_options(const Arguments& arguments) {
  if (is_engine_file(arguments.model) &&
      (!arguments.precision.empty() || !arguments.shapes.empty() || arguments.tolerance != 0 ||
       !arguments.layer_precisions.empty() || !arguments.calibration.empty() ||
       !arguments.save_calibration.empty())) {
    throw UsageError(
        fmt::format("'{}' is an engine, whose precision and shapes are fixed; give the ONNX model "
                    "to change them",
                    arguments.model));
  }
  if (is_engine_file(arguments.model) && !arguments.feed.empty()) {
    throw UsageError("--feed: an engine's inputs are fixed; give the ONNX model to change them");
  }
}

Tuning::Tuning(const Arguments& arguments) : Tuning(build_options(arguments)) {
  refuse_fixed_options(arguments);
}

Tuning::Tuning(BuildOptions options) : options_(std::move(options)) {
  options_.progress = [this, terminal = isatty(STDERR_FILENO) != 0](const Progress& progress) {
    if (terminal) draw(progress);
    return !interrupted;
  };
  catch_once(SIGINT, previous_interrupt_);
  catch_once(SIGTERM, previous_terminate_);
}

Tuning::~Tuning() {
  erase();
  sigaction(SIGINT, &previous_interrupt_, nullptr);
  sigaction(SIGTERM, &previous_terminate_, nullptr);
}

void Tuning::finish() {
  erase();
  if (interrupted) throw Error(ErrorCode::cancelled, "the build was cancelled");
}

void Tuning::draw(const Progress& progress) {
  if (progress.done >= progress.total) return erase();  // Log lines follow the end of a stage.
  constexpr size_t width = 30;
  const size_t filled = width * progress.done / progress.total;
  line_ = fmt::format("{:<9} [{}{}] {}/{}", progress.stage, std::string(filled, '#'),
                      std::string(width - filled, '.'), progress.done, progress.total);
  // The cursor stays at the start of the line, where a log line overwrites the bar.
  std::fputs(fmt::format("\r{}\033[K\r", line_).c_str(), stderr);
}

void Tuning::erase() {
  if (!line_.empty()) std::fputs("\r\033[K", stderr);
  line_.clear();
}

Engine open_engine(const Arguments& arguments) {
  const bool built = is_engine_file(arguments.model);
  Tuning tuning(arguments);
  Engine engine =
      built ? load(arguments.model, tuning.options()) : build(arguments.model, tuning.options());
  tuning.finish();
  return engine;
}

}  // namespace tempra::cli

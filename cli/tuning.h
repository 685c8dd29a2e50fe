// Builds as the command line shows them: with a progress bar, and stopped by Ctrl-C.
#pragma once

#include <csignal>
#include <string>

#include "arguments.h"

namespace tempra::cli {

/// While it lives, Ctrl-C or SIGTERM cancels a build at its next step instead of ending the
/// process, so that no file is left half written. A second signal does end the process.
class Tuning {
 public:
  explicit Tuning(const Arguments& arguments);
  explicit Tuning(BuildOptions options);
  Tuning(const Tuning&) = delete;
  ~Tuning();

  const BuildOptions& options() const { return options_; }
  /// Erases the bar, and throws if a signal has come since the last step.
  void finish();

 private:
  void draw(const Progress& progress);
  void erase();

  BuildOptions options_;
  std::string line_;
  struct sigaction previous_interrupt_ = {};
  struct sigaction previous_terminate_ = {};
};

/// An engine file has fixed its precision, shapes and inputs.
void refuse_fixed_options(const Arguments& arguments);

/// Loads the model if it is an engine file, and builds it otherwise.
Engine open_engine(const Arguments& arguments);

}  // namespace tempra::cli

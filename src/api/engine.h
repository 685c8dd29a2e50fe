#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "plan/file.h"
#include "ports.h"
#include "runtime/context.h"
#include "tempra/tempra.hpp"

namespace tempra {

struct __attribute__((visibility("hidden"))) Engine::Impl {
  /// The file's first plan must be the device's. `options.threads` is the number itself.
  Impl(plan::EngineFile file, device::Device& device, const LoadOptions& options,
       const std::string& name);

  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl();

  /// Ends the contexts that `run` keeps, of this engine or of all.
  void trim();
  static void trim_all();

  const plan::EngineFile file;
  const std::shared_ptr<const runtime::Engine> engine;
  const std::vector<TensorInfo> inputs;
  const std::vector<TensorInfo> outputs;
  const std::shared_ptr<api::Ports> ports;  ///< Null for a model of plain tensors alone.

  std::mutex mutex;
  /// For `run`, each with the generation of the settings that it was made under.
  std::vector<std::pair<std::unique_ptr<runtime::Context>, uint64_t>> idle;
};

namespace api {

/// Returns all of the pool that is unused to the device, or for the host to the system.
void give_back(device::Device& device);

/// Gives the failures of the standard library as Errors.
template <typename Body>
auto guarded(Body body) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    throw Error(ErrorCode::out_of_memory, "the host is out of memory");
  } catch (const std::system_error& error) {
    throw Error(ErrorCode::io, error.what());
  }
}

}  // namespace api
}  // namespace tempra

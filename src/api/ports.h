// Turns the caller's strings, sequences and optionals into the graph's tensors, and back.
#pragma once

#include <atomic>

#include "plan/plan.h"

namespace tempra::api {

/// For a model that has ports. Many threads may use one.
class Ports {
 public:
  /// Without `entropy`, each engine of a model draws the same random numbers.
  Ports(std::shared_ptr<const plan::Model> model, bool entropy);

  /// Each call starts the random numbers of another run.
  TensorMap pack(const TensorMap& inputs);
  TensorMap unpack(const TensorMap& outputs) const;
  /// Fails unless each output is a plain tensor, as the graph gives it.
  void require_plain_outputs() const;

 private:
  std::shared_ptr<const plan::Model> model_;
  uint64_t entropy_ = 0;
  std::atomic<uint64_t> runs_ = 0;
};

}  // namespace tempra::api

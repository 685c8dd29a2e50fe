// What the C API's handles hold, and its boundary.
#pragma once

#include <list>
#include <mutex>

#include "base/error.h"
#include "tempra/tempra.h"
#include "tempra/tempra.hpp"

struct tempra_options {
  tempra::BuildOptions options;
};

struct tempra_tensors {
  /// `shown` points into the other members, so an entry never moves.
  struct Entry {
    std::string name;
    std::string device;
    std::vector<int64_t> shape;
    tempra_tensor shown = {};
  };

  tempra_tensor& describe(const std::string& name, tempra::DType dtype, std::vector<int64_t> shape,
                          const tempra::Device& device);
  void set(const std::string& name, const tempra::Tensor& tensor);

  std::list<Entry> entries;
  tempra::TensorMap map;
  tempra::TensorMap owned;  ///< A run's outputs, which a view may replace in `map`.
};

struct tempra_engine {
  explicit tempra_engine(tempra::Engine given);

  tempra::Engine engine;
  std::string device;
  tempra_tensors inputs;
  tempra_tensors outputs;
  mutable std::once_flag inspected;
  mutable std::string inspection;
};

namespace tempra::api {

/// Keeps the message of the exception that is being handled, and gives its code.
int record_failure() noexcept;

template <typename Body>
int to_status(Body body) noexcept {
  try {
    body();
    return 0;
  } catch (...) {
    return record_failure();
  }
}

template <typename T>
T* required(T* pointer, const char* name) {
  if (pointer == nullptr) fail(ErrorCode::invalid_argument, "{} is NULL", name);
  return pointer;
}

/// For a function that gives a new handle.
template <typename Handle, typename Make>
int create(Handle** handle, Make make) noexcept {
  return to_status([&] {
    *required(handle, "the place for the result") = nullptr;
    *handle = make();
  });
}

std::vector<int64_t> shape_of(size_t rank, const int64_t* sizes);

}  // namespace tempra::api

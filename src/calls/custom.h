// The custom operators that this process knows. See tempra/operator.h.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <span>

#include "calls/settings.h"
#include "ir/graph.h"
#include "tempra/operator.h"

namespace tempra::calls {

void register_custom(const tempra_operator& custom);
void load_library(const std::filesystem::path& path);

/// `name` is the domain, a dot, and the operator's own. In ascending order.
std::vector<int64_t> registered_versions(std::string_view name);
bool is_registered(std::string_view name, int64_t version, std::string_view device_kind);

/// An operator on one kind of device, with one node's attributes.
class Custom {
 public:
  /// An empty kind stands for any. One that is not registered is an error.
  Custom(std::string name, int64_t version, std::string_view device_kind, Settings settings);
  Custom(const Custom&) = delete;
  Custom& operator=(const Custom&) = delete;

  /// Runs the shape function. `require` is given what must be 0 in every run.
  std::vector<ir::Type> infer(const std::vector<ir::Type>& inputs, size_t output_count,
                              const std::function<void(const Dim&)>& require) const;
  /// `find_handle` must not throw.
  void run(std::span<const Tensor> inputs, std::span<const Tensor> outputs, void* stream,
           const std::function<void*(const char* name)>& find_handle = {}) const;

  /// Null if there is none of this name.
  const tempra_attribute* attribute(const char* name) const;

 private:
  struct Attribute {
    std::vector<const char*> texts;
    tempra_attribute view;
  };

  std::string name_;
  tempra_operator functions_{};
  Settings settings_;
  std::map<std::string_view, Attribute> attributes_;
};

/// Fails unless each custom operator of the graph is registered, and gives the types that it did
/// when the graph was made.
void check_customs(const ir::Graph& graph);

}  // namespace tempra::calls

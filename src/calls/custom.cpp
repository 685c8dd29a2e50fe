#include "calls/custom.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <exception>
#include <mutex>
#include <tuple>

#include "base/dtype.h"
#include "base/error.h"
#include "calls/function.h"

namespace tempra::calls {
namespace {

struct Registry {
  using Key = std::tuple<std::string, int64_t, std::string>;  // Name, version, device kind.

  std::mutex mutex;
  std::map<Key, tempra_operator> operators;
};

Registry& registry() {
  static Registry all;
  return all;
}

std::optional<tempra_operator> find(std::string_view name, int64_t version, std::string_view kind) {
  std::lock_guard lock(registry().mutex);
  for (const auto& [key, custom] : registry().operators) {
    const auto& [own_name, own_version, own_kind] = key;
    if (own_name == name && own_version == version && (kind.empty() || own_kind == kind)) {
      return custom;
    }
  }
  return std::nullopt;
}

Registry::Key key_of(const tempra_operator& custom) {
  auto refuse = [](std::string_view what) {
    fail(ErrorCode::invalid_argument, "expected a custom operator with {}", what);
  };
  auto is_blank = [](const char* text) { return text == nullptr || *text == 0; };
  if (custom.struct_size < sizeof custom) refuse("its struct_size set");
  if (is_blank(custom.domain) || is_blank(custom.name)) refuse("a domain and a name");
  if (std::strchr(custom.name, '.') != nullptr) refuse("no dot in its name");
  if (custom.version < 1) refuse("a version of 1 or more");
  if (is_blank(custom.device) || std::strchr(custom.device, ':') != nullptr) {
    refuse("a kind of device, such as cpu or cuda");
  }
  if (custom.shape == nullptr || custom.run == nullptr) refuse("a shape and a run function");
  return {fmt::format("{}.{}", custom.domain, custom.name), custom.version, custom.device};
}

/// All of them or none. Registering the same again changes nothing.
void register_all(const std::vector<const tempra_operator*>& customs) {
  std::lock_guard lock(registry().mutex);
  auto operators = registry().operators;
  for (const tempra_operator* custom : customs) {
    Registry::Key key = key_of(*custom);
    const tempra_operator& known = operators.try_emplace(key, *custom).first->second;
    if (known.shape == custom->shape && known.run == custom->run && known.user == custom->user) {
      continue;
    }
    fail(ErrorCode::invalid_argument, "version {} of {} is already registered for {}",
         custom->version, quote(std::get<0>(key)), quote(custom->device));
  }
  registry().operators = std::move(operators);
}

/// Calls a user's function, which gives a message or throws where it fails.
template <typename Body>
void invoke(const std::string& name, ErrorCode code, Body body) {
  const char* problem = nullptr;
  try {
    problem = body();
  } catch (const std::exception& error) {
    fail(code, "custom operator {}: {}", quote(name), error.what());
  }
  if (problem != nullptr) fail(code, "custom operator {}: {}", quote(name), problem);
}

/// A call of a shape function. Its faults wait until it returns, since they cannot pass through C.
struct ShapeCall : tempra_shape_call {
  const Custom* custom = nullptr;
  mutable Shape sizes;
  mutable Shape zeros;
  mutable std::vector<std::optional<ir::Type>> outputs;
  mutable std::string fault;

  static const ShapeCall& of(const tempra_shape_call* call) {
    return *static_cast<const ShapeCall*>(call);
  }

  template <typename Body>
  void attempt(Body body) const {
    try {
      body();
    } catch (const std::exception& error) {
      if (fault.empty()) fault = error.what();
    }
  }

  tempra_size keep(const Dim& size) const {
    sizes.push_back(size);
    return {sizes.size() - 1};
  }

  const Dim& get(tempra_size size) const {
    if (size.id >= sizes.size()) fail(ErrorCode::invalid_argument, "it made up a size's handle");
    return sizes[size.id];
  }

  Dim apply(int operation, const Dim& a, const Dim& b) const {
    switch (operation) {
      case TEMPRA_SIZE_ADD: return a + b;
      case TEMPRA_SIZE_SUBTRACT: return a - b;
      case TEMPRA_SIZE_MULTIPLY: return a * b;
      case TEMPRA_SIZE_DIVIDE: return floor_div(a, b);
      case TEMPRA_SIZE_MIN: return min(a, b);
      case TEMPRA_SIZE_MAX: return max(a, b);
      default: fail(ErrorCode::invalid_argument, "{} is no operation on sizes", operation);
    }
  }

  void define(size_t index, int32_t number, std::span<const tempra_size> shape) const {
    auto dtype = dtype_from_number(number);
    if (index >= outputs.size() || !dtype) {
      fail(ErrorCode::invalid_argument, "it gave dtype {} to output {} of a node that has {}",
           number, index, outputs.size());
    }
    ir::Type type{*dtype};
    for (tempra_size size : shape) type.shape.push_back(get(size));
    outputs[index] = type;
  }
};

void add_functions(tempra_shape_call& table) {
  using Call = const tempra_shape_call*;
  table.attribute = [](Call call, const char* name) {
    return ShapeCall::of(call).custom->attribute(name);
  };
  table.constant = [](Call call, int64_t value) { return ShapeCall::of(call).keep(value); };
  table.combine = [](Call call, int operation, tempra_size a, tempra_size b) {
    const ShapeCall& self = ShapeCall::of(call);
    Dim result;
    self.attempt([&] { result = self.apply(operation, self.get(a), self.get(b)); });
    return self.keep(result);
  };
  table.require_equal = [](Call call, tempra_size a, tempra_size b) {
    const ShapeCall& self = ShapeCall::of(call);
    self.attempt([&] { self.zeros.push_back(self.get(a) - self.get(b)); });
  };
  table.set_output = [](Call call, size_t index, int32_t dtype, size_t rank,
                        const tempra_size* shape) {
    const ShapeCall& self = ShapeCall::of(call);
    self.attempt([&] { self.define(index, dtype, {shape, rank}); });
  };
}

struct RunCall : tempra_run_call {
  const Custom* custom = nullptr;
  const std::function<void*(const char*)>& find_handle;
};

template <typename T>
std::vector<const T*> addresses(const std::vector<T>& items) {
  std::vector<const T*> all;
  for (const T& item : items) all.push_back(&item);
  return all;
}

}  // namespace

void register_custom(const tempra_operator& custom) { register_all({&custom}); }

void load_library(const std::filesystem::path& path) {
  // With no slash in its name, the loader would search the system's folders.
  void* library = dlopen(std::filesystem::absolute(path).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    fail(ErrorCode::io, "cannot load the operators in {}: {}", quote(path.string()),
         dlerror());  // NOLINT(concurrency-mt-unsafe): glibc keeps it for each thread.
  }
  auto* list = reinterpret_cast<decltype(&tempra_operators)>(dlsym(library, "tempra_operators"));
  if (list == nullptr) {
    fail(ErrorCode::invalid_argument, "{} does not export tempra_operators", quote(path.string()));
  }
  std::vector<const tempra_operator*> customs;
  for (const auto* next = list(); next != nullptr && *next != nullptr; ++next) {
    customs.push_back(*next);
  }
  register_all(customs);
}

std::vector<int64_t> registered_versions(std::string_view name) {
  std::lock_guard lock(registry().mutex);
  std::set<int64_t> versions;
  for (const auto& [key, custom] : registry().operators) {
    if (std::get<0>(key) == name) versions.insert(custom.version);
  }
  return {versions.begin(), versions.end()};
}

bool is_registered(std::string_view name, int64_t version, std::string_view device_kind) {
  return find(name, version, device_kind).has_value();
}

Custom::Custom(std::string name, int64_t version, std::string_view device_kind, Settings settings)
    : name_(std::move(name)), settings_(std::move(settings)) {
  std::optional<tempra_operator> found = find(name_, version, device_kind);
  if (!found) {
    std::vector<int64_t> others = registered_versions(name_);
    std::erase(others, version);
    fail(ErrorCode::unsupported, "version {} of the custom operator {} is not registered{}{}",
         version, quote(name_), device_kind.empty() ? "" : fmt::format(" for {}", device_kind),
         others.empty() ? "; load its library first"
                        : fmt::format(", only version {}", join(others, " and ")));
  }
  functions_ = *found;
  for (const auto& [key, setting] : settings_) {
    Attribute& attribute = attributes_[key];
    for (const std::string& text : setting.texts) attribute.texts.push_back(text.c_str());
    attribute.view = {sizeof attribute.view, setting.ints.data(),  setting.ints.size(),
                      setting.reals.data(),  setting.reals.size(), attribute.texts.data(),
                      attribute.texts.size()};
  }
}

const tempra_attribute* Custom::attribute(const char* name) const {
  auto found = attributes_.find(name != nullptr ? name : "");
  return found == attributes_.end() ? nullptr : &found->second.view;
}

std::vector<ir::Type> Custom::infer(const std::vector<ir::Type>& inputs, size_t output_count,
                                    const std::function<void(const Dim&)>& require) const {
  ShapeCall call{{sizeof(tempra_shape_call), functions_.user}, this};
  call.outputs.resize(output_count);
  std::vector<std::vector<tempra_size>> shapes(inputs.size());
  std::vector<tempra_type> types;
  for (size_t i = 0; i < inputs.size(); ++i) {
    for (const Dim& size : inputs[i].shape) shapes[i].push_back(call.keep(size));
    types.push_back({sizeof(tempra_type), static_cast<int32_t>(inputs[i].dtype), shapes[i].size(),
                     shapes[i].data()});
  }
  std::vector<const tempra_type*> listed = addresses(types);
  call.inputs = listed.data();
  call.input_count = listed.size();
  call.output_count = output_count;
  add_functions(call);
  invoke(name_, ErrorCode::invalid_model, [&] { return functions_.shape(&call); });
  std::vector<ir::Type> results;
  for (const auto& type : call.outputs) {
    if (type) results.push_back(*type);
  }
  if (!call.fault.empty() || results.size() < output_count) {
    fail(ErrorCode::invalid_model, "the shape function of the custom operator {} is at fault: {}",
         quote(name_), call.fault.empty() ? "it did not set every output" : call.fault);
  }
  for (const Dim& zero : call.zeros) require(zero);
  return results;
}

void Custom::run(std::span<const Tensor> inputs, std::span<const Tensor> outputs, void* stream,
                 const std::function<void*(const char*)>& find_handle) const {
  if (std::ranges::all_of(outputs, [](const Tensor& output) { return output.size() == 0; })) return;
  std::vector<tempra_operand> operands;
  for (auto tensors : {inputs, outputs}) {
    for (const Tensor& tensor : tensors) {
      operands.push_back({sizeof(tempra_operand), static_cast<int32_t>(tensor.dtype()),
                          tensor.shape().size(), tensor.shape().data(), tensor.data()});
    }
  }
  std::vector<const tempra_operand*> listed = addresses(operands);
  auto attribute = [](const tempra_run_call* call, const char* name) {
    return static_cast<const RunCall*>(call)->custom->attribute(name);
  };
  auto handle = [](const tempra_run_call* call, const char* name) {
    const auto& find = static_cast<const RunCall*>(call)->find_handle;
    return find ? find(name != nullptr ? name : "") : nullptr;
  };
  RunCall call{{sizeof(tempra_run_call), functions_.user, listed.data(), inputs.size(),
                listed.data() + inputs.size(), outputs.size(), attribute, stream, handle},
               this,
               find_handle};
  invoke(name_, ErrorCode::invalid_argument, [&] { return functions_.run(&call); });
}

void check_customs(const ir::Graph& graph) {
  for (const ir::Node& node : graph.nodes) {
    for (const auto& [name, value] : node.attributes) {
      if (const auto* body = std::get_if<ir::GraphPtr>(&value)) check_customs(**body);
    }
    if (node.op != ir::Op::call || is_built_in(node.text("callee"))) continue;
    auto types_of = [&](const std::vector<ir::ValueId>& values) {
      std::vector<ir::Type> types;
      for (ir::ValueId value : values) types.push_back(graph.type(value));
      return types;
    };
    Custom custom(node.text("callee"), node.integer("version"), "", decode(node.text("settings")));
    std::vector<ir::Type> then = types_of(node.outputs);
    std::vector<ir::Type> now = custom.infer(types_of(node.inputs), then.size(), [](const Dim&) {});
    if (now == then) continue;
    auto text = [&](const ir::Type& type) {
      auto name = [&](int id) { return graph.symbols->name(id); };
      return std::string(dtype_name(type.dtype)) + shape_text(type.shape, name);
    };
    throw Error(ErrorCode::unsupported,
                fmt::format("version {} of the custom operator {} has changed: it gave {} when the "
                            "engine was built, and now gives {}. Build the engine anew",
                            node.integer("version"), quote(node.text("callee")),
                            join(then, ", ", text), join(now, ", ", text)),
                node.origins.empty() ? "" : node.origins[0]);
  }
}

}  // namespace tempra::calls

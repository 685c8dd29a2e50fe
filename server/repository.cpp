#include "repository.h"

#include <utility>

#include "protocol.h"
#include "refusal.h"
#include "tempra/error.hpp"

namespace tempra::server {
namespace {

namespace fs = std::filesystem;

void require_protocol_types(const Engine& engine) {
  for (const auto* side : {&engine.inputs(), &engine.outputs()}) {
    for (const TensorInfo& tensor : *side) {
      if (!tensor.sequence && !datatype_of(tensor.dtype).empty()) continue;
      throw Refusal(400, "'{}' is {}, which the protocol cannot carry", tensor.name,
                    tensor.sequence ? "a sequence" : dtype_name(tensor.dtype));
    }
  }
}

/// Of an engine and an ONNX model with one name, the engine.
std::map<std::string, fs::path> files_in(const fs::path& folder) {
  std::map<std::string, fs::path> files;
  for (const fs::path& file : fs::directory_iterator(folder)) {
    if (file.extension() == ".tempra") files.insert_or_assign(file.stem(), file);
    if (file.extension() == ".onnx") files.emplace(file.stem(), file);
  }
  return files;
}

}  // namespace

std::multimap<std::string, fs::path> Repository::files() const {
  std::multimap<std::string, fs::path> all;
  for (const fs::path& path : options_.models) {
    if (fs::is_directory(path)) {
      all.merge(files_in(path));
    } else {
      all.emplace(path.stem(), path);
    }
  }
  return all;
}

fs::path Repository::file_of(const std::string& name) const {
  const auto all = files();
  if (!all.contains(name)) throw Refusal(404, "there is no model '{}'", name);
  const auto first = all.lower_bound(name);
  if (all.count(name) == 1) return first->second;
  throw Refusal(400, "'{}' and '{}' would both be named '{}'", first->second.string(),
                std::next(first)->second.string(), name);
}

Repository::Models Repository::loaded() const {
  std::lock_guard lock(mutex_);
  return loaded_;
}

std::shared_ptr<Model> Repository::find(const std::string& name) const {
  if (std::lock_guard lock(mutex_); loaded_.contains(name)) return loaded_.at(name);
  file_of(name);
  if (!started_) throw Refusal(503, "'{}' is not loaded yet", name);
  throw Refusal(404, "'{}' is not loaded", name);
}

std::string Repository::problem() const {
  if (!started_) return "the models are being loaded";
  for (const auto& [name, model] : loaded()) {
    if (std::string problem = model->problem(); !problem.empty()) return problem;
  }
  return {};
}

void Repository::load_all() {
  for (const auto& [name, file] : files()) load(name);
  started_ = true;
}

void Repository::load(const std::string& name) {
  std::lock_guard one_at_a_time(changing_);
  const fs::path file = file_of(name);
  std::shared_ptr<Model> model;
  try {
    std::vector<Engine> engines = options_.open(file);
    require_protocol_types(engines.at(0));
    model = std::make_shared<Model>(name, std::move(engines), options_, metrics_);
  } catch (const std::runtime_error& error) {
    const auto* own = dynamic_cast<const Error*>(&error);
    const bool may_pass = own != nullptr && (own->code() == ErrorCode::out_of_memory ||
                                             own->code() == ErrorCode::device);
    throw Refusal(may_pass ? 503 : 400, "cannot serve '{}': {}", name, error.what());
  }
  std::lock_guard lock(mutex_);
  std::swap(loaded_[name], model);  // The old one ends once the lock is free.
}

void Repository::unload(const std::string& name) {
  std::lock_guard one_at_a_time(changing_);
  Models::node_type model;
  {
    std::lock_guard lock(mutex_);
    model = loaded_.extract(name);
  }
  if (!model) file_of(name);
  options_.log(fmt::format("'{}' is unloaded", name));
}

}  // namespace tempra::server

#include "c_api.h"

using namespace tempra;

namespace {

template <typename Model>
tempra_engine* build_with(const Model& model, const tempra_options* options) {
  return new tempra_engine(options != nullptr ? build(model, options->options) : build(model));
}

}  // namespace

int tempra_build(const char* path, const tempra_options* options, tempra_engine** engine) {
  return api::create(engine, [&] {
    return build_with(std::filesystem::path(api::required(path, "path")), options);
  });
}

int tempra_build_bytes(const void* model, size_t size, const tempra_options* options,
                       tempra_engine** engine) {
  return api::create(engine, [&] {
    return build_with(std::span(static_cast<const std::byte*>(api::required(model, "model")), size),
                      options);
  });
}

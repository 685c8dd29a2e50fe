// The first steps of a load, which a build shares.
#pragma once

#include "engine.h"

namespace tempra::api {

/// The options with the settings in their empty fields.
LoadOptions resolve(LoadOptions options);
device::Device& named_device(const LoadOptions& options);
std::string name_of(const std::filesystem::path& path);
/// For an engine file that is to run.
plan::EngineFile open_file(const std::filesystem::path& path, const LoadOptions& options);
/// An engine file has fixed its precision, inputs and shapes.
void refuse_fixed_options(const std::filesystem::path& path, const BuildOptions& given);

}  // namespace tempra::api

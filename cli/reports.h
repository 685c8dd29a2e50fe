// What the commands print on stdout, as text or as JSON.
#pragma once

#include <string>

#include "arguments.h"
#include "bench.h"

namespace tempra::cli {

/// `inspection` is the JSON of `Engine::inspect`.
void print_inspection(const std::string& inspection, const Arguments& arguments);
void print_profile(const std::vector<LayerTime>& layers);
void print_build(const Engine& engine, const std::string& path, double seconds);
void print_benchmark(const Engine& engine, const Benchmark& benchmark, const Arguments& arguments);

}  // namespace tempra::cli

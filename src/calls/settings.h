// What a call node tells its function: the attributes of the ONNX node, or the importer's own.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace tempra::calls {

struct Setting {
  std::vector<int64_t> ints;
  std::vector<double> reals;
  std::vector<std::string> texts;
};

using Settings = std::map<std::string, Setting, std::less<>>;

/// As the node's attribute holds them.
std::string encode(const Settings& settings);
Settings decode(std::string_view bytes);

}  // namespace tempra::calls

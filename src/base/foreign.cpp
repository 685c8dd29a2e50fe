#include "base/foreign.h"

#include <algorithm>
#include <cctype>
#include <string>

namespace tempra {

std::string_view describe_foreign(std::string_view bytes) {
  if (bytes.empty()) return "it is empty";
  if (bytes.starts_with("version https://git-lfs"))
    return "it is a Git LFS pointer; fetch the file";
  if (bytes.starts_with("ftrt") || bytes.starts_with("ptrt"))
    return "it is a TensorRT plan, which only TensorRT can read; build from the ONNX model";
  if (bytes.starts_with("PK\3\4"))
    return "it is a zip archive, such as a PyTorch checkpoint; export the model to ONNX first";
  if (bytes.starts_with("\x80\x02\x8a\x0a"))
    return "it is a PyTorch checkpoint; export the model to ONNX first";
  std::string start(bytes.substr(std::min(bytes.find_first_not_of(" \t\r\n"), bytes.size()), 14));
  for (char& c : start) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  if (start.starts_with("<!doctype html") || start.starts_with("<html"))
    return "it is a web page; download the file itself";
  return {};
}

}  // namespace tempra

// Lowers a fused or quantized operator by way of the ONNX operators that it is made of.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "onnx/call.h"

namespace tempra::onnx {

/// The results of ONNX's operator `type` on these inputs. It gets the attributes of `c` that are
/// named in `shared`, and those in `own`. Of its optional outputs, it is asked for those before
/// `outputs`.
Results delegate(Call& c, std::string_view type, const std::vector<std::optional<Value>>& inputs,
                 const std::vector<std::string_view>& shared = {},
                 std::vector<AttributeProto> own = {}, size_t outputs = 1);

AttributeProto integer_attribute(std::string_view name, int64_t value);
AttributeProto real_attribute(std::string_view name, double value);

/// The attributes of Conv, for `shared`.
const std::vector<std::string_view>& convolution_attributes();

}  // namespace tempra::onnx

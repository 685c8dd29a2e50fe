// NumPy's strings, which are rows of one width that end in zeros: bytes, or code points.
#pragma once

#include "tempra/tensor.hpp"

namespace tempra::cli {

/// Strings from uint8 or uint32 letters along the last axis. Code points become UTF-8.
Tensor from_letters(const Tensor& letters);
/// The strings' uint32 code points along a further axis. Bytes that are not UTF-8 are an error.
Tensor to_letters(const Tensor& strings);

}  // namespace tempra::cli

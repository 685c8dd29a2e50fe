// NumPy's file formats.
#pragma once

#include <string>
#include <vector>

#include "tempra/engine.hpp"

namespace tempra::cli {

/// Reads a .npy file of any byte order and layout. Two-byte void, which is how NumPy saves
/// ml_dtypes' bfloat16, is read as bfloat16, and one-byte void as uint8.
Tensor read_npy(const std::string& path);

/// A .npy file cannot name the 8-bit floats or narrower types. Where one of these is expected, this
/// takes uint8 as its bytes. They are written as one-byte void.
void adopt_types(const std::vector<TensorInfo>& expected, TensorMap& tensors);

using Arrays = std::vector<std::pair<std::string, Tensor>>;

/// Writes host tensors as a .npz file, with strings as Unicode. A failure leaves any file already
/// at `path` whole.
void write_npz(const std::string& path, const Arrays& arrays);

}  // namespace tempra::cli

// NumPy's file formats.
#pragma once

#include <string>
#include <vector>

#include "tempra/engine.hpp"

namespace tempra::cli {

/// Reads a .npy file of any byte order and layout. Two-byte void, which is how NumPy saves
/// ml_dtypes' bfloat16, is read as bfloat16, and one-byte void as float8_e4m3fn.
Tensor read_npy(const std::string& path);
/// Reads all the arrays of a .npz file, compressed or not.
TensorMap read_npz(const std::string& path);

/// A .npy file has most 8-bit floats and all narrower types as one-byte void. Whether one was read.
bool lacks_types(const TensorMap& tensors);
/// Gives each such tensor the type of that kind that is expected.
void adopt_types(const std::vector<TensorInfo>& expected, TensorMap& tensors);

using Arrays = std::vector<std::pair<std::string, Tensor>>;

/// Writes host tensors as a .npz file, with strings as Unicode. A failure leaves any file already
/// at `path` whole.
void write_npz(const std::string& path, const Arrays& arrays);

}  // namespace tempra::cli

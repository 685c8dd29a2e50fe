// Decodes TensorProtos, whose data is raw, in typed lists, or in another file, and sparse ones.
#include <algorithm>
#include <charconv>
#include <cstring>

#include "base/dtype.h"
#include "base/error.h"
#include "onnx/model.h"
#include "onnx/wire.h"
#include "reference/elements.h"

namespace tempra::onnx {
namespace {

namespace fs = std::filesystem;

struct TensorProto {
  std::string_view name;
  int64_t dtype = 0;
  std::vector<int64_t> shape;
  std::optional<std::string_view> raw;
  std::vector<int64_t> ints;
  std::vector<double> reals;
  bool is_external = false;
  std::map<std::string_view, std::string_view> external;
};

TensorProto parse_tensor(std::string_view bytes) try {
  TensorProto tensor;
  for (Fields field(bytes); field.next();) {
    switch (field.number()) {
      case 1: field.append(tensor.shape); break;
      case 2: tensor.dtype = field.integer(); break;
      case 4: field.append_floats(tensor.reals); break;
      case 5:
      case 7:
      case 11: field.append(tensor.ints); break;
      case 8: tensor.name = field.bytes(); break;
      case 9: tensor.raw = field.bytes(); break;
      case 10: field.append_doubles(tensor.reals); break;
      case 13: {
        std::string_view entry[2];
        for (Fields part(field.bytes()); part.next();) {
          if (uint32_t number = part.number(); number <= 2) entry[number - 1] = part.bytes();
        }
        tensor.external[entry[0]] = entry[1];
        break;
      }
      case 14: tensor.is_external = field.integer() == 1; break;
      default: break;
    }
  }
  return tensor;
} catch (const protozero::exception&) {
  fail(ErrorCode::invalid_model, "a tensor is damaged");
}

void expect_count(const TensorProto& proto, size_t found, size_t expected, std::string_view unit) {
  if (found == expected) return;
  fail(ErrorCode::invalid_model, "tensor {} of shape {} should have {} {}, but has {}",
       quote(proto.name), shape_text(proto.shape), expected, unit, found);
}

/// The bytes of data in the file, where elements of 4 and 2 bits share bytes.
size_t packed_size(const TensorProto& proto, DType dtype) {
  int64_t count = element_count(proto.shape);
  int64_t per_byte = 8 / dtype_bits(dtype);
  return per_byte > 1 ? (count + per_byte - 1) / per_byte : count * dtype_size(dtype);
}

/// Gives each element a byte of its own. The first lies in the lowest bits.
template <typename Bytes>
Tensor unpack(const TensorProto& proto, DType dtype, const Bytes& bytes) {
  expect_count(proto, bytes.size(), packed_size(proto, dtype), "bytes");
  Tensor tensor(dtype, proto.shape);
  int bits = dtype_bits(dtype);
  for (int64_t i = 0; i < tensor.size(); ++i) {
    tensor.data<uint8_t>()[i] = (bytes[i * bits / 8] >> (i * bits % 8)) & ((1 << bits) - 1);
  }
  return tensor;
}

Tensor from_lists(const TensorProto& proto, DType dtype) {
  if (dtype_bits(dtype) < 8) return unpack(proto, dtype, proto.ints);
  bool real = is_float(dtype) && !is_half(dtype);
  expect_count(proto, real ? proto.reals.size() : proto.ints.size(), element_count(proto.shape),
               "elements");
  Tensor tensor(dtype, proto.shape);
  if (real) {
    reference::store(proto.reals.data(), tensor.size(), tensor, 0);
  } else if (is_half(dtype)) {
    std::copy(proto.ints.begin(), proto.ints.end(), tensor.data<uint16_t>());
  } else {
    reference::store(proto.ints.data(), tensor.size(), tensor, 0);
  }
  return tensor;
}

/// `file` holds the bytes, or is null if they will not last.
Tensor from_raw(const TensorProto& proto, DType dtype, std::string_view raw,
                const std::shared_ptr<MappedFile>& file) {
  if (dtype_bits(dtype) < 8) return unpack(proto, dtype, raw);
  expect_count(proto, raw.size(), packed_size(proto, dtype), "bytes");
  bool aligned = reinterpret_cast<uintptr_t>(raw.data()) % dtype_size(dtype) == 0;
  if (file && aligned && dtype != DType::boolean) {
    return Tensor::view(const_cast<char*>(raw.data()), dtype, proto.shape, {}, file);
  }
  Tensor tensor(dtype, proto.shape);
  if (dtype == DType::boolean) {
    std::transform(raw.begin(), raw.end(), tensor.data<uint8_t>(), [](char c) { return c != 0; });
  } else {
    std::copy(raw.begin(), raw.end(), tensor.data<char>());
  }
  if (file) file->release(raw);
  return tensor;
}

struct SparseProto {
  std::string_view values;
  std::optional<std::string_view> indices;
  std::vector<int64_t> shape;
};

std::optional<SparseProto> parse_sparse(std::string_view bytes) try {
  if (!is_sparse_tensor(bytes)) return std::nullopt;
  SparseProto sparse;
  for (Fields field(bytes); field.next();) {
    if (field.number() == 1) sparse.values = field.bytes();
    if (field.number() == 2) sparse.indices = field.bytes();
    if (field.number() == 3) field.append(sparse.shape);
  }
  return sparse;
} catch (const protozero::exception&) {
  fail(ErrorCode::invalid_model, "a tensor is damaged");
}

/// `indices` holds a row-major position for each value, or a row of coordinates.
Tensor densify(std::string_view name, const Tensor& values, const Tensor& indices,
               const std::vector<int64_t>& shape) {
  Tensor dense(values.dtype(), shape);
  bool flat = indices.shape().size() == 1;
  std::vector<int64_t> limits = flat ? std::vector{dense.size()} : shape;
  std::vector<int64_t> expected = {values.size()};
  if (!flat) expected.push_back(std::ssize(shape));
  if (indices.dtype() != DType::int64 || indices.shape() != expected) {
    fail(ErrorCode::invalid_model, "sparse tensor {} needs int64 indices of shape {}, but has {}{}",
         quote(name), shape_text(expected), dtype_name(indices.dtype()),
         shape_text(indices.shape()));
  }
  std::fill_n(dense.data<char>(), dense.byte_size(), 0);
  size_t width = dtype_size(values.dtype());
  const int64_t* index = indices.data<int64_t>();
  for (int64_t i = 0; i < values.size(); ++i) {
    int64_t place = 0;
    for (int64_t limit : limits) {
      if (*index < 0 || *index >= limit) {
        fail(ErrorCode::invalid_model, "sparse tensor {} of shape {} has the index {}", quote(name),
             shape_text(shape), *index);
      }
      place = place * limit + *index++;
    }
    std::memcpy(dense.data<char>() + place * width, values.data<char>() + i * width, width);
  }
  return dense;
}

size_t external_number(const TensorProto& proto, std::string_view key, size_t otherwise) {
  auto found = proto.external.find(key);
  if (found == proto.external.end()) return otherwise;
  std::string_view text = found->second;
  size_t number = 0;
  auto parsed = std::from_chars(text.data(), text.data() + text.size(), number);
  if (parsed.ec != std::errc() || parsed.ptr != text.data() + text.size()) {
    fail(ErrorCode::invalid_model, "tensor {}: expected a number as its {}, found {}",
         quote(proto.name), key, quote(text));
  }
  return number;
}

fs::path resolve(const fs::path& path) {
  std::error_code problem;
  fs::path resolved = fs::canonical(path, problem);
  if (problem) {
    fail(ErrorCode::io, "cannot read {}, which holds the model's weights: {}", quote(path.string()),
         problem.message());
  }
  return resolved;
}

fs::path blobs_of(fs::path folder) {
  for (; folder.has_relative_path(); folder = folder.parent_path()) {
    if (folder.filename() == "snapshots") return folder.parent_path() / "blobs";
  }
  return {};
}

bool is_within(const fs::path& path, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first ==
         folder.end();
}

}  // namespace

DType to_dtype(int64_t number) {
  if (auto dtype = dtype_from_number(number)) return *dtype;
  if (number <= 0) fail(ErrorCode::invalid_model, "{} is not an element type", number);
  std::string_view kind = number == 8    ? "strings"
                          : number <= 15 ? "complex numbers"
                                         : "it is newer than Tempra";
  fail(ErrorCode::unsupported, "element type {} is not supported: {}", number, kind);
}

Tensor TensorReader::read(std::string_view encoded) {
  if (auto sparse = parse_sparse(encoded)) {
    std::string_view name = parse_tensor(sparse->values).name;
    if (parse_sparse(sparse->values) || parse_sparse(sparse->indices.value_or(""))) {
      fail(ErrorCode::invalid_model, "sparse tensor {} is damaged", quote(name));
    }
    Tensor indices = sparse->indices ? read(*sparse->indices) : Tensor(DType::int64, {0});
    return densify(name, read(sparse->values), indices, sparse->shape);
  }
  TensorProto proto = parse_tensor(encoded);
  DType dtype = to_dtype(proto.dtype);
  if (!proto.is_external) {
    return proto.raw ? from_raw(proto, dtype, *proto.raw, file_) : from_lists(proto, dtype);
  }
  std::string_view location = proto.external["location"];
  std::shared_ptr<MappedFile>& file = external_[location];
  if (!file) file = open_external(location);
  size_t offset = external_number(proto, "offset", 0);
  size_t length = external_number(proto, "length", packed_size(proto, dtype));
  std::string_view bytes = file->bytes();
  if (offset > bytes.size() || length > bytes.size() - offset) {
    fail(ErrorCode::invalid_model, "tensor {} needs {} bytes at offset {} of {}, which has only {}",
         quote(proto.name), length, offset, quote(location), bytes.size());
  }
  return from_raw(proto, dtype, bytes.substr(offset, length), file);
}

std::shared_ptr<MappedFile> TensorReader::open_external(std::string_view location) {
  if (!file_ && folder_.empty()) {
    fail(
        ErrorCode::io,
        "the model keeps external data in {}, so it must be given as a path, or with a data folder",
        quote(location));
  }
  auto refuse = [&] {
    fail(ErrorCode::invalid_model, "external data must lie in the model's folder, but is at {}",
         quote(location));
  };
  fs::path relative = fs::path(location).lexically_normal();
  if (relative.empty() || relative.is_absolute() || *relative.begin() == "..") refuse();
  fs::path folder = resolve(file_ ? fs::absolute(path_).parent_path() : folder_);
  fs::path data = resolve(folder / relative);
  // A download cache links both the model and its data into one folder of blobs.
  // With no file for the model, the blobs are known by their place beside the cache's snapshots.
  fs::path blobs = file_ ? resolve(path_).parent_path() : blobs_of(folder);
  if (!is_within(data, folder) && data.parent_path() != blobs) refuse();
  return MappedFile::open(data);
}

}  // namespace tempra::onnx

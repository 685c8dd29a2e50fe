// Protocol-buffer fields, read with their wire types checked: protozero only asserts them.
#pragma once

#include <bit>
#include <cstdint>
#include <string_view>
#include <vector>

#include <protozero/pbf_reader.hpp>

namespace tempra::onnx {

/// The fields of one message in turn. Malformed bytes throw a protozero::exception.
class Fields {
 public:
  explicit Fields(std::string_view bytes) : reader_(bytes.data(), bytes.size()) {}

  /// Moves to the next field, whether or not this one was read.
  bool next() {
    if (unread_) reader_.skip();
    return unread_ = reader_.next();
  }
  uint32_t number() const { return reader_.tag(); }

  int64_t integer() { return take(Wire::varint).get_int64(); }
  std::string_view bytes() {
    protozero::data_view view = take(Wire::length_delimited).get_view();
    return {view.data(), view.size()};
  }

  // Repeated numbers, packed or not.
  void append(std::vector<int64_t>& to) {
    if (!packed()) return to.push_back(integer());
    for (int64_t value : take(Wire::length_delimited).get_packed_int64()) to.push_back(value);
  }
  void append_floats(std::vector<double>& to) {
    if (!packed()) return to.push_back(take(Wire::fixed32).get_float());
    for (float value : take(Wire::length_delimited).get_packed_float()) to.push_back(value);
  }
  void append_doubles(std::vector<double>& to) {
    if (!packed()) return to.push_back(take(Wire::fixed64).get_double());
    for (double value : take(Wire::length_delimited).get_packed_double()) to.push_back(value);
  }

 private:
  using Wire = protozero::pbf_wire_type;
  static_assert(std::endian::native == std::endian::little, "ONNX's raw data is little-endian");

  bool packed() const { return reader_.wire_type() == Wire::length_delimited; }

  protozero::pbf_reader& take(Wire expected) {
    if (reader_.wire_type() != expected) throw protozero::unknown_pbf_wire_type_exception();
    unread_ = false;
    return reader_;
  }

  protozero::pbf_reader reader_;
  bool unread_ = false;
};

/// Tells a SparseTensorProto, whose fields 1 and 2 are messages, from a TensorProto, whose field 2
/// is a number.
inline bool is_sparse_tensor(std::string_view bytes) {
  bool has_values = false;
  for (protozero::pbf_reader field(bytes.data(), bytes.size()); field.next(); field.skip()) {
    bool is_message = field.wire_type() == protozero::pbf_wire_type::length_delimited;
    if (field.tag() == 2 && !is_message) return false;
    has_values = has_values || (field.tag() == 1 && is_message);
  }
  return has_values;
}

}  // namespace tempra::onnx

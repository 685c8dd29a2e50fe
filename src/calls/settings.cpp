#include "calls/settings.h"

#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>

#include "base/error.h"

namespace tempra::calls {
namespace {

/// A name starts a setting, and the values after it are that setting's.
enum Field : protozero::pbf_tag_type { kName = 1, kInt, kReal, kText };

}  // namespace

std::string encode(const Settings& settings) {
  std::string bytes;
  protozero::pbf_writer out(bytes);
  for (const auto& [name, setting] : settings) {
    out.add_string(kName, name);
    for (int64_t value : setting.ints) out.add_sint64(kInt, value);
    for (double value : setting.reals) out.add_double(kReal, value);
    for (const std::string& value : setting.texts) out.add_string(kText, value);
  }
  return bytes;
}

Settings decode(std::string_view bytes) try {
  using protozero::tag_and_type;
  using Wire = protozero::pbf_wire_type;
  Settings settings;
  Setting nameless;
  Setting* setting = &nameless;
  for (protozero::pbf_reader in(bytes.data(), bytes.size()); in.next();) {
    switch (in.tag_and_type()) {
      case tag_and_type(kName, Wire::length_delimited): setting = &settings[in.get_string()]; break;
      case tag_and_type(kInt, Wire::varint): setting->ints.push_back(in.get_sint64()); break;
      case tag_and_type(kReal, Wire::fixed64): setting->reals.push_back(in.get_double()); break;
      case tag_and_type(kText, Wire::length_delimited):
        setting->texts.push_back(in.get_string());
        break;
      default: in.skip();
    }
  }
  return settings;
} catch (const protozero::exception&) {
  fail(ErrorCode::invalid_engine, "a call's settings are damaged");
}

}  // namespace tempra::calls

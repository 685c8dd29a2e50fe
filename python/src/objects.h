// Python objects and text at the library's edge.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <string_view>

namespace tempra::python {

namespace nb = nanobind;

using Unlocked = nb::call_guard<nb::gil_scoped_release>;

/// Calls the library without the GIL, which its log may need on another thread.
template <typename Call>
auto unlocked(Call call) {
  const nb::gil_scoped_release released;
  return call();
}

/// Messages quote names from models, which need not be UTF-8.
inline nb::object lenient_text(std::string_view text) {
  const auto size = static_cast<Py_ssize_t>(text.size());
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), size, "backslashreplace"));
}

/// Any thread may let go of the result.
inline std::shared_ptr<nb::object> share(nb::object object) {
  return {new nb::object(std::move(object)), [](nb::object* held) {
            if (!Py_IsInitialized()) return;
            const nb::gil_scoped_acquire locked;
            delete held;
          }};
}

}  // namespace tempra::python

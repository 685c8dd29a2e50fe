// NVIDIA's libraries, loaded on first use so that Tempra starts without them.
#pragma once

#include <string>

// A member that points to `function`. The headers rename some functions by macro, to a versioned
// name, which is the one looked up.
#define TEMPRA_QUOTE(text) #text
#define TEMPRA_IMPORT(function)    \
  decltype(&::function) function = \
      reinterpret_cast<decltype(&::function)>(find(TEMPRA_QUOTE(function)));

namespace tempra::cuda {

/// A shared library from the system, the toolkit's folder or NVIDIA's wheels. It is never closed.
class Library {
 public:
  /// Throws where the file cannot be loaded; `mend` says what to do about it.
  /// With `apart`, it is a copy that shares no state with the library's other users in the process.
  Library(const std::string& file, const std::string& mend, bool apart = false);
  const std::string& path() const { return path_; }

 protected:
  void* find(const char* function) const;

 private:
  void* handle_ = nullptr;
  std::string path_;
};

/// Logs that a library's tactics are withdrawn, and why.
void warn_withdrawn(const char* library, const std::exception& cause);

/// The library, or null (with one warning) where it is missing or too old.
template <typename Api>
const Api* optional_library(const char* name) {
  static const Api* const api = [&]() -> const Api* {
    try {
      return new Api();
    } catch (const std::exception& error) {
      warn_withdrawn(name, error);
      return nullptr;
    }
  }();
  return api;
}

}  // namespace tempra::cuda

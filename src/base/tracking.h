// Records the lives of objects, as the `track` settings ask. While those are off, each function
// here costs one load.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tempra::tracking {

enum class Kind { tensors, buffers, contexts, shape_cache, plan_cache, views, operations };
std::string_view name(Kind kind);

/// A bit for each kind.
inline std::atomic<uint32_t> active = 0;
inline bool is_on() { return active.load(std::memory_order_relaxed) != 0; }
inline bool is_on(Kind kind) {
  return (active.load(std::memory_order_relaxed) >> static_cast<int>(kind) & 1) != 0;
}

/// Reads the settings again.
void refresh();

/// A member of what is tracked.
class Life {
 public:
  Life() = default;
  /// `what` gives a few words on the object, and is called only if its kind is tracked.
  template <typename What>
  Life(Kind kind, uint64_t bytes, const What& what)
      : id_(is_on(kind) ? begin(kind, bytes, what()) : 0) {}
  Life(Life&& other) noexcept : id_(std::exchange(other.id_, 0)) {}
  Life& operator=(Life other) noexcept {
    std::swap(id_, other.id_);
    return *this;
  }
  ~Life() {
    if (id_ != 0) end(id_);
  }

 private:
  static uint64_t begin(Kind kind, uint64_t bytes, std::string what);
  static void end(uint64_t id);

  uint64_t id_ = 0;
};

/// While it lives, what this thread makes belongs to that layer. The name must outlive it.
class InLayer {
 public:
  explicit InLayer(const std::string& layer)
      : on_(is_on()), outer_(on_ ? enter(&layer) : nullptr) {}
  InLayer(const InLayer&) = delete;
  InLayer& operator=(const InLayer&) = delete;
  ~InLayer() {
    if (on_) enter(outer_);
  }

 private:
  static const std::string* enter(const std::string* layer);

  bool on_;
  const std::string* outer_;
};

void count_operation(const std::string& layer);

using Stack = std::vector<void*>;
/// A line for each frame: its function where that is exported, and its file and offset.
std::vector<std::string> describe(const Stack& stack);

struct Object {
  uint64_t id = 0;
  Kind kind = Kind::tensors;
  uint64_t bytes = 0;
  std::string what;
  std::string layer;
  Stack made;
  Stack deleted;
};

struct Tally {
  uint64_t live = 0;
  uint64_t peak = 0;
  uint64_t live_bytes = 0;
  uint64_t peak_bytes = 0;
  uint64_t made = 0;
};

struct Snapshot {
  std::map<Kind, Tally> kinds;
  std::map<std::string, Tally> layers;
  std::vector<Object> live;     ///< The oldest first.
  std::vector<Object> deleted;  ///< The same.
  std::map<std::string, uint64_t> operations;
};

Snapshot snapshot();

}  // namespace tempra::tracking

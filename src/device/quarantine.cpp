#include "device/quarantine.h"

#include "base/log.h"
#include "device/stream.h"

namespace tempra::device {
namespace {

constexpr char kPoison = '\xff';

/// Destructors come here, and a device that has failed says so to its next user.
template <typename Body>
void quietly(Body body) {
  try {
    body();
  } catch (const std::exception& error) {
    log_line(Severity::debug, "freed memory is out of reach: {}", error.what());
  }
}

}  // namespace

void Quarantine::add(const Span& span, std::string what) {
  quietly([&] { Stream(device_, 1).fill(span.buffer, span.size, kPoison); });
  std::lock_guard lock(mutex_);
  held_.emplace_back(span, std::move(what));
  bytes_ += span.size;
}

std::vector<Span> Quarantine::let_go(uint64_t most_kept) {
  std::vector<std::pair<Span, std::string>> oldest;
  for (std::lock_guard lock(mutex_); bytes_ > most_kept; held_.pop_front()) {
    bytes_ -= oldest.emplace_back(std::move(held_.front())).first.size;
  }
  std::vector<Span> spans;
  for (const auto& entry : oldest) {
    const Span& span = spans.emplace_back(entry.first);
    quietly([&] {
      size_t at = Stream(device_, 1).read(span.buffer, span.size).find_first_not_of(kPoison);
      if (at == std::string::npos) return;
      log_line(Severity::error, "byte {} of {} was written after it was freed", at, entry.second);
    });
  }
  return spans;
}

}  // namespace tempra::device

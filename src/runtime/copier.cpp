#include "runtime/copier.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/log.h"

namespace tempra::runtime {
namespace {

constexpr uint64_t kChunk = uint64_t{1} << 20;
// One core moves about a fifth of what PCIe 5 does.
constexpr int kMostThreads = 6;

}  // namespace

Copier::Stage::Stage(device::Device& device, const std::shared_ptr<device::Account>& account)
    : memory(device, 2 * kChunk, account), copied{device::Event(device), device::Event(device)} {}

Copier::Copier(const Engine& engine, bool pins)
    : pins_(pins && engine.device().pins()),
      most_threads_(std::clamp(engine.threads(), 1, kMostThreads)),
      account_(std::make_shared<device::Account>(device::Account{engine.account()->name})),
      stream_(engine.device(), 1) {}

void Copier::upload(const std::vector<Transfer>& transfers, device::Event& done) {
  try {
    transfer(transfers, true);
    stream_.record(done);
  } catch (...) {
    stream_.drain();
    throw;
  }
}

void Copier::download(const std::vector<Transfer>& transfers) {
  try {
    transfer(transfers, false);
    stream_.synchronize();
  } catch (...) {
    stream_.drain();
    throw;
  }
}

void Copier::transfer(const std::vector<Transfer>& transfers, bool up) {
  pieces_.clear();
  uint64_t staged = 0;
  for (auto [host, place, size] : transfers) {
    if (!pins_ || stream_.device().is_pinned(host, size) || add_stages(1) == 0) {
      up ? stream_.upload(place, host, size) : stream_.download(host, place, size);
      continue;
    }
    staged += size;
    for (uint64_t at = 0; at < size; at += kChunk) {
      pieces_.push_back(
          {host + at, {place.handle, place.offset + at}, std::min(kChunk, size - at)});
    }
  }
  // Waking a thread takes about as long as copying half a chunk.
  if (staged > 0) share_out(add_stages(std::clamp<size_t>(staged / kChunk, 1, most_threads_)), up);
}

/// Gives how many there are, up to `wanted`.
size_t Copier::add_stages(size_t wanted) {
  try {
    while (!refused_ && stages_.size() < wanted) stages_.emplace_back(stream_.device(), account_);
  } catch (const Error& error) {
    refused_ = true;
    log_line(Severity::warning, "host arrays are copied more slowly, for want of pinned memory: {}",
             error.what());
  }
  return std::min(wanted, stages_.size());
}

void Copier::share_out(size_t threads, bool up) {
  auto work = [this, up](Stage& stage) { up ? fill(stage) : empty(stage); };
  next_piece_ = 0;
  std::vector<std::future<void>> helpers;
  helpers.reserve(threads);
  try {
    for (size_t i = 1; i < threads; ++i) {
      std::packaged_task<void()> job([work, &stage = stages_[i]] { work(stage); });
      helpers.push_back(stages_[i].helper.post(std::move(job)));
    }
    work(stages_[0]);
    for (auto& helper : helpers) helper.get();
  } catch (...) {
    for (auto& helper : helpers) {
      if (helper.valid()) helper.wait();
    }
    throw;
  }
}

const Transfer* Copier::take_piece() {
  size_t index = next_piece_++;
  return index < pieces_.size() ? &pieces_[index] : nullptr;
}

void Copier::fill(Stage& stage) {
  while (const Transfer* piece = take_piece()) {
    size_t side = stage.turn++ % 2;
    char* chunk = stage.memory.data() + side * kChunk;
    stage.copied[side].wait();
    std::memcpy(chunk, piece->host, piece->size);
    std::lock_guard lock(mutex_);
    stream_.upload(piece->device, chunk, piece->size);
    stream_.record(stage.copied[side]);
  }
}

void Copier::empty(Stage& stage) {
  auto fetch = [&](size_t side) {
    const Transfer* piece = take_piece();
    if (piece == nullptr) return piece;
    std::lock_guard lock(mutex_);
    stream_.download(stage.memory.data() + side * kChunk, piece->device, piece->size);
    stream_.record(stage.copied[side]);
    return piece;
  };
  const Transfer* piece = fetch(0);
  for (size_t side = 0; piece != nullptr; side ^= 1) {
    const Transfer* next = fetch(side ^ 1);
    stage.copied[side].wait();
    std::memcpy(piece->host, stage.memory.data() + side * kChunk, piece->size);
    piece = next;
  }
}

}  // namespace tempra::runtime

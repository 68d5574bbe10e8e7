// One device's pool, PyTorch's streams as the pool knows them, and the figures that PyTorch reports.

#pragma once

#include <gpu_headroom.h>

#include <atomic>
#include <map>
#include <mutex>

#include "forwarder.h"

namespace gpu_headroom {

inline void check(headroom_status status) {
  TORCH_CHECK(status == HEADROOM_OK, "gpu_headroom: ", headroom_last_error());
}

struct Settings {
  uint64_t budget, reserve;
  bool segments;

  headroom_pool* open(DeviceIndex device) const {
    headroom_pool* pool;
    check(headroom_open("cuda", device, budget, reserve, segments, &pool));
    return pool;
  }
};

// Whether PyTorch made the stream, and so never destroys it. Its own have odd ids or 0, but it also
// wraps them as external ones, whose id is their handle.
inline bool is_pytorchs(CUDAStream stream) {
  if (stream.id() % 2 == 1 || stream.stream() == nullptr) return true;
  constexpr int kStreamsInARound = 32;
  bool is_found = false;
  // PyTorch deals its streams out in turn, so a whole round leaves it where it was.
  for (int priority = 0; priority > -c10::cuda::max_compile_time_stream_priorities; --priority) {
    auto next = [&] { return c10::cuda::getStreamFromPool(priority, stream.device_index()); };
    for (int turn = 0; turn < kStreamsInARound; ++turn) is_found |= next().stream() == stream.stream();
  }
  return is_found;
}

// PyTorch's Stat, kept with one atomic operation for each change.
class Tally {
 public:
  void add(int64_t amount) {
    int64_t level = added_.fetch_add(amount, kRelaxed) + amount - removed_.load(kRelaxed);
    int64_t peak = peak_.load(kRelaxed);
    while (level > peak && !peak_.compare_exchange_weak(peak, level, kRelaxed)) {
    }
  }
  void remove(int64_t amount) { removed_.fetch_add(amount, kRelaxed); }
  int64_t level() const { return -removed_.load() + added_.load(); }

  void reset_peak() { peak_ = level(); }
  void reset_totals() { added_before_ = added_.load(), removed_before_ = removed_.load(); }

  void add_to(c10::CachingAllocator::Stat& stat) const {
    stat.current += level();
    stat.peak += peak_;
    stat.allocated += added_ - added_before_;
    stat.freed += removed_ - removed_before_;
  }

 private:
  static constexpr auto kRelaxed = std::memory_order_relaxed;
  std::atomic<int64_t> added_ = 0, removed_ = 0, peak_ = 0, added_before_ = 0, removed_before_ = 0;
};

class Device {
 public:
  Device(DeviceIndex index, const Settings& settings) : index(index), pool(settings.open(index)) {}

  // The pool records events on a stream for as long as the process lives.
  headroom_stream* adopt(CUDAStream stream) {
    std::lock_guard lock(mutex_);
    if (auto known = streams_.find(stream.stream()); known != streams_.end()) return known->second;
    if (!is_pytorchs(stream)) {
      refuse("external streams, which may be destroyed while the pool still needs them");
    }
    headroom_stream* adopted;
    check(headroom_adopt_stream(pool, stream.stream(), &adopted));
    return streams_[stream.stream()] = adopted;
  }

  headroom_figures figures() const {
    headroom_figures figures;
    headroom_read_figures(pool, &figures, sizeof figures);
    return figures;
  }

  // Brings `reserved` up to date. A peak between two calls counts if it was the greatest so far.
  void follow(const headroom_figures& figures) {
    std::lock_guard lock(mutex_);
    if (std::exchange(greatest_reserved_, figures.peak_reserved) < figures.peak_reserved) {
      reach(figures.peak_reserved);
    }
    reach(figures.reserved);
  }

  const DeviceIndex index;
  headroom_pool* const pool;
  alignas(64) Tally allocated;
  Tally reserved;
  std::atomic<int64_t> failures = 0;

 private:
  void reach(int64_t level) {
    int64_t rise = level - reserved.level();
    rise >= 0 ? reserved.add(rise) : reserved.remove(-rise);
  }

  std::mutex mutex_;  // guards the two below
  std::map<cudaStream_t, headroom_stream*> streams_;
  uint64_t greatest_reserved_ = 0;
};

}  // namespace gpu_headroom

// The memory of CUDA graphs and of `MemPool`.
//
// torch.compile saves and restores where each block lies in such a private pool, which only
// PyTorch's own allocator can do. So that keeps their books, in segments that it takes from our
// pool, within the budget.

#pragma once

#include <c10/cuda/CUDAGuard.h>

#include <set>
#include <shared_mutex>

#include "device.h"

namespace gpu_headroom {

// Which allocations go to a private pool now.
class Diversions {
 public:
  using Filter = std::function<bool(cudaStream_t)>;

  bool empty() const { return count_.load(std::memory_order_acquire) == 0; }

  bool take(CUDAStream stream) const {
    std::shared_lock lock(mutex_);
    return std::ranges::any_of(all_, [&](const Diversion& it) {
      return it.device == stream.device_index() && it.takes(stream.stream());
    });
  }

  void begin(DeviceIndex device, MempoolId_t id, Filter takes) {
    std::lock_guard lock(mutex_);
    all_.push_back({device, id, std::move(takes)});
    count_ = all_.size();
  }

  void end(DeviceIndex device, MempoolId_t id) {
    std::lock_guard lock(mutex_);
    auto is_meant = [&](const Diversion& it) { return it.device == device && it.id == id; };
    if (auto found = std::ranges::find_if(all_, is_meant); found != all_.end()) all_.erase(found);
    count_ = all_.size();
  }

 private:
  struct Diversion {
    DeviceIndex device;
    MempoolId_t id;
    Filter takes;
  };

  mutable std::shared_mutex mutex_;
  std::vector<Diversion> all_;
  std::atomic<size_t> count_ = 0;
};

// Where one device's private pools get their segments, in the place of cudaMalloc and cudaFree.
//
// A graph may run on any stream, so a segment must be idle both when it is handed out and when it
// goes back.
class Segments final : public Forwarder {
 public:
  Segments(CUDAAllocator& native, const Diversions& diversions, DeviceIndex device,
           const Settings& settings)
      : Forwarder(native), diversions_(diversions), device_(device), pool_(settings.open(device)) {
    check(headroom_create_stream(pool_, &stream_));
  }

  // Null has the caller give up its idle segments and try again.
  void* raw_alloc(size_t bytes) override {
    free_returned();
    void* segment;
    headroom_status status = headroom_alloc(stream_, bytes, &segment);
    if (status == HEADROOM_OUT_OF_MEMORY) return nullptr;
    check(status);
    // The stream has no work of its own, but waits for the memory's last users.
    check(headroom_synchronize(stream_));
    return segment;
  }

  void* raw_alloc_with_stream(size_t bytes, cudaStream_t) override { return raw_alloc(bytes); }

  void raw_delete(void* segment) override {
    std::lock_guard lock(mutex_);
    returned_.push_back(segment);
  }

  // Waits for the device, so it does nothing while a capture may be open.
  void free_returned() {
    std::lock_guard lock(mutex_);
    if (returned_.empty() || !diversions_.empty()) return;
    c10::cuda::CUDAGuard guard(device_);
    C10_CUDA_CHECK(cudaDeviceSynchronize());
    for (void* segment : std::exchange(returned_, {})) headroom_free(pool_, segment);
  }

  // Whether this is the first time of asking about that private pool.
  bool is_new(MempoolId_t id) {
    std::lock_guard lock(mutex_);
    return known_.insert(id).second;
  }

 private:
  const Diversions& diversions_;
  const DeviceIndex device_;
  // A handle of its own, since a segment's first block has the same address as the segment.
  headroom_pool* const pool_;
  headroom_stream* stream_;
  std::mutex mutex_;  // guards the two below
  std::vector<void*> returned_;
  std::set<MempoolId_t> known_;
};

}  // namespace gpu_headroom

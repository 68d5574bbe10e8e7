// An allocator that leaves every call to PyTorch's own. The others override what they do themselves.

#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

namespace gpu_headroom {

using namespace c10::cuda::CUDACachingAllocator;
using c10::DataPtr;
using c10::DeviceIndex;
using c10::cuda::CUDAStream;
using c10::cuda::MempoolId_t;

[[noreturn]] inline void refuse(const char* what) {
  C10_THROW_ERROR(NotImplementedError,
                  c10::str("gpu_headroom.torch.use_pool() does not support ", what));
}

class Forwarder : public CUDAAllocator {
 public:
  explicit Forwarder(CUDAAllocator& native) : native_(native) {}

  std::string name() override { return "gpu_headroom"; }
  void init(int devices) override { native_.init(devices); }
  bool initialized() override { return native_.initialized(); }
  bool isEnabled() const override { return true; }

  DataPtr allocate(size_t bytes) override { return native_.allocate(bytes); }
  void recordStream(const DataPtr& data, CUDAStream stream) override {
    native_.recordStream(data, stream);
  }
  void emptyCache(MempoolId_t id) override { native_.emptyCache(id); }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    native_.copy_data(target, source, bytes);
  }

  DeviceStats getDeviceStats(DeviceIndex device) override { return native_.getDeviceStats(device); }
  void resetPeakStats(DeviceIndex device) override { native_.resetPeakStats(device); }
  void resetAccumulatedStats(DeviceIndex device) override { native_.resetAccumulatedStats(device); }
  double getMemoryFraction(DeviceIndex device) override { return native_.getMemoryFraction(device); }
  void cacheInfo(DeviceIndex device, size_t* largest) override { native_.cacheInfo(device, largest); }
  std::vector<StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex) override { return {}; }

  void enablePeerAccess(DeviceIndex device, DeviceIndex peer) override {
    native_.enablePeerAccess(device, peer);
  }
  // Without peer access, only the call for peers can copy between two devices' pages.
  cudaError_t memcpyAsync(void* target, int target_device, const void* source, int source_device,
                          size_t bytes, cudaStream_t stream, bool has_peer_access) override {
    if (has_peer_access || target_device == source_device) {
      return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, stream);
    }
    return cudaMemcpyPeerAsync(target, target_device, source, source_device, bytes, stream);
  }

  // NCCL asks for these two unbidden, to register segments. It hears of the private pools' alone,
  // as it does under expandable segments.
  SnapshotInfo snapshot(MempoolId_t id, bool with_traces) override {
    return native_.snapshot(id, with_traces);
  }
  void attachAllocatorTraceTracker(AllocatorTraceTracker tracker) override {
    native_.attachAllocatorTraceTracker(std::move(tracker));
  }

  void beginAllocateToPool(DeviceIndex device, MempoolId_t id,
                           std::function<bool(cudaStream_t)> takes) override {
    native_.beginAllocateToPool(device, id, std::move(takes));
  }
  void endAllocateToPool(DeviceIndex device, MempoolId_t id) override {
    native_.endAllocateToPool(device, id);
  }
  void markCaptureBegin(DeviceIndex device) override { native_.markCaptureBegin(device); }
  void markCaptureEnd(DeviceIndex device) override { native_.markCaptureEnd(device); }
  void releasePool(DeviceIndex device, MempoolId_t id) override { native_.releasePool(device, id); }
  int getPoolUseCount(DeviceIndex device, MempoolId_t id) override {
    return native_.getPoolUseCount(device, id);
  }
  void setNoSplit(DeviceIndex device, MempoolId_t id) override { native_.setNoSplit(device, id); }
  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t id,
                                const std::unordered_set<void*>& expected) override {
    return native_.checkPoolLiveAllocations(device, id, expected);
  }
  std::shared_ptr<AllocatorState> getCheckpointState(DeviceIndex device, MempoolId_t id) override {
    return native_.getCheckpointState(device, id);
  }
  CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                         std::shared_ptr<AllocatorState> state) override {
    return native_.setCheckpointPoolState(device, std::move(state));
  }

  // What follows is refused.
  static constexpr const char* kSharing = "sharing CUDA tensors between processes";
  static constexpr const char* kHistory = "memory history; set HEADROOM_TRACE";

  void* getBaseAllocation(void*, size_t*) override { refuse(kSharing); }
  ShareableHandle shareIpcHandle(void*) override { refuse(kSharing); }
  std::shared_ptr<void> getIpcDevPtr(std::string) override { refuse(kSharing); }
  bool isHistoryEnabled() override { return false; }
  void recordHistory(bool enabled, CreateContextFn, size_t, RecordContext, bool,
                     const std::vector<std::string>&) override {
    if (enabled) refuse(kHistory);
  }
  void attachOutOfMemoryObserver(OutOfMemoryObserver) override { refuse(kHistory); }
  void attachOomRejectionObserver(OomRejectionObserver) override { refuse(kHistory); }
  void setUseOnOOM(DeviceIndex, MempoolId_t, bool is_used) override {
    if (is_used) refuse("MemPool(use_on_oom=True)");
  }
  void setMemoryFraction(double, DeviceIndex) override {
    refuse("set_per_process_memory_fraction; call use_pool(budget=...)");
  }
  void enable(bool caching) override {
    if (!caching) refuse("turning caching off");
  }

 protected:
  CUDAAllocator& native_;
};

}  // namespace gpu_headroom

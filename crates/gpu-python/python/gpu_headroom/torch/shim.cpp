// gpu-headroom's pool as PyTorch's CUDA allocator. `_shim.py` compiles this against the installed
// torch, whose allocator interface is C++ and changes between releases.
//
// PyTorch's C plug-in interface will not do: it cannot throw torch.OutOfMemoryError, and it has no
// statistics and no cacheInfo, which cuDNN's search calls.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <array>
#include <mutex>

namespace {

using namespace c10::cuda::CUDACachingAllocator;
using c10::DataPtr;
using c10::DeviceIndex;
using c10::cuda::CUDAStream;
using c10::cuda::MempoolId_t;

// These mirror src/pool.rs.
struct Buffer;
enum class Status { Ok, OutOfMemory, Failed };
struct Block {
  uint64_t address;
  Buffer* buffer;
};
struct Figures {
  uint64_t reserved, pending, budget, reserve, total;
  bool is_paged;
};
struct PoolApi {
  Status (*alloc)(size_t device, cudaStream_t, size_t bytes, Block*);
  Status (*record_use)(Buffer*, size_t device, cudaStream_t);
  void (*free)(Buffer*);
  Status (*trim)();
  Figures (*figures)(size_t device);
  const char* (*last_error)();
};

[[noreturn]] void refuse(const char* what) {
  C10_THROW_ERROR(NotImplementedError,
                  c10::str("gpu_headroom.torch.use_pool() does not support ", what));
}

// The pool records events on a stream for as long as the process lives. PyTorch never destroys its
// own streams, which have odd ids or 0. An external one has its handle as its id.
cudaStream_t lasting_handle(CUDAStream stream) {
  if (stream.id() != 0 && stream.id() % 2 == 0) {
    refuse("external streams, which may be destroyed while the pool still needs them");
  }
  return stream.stream();
}

void set_level(c10::CachingAllocator::Stat& stat, int64_t level) {
  level >= stat.current ? stat.increase(level - stat.current) : stat.decrease(stat.current - level);
}

void free_block(void* address);

class PoolAllocator final : public CUDAAllocator {
 public:
  explicit PoolAllocator(const PoolApi& pool) : pool_(pool) {}

  std::string name() override { return "gpu_headroom"; }
  void init(int) override { is_initialized_ = true; }
  bool initialized() override { return is_initialized_; }
  bool isEnabled() const override { return true; }
  c10::DeleterFnPtr raw_deleter() const override { return &free_block; }

  DataPtr allocate(size_t bytes) override {
    CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    void* address = allocate_on(stream, bytes);
    return {address, address, &free_block, stream.device()};
  }

  void* raw_alloc(size_t bytes) override {
    return allocate_on(c10::cuda::getCurrentCUDAStream(), bytes);
  }

  void* raw_alloc_with_stream(size_t bytes, cudaStream_t handle) override {
    CUDAStream stream =
        handle ? c10::cuda::getCurrentCUDAStream() : c10::cuda::getDefaultCUDAStream();
    if (stream.stream() != handle) refuse("raw allocations on a stream that is not current");
    return allocate_on(stream, bytes);
  }

  void raw_delete(void* address) override {
    if (!address) return;
    std::unique_lock lock(mutex_);
    Live live = find(address);
    live_.erase(address);
    stats_[live.device].allocation[0].decrease(1);
    stats_[live.device].allocated_bytes[0].decrease(live.bytes);
    lock.unlock();
    pool_.free(live.buffer);
  }

  void recordStream(const DataPtr& data, CUDAStream stream) override {
    // A tensor over another library's memory is not ours to keep.
    if (!data.get() || data.get_deleter() != &free_block) return;
    std::unique_lock lock(mutex_);
    Live live = find(data.get());
    lock.unlock();
    if (live.device != stream.device_index()) refuse("record_stream with another device's stream");
    check(pool_.record_use(live.buffer, live.device, lasting_handle(stream)));
  }

  void emptyCache(MempoolId_t) override {
    for (DeviceIndex device = 0; device < c10::cuda::device_count(); ++device) {
      getDeviceStats(device);  // the peak of reserved memory is taken before it falls
    }
    check(pool_.trim());
  }

  // Only the figures over all sizes are kept, since the pool has no small and large halves.
  DeviceStats getDeviceStats(DeviceIndex device) override {
    Figures figures = pool_.figures(device);
    std::lock_guard lock(mutex_);
    DeviceStats& kept = stats_.at(device);
    set_level(kept.reserved_bytes[0], figures.reserved);
    DeviceStats stats = kept;
    stats.active = stats.allocation;
    stats.requested_bytes = stats.active_bytes = stats.allocated_bytes;
    stats.active_bytes[0].increase(figures.pending);
    return stats;
  }

  void resetPeakStats(DeviceIndex device) override {
    reset(device, &c10::CachingAllocator::Stat::reset_peak);
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    reset(device, &c10::CachingAllocator::Stat::reset_accumulated);
    std::lock_guard lock(mutex_);
    stats_[device].num_ooms = 0;
  }

  double getMemoryFraction(DeviceIndex device) override {
    Figures figures = pool_.figures(device);
    if (figures.total == 0) return 1.0;
    uint64_t most = std::min(figures.budget, figures.total - std::min(figures.reserve, figures.total));
    return static_cast<double>(most) / figures.total;
  }

  // How large a workspace cuDNN may try. It takes a failure to allocate one in its stride.
  void cacheInfo(DeviceIndex device, size_t* largest) override {
    auto [free, total] = getMemoryInfo(device);
    DeviceStats stats = getDeviceStats(device);
    int64_t reachable = std::min<int64_t>(free + stats.reserved_bytes[0].current,
                                          total * getMemoryFraction(device));
    int64_t room = reachable - stats.active_bytes[0].current;
    *largest = std::max<int64_t>(*largest, room);
  }

  void enablePeerAccess(DeviceIndex device, DeviceIndex peer) override {
    c10::cuda::CUDAGuard guard(peer);
    raw_delete(raw_alloc(1));  // opens the peer's pool, which decides on paging
    if (pool_.figures(peer).is_paged) {
      refuse("direct access between devices over paged memory; call use_pool(segments=True)");
    }
    guard.set_index(device);
    cudaError_t status = cudaDeviceEnablePeerAccess(peer, 0);
    C10_CUDA_CHECK(status == cudaErrorPeerAccessAlreadyEnabled
                       ? (static_cast<void>(cudaGetLastError()), cudaSuccess)
                       : status);
  }

  cudaError_t memcpyAsync(void* target, int target_device, const void* source, int source_device,
                          size_t bytes, cudaStream_t stream, bool has_peer_access) override {
    if (has_peer_access || target_device == source_device) {
      return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, stream);
    }
    return cudaMemcpyPeerAsync(target, target_device, source, source_device, bytes, stream);
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    C10_CUDA_CHECK(cudaMemcpy(target, source, bytes, cudaMemcpyDeviceToDevice));
  }

  // NCCL's process group attaches a tracker unasked, to hear of segments. It loses only speed.
  void attachAllocatorTraceTracker(AllocatorTraceTracker) override {}
  bool isHistoryEnabled() override { return false; }
  std::vector<StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex) override { return {}; }

  // A graph's destructor calls these, whether or not its capture was refused.
  void endAllocateToPool(DeviceIndex, MempoolId_t) override {}
  void releasePool(DeviceIndex, MempoolId_t) override {}

  // What follows is refused.
  static constexpr const char* kGraphs = "CUDA graphs or MemPool; see gpu_headroom.compile_mode";
  static constexpr const char* kSharing = "sharing CUDA tensors between processes";
  static constexpr const char* kHistory = "snapshots and memory history; set HEADROOM_TRACE";

  void beginAllocateToPool(DeviceIndex, MempoolId_t, std::function<bool(cudaStream_t)>) override {
    refuse(kGraphs);
  }
  void createOrIncrefPool(DeviceIndex, MempoolId_t, std::shared_ptr<CUDAAllocator>) override {
    refuse(kGraphs);
  }
  std::shared_ptr<AllocatorState> getCheckpointState(DeviceIndex, MempoolId_t) override {
    refuse(kGraphs);
  }
  CheckpointDelta setCheckpointPoolState(DeviceIndex, std::shared_ptr<AllocatorState>) override {
    refuse(kGraphs);
  }
  void* getBaseAllocation(void*, size_t*) override { refuse(kSharing); }
  ShareableHandle shareIpcHandle(void*) override { refuse(kSharing); }
  std::shared_ptr<void> getIpcDevPtr(std::string) override { refuse(kSharing); }
  SnapshotInfo snapshot(MempoolId_t, bool) override { refuse(kHistory); }
  void recordHistory(bool enabled, CreateContextFn, size_t, RecordContext, bool,
                     const std::vector<std::string>&) override {
    if (enabled) refuse(kHistory);
  }
  void attachOutOfMemoryObserver(OutOfMemoryObserver) override { refuse(kHistory); }
  void attachOomRejectionObserver(OomRejectionObserver) override { refuse(kHistory); }
  void setMemoryFraction(double, DeviceIndex) override {
    refuse("set_per_process_memory_fraction; call use_pool(budget=...)");
  }
  void enable(bool caching) override {
    if (!caching) refuse("turning caching off");
  }

 private:
  struct Live {
    Buffer* buffer;
    size_t bytes;
    DeviceIndex device;
  };

  void* allocate_on(CUDAStream stream, size_t bytes) {
    if (bytes == 0) return nullptr;
    DeviceIndex device = stream.device_index();
    Block block;
    Status status = pool_.alloc(device, lasting_handle(stream), bytes, &block);
    std::lock_guard lock(mutex_);
    DeviceStats& stats = stats_.at(device);
    stats.num_ooms += status == Status::OutOfMemory;
    // Libraries know running out by these first words.
    TORCH_CHECK_WITH(OutOfMemoryError, status != Status::OutOfMemory,
                     "CUDA out of memory. Tried to allocate ", c10::CachingAllocator::format_size(bytes),
                     " on GPU ", static_cast<int>(device), ". gpu_headroom: ", pool_.last_error());
    check(status);
    void* address = reinterpret_cast<void*>(block.address);
    live_.emplace(address, Live{block.buffer, bytes, device});
    stats.allocation[0].increase(1);
    stats.allocated_bytes[0].increase(bytes);
    return address;
  }

  void reset(DeviceIndex device, void (c10::CachingAllocator::Stat::*how)()) {
    getDeviceStats(device);
    std::lock_guard lock(mutex_);
    DeviceStats& stats = stats_[device];
    for (auto* kept : {&stats.allocation, &stats.allocated_bytes, &stats.reserved_bytes}) {
      ((*kept)[0].*how)();
    }
  }

  Live find(void* address) const {
    auto found = live_.find(address);
    TORCH_CHECK(found != live_.end(), "gpu_headroom did not allocate ", address);
    return found->second;
  }

  void check(Status status) const {
    TORCH_CHECK(status == Status::Ok, "gpu_headroom: ", pool_.last_error());
  }

  const PoolApi& pool_;
  std::atomic<bool> is_initialized_ = false;
  std::mutex mutex_;  // guards the two below, and is never held while the pool works
  ska::flat_hash_map<void*, Live> live_;
  std::array<DeviceStats, C10_COMPILE_TIME_MAX_GPUS> stats_;
};

// Never destroyed, since tensors are freed until the very end of the process.
PoolAllocator* installed = nullptr;

void free_block(void* address) { installed->raw_delete(address); }

}  // namespace

// Returns false, and changes nothing, if PyTorch's allocator has been set up already.
extern "C" bool gpu_headroom_install(const void* pool) {
  if (get()->initialized()) return false;
  installed = new PoolAllocator(*static_cast<const PoolApi*>(pool));
  allocator.store(installed);
  // What torch.accelerator reads. PyTorch has put its own there with a priority above the default.
  c10::SetAllocator(c10::DeviceType::CUDA, installed, UINT8_MAX);
  return true;
}

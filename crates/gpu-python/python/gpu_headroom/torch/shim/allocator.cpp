// gpu-headroom's pool as PyTorch's CUDA allocator. `_shim.py` compiles this against the installed
// torch, whose allocator interface is C++ and changes between releases.
//
// PyTorch's C plug-in interface will not do: it cannot throw torch.OutOfMemoryError, and it has no
// statistics and no cacheInfo, which cuDNN's search calls.

#include <c10/util/ScopeExit.h>

#include <array>

#include "private_pools.h"

namespace gpu_headroom {
namespace {

void free_block(void* address);

// Where this thread last allocated, which spares the warm path any lock of the shim's.
struct Recent {
  c10::StreamId id;
  Device* device;
  headroom_stream* stream;
};
thread_local Recent recent;

class PoolAllocator final : public Forwarder {
 public:
  PoolAllocator(CUDAAllocator& native, Settings settings) : Forwarder(native), settings_(settings) {}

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
    return allocate_on(c10::cuda::getStreamFromExternal(handle, c10::cuda::current_device()), bytes);
  }

  void raw_delete(void* address) override {
    if (!address) return;
    auto frees = [&](Device& device) {
      int64_t bytes = headroom_free(device.pool, address);
      if (bytes == 0) return false;
      device.allocated.remove(bytes);
      if (c10::memoryProfilingEnabled()) report(device, address, -bytes);
      return true;
    };
    if (!(recent.device && frees(*recent.device)) && !find(frees)) native_.raw_delete(address);
  }

  void recordStream(const DataPtr& data, CUDAStream stream) override {
    // A tensor over another library's memory is not ours to keep.
    void* address = data.get();
    if (!address || data.get_deleter() != &free_block) return;
    Device* owner = find([&](Device& device) { return headroom_size_of(device.pool, address); });
    if (!owner) {
      DataPtr as_native(address, nullptr, native_.raw_deleter(), data.device());
      return native_.recordStream(as_native, stream);
    }
    if (owner->index != stream.device_index()) refuse("record_stream with another device's stream");
    check(headroom_record_use(owner->adopt(stream), address));
  }

  void emptyCache(MempoolId_t id) override {
    free_private_pools(id);
    if (id != MempoolId_t{} || !diversions_.empty()) return;
    find([](Device& device) {
      headroom_figures figures = device.figures();
      device.follow(figures);  // the peak of reserved memory is taken before it falls
      if (figures.reserved > figures.live) {
        // As cudaFree would, which programs that lack a record_stream rely on.
        c10::cuda::CUDAGuard guard(device.index);
        C10_CUDA_CHECK(cudaDeviceSynchronize());
        check(headroom_trim(device.pool, 0));
      }
      return false;
    });
  }

  // To the private pools' figures this adds only those over all sizes, since the pool has no small
  // and large halves.
  DeviceStats getDeviceStats(DeviceIndex index) override {
    DeviceStats stats = initialized() ? native_.getDeviceStats(index) : DeviceStats{};
    Device* device = devices_.at(index);
    if (!device) return stats;
    headroom_figures figures = device->figures();
    device->follow(figures);
    stats.reserved_bytes[0] = {};
    device->reserved.add_to(stats.reserved_bytes[0]);
    for (auto* kind : {&stats.allocated_bytes, &stats.requested_bytes, &stats.active_bytes}) {
      device->allocated.add_to((*kind)[0]);
    }
    stats.active_bytes[0].increase(figures.pending);
    stats.num_ooms = device->failures;
    return stats;
  }

  void resetPeakStats(DeviceIndex index) override {
    if (initialized()) native_.resetPeakStats(index);
    if (Device* device = devices_.at(index)) {
      device->follow(device->figures());
      device->allocated.reset_peak();
      device->reserved.reset_peak();
    }
  }

  void resetAccumulatedStats(DeviceIndex index) override {
    if (initialized()) native_.resetAccumulatedStats(index);
    if (Device* device = devices_.at(index)) {
      device->follow(device->figures());
      device->allocated.reset_totals();
      device->reserved.reset_totals();
      device->failures = 0;
    }
  }

  double getMemoryFraction(DeviceIndex index) override {
    Device* device = devices_.at(index);
    if (!device) return 1.0;
    headroom_figures figures = device->figures();
    return static_cast<double>(figures.budget) / figures.total;
  }

  // How large a workspace cuDNN may try. It takes a failure to allocate one in its stride.
  void cacheInfo(DeviceIndex index, size_t* largest) override {
    headroom_figures figures = open(index).figures();
    int64_t reachable = std::min(getMemoryInfo(index).first + figures.reserved, figures.budget);
    *largest = std::max<int64_t>(*largest, reachable - figures.live - figures.pending);
  }

  void enablePeerAccess(DeviceIndex device, DeviceIndex peer) override {
    check(headroom_allow_peer(open(peer).pool, device));
    native_.enablePeerAccess(device, peer);
  }

  void createOrIncrefPool(DeviceIndex device, MempoolId_t id,
                          std::shared_ptr<CUDAAllocator> source) override {
    std::shared_ptr<Segments> ours = segments_of(device);
    if (ours->is_new(id) && !source) source = ours;
    native_.createOrIncrefPool(device, id, source);
  }

  void beginAllocateToPool(DeviceIndex device, MempoolId_t id, Diversions::Filter takes) override {
    // Left to itself, PyTorch would make a new pool that calls cudaMalloc.
    createOrIncrefPool(device, id, nullptr);
    auto held = c10::make_scope_exit([&] { native_.releasePool(device, id); });
    native_.beginAllocateToPool(device, id, takes);
    diversions_.begin(device, id, std::move(takes));
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t id) override {
    diversions_.end(device, id);
    native_.endAllocateToPool(device, id);
  }

  // PyTorch knows the blocks of its allocator by their deleter.
  CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                         std::shared_ptr<AllocatorState> state) override {
    CheckpointDelta delta = native_.setCheckpointPoolState(device, std::move(state));
    for (DataPtr& data : delta.dataptrs_allocd) {
      TORCH_INTERNAL_ASSERT(data.compare_exchange_deleter(native_.raw_deleter(), &free_block));
    }
    return delta;
  }

 private:
  void* allocate_on(CUDAStream stream, size_t bytes) {
    if (bytes == 0) return nullptr;
    if (!diversions_.empty() && diversions_.take(stream)) return allocate_privately(stream, bytes);
    Recent& on = recent;
    if (!on.device || on.id != stream.id() || on.device->index != stream.device_index()) {
      Device& device = open(stream.device_index());
      on = {stream.id(), &device, device.adopt(stream)};
    }
    void* address;
    headroom_status status = headroom_alloc(on.stream, bytes, &address);
    if (status != HEADROOM_OK) address = allocate_again(on, bytes, status);
    on.device->allocated.add(bytes);
    if (c10::memoryProfilingEnabled()) report(*on.device, address, bytes);
    return address;
  }

  // The graphs that have gone may still hold segments.
  C10_NOINLINE void* allocate_again(Recent on, size_t bytes, headroom_status status) {
    void* address = nullptr;
    if (status == HEADROOM_OUT_OF_MEMORY && diversions_.empty() && free_private_pools({})) {
      status = headroom_alloc(on.stream, bytes, &address);
    }
    if (status == HEADROOM_OUT_OF_MEMORY) run_out(*on.device, bytes);
    check(status);
    return address;
  }

  C10_NOINLINE void* allocate_privately(CUDAStream stream, size_t bytes) {
    try {
      return native_.raw_alloc_with_stream(bytes, stream.stream());
    } catch (const c10::OutOfMemoryError&) {
      // PyTorch's own words know nothing of the budget.
      run_out(open(stream.device_index()), bytes);
    }
  }

  [[noreturn]] static void run_out(Device& device, size_t bytes) {
    ++device.failures;
    c10::reportOutOfMemoryToProfiler(bytes, device.allocated.level(), device.figures().reserved,
                                     {c10::kCUDA, device.index});
    // Libraries know running out by these first words.
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("CUDA out of memory. Tried to allocate ",
                             c10::CachingAllocator::format_size(bytes), " on GPU ", +device.index,
                             ". gpu_headroom: ", headroom_last_error()));
  }

  C10_NOINLINE static void report(Device& device, void* address, int64_t change) {
    c10::reportMemoryUsageToProfiler(address, change, device.allocated.level(),
                                     device.figures().reserved, {c10::kCUDA, device.index});
  }

  // Returns whether there have been any.
  bool free_private_pools(MempoolId_t id) {
    std::unique_lock lock(mutex_);
    auto all = segments_;
    lock.unlock();
    if (all.empty()) return false;
    native_.emptyCache(id);
    for (auto& [index, segments] : all) segments->free_returned();
    return true;
  }

  // The first open device that is wanted, if any is.
  template <typename Predicate>
  Device* find(Predicate is_wanted) {
    for (int index = 0, end = end_of_devices_; index < end; ++index) {
      if (Device* device = devices_[index]; device && is_wanted(*device)) return device;
    }
    return nullptr;
  }

  Device& open(DeviceIndex index) {
    if (Device* device = devices_.at(index)) return *device;
    std::lock_guard lock(mutex_);
    end_of_devices_ = std::max<int>(end_of_devices_, index + 1);
    if (!devices_[index]) devices_[index] = new Device(index, settings_);
    return *devices_[index];
  }

  std::shared_ptr<Segments> segments_of(DeviceIndex index) {
    open(index);
    std::lock_guard lock(mutex_);
    if (!segments_.contains(index)) {
      segments_.emplace(index, std::make_shared<Segments>(native_, diversions_, index, settings_));
    }
    return segments_[index];
  }

  const Settings settings_;
  Diversions diversions_;
  std::array<std::atomic<Device*>, C10_COMPILE_TIME_MAX_GPUS> devices_{};
  std::atomic<int> end_of_devices_ = 0;
  std::mutex mutex_;  // guards opening a device, and the map below
  std::map<DeviceIndex, std::shared_ptr<Segments>> segments_;
};

// Never destroyed, nor are its devices, since tensors are freed until the very end of the process.
PoolAllocator* installed = nullptr;

void free_block(void* address) { installed->raw_delete(address); }

}  // namespace

// Returns false, and changes nothing, if PyTorch's allocator has been set up already.
extern "C" bool gpu_headroom_install(uint64_t budget, uint64_t reserve, bool segments) {
  if (get()->initialized()) return false;
  installed = new PoolAllocator(*get(), {budget, reserve, segments});
  allocator.store(installed);
  // What torch.accelerator reads. PyTorch has put its own there with a priority above the default.
  c10::SetAllocator(c10::DeviceType::CUDA, installed, UINT8_MAX);
  return true;
}

}  // namespace gpu_headroom

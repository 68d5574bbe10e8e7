// The few calls of CUDA's runtime that PyTorch needs for tensors, streams and graphs, over the driver API.
// NVIDIA's runtime only works over NVIDIA's driver, so this is preloaded over the stand-in.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <map>
#include <mutex>

namespace {

thread_local int current = 0;

// The two APIs number their errors alike.
template <typename Call>
cudaError_t in_context(Call call) {
  CUcontext context;
  CUresult status = cuInit(0);
  if (!status) status = cuDevicePrimaryCtxRetain(&context, current);
  if (!status) status = cuCtxSetCurrent(context);
  return static_cast<cudaError_t>(status ? status : call());
}

// The number of the latest capture on each stream.
std::mutex mutex;
std::map<cudaStream_t, unsigned long long> captures;

CUdeviceptr on_device(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

int attribute(CUdevice_attribute which, int device) {
  int value = 0;
  cuDeviceGetAttribute(&value, which, device);
  return value;
}

}  // namespace

// So a kernel's launch does nothing, silently.
cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) { return cudaError_t(cuDriverGetVersion(version)); }

cudaError_t cudaGetDeviceCount(int* count) {
  return in_context([&] { return cuDeviceGetCount(count); });
}

cudaError_t cudaGetDevice(int* device) {
  *device = current;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  current = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  properties->major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  properties->minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  return in_context([&] { return cuDeviceTotalMem(&properties->totalGlobalMem, device); });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return in_context([&] { return cuMemGetInfo(free, total); });
}

cudaError_t cudaDeviceSynchronize() { return in_context(cuCtxSynchronize); }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return in_context([&] { return cuStreamCreate(stream, flags); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return in_context([&] { return cuStreamSynchronize(stream); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return in_context([&] { return cuStreamWaitEvent(stream, event, flags); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return in_context([&] { return cuEventCreate(event, flags); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return in_context([&] { return cuEventRecord(event, stream); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return in_context([&] { return cuEventQuery(event); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return in_context([&] { return cuEventSynchronize(event); });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return in_context([&] { return cuEventDestroy(event); });
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return in_context([&] { return cuMemAlloc(reinterpret_cast<CUdeviceptr*>(memory), bytes); });
}

cudaError_t cudaFree(void* memory) {
  cudaDeviceSynchronize();
  return in_context([&] { return memory ? cuMemFree(on_device(memory)) : CUDA_SUCCESS; });
}

// Devices of one parity are peers. Enabling that opens their plain allocations, and the stand-in
// never bars those.
cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  *can = device % 2 == peer % 2;
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return cudaSuccess; }

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return in_context([&] {
    return cuMemcpyPeerAsync(on_device(to), nullptr, on_device(from), nullptr, bytes, stream);
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  auto* same = reinterpret_cast<CUstreamCaptureMode*>(mode);
  return in_context([&] { return cuThreadExchangeStreamCaptureMode(same); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  static unsigned long long count = 0;
  std::lock_guard lock(mutex);
  captures[stream] = ++count;
  return in_context([&] { return cuStreamBeginCapture(stream, CUstreamCaptureMode(mode)); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  auto* same = reinterpret_cast<CUstreamCaptureStatus*>(status);
  return in_context([&] { return cuStreamIsCapturing(stream, same); });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* number, cudaGraph_t*,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  std::lock_guard lock(mutex);
  if (number) *number = captures[stream];
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return in_context([&] { return cuStreamEndCapture(stream, graph); });
}

// Asked only in order to warn of an empty graph.
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph,
                                          unsigned long long flags) {
  return in_context([&] { return cuGraphInstantiateWithFlags(ready, graph, flags); });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) {
  return in_context([&] { return cuGraphLaunch(ready, stream); });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return in_context([&] { return cuGraphDestroy(graph); });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) {
  return in_context([&] { return cuGraphExecDestroy(ready); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return in_context([&] {
    switch (kind) {
      case cudaMemcpyHostToDevice: return cuMemcpyHtoDAsync(on_device(to), from, bytes, stream);
      case cudaMemcpyDeviceToHost: return cuMemcpyDtoHAsync(to, on_device(from), bytes, stream);
      default: return cuMemcpyDtoDAsync(on_device(to), on_device(from), bytes, stream);
    }
  });
}

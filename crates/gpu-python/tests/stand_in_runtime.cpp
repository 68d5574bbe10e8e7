// The few calls of CUDA's runtime that PyTorch needs for tensors and streams, over the driver API.
// NVIDIA's runtime only works over NVIDIA's driver, so this is preloaded over the stand-in.

#include <cuda.h>
#include <cuda_runtime_api.h>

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

CUdeviceptr on_device(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

int attribute(CUdevice_attribute which, int device) {
  int value = 0;
  cuDeviceGetAttribute(&value, which, device);
  return value;
}

}  // namespace

cudaError_t cudaGetLastError() { return cudaSuccess; }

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

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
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

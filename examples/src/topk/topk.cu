// The k largest values of each row and their columns, in any order, for CUDA, HIP and OpenCL.
// Launch one block of THREADS threads a row. It includes no header and assumes no warp size.

#ifdef __OPENCL_VERSION__
#define KERNEL kernel
#define GLOBAL global
#define __device__
#define __shared__ local
#define ROW get_group_id(0)
#define THREAD get_local_id(0)
#define __syncthreads() barrier(CLK_LOCAL_MEM_FENCE)
#define __float_as_uint as_uint
#define atomicAdd atomic_add
#else
#define KERNEL extern "C" __global__
#define GLOBAL
#endif

#ifdef __HIP__
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define ROW __builtin_amdgcn_workgroup_id_x()
#define THREAD __builtin_amdgcn_workitem_id_x()

static __device__ void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

static __device__ unsigned atomicAdd(unsigned* counter, unsigned amount) {
  return __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
}

static __device__ unsigned __float_as_uint(float value) {
  return __builtin_bit_cast(unsigned, value);
}
#elif !defined(ROW)
#define ROW blockIdx.x
#define THREAD threadIdx.x
#endif

// One thread for each value of a byte.
#define THREADS 256u

// An integer that sorts as the float does.
static __device__ unsigned key_of(float value) {
  unsigned bits = __float_as_uint(value);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

KERNEL void topk(GLOBAL const float* input, GLOBAL float* values, GLOBAL long* columns,
                 unsigned width, unsigned k) {
  __shared__ unsigned counts[THREADS], kth, wanted, above_taken, equal_taken;
  input += (unsigned long)ROW * width;
  values += (unsigned long)ROW * k;
  columns += (unsigned long)ROW * k;
  if (THREAD == 0) kth = above_taken = equal_taken = 0, wanted = k;

  // Find the k-th largest key a byte at a time. `wanted` is its rank among the keys that share
  // the bytes found so far.
  unsigned known = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    counts[THREAD] = 0;
    __syncthreads();
    for (unsigned column = THREAD; column < width; column += THREADS) {
      unsigned key = key_of(input[column]);
      if ((key & known) == kth) atomicAdd(&counts[key >> shift & 255], 1u);
    }
    __syncthreads();
    if (THREAD == 0) {
      unsigned byte = 255;
      while (counts[byte] < wanted) wanted -= counts[byte--];
      kth |= byte << shift;
    }
    __syncthreads();
    known |= 255u << shift;
  }

  // Keys equal to it fill the first `wanted` places, and all greater keys the rest.
  for (unsigned column = THREAD; column < width; column += THREADS) {
    float value = input[column];
    unsigned key = key_of(value);
    if (key < kth) continue;
    unsigned place = key > kth ? wanted + atomicAdd(&above_taken, 1u) : atomicAdd(&equal_taken, 1u);
    if (key > kth || place < wanted) values[place] = value, columns[place] = column;
  }
}

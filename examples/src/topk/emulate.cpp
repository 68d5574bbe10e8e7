// Checks the logic of topk.cu with no GPU, by running a block as 256 CPU threads.

#include <algorithm>
#include <atomic>
#include <barrier>
#include <bit>
#include <cstdio>
#include <functional>
#include <random>
#include <set>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
thread_local struct { unsigned x; } blockIdx, threadIdx;
std::barrier<> block(256);
void __syncthreads() { block.arrive_and_wait(); }
unsigned atomicAdd(unsigned* at, unsigned n) { return std::atomic_ref(*at).fetch_add(n); }
unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }

#include "topk.cu"

// Few levels make many ties.
bool is_right(unsigned width, unsigned k, int levels) {
  const unsigned rows = 2;
  std::mt19937 random(width + k);
  std::vector<float> input(rows * width), values(rows * k);
  std::vector<long> columns(rows * k, -1);
  for (float& value : input) value = (int(random() % levels) - levels / 2) / 7.0f;
  for (unsigned row = 0; row < rows; row++) {
    std::vector<std::jthread> threads;
    for (unsigned thread = 0; thread < THREADS; thread++) {
      threads.emplace_back([&, thread] {
        blockIdx.x = row, threadIdx.x = thread;
        topk(input.data(), values.data(), columns.data(), width, k);
      });
    }
  }
  for (unsigned row = 0; row < rows; row++) {
    float *all = &input[row * width], *found = &values[row * k];
    std::set<unsigned long> seen;
    for (unsigned at = 0; at < k; at++) {
      unsigned long column = columns[row * k + at];
      if (column >= width || all[column] != found[at] || !seen.insert(column).second) return false;
    }
    std::sort(all, all + width, std::greater());
    std::sort(found, found + k, std::greater());
    if (!std::equal(found, found + k, all)) return false;
  }
  return true;
}

int main() {
  for (unsigned width : {1, 300, 5000})
    for (unsigned k : {1u, width / 3 + 1, width})
      for (int levels : {3, 1 << 20})
        if (!is_right(width, k, levels)) return printf("wrong: top %u of %u\n", k, width), 1;
}

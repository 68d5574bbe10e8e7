// Allocates and frees as tensors do, through whichever CUDA allocator torch has.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <barrier>
#include <chrono>
#include <random>
#include <thread>

namespace {

using Clock = std::chrono::steady_clock;
using Nanoseconds = std::chrono::duration<double, std::nano>;

constexpr size_t kPairs = 1 << 18;

// Each step replaces one of the live blocks. With one, it is always 4 KiB.
std::vector<std::pair<size_t, size_t>> steps_for(size_t live) {
  std::mt19937 random(1);
  std::uniform_real_distribution<double> bits(9, 23);
  std::vector<std::pair<size_t, size_t>> steps(kPairs);
  for (auto& step : steps) step = {random() % live, live == 1 ? 4096 : std::exp2(bits(random))};
  return steps;
}

}  // namespace

// Writes the wall time for each pair over all threads, and the 99.9th percentile of one pair. The
// latter is from a pass of its own, and includes reading the clock.
extern "C" void measure(int threads, size_t live, double* wall, double* tail) {
  const auto steps = steps_for(live);
  std::vector<double> times(threads * kPairs);
  std::vector<Clock::time_point> marks;
  std::barrier together(threads, [&]() noexcept { marks.push_back(Clock::now()); });

  static const std::array streams{c10::cuda::getStreamFromPool(), c10::cuda::getStreamFromPool()};
  auto work = [&](int thread) {
    c10::cuda::setCurrentCUDAStream(streams.at(thread));
    std::vector<c10::DataPtr> blocks(live);
    auto replace = [&, allocator = c10::cuda::CUDACachingAllocator::get()](auto step) {
      blocks[step.first].clear();
      blocks[step.first] = allocator->allocate(step.second);
    };
    for (int pass = 0; pass < 2; ++pass) {  // the first warms up
      std::ranges::for_each(steps, replace);
      together.arrive_and_wait();
    }
    double* time = &times[thread * kPairs];
    for (auto step : steps) {
      auto start = Clock::now();
      replace(step);
      *time++ = Nanoseconds(Clock::now() - start).count();
    }
  };
  {
    std::vector<std::jthread> workers;
    for (int thread = 0; thread < threads; ++thread) workers.emplace_back(work, thread);
  }
  *wall = Nanoseconds(marks[1] - marks[0]).count() / times.size();
  auto at = times.begin() + times.size() * 999 / 1000;
  std::ranges::nth_element(times, at);
  *tail = *at;
}

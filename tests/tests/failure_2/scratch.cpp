// A library that finds scratch memory for 24 items at the most, and then throws as Thrust does.

#include <cstddef>
#include <stdexcept>

namespace thrust {
namespace system {
struct system_error : std::runtime_error {
  using std::runtime_error::runtime_error;
};
}  // namespace system
}  // namespace thrust

extern "C" void with_scratch(std::size_t items) {
  if (items > 24) {
    throw thrust::system::system_error("parallel_for failed: cudaErrorMemoryAllocation: out of memory");
  }
}

extern "C" void in_a_destructor(std::size_t items) {
  struct Flush {
    std::size_t items;
    ~Flush() { with_scratch(items); }
  } flush{items};
}

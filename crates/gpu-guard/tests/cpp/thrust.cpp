#define THRUST_DEVICE_SYSTEM THRUST_DEVICE_SYSTEM_CPP

#include <thrust/detail/temporary_array.h>
#include <thrust/device_vector.h>
#include <thrust/system_error.h>

struct Counted {
  int* destroyed;
  ~Counted() { ++*destroyed; }
};

extern "C" {

void allocates_too_much(int* destroyed) {
  Counted local{destroyed};
  thrust::device_vector<float> huge(std::size_t{1} << 58);
  *destroyed += huge[1];
}

// What sorts and scans take their scratch memory from.
void needs_too_much_scratch(int* destroyed) {
  Counted local{destroyed};
  thrust::cpp::tag system;
  thrust::detail::temporary_array<float, thrust::cpp::tag> scratch(system, std::size_t{1} << 58);
}

// The host system has no driver to fail, so this throws what Thrust throws when one does.
void throws_system_error(int* destroyed) {
  Counted local{destroyed};
  throw thrust::system_error(ENOMEM, thrust::generic_category(), "get_temporary_buffer failed");
}
}

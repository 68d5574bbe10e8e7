// ONNX Runtime crashes on a null block, and survives only an exception, which Rust cannot throw.

#include <cstddef>
#include <new>

extern "C" void* embed_alloc_or_null(void* allocator, std::size_t bytes);

extern "C" void* embed_alloc_or_throw(void* allocator, std::size_t bytes) {
  if (void* block = embed_alloc_or_null(allocator, bytes)) return block;
  throw std::bad_alloc();
}

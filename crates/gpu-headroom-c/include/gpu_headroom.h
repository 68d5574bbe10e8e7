/* The pool of gpu-headroom, for C and for the allocator hooks of frameworks.
 *
 * Any thread may call any function. None throws, prints or aborts. Functions, constants and
 * figures are only ever added. */

#ifndef GPU_HEADROOM_H
#define GPU_HEADROOM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A handle to a device's pool, with the blocks that were allocated through it. */
typedef struct headroom_pool headroom_pool;
/* A queue of device work. A block is ready for work on the stream that it was allocated on. */
typedef struct headroom_stream headroom_stream;

typedef enum headroom_status {
  HEADROOM_OK = 0,
  HEADROOM_OUT_OF_MEMORY = 1, /* a smaller request may succeed */
  HEADROOM_DEVICE_LOST = 2,
  HEADROOM_INVALID_INPUT = 3,
  HEADROOM_FAILED = 4
} headroom_status;

/* Why this thread's latest failure happened. It is valid until the next. */
const char* headroom_last_error(void);

/* As a budget, whatever the device will give. As a reserve, the usual one for the device. */
#define HEADROOM_DEFAULT UINT64_MAX

/* Opens device number `device` of "host", "cuda", "rocm", "ascend" or "opencl", or with NULL of
 * the best backend. The pool holds at most `budget` bytes, leaves `reserve` bytes of the device
 * free, and with `segments` does without virtual memory. A device has one pool in a process, so
 * opening it again gives another handle to that, and other settings are an error. */
headroom_status headroom_open(const char* backend, size_t device, uint64_t budget,
                              uint64_t reserve, bool segments, headroom_pool** pool);

/* Frees the handle and, once its streams are closed too, the blocks that it still has. */
void headroom_close(headroom_pool* pool);

headroom_status headroom_create_stream(const headroom_pool* pool, headroom_stream** stream);

/* Wraps the vendor's own stream `handle`, which must live until the device has closed. */
headroom_status headroom_adopt_stream(const headroom_pool* pool, void* handle,
                                      headroom_stream** stream);

/* The vendor's own handle, such as a cudaStream_t. */
void* headroom_stream_handle(const headroom_stream* stream);

/* Blocks until the work queued so far has completed. */
headroom_status headroom_synchronize(const headroom_stream* stream);

/* Frees the handle. Its work still runs, and its blocks stay valid. */
void headroom_close_stream(headroom_stream* stream);

/* Allocates a block with unspecified contents. Zero bytes give NULL. */
headroom_status headroom_alloc(const headroom_stream* stream, size_t bytes, void** address);

/* Keeps a block from being reused until the work that is queued on `stream` when it is freed has
 * completed. It orders nothing. */
headroom_status headroom_record_use(const headroom_stream* stream, void* address);

/* Frees a block behind the work queued so far, without blocking, and returns its size. Returns 0,
 * and does nothing, if this handle has no block at `address`. */
size_t headroom_free(const headroom_pool* pool, void* address);

/* The size of the block that this handle has at `address`, or 0. */
size_t headroom_size_of(const headroom_pool* pool, void* address);

/* Gives idle memory back to the device until the pool holds at most `keep` bytes. */
headroom_status headroom_trim(const headroom_pool* pool, uint64_t keep);

/* On CUDA, lets device number `peer` reach this pool's pages. Enabling peer access between the two
 * contexts is the caller's part. */
headroom_status headroom_allow_peer(const headroom_pool* pool, size_t peer);

/* Sizes are bytes, over all the users of the pool. */
typedef struct headroom_figures {
  uint64_t total;   /* the device's memory */
  uint64_t budget;  /* the most that the pool may hold */
  uint64_t reserve; /* what it leaves free for others */
  uint64_t live;    /* in blocks, rounding included */
  uint64_t pending; /* freed, but perhaps still in use on another stream */
  uint64_t reserved; /* taken from the device */
  uint64_t peak_live;
  uint64_t peak_reserved;
  uint64_t allocations; /* a count */
  uint64_t failures;    /* a count of the requests that found no room */
} headroom_figures;

/* Fills in `figures`, whose size is `bytes`: pass sizeof(headroom_figures). */
void headroom_read_figures(const headroom_pool* pool, headroom_figures* figures, size_t bytes);

#ifdef __cplusplus
}
#endif

#endif

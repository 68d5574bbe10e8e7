/* A C program that calls every function of the header, on the host. */

#include <assert.h>
#include <string.h>

#include "gpu_headroom.h"

#define MIB ((size_t)1 << 20)
#define REFUSED(call, status, words) assert((call) == (status) && strstr(headroom_last_error(), words))

static headroom_figures figures_of(const headroom_pool* pool) {
  headroom_figures figures;
  headroom_read_figures(pool, &figures, sizeof figures);
  return figures;
}

int main(void) {
  headroom_pool *pool, *again;
  headroom_stream *stream, *other;
  void *block, *none = &none;

  REFUSED(headroom_open("tpu", 0, HEADROOM_DEFAULT, HEADROOM_DEFAULT, false, &pool),
          HEADROOM_INVALID_INPUT, "tpu");
  assert(headroom_open("host", 0, 64 * MIB, 5, false, &pool) == HEADROOM_OK);
  assert(headroom_create_stream(pool, &stream) == HEADROOM_OK);
  assert(headroom_create_stream(pool, &other) == HEADROOM_OK);
  assert(headroom_stream_handle(stream) != headroom_stream_handle(other));

  assert(headroom_alloc(stream, 40 * MIB, &block) == HEADROOM_OK);
  memset(block, 7, 40 * MIB);
  assert(headroom_size_of(pool, block) == 40 * MIB);
  REFUSED(headroom_alloc(other, 40 * MIB, &none), HEADROOM_OUT_OF_MEMORY, "budget of 64");
  assert(headroom_alloc(stream, 0, &none) == HEADROOM_OK && none == NULL);

  headroom_figures now = figures_of(pool);
  assert(now.budget == 64 * MIB && now.reserve == 5 && now.total > now.budget);
  assert(now.live == 40 * MIB && now.peak_live == now.live && now.pending == 0);
  assert(now.reserved >= now.live && now.peak_reserved == now.reserved);
  assert(now.allocations == 1 && now.failures == 1);

  /* A program that was built against a shorter struct. */
  uint64_t shorter[3] = {0, 0, 99};
  headroom_read_figures(pool, (headroom_figures*)(void*)shorter, 2 * sizeof(uint64_t));
  assert(shorter[1] == 64 * MIB && shorter[2] == 99);

  /* Another handle shares the pool, but not the blocks. */
  assert(headroom_open("host", 0, HEADROOM_DEFAULT, HEADROOM_DEFAULT, false, &again) == HEADROOM_OK);
  assert(figures_of(again).live == 40 * MIB && headroom_free(again, block) == 0);

  assert(headroom_record_use(other, block) == HEADROOM_OK);
  assert(headroom_free(pool, block) == 40 * MIB && headroom_free(pool, block) == 0);
  assert(headroom_synchronize(other) == HEADROOM_OK && headroom_trim(pool, 0) == HEADROOM_OK);
  assert(figures_of(pool).reserved == 0);

  REFUSED(headroom_record_use(other, block), HEADROOM_INVALID_INPUT, "no block");
  REFUSED(headroom_alloc(NULL, 1, &block), HEADROOM_INVALID_INPUT, "NULL");
  REFUSED(headroom_alloc(stream, 1, NULL), HEADROOM_INVALID_INPUT, "NULL");
  REFUSED(headroom_alloc(stream, SIZE_MAX, &block), HEADROOM_OUT_OF_MEMORY, "asked for");
  REFUSED(headroom_adopt_stream(pool, NULL, &other), HEADROOM_INVALID_INPUT, "another library");
  REFUSED(headroom_allow_peer(pool, 1), HEADROOM_FAILED, "is no CudaDevice");

  /* Closing frees the blocks that are left. */
  assert(headroom_alloc(stream, MIB, &block) == HEADROOM_OK);
  headroom_close(pool);
  headroom_close_stream(stream);
  headroom_close_stream(other);
  assert(figures_of(again).live == 0);
  headroom_close(again);
  return 0;
}

// out = queries * transpose(points), with `depth` values in each row of both.
// Launch a thread for each point along x, and one for each STRIP queries along y.

kernel void products(global const float* queries, global const float* points, global float* out,
                     uint rows, uint width, uint depth) {
  size_t column = get_global_id(0), first = get_global_id(1) * STRIP;
  if (column >= width) return;
  global const float* point = points + column * depth;

  // A point is fetched once for the whole strip. A short strip repeats its last query.
  global const float* query[STRIP];
  float8 sums[STRIP];
  for (uint n = 0; n < STRIP; ++n) {
    query[n] = queries + min(first + n, (size_t)rows - 1) * depth;
    sums[n] = 0;
  }
  for (uint at = 0; at < depth / 8; ++at) {
    float8 part = vload8(at, point);
#pragma unroll
    for (uint n = 0; n < STRIP; ++n) sums[n] += part * vload8(at, query[n]);
  }
  for (uint n = 0; n < STRIP && first + n < rows; ++n) {
    float4 halves = sums[n].lo + sums[n].hi;
    float sum = halves.x + halves.y + halves.z + halves.w;
    for (uint at = depth / 8 * 8; at < depth; ++at) sum += point[at] * query[n][at];
    out[(first + n) * width + column] = sum;
  }
}

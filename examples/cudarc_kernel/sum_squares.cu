// One block for each row. `sums` starts at zero.
extern "C" __global__ void sum_squares(const float* rows, float* sums, unsigned width) {
    const float* row = rows + (size_t)blockIdx.x * width;
    float sum = 0;
    for (unsigned column = threadIdx.x; column < width; column += blockDim.x) {
        sum += row[column] * row[column];
    }
    atomicAdd(&sums[blockIdx.x], sum);
}

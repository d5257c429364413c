// A warp sums each row. Its lanes read side by side, and then fold their sums together.
template <class T>
__global__ void row_sums(const T *matrix, int columns, T *sums) {
    size_t row = blockIdx.x * blockDim.y + threadIdx.y;
    T sum = 0;
    for (int column = threadIdx.x; column < columns; column += warpSize)
        sum += matrix[row * columns + column];
    for (int lanes = warpSize / 2; lanes; lanes /= 2) sum += __shfl_down_sync(~0u, sum, lanes);
    if (threadIdx.x == 0) sums[row] = sum;
}

// What every language must get right on every device. See tests/support/conformance.py.
// CUDA has no local-memory parameters, so the launch gives their room as shared_bytes.

__device__ long long pack(size_t x, size_t y, size_t z) { return x + 1000 * y + 1000000 * z; }

__device__ __noinline__ void record_ids(long long *out) {
    size_t x = blockIdx.x * blockDim.x + threadIdx.x, width = gridDim.x * blockDim.x;
    size_t y = blockIdx.y * blockDim.y + threadIdx.y, height = gridDim.y * blockDim.y;
    size_t z = blockIdx.z * blockDim.z + threadIdx.z, depth = gridDim.z * blockDim.z;
    long long *mine = out + 5 * (x + width * (y + height * z));
    mine[0] += pack(x, y, z);
    mine[1] += pack(blockIdx.x, blockIdx.y, blockIdx.z);
    mine[2] += pack(gridDim.x, gridDim.y, gridDim.z);
    mine[3] += pack(threadIdx.x, threadIdx.y, threadIdx.z);
    mine[4] += pack(width, height, depth);
}

__global__ void ids1(long long *out) { record_ids(out); }
__global__ void ids2(long long *out) { record_ids(out); }
__global__ void ids3(long long *out) { record_ids(out); }

__global__ void reduce(const int *values, int *sums) {
    extern __shared__ int scratch[];
    unsigned me = threadIdx.x;
    scratch[me] = values[blockIdx.x * blockDim.x + me];
    for (unsigned step = blockDim.x / 2; step > 0; step /= 2) {
        __syncthreads();
        if (me < step) scratch[me] += scratch[me + step];
    }
    if (me == 0) sums[blockIdx.x] += scratch[0];
}

__global__ void matmul(const float *a, const float *b, float *c, int depth) {
    __shared__ float a_tile[8][8], b_tile[8][8];
    size_t x = threadIdx.x, y = threadIdx.y, width = gridDim.x * 8;
    size_t column = blockIdx.x * 8 + x, row = blockIdx.y * 8 + y;
    float sum = 0;
    for (int start = 0; start < depth; start += 8) {
        a_tile[y][x] = a[row * depth + start + x];
        b_tile[y][x] = b[(start + y) * width + column];
        __syncthreads();
        for (int k = 0; k < 8; k++) sum += a_tile[y][k] * b_tile[k][x];
        __syncthreads();
    }
    c[row * width + column] = sum;
}

__global__ void histogram(const int *values, int *bins) {
    atomicAdd(&bins[values[blockIdx.x * blockDim.x + threadIdx.x]], 1);
}

struct Complex {
    float re, im;

    __device__ static Complex polar(float radius, float angle) {
        return {radius * cosf(angle), radius * sinf(angle)};
    }

    __device__ Complex operator*(Complex other) const {
        return {re * other.re - im * other.im, re * other.im + im * other.re};
    }
};

__global__ void spiral(const float *angles, float *points, float radius) {
    size_t i = blockIdx.x * blockDim.x + threadIdx.x;
    Complex z = Complex::polar(radius, angles[i]) * Complex::polar(sqrtf(angles[i]), 2 * angles[i]);
    points[2 * i] = z.re;
    points[2 * i + 1] = z.im;
}

#include "portable.h"

// One work-item for each cell but those on the edge, which keep their temperature.
__kernel void diffuse(__global const float *now, __global float *next, int width, float rate) {
    size_t i = (get_global_id(1) + 1) * width + get_global_id(0) + 1;
    float around = now[i - 1] + now[i + 1] + now[i - width] + now[i + width];
    next[i] = now[i] + rate * (around - 4 * now[i]);
}

#include "portable.h"

// Node i's neighbours are targets[starts[i]] to targets[starts[i + 1] - 1]. Depth -1 is unseen.
// Work-items that race for a node all write the same depth.
__kernel void expand(__global const int *starts, __global const int *targets, __global int *depths,
                     int depth, __global int *grew) {
    size_t node = get_global_id(0);
    if (depths[node] != depth) return;
    for (int edge = starts[node]; edge < starts[node + 1]; edge++) {
        if (depths[targets[edge]] < 0) {
            depths[targets[edge]] = depth + 1;
            *grew = 1;
        }
    }
}

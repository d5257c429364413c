#include "portable.h"

// Turns the column below pivot k into multipliers.
__kernel void divide(__global float *a, int n, int k) {
    int row = k + 1 + get_global_id(0);
    a[row * n + k] /= a[k * n + k];
}

// Takes those multiples of row k from the rows below it.
__kernel void eliminate(__global float *a, int n, int k) {
    int column = k + 1 + get_global_id(0), row = k + 1 + get_global_id(1);
    a[row * n + column] -= a[row * n + k] * a[k * n + column];
}

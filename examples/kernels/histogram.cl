// Each group counts in its own local memory, and then adds its counts to the total.
kernel void histogram(global const uchar *bytes, local uint *tally, global uint *counts) {
    for (size_t bin = get_local_id(0); bin < 256; bin += get_local_size(0)) tally[bin] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    atomic_inc(&tally[bytes[get_global_id(0)]]);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (size_t bin = get_local_id(0); bin < 256; bin += get_local_size(0))
        atomic_add(&counts[bin], tally[bin]);
}

#include "portable.h"

typedef struct { float position[3], velocity[3], mass; } Body;
typedef struct { float dt, softening; int count; } World;

__kernel void kick(__global Body *bodies, World world) {
    __global Body *me = bodies + get_global_id(0);
    float3 here = LOAD3(me->position), pull = vec3(0, 0, 0);
    for (int other = 0; other < world.count; other++) {
        float3 gap = LOAD3(bodies[other].position) - here;
        float nearness = rsqrt(dot(gap, gap) + world.softening);
        pull = pull + bodies[other].mass * nearness * nearness * nearness * gap;
    }
    STORE3(me->velocity, LOAD3(me->velocity) + world.dt * pull);
}

// A launch of its own, so that no body moves while another still feels its pull.
__kernel void drift(__global Body *bodies, World world) {
    __global Body *me = bodies + get_global_id(0);
    STORE3(me->position, LOAD3(me->position) + world.dt * LOAD3(me->velocity));
}

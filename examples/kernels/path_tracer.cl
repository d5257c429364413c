#include "portable.h"

// A sphere is a mirror at gloss 1, and matt at 0.
typedef struct { float centre[3], radius, colour[3], gloss; } Sphere;

HELPER float uniform(unsigned *state) {
    *state = (*state ^ *state >> 15) * 0x2C1B3C6Du + 0x9E3779B9u;
    return (*state >> 8) / 16777216.0f;
}

HELPER float3 any_direction(unsigned *state) {
    float z = 2 * uniform(state) - 1, angle = 6.2831853f * uniform(state), r = sqrt(1 - z * z);
    return vec3(r * cos(angle), r * sin(angle), z);
}

// Follows a ray until it leaves for the sky, which gives all the light.
HELPER float3 light(__global const Sphere *spheres, int count, float3 way, unsigned *state) {
    float3 from = vec3(0, 1.2f, 5), tint = vec3(1, 1, 1);
    for (int bounce = 0; bounce < BOUNCES; bounce++) {
        __global const Sphere *hit = 0;
        float nearest = INFINITY;
        for (__global const Sphere *s = spheres; s < spheres + count; s++) {
            float3 gap = LOAD3(s->centre) - from;
            float along = dot(gap, way);
            float reach = along - sqrt(along * along - dot(gap, gap) + s->radius * s->radius);
            if (reach > 0.001f && reach < nearest) nearest = reach, hit = s;  // A miss is NaN.
        }
        if (!hit) return tint * (vec3(1, 0.9f, 0.8f) - way.y * vec3(0.8f, 0.5f, -0.2f));
        from = from + nearest * way;
        float3 normal = normalize(from - LOAD3(hit->centre));
        float3 mirrored = way - 2 * dot(way, normal) * normal;
        way = normalize(hit->gloss * mirrored + (1 - hit->gloss) * (normal + any_direction(state)));
        tint = tint * LOAD3(hit->colour);
    }
    return vec3(0, 0, 0);
}

__kernel void trace(__global const Sphere *spheres, int count, int samples, __global float *image) {
    unsigned x = get_global_id(0), y = get_global_id(1);
    unsigned width = get_global_size(0), height = get_global_size(1);
    float3 sum = vec3(0, 0, 0);
    for (int sample = 0; sample < samples; sample++) {
        unsigned state = ((y * width + x) * samples + sample) * 0x9E3779B9u;
        float right = x + uniform(&state) - 0.5f * width, up = 0.36f * height - y - uniform(&state);
        sum = sum + light(spheres, count, normalize(vec3(right, up, -1.5f * height)), &state);
    }
    STORE3(image + 3 * (y * width + x), 1.0f / samples * sum);
}

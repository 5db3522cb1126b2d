// Time and chance, each behind one function so that a simulation can supply them.

#include "maps.h"

#if SIMULATED

INLINE u64 ticks(void) {
    u32 only = 0;
    struct simulation *now = simulation.lookup(&only);
    return now ? now->ticks : 0;
}

INLINE u32 chance(void) {
    u32 only = 0;
    struct simulation *now = simulation.lookup(&only);
    if (!now)
        return 0;
    now->random = now->random * 6364136223846793005ULL + 1442695040888963407ULL;
    return now->random >> 32;
}

#else

// The verifier turns bpf_jiffies64 into one load; bpf_ktime_get_ns would double a packet's cost.
INLINE u64 ticks(void) {
    return bpf_jiffies64() * (((u64)SECOND << 16) / HZ) >> 16;
}

INLINE u32 chance(void) {
    return bpf_get_prandom_u32();
}

#endif

INLINE u32 seconds(void) {
    return ticks() / SECOND;
}

// Maps 32 random bits onto 0..size-1 without a division.
INLINE u32 scale(u32 bits, u64 size) {
    return bits * size >> 32;
}

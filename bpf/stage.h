// Off the fast path a packet goes through stages, each a program of its own, joined by tail calls:
//
//     find -> admit -> choose -> claim -> update -> relay, or answer
//
// Small programs compile and verify quickly, and a stage retries by calling itself. XDP either
// sends a packet, drops it, or leaves it untouched for tc, which can do everything.

#include "work.h"

#if IN_XDP
typedef struct xdp_md context;
#define VERDICT_PASS XDP_PASS
#define VERDICT_DROP XDP_DROP
#define ifindex_of(ctx) ((ctx)->ingress_ifindex)
#else
typedef struct __sk_buff context;
#define VERDICT_PASS -1 // TC_ACT_UNSPEC: the interface's other filters run too
#define VERDICT_DROP 2  // TC_ACT_SHOT
#define ifindex_of(ctx) ((ctx)->ifindex)
#endif

#define LOOPBACK_IFINDEX 1

INLINE void *frame_of(context *ctx) {
    return (void *)(long)ctx->data;
}

INLINE void *end_of(context *ctx) {
    return (void *)(long)ctx->data_end;
}

BPF_PERCPU_ARRAY(works, struct work, 2);

// The daemon's errands run on the loopback interface, where a real packet may interrupt them.
INLINE struct work *work_of(context *ctx) {
    u32 is_errand = ifindex_of(ctx) == LOOPBACK_IFINDEX;
    return works.lookup(&is_errand);
}

INLINE void count_drop(u32 reason) {
    u64 *count = drops.lookup(&reason);
    if (count)
        ++*count;
}

INLINE int drop(enum drop reason) {
    count_drop(reason);
    return VERDICT_DROP;
}

INLINE void count_traffic(u32 row, bool is_reply, u32 packets, u32 bytes) {
    struct two_way_traffic *both = traffic.lookup(&row);
    if (unlikely(!both))
        return;
    struct traffic *counters = is_reply ? &both->replies : &both->requests;
    counters->packets += packets;
    counters->bytes += bytes;
}

// Returns only if the kernel's limit of 33 tail calls is spent, on retries.
INLINE int go(context *ctx, enum stage stage) {
#if IN_XDP
    xdp_stages.call(ctx, stage);
#else
    tc_stages.call(ctx, stage);
#endif
    return drop(DROP_CONTENTION);
}

#define STATUS_ENDED (~0U)

// Gives `work->changing` a new status, then goes on.
INLINE int change(context *ctx, struct work *work, u32 status, enum stage then) {
    work->next_status = status;
    work->then = then;
    return go(ctx, STAGE_UPDATE);
}

// The packet is not ours. If it is a first fragment, `relay` notes that for the rest.
INLINE int leave(context *ctx, struct work *work) {
    if (IN_XDP || work->packet.layout.piece != FIRST_FRAGMENT)
        return VERDICT_PASS;
    work->found.flow.binding = 0;
    return go(ctx, STAGE_RELAY);
}

// Drops the packet and tells its sender. Only tc builds packets, so XDP lets it decide again.
INLINE int answer(context *ctx, struct work *work, enum answer answer, enum drop reason) {
    if (IN_XDP)
        return VERDICT_PASS;
    count_drop(reason);
    work->answer = answer;
    return work->errand_kind ? VERDICT_DROP : go(ctx, STAGE_ANSWER);
}

INLINE int refuse(context *ctx, struct work *work, enum drop reason) {
    return answer(ctx, work, ANSWER_REFUSAL, reason);
}

INLINE int finish_errand(struct work *work, u32 result) {
    u32 number = work->errand;
    struct errand *errand = errands.lookup(&number);
    if (errand)
        errand->result = result;
    return VERDICT_PASS;
}

// Programs that the daemon runs with BPF_PROG_TEST_RUN. They reuse the stages, so that only C
// ever changes a flow, and only under the lock.

#include "choose.h"

// Each run does the next entry of `errands`.
int headroom_errand(struct __sk_buff *skb) {
    u32 only = 0;
    struct work *work = work_of(skb);
    struct errands *queue = errand_queue.lookup(&only);
    if (!work || !queue)
        return VERDICT_DROP;
    u32 number = queue->cursor++;
    struct errand *errand = errands.lookup(&number);
    if (!errand)
        return VERDICT_DROP;
    work->errand = number;
    work->errand_kind = errand->kind;
    work->packet = (struct packet){errand->tuple, .tcp_flags = SYN};
    work->found = work->changing = errand->sighting;
    work->port_attempts = 0;

    if (errand->kind == ERRAND_ADOPT)
        return go(skb, STAGE_CLAIM);
    if (errand->kind == ERRAND_VOUCH || errand->kind == ERRAND_RETRACT) {
        work->peer_binding = errand->sighting.flow.binding;
        return go(skb, STAGE_FIND);
    }
    if (errand->kind == ERRAND_ABORT) {
        u32 status = (errand->sighting.flow.status | FLOW_ABORTED) & ~FLOW_IDLE;
        return change(skb, work, flow_stamp(status, ticks()), STAGE_DONE);
    }
    work->frontend = (struct frontend){errand->route};
    return errand->route.group ? start_choosing(skb, work) : go(skb, STAGE_ADMIT);
}

#define SWEEP_STRIDE 64

// Each run looks at up to SWEEP_STRIDE slots, and stops to deal with the first that is due.
int headroom_sweep(struct __sk_buff *skb) {
    struct work *work = work_of(skb);
    struct totals *totals = the_totals();
    if (!work || !totals)
        return VERDICT_DROP;
    u64 now = totals->swept_at = ticks();
#pragma nounroll
    for (int i = 0; i < SWEEP_STRIDE; i++) {
        u32 slot = READ_ONCE(totals->sweep_cursor);
        struct flow *flow = flow_at(slot);
        if (!flow)
            break;
        READ_ONCE(totals->sweep_cursor) = slot + 1;
        u64 value = value_of_flow(flow);
        if (!(u16)value || flow_age(value >> 32, now) <= TIMEOUT_HANDSHAKE ||
            !flow_is_due(value >> 32, now))
            continue;
        // The clock is read again, for a flow that a packet refreshed while this run was preempted.
        u32 status = sight(&work->changing, flow, slot) ? work->changing.flow.status : 0;
        if (status != value >> 32 || !flow_is_due(status, ticks()))
            break;
        work->errand_kind = 0;
        u32 next = flow_may_idle(status) ? flow_stamp(status | FLOW_IDLE, ticks()) : STATUS_ENDED;
        return change(skb, work, next, STAGE_DONE);
    }
    return VERDICT_PASS;
}

// Stage `sync`: notes which peer holds a flow, so that its packets find it through any node.

#include "stage.h"

#define VOUCHED (FLOW_STARTED | FLOW_CONFIRMED | FLOW_ACCEPTED | FLOW_VOUCHED)
#define FINISHED (FLOW_CLIENT_FIN | FLOW_BACKEND_FIN)

// Until a packet of it comes this way, it is idle, and counts against nobody.
INLINE int add_peers_flow(struct __sk_buff *skb, struct work *work) {
    work->found.flow.binding = work->peer_binding;
    work->found.flow.status =
        VOUCHED | FLOW_IDLE | (work->packet.tuple.protocol == TCP ? FLOW_TCP : 0);
    return go(skb, STAGE_CLAIM);
}

// `find` has looked for the errand's tuple.
int stage_sync(struct __sk_buff *skb) {
    struct work *work = work_of(skb);
    if (!work)
        return VERDICT_DROP;
    if (work->errand_kind == ERRAND_ADOPT) // nothing else writes to a table that is being filled
        return finish_errand(work, false);
    bool is_vouch = work->errand_kind == ERRAND_VOUCH;
    if (!work->has_flow)
        return is_vouch ? add_peers_flow(skb, work) : finish_errand(work, true);

    struct binding *peer = binding_at(work->peer_binding),
                   *ours = binding_at(work->found.flow.binding);
    if (!peer || !ours)
        return VERDICT_DROP;
    u32 status = work->found.flow.status;
    work->changing = work->found;
    if (ours->delivery == DELIVERY_PEER && address_equal(&ours->backend, &peer->backend, true)) {
        u32 next = is_vouch ? (status | VOUCHED) & ~(FINISHED | FLOW_CLIENT_RESET)
                            : (status | FINISHED) & ~(FLOW_VOUCHED | FLOW_IDLE);
        return change(skb, work, flow_stamp(next, ticks()), STAGE_DONE);
    }
    // Two nodes hold a flow after a partition. The one that its packets are going to keeps it.
    bool is_in_use = is_held_here(ours) ? flow_is_established(status)
                                        : flow_is_counted(status) && !ours->abandoned;
    return is_vouch && !is_in_use ? change(skb, work, STATUS_ENDED, STAGE_FIND)
                                  : finish_errand(work, true);
}

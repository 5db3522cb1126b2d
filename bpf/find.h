// Stage `find`: which flow a packet belongs to, and what it means for that flow.

#include "hop.h"

INLINE bool may_be_request(const struct packet *packet) {
    u8 roles = packet->is_egress ? ROLE_NAT_BACKEND
               : IN_XDP          ? ROLE_VIP
                                 : ROLE_VIP | ROLE_LOCAL_BACKEND;
    return likely_roles(&packet->tuple.destination) & roles;
}

INLINE bool may_be_reply(const struct packet *packet) {
    u8 roles = packet->is_egress ? ROLE_LOCAL_BACKEND : ROLE_NAT_BACKEND;
    return likely_roles(&packet->tuple.source) & roles;
}

// A peer has handed us a flow that we believe is elsewhere. It is never handed on: if the packet
// can start a session, the peer has placed it afresh, and it starts here.
INLINE int take_back(context *ctx, struct work *work) {
    struct packet *packet = &work->packet;
    if (packet->is_error || (packet->tuple.protocol == TCP && !opens_tcp(packet)))
        return drop(DROP_HANDED_OFF_TWICE);
    work->changing = work->found;
    return change(ctx, work, STATUS_ENDED, STAGE_FIND);
}

// The packet belongs to `work->found`.
INLINE int track(context *ctx, struct work *work) {
    struct packet *packet = &work->packet;
    struct binding *binding = binding_at(work->found.flow.binding);
    if (!binding)
        return drop(DROP_INTERNAL);
    if (is_handled_at_egress(binding, work->is_reply) != packet->is_egress)
        return leave(ctx, work);
    if (binding->delivery == DELIVERY_PEER && packet->is_handed_off)
        return take_back(ctx, work);
    // Only the hook that sends a packet on may track it, or one datagram would confirm itself.
    if (IN_XDP && (!leaves_this_node(binding) ||
                   (!work->is_reply && !xdp_can_send(&binding->hop, &packet->layout))))
        return VERDICT_PASS;

    u32 status = work->found.flow.status, next;
    if (packet->is_error)
        next = work->is_reply ? status_after_error(status, packet, ticks()) : status;
    else if (work->is_reply)
        next = status_after_reply(status, packet, ticks());
    else if (request_supersedes(status, packet, binding->abandoned))
        next = STATUS_ENDED;
    else
        next = status_after_request(status, packet, ticks());
    if (binding->delivery == DELIVERY_PEER)
        next = status_after_hand_off(next);
    if (next == status)
        return go(ctx, STAGE_RELAY);
    work->changing = work->found;
    return change(ctx, work, next, next == STATUS_ENDED ? STAGE_FIND : STAGE_RELAY);
}

INLINE bool find_reply(struct work *work) {
    struct tuple *seen = &work->translated;
    tuple_reverse(seen, &work->packet.tuple);
    return index_find(&work->found, seen, hash_tuple(seen, seen->is_v6), seen->is_v6);
}

int stage_find(context *ctx) {
    struct work *work = work_of(ctx);
    struct flow_lock *lock = the_lock();
    if (!work || !lock)
        return VERDICT_DROP;
    struct tuple *tuple = &work->packet.tuple;

    work->is_reply = !work->errand_kind && may_be_reply(&work->packet) && find_reply(work);
    if (!READ_ONCE(work->is_reply)) {
        if (!may_be_request(&work->packet))
            return leave(ctx, work);
        u64 key = key_of_tuple(tuple, tuple->is_v6);
        u64 hash = hash_key(key, &tuple->destination, tuple->protocol, tuple->is_v6);
        work->stamp = READ_ONCE(*stamp_of(lock, hash));
        work->has_flow = flow_find(&work->found, tuple, key, hash);
        if (!IN_XDP && work->errand_kind)
            return go(ctx, STAGE_SYNC);
        if (!READ_ONCE(work->has_flow))
            return go(ctx, STAGE_ADMIT);
    }
    return track(ctx, work);
}

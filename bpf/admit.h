// Stage `admit`: whether a packet with no flow may start one, and among which backends.

#include "choose.h"
#include "frontend.h"

// Gives traffic that goes straight to a backend a flow, which keeps its port unless one of ours
// has it. The node's ephemeral ports are outside the NAT range, so they need none.
INLINE int admit_direct(context *ctx, struct work *work) {
    struct packet *packet = &work->packet;
    if (IN_XDP || packet->is_error || packet->tcp_flags & RST || work->errand_kind)
        return leave(ctx, work);
    enum role role = packet->is_egress ? ROLE_NAT_BACKEND : ROLE_LOCAL_BACKEND;
    struct frontend *frontend = frontend_for(&packet->tuple, role);
    struct binding *binding = frontend ? binding_at(frontend->direct_binding) : NULL;
    struct settings *settings = the_settings();
    if (!binding || !settings)
        return leave(ctx, work);
    if (packet->is_egress && !(is_nat_port(settings, packet->tuple.source_port) &&
                               address_equal(&packet->tuple.source, &binding->source, true)))
        return leave(ctx, work);
    work->frontend.affinity = AFFINITY_NONE;
    return open_flow(ctx, work, frontend->direct_binding);
}

// In a pool, word of a stray segment's flow may be on its way, and a reset would end it.
INLINE bool may_be_a_peers(const struct packet *packet) {
    struct settings *settings = the_settings();
    return settings && settings->pool_port && !packet->is_handed_off;
}

int stage_admit(context *ctx) {
    struct work *work = work_of(ctx);
    if (!work)
        return VERDICT_DROP;
    struct packet *packet = &work->packet;
    struct tuple *tuple = &packet->tuple;
    struct frontend *frontend = packet->is_egress ? NULL : frontend_for(tuple, ROLE_VIP);
    if (!frontend)
        return admit_direct(ctx, work);

    work->frontend = *frontend;
    if (!address_is_a_host(&tuple->source, tuple->is_v6) ||
        address_equal(&tuple->source, &tuple->destination, true))
        return drop(DROP_BAD_SOURCE);
    if (!find_group(&work->frontend, &tuple->source))
        return drop(DROP_SOURCE_DENIED);
    if (packet->is_error || packet->tcp_flags & RST)
        return drop(DROP_NO_FLOW);
    if (tuple->protocol == TCP && !opens_tcp(packet))
        return may_be_a_peers(packet) ? drop(DROP_NO_FLOW) : refuse(ctx, work, DROP_NO_FLOW);

    work->keeps_affinity = false;
    bool joins = work->frontend.affinity == AFFINITY_JOIN;
    work->is_stranger = joins && !is_newcomer(&tuple->source, work->frontend.service);
    u32 binding = joins ? follow_affinity(work) : 0;
    return binding ? open_flow(ctx, work, binding) : start_choosing(ctx, work);
}

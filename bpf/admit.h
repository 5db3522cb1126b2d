// Stage `admit`: whether a packet with no flow may start one, and among which backends.

#include "select.h"

INLINE struct frontend *frontend_for(const struct tuple *tuple, enum role role) {
    struct frontend_key key = {
        KEY_BITS(key), tuple->destination, role, tuple->protocol, tuple->destination_port,
    };
    return frontends.lookup(&key);
}

// Applies sourceRanges and rules.
INLINE bool find_group(struct frontend *frontend, const struct address *client) {
    if (frontend->sources) {
        struct source_key key = {KEY_BITS(key), {frontend->sources, frontend->sources >> 32}};
        key.address = *client;
        u64 *group = source_groups.lookup(&key);
        if (group)
            frontend->route.group = *group;
    }
    return frontend->route.group;
}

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

// The binding of the client's own backend, or 0 if it must be placed afresh. A session in
// progress stays on a backend that is draining or full; a client that merely was there does not.
INLINE u32 follow_affinity(struct work *work) {
    struct address *client = &work->packet.tuple.source;
    struct affinity *affinity = affinity_of(client, &work->frontend);
    u32 row = affinity ? affinity->row : 0;
    struct backend *backend = backend_at(row);
    struct zone *zone = backend ? zone_at(backend->zone) : NULL;
    if (!affinity || !zone || (work->packet.is_handed_off && backend->is_remote))
        return 0;
    u32 number = binding_number(&work->frontend.route, row);
    struct binding *binding = binding_at(number);
    if (!number || !binding) {
        work->keeps_affinity = backend->usable; // a rule sends just this flow elsewhere
        return 0;
    }
    if (binding->abandoned)
        return 0;
    bool is_open = backend->usable && !must_refuse(backend, zone);
    if (!is_open && seconds_since(affinity) >= 0 && !visit_of(client, row))
        return 0;
    renew(affinity);
    return number;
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
    u32 binding = work->frontend.affinity == AFFINITY_JOIN ? follow_affinity(work) : 0;
    return binding ? open_flow(ctx, work, binding) : start_choosing(ctx, work);
}

// From a destination and a client, to those who may take the session.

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

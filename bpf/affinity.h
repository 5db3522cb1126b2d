// ClientIP affinity. A client is a newcomer until a flow of its is confirmed, so that a flood of
// forged sources can push out only other newcomers.

#include "work.h"

#define NEWCOMER_SECONDS (TIMEOUT_DATAGRAM / SECOND)

INLINE struct visit *visit_of(const struct address *client, u32 row) {
    struct client_key key = {*client, row};
    return visits.lookup(&key);
}

INLINE struct visit *open_visit(const struct address *client, u32 row) {
    struct client_key key = {*client, row};
    struct visit none = {};
    return visits.lookup_or_try_init(&key, &none);
}

INLINE void close_visit(const struct address *client, u32 row) {
    struct client_key key = {*client, row};
    visits.delete(&key);
}

INLINE u32 sessions_of_visit(const struct visit *visit) {
    return visit->leading ?: visit->joining > 0;
}

INLINE bool is_still_theirs(const struct affinity *affinity) {
    struct backend *backend = backend_at(affinity->row);
    return backend && backend->identity == affinity->identity;
}

// While a peer holds a client's session, the daemon sets `seen` in the future.
INLINE s32 seconds_since(const struct affinity *affinity) {
    return seconds() - affinity->seen;
}

// Where this client last went, if that still binds it.
INLINE struct affinity *affinity_of(const struct address *client, const struct frontend *frontend) {
    struct client_key key = {*client, frontend->service};
    struct affinity *newcomer = newcomers.lookup(&key), *settled = affinities.lookup(&key);
    s32 timeout = frontend->affinity_seconds;
    if (newcomer && !is_still_theirs(newcomer))
        newcomer = NULL;
    if (newcomer && seconds_since(newcomer) <= NEWCOMER_SECONDS)
        return newcomer;
    if (settled && is_still_theirs(settled) &&
        (seconds_since(settled) <= timeout || visit_of(client, settled->row)))
        return settled;
    // A client that only ever sends lone datagrams never settles.
    return newcomer && seconds_since(newcomer) <= timeout ? newcomer : NULL;
}

INLINE void renew(struct affinity *affinity) {
    if (seconds_since(affinity) > 0)
        affinity->seen = seconds();
}

INLINE bool is_newcomer(const struct address *client, u64 service) {
    struct client_key key = {*client, service};
    return newcomers.lookup(&key);
}

// False if the client was a stranger, and another CPU has placed it since.
INLINE bool remember_newcomer(const struct address *client, u64 service, u32 row,
                              bool is_stranger) {
    struct client_key key = {*client, service};
    struct backend *backend = backend_at(row);
    if (!backend)
        return true;
    struct affinity affinity = {backend->identity, row, seconds()};
    if (is_stranger)
        return newcomers.insert(&key, &affinity) != -EEXIST;
    newcomers.update(&key, &affinity);
    return true;
}

// A confirmed flow settles its client, if it went where the client was last sent.
INLINE void settle_client(const struct address *client, const struct binding *binding) {
    struct client_key key = {*client, binding->service};
    struct affinity *affinity = newcomers.lookup(&key);
    if (affinity && affinity->row == binding->row) {
        struct affinity settled = {affinity->identity, affinity->row, seconds()};
        if (!affinities.update(&key, &settled))
            newcomers.delete(&key);
        return;
    }
    affinity = affinities.lookup(&key);
    if (affinity && affinity->row == binding->row)
        renew(affinity);
}

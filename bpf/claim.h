// Stage `claim`: a slot, and a port that no other flow shows to the backend.
//
// No helper may be called under a spin lock, so this searches first, then checks under the lock
// that nothing it relied on has changed. If something has, the packet starts again at `find`,
// which is how two CPUs that race for one flow come to agree.

#include "find.h"

#define PORT_ATTEMPTS 16
#define POLITE_PORT_ATTEMPTS 10 // before a flow that makes way gives up its port
#define NOWHERE (~0U)

// An unconfirmed flow makes way once it is this old, halved for each try that has failed. So a
// flood displaces its own oldest flows, and not the handshake that began a moment ago.
#define GRACE (SECOND / 2)

INLINE bool makes_way(u32 status, u64 now, bool is_pressed, u32 tries) {
    if (is_pressed && !flow_is_held(status))
        return flow_age(status, now) >= GRACE >> tries;
    return flow_has_expired(status, now);
}

INLINE u16 port_to_try(const struct work *work, const struct binding *binding,
                       const struct settings *settings, u64 hash) {
    if (work->errand_kind == ERRAND_ADOPT)
        return work->found.flow.nat_port;
    if (work->port_attempts)
        return nat_port(settings, mix(hash + work->port_attempts + work->salt, SEED_0));
    // The same client port gives the same NAT port, so a backend's TIME_WAIT sees one client.
    return binding->delivery == DELIVERY_NAT ? nat_port(settings, hash >> 16)
                                             : work->packet.tuple.source_port;
}

INLINE u32 free_index_way(const struct index_bucket *index, u64 hash) {
#pragma nounroll
    for (u32 step = 0; step < INDEX_WAYS; step++)
        if (!READ_ONCE(index->references[index_way(hash, step)]))
            return index_way(hash, step);
    return NOWHERE;
}

INLINE bool gives_up_slot(u32 status, u64 now, const struct totals *totals, u32 probe) {
    return makes_way(status, now, READ_ONCE(totals->flows) >= MAX_FLOWS, probe);
}

// Sets `work->slot` to a slot that is free or whose flow makes way, and `work->probe`.
INLINE bool find_slot(struct work *work, u64 hash, const struct totals *totals) {
    u64 now = ticks();
#pragma nounroll
    for (u32 probe = 0; probe < PROBES; probe++) {
        u32 number = bucket_number(hash, probe);
        struct bucket *bucket = bucket_at(number);
        if (!bucket)
            return false;
        // Ranks the ways without branching: free, then not held, then by age.
        u64 best = 0;
#pragma unroll
        for (u64 way = 0; way < WAYS; way++) {
            u64 value = value_of_flow(&bucket->ways[way]);
            u32 status = value >> 32;
            u64 is_free = ((value & 0xffff) - 1) >> 63, age = (u32)(flow_age(status, now) + 4096);
            u64 rank = is_free << 41 | (u64)(flow_is_held(status) ^ 1) << 40 | age << 2 | way;
            opaque(rank);
            best += (rank - best) & (s64)(best - rank) >> 63;
        }
        opaque(best);
        work->slot = number * WAYS + best % WAYS;
        work->probe = probe;
        u64 value = value_of_flow(&bucket->ways[best % WAYS]);
        if (!(u16)value) {
            if (READ_ONCE(totals->held) < MAX_FLOWS)
                return true;
        } else if (gives_up_slot(value >> 32, now, totals, probe)) {
            return READ_ONCE(totals->held) < MAX_FLOWS || flow_is_held(value >> 32);
        }
        if (READ_ONCE(totals->held) >= MAX_FLOWS)
            return false;
    }
    return false;
}

INLINE int cannot_claim(context *ctx, struct work *work, const struct binding *binding,
                        enum drop reason) {
    return is_direct(binding) && !work->errand_kind ? leave(ctx, work) : drop(reason);
}

INLINE int try_another_port(context *ctx, struct work *work, const struct binding *binding) {
    bool is_midstream = work->packet.tuple.protocol == TCP && !opens_tcp(&work->packet);
    if (++work->port_attempts >= PORT_ATTEMPTS || is_midstream || work->errand_kind)
        return cannot_claim(ctx, work, binding, DROP_NO_PORT);
    work->salt = chance();
    return go(ctx, STAGE_CLAIM);
}

INLINE void debit(struct backend *backend, struct zone *zone, u32 now) {
    backend->attempts++;
    zone->pending++;
    zone->placed++;
    if (!backend->pending++)
        backend->pending_since = now;
}

// Stores `work->found`, unless another CPU got in the way.
INLINE bool insert(struct work *work) {
    u32 slot = work->slot, home = bucket_number(work->hash, 0), now = ticks();
    struct flow_lock *lock = the_lock();
    struct totals *totals = the_totals();
    struct flow *flow = flow_at(slot);
    struct address *client = client_at(slot);
    struct spill *spill = spill_at(home);
    struct index_bucket *index = index_at(index_number(work->index_hash));
    struct binding *binding = binding_at(work->found.flow.binding);
    struct backend *backend = binding ? backend_at(binding->row) : NULL;
    struct zone *zone = backend ? zone_at(backend->zone) : NULL;
    if (!lock || !totals || !flow || !client || !spill || !index || !zone)
        return false;
    u32 *reference = &index->references[READ_ONCE(work->index_way) % INDEX_WAYS];
    u8 *stamp = stamp_of(lock, work->hash), *index_stamp = stamp_of(lock, work->index_hash);

    bpf_spin_lock(&lock->lock);
    bool is_clear =
        *stamp == work->stamp && !flow->binding &&
        (!totals->frozen || work->errand_kind == ERRAND_ADOPT) &&
        (work->index_way == NOWHERE || (*index_stamp == work->index_stamp && !*reference));
    if (is_clear) {
        if (binding->is_v6)
            *client = work->found.client;
        if (slot / WAYS != home) {
            spill->flows++;
            if (spill->reach < work->probe)
                spill->reach = work->probe;
        }
        barrier(); // the key goes in last: it is what readers look for
        READ_ONCE(((u64 *)flow)[1]) = value_of_flow(&work->found.flow);
        READ_ONCE(((u64 *)flow)[0]) = key_of_flow(&work->found.flow);
        if (work->index_way != NOWHERE)
            READ_ONCE(*reference) = index_reference(work->index_hash, slot);
        barrier();
        ++*stamp;
        ++*index_stamp;
        totals->flows++;
        totals->held += flow_is_held(work->found.flow.status);
        binding->flows += work->errand_kind != ERRAND_ADOPT; // which is on the books already
        if (!work->errand_kind)
            debit(backend, zone, now);
    }
    bpf_spin_unlock(&lock->lock);
    work->found.slot = slot;
    return is_clear;
}

enum port_search {
    PORT_FOUND,
    PORT_TAKEN,
    PORT_MAKES_WAY
};

// Tries one port. If its flow makes way, that is left in `work->changing`.
INLINE enum port_search find_port(struct work *work, const struct binding *binding,
                                  const struct settings *settings, struct flow_lock *lock) {
    struct tuple *seen = &work->translated;
    work->found.flow.nat_port = port_to_try(work, binding, settings, work->hash);
    request_tuple(seen, &work->found.flow, &work->found.client, binding);
    work->index_hash = hash_tuple(seen, seen->is_v6);
    work->index_stamp = READ_ONCE(*stamp_of(lock, work->index_hash));
    if (index_find(&work->changing, seen, READ_ONCE(work->index_hash), seen->is_v6)) {
        u32 tries = work->port_attempts - POLITE_PORT_ATTEMPTS;
        bool is_pressed = work->port_attempts >= POLITE_PORT_ATTEMPTS;
        u32 status = work->changing.flow.status;
        return makes_way(status, ticks(), is_pressed, 2 * tries & 15) &&
                       work->errand_kind != ERRAND_ADOPT
                   ? PORT_MAKES_WAY
                   : PORT_TAKEN;
    }
    barrier();
    struct index_bucket *index = index_at(index_number(work->index_hash));
    work->index_way = index ? free_index_way(index, work->index_hash) : NOWHERE;
    return READ_ONCE(work->index_way) == NOWHERE ? PORT_TAKEN : PORT_FOUND;
}

int stage_claim(context *ctx) {
    struct work *work = work_of(ctx);
    struct settings *settings = the_settings();
    struct totals *totals = the_totals();
    struct flow_lock *lock = the_lock();
    struct binding *binding = work ? binding_at(work->found.flow.binding) : NULL;
    if (!settings || !totals || !lock || !binding)
        return VERDICT_DROP;

    struct tuple *tuple = &work->packet.tuple;
    struct flow *flow = &work->found.flow;
    u64 key = *(u64 *)flow = key_of_tuple(tuple, tuple->is_v6);
    work->hash = hash_key(key, &tuple->destination, tuple->protocol, tuple->is_v6);
    work->found.client = tuple->source;
    if (work->errand_kind == ERRAND_ADOPT)
        work->stamp = *stamp_of(lock, work->hash);
    else if (totals->frozen)
        return cannot_claim(ctx, work, binding, DROP_RESIZING);
    else
        flow->status = flow_stamp(flow->status, ticks());

    if (!find_slot(work, READ_ONCE(work->hash), totals))
        return cannot_claim(ctx, work, binding, DROP_TABLE_FULL);
    barrier();
    struct flow *occupant = flow_at(work->slot);
    if (occupant && sight(&work->changing, occupant, work->slot)) {
        // Judged again: another CPU may just have filled the slot, perhaps with this very flow.
        return gives_up_slot(work->changing.flow.status, ticks(), totals, work->probe)
                   ? change(ctx, work, STATUS_ENDED, STAGE_CLAIM)
                   : go(ctx, STAGE_CLAIM);
    }

    work->index_way = NOWHERE; // a peer's replies never come this way
    if (binding->delivery != DELIVERY_PEER) {
        enum port_search port = find_port(work, binding, settings, lock);
        if (port == PORT_MAKES_WAY)
            return change(ctx, work, STATUS_ENDED, STAGE_CLAIM);
        if (port == PORT_TAKEN)
            return try_another_port(ctx, work, binding);
    }
    barrier();
    if (insert(work) && work->errand_kind)
        return finish_errand(work, true);
    return go(ctx, STAGE_FIND);
}

// Stage `update`: the one place where a flow's status changes. Every count moves with it, under
// the lock, which is what keeps them exact.

#include "select.h"
#include "stage.h"

#define HAS_AFFINITY (FLOW_JOINS | FLOW_LEADS)

// Everything that a change touches, looked up before the lock is taken.
struct books {
    struct flow *flow;
    struct binding *binding;
    struct backend *backend;
    struct zone *zone;
    struct totals *totals;
    struct visit *visit;
};

INLINE u32 has_gained(u32 before, u32 after, enum flow_state flag) {
    return has(after & ~before, flag);
}

INLINE void recount_sessions(const struct books *books, u32 before, u32 after) {
    u32 gained = flow_is_counted(after) - flow_is_counted(before);
    struct visit *visit = books->visit;
    if (visit) {
        u32 sessions = sessions_of_visit(visit);
        visit->leading += gained * has(before, FLOW_LEADS);
        visit->joining += gained * has(before, FLOW_JOINS);
        visit->deleted = !(visit->leading | visit->joining);
        gained = sessions_of_visit(visit) - sessions;
    }
    books->backend->sessions += gained;
    books->zone->sessions += gained;
    books->backend->started += gained == 1;
}

INLINE void recount(const struct books *books, u32 before, u32 after) {
    struct backend *backend = books->backend;
    recount_sessions(books, before, after);
    u32 pending = flow_is_pending(after) - flow_is_pending(before);
    backend->pending += pending;
    books->zone->pending += pending;
    backend->accepted += has_gained(before, after, FLOW_ACCEPTED);
    u32 was_connected = has(before, FLOW_ACCEPTED) & has(before, FLOW_TCP);
    backend->refused += has_gained(before, after, FLOW_BACKEND_RESET) & ~was_connected;
    books->totals->held += flow_is_held(after) - flow_is_held(before);
}

// Pending flows never close a backend, so a burst's excess is refused here, as it is confirmed.
INLINE bool is_over_cap(const struct books *books, u32 before, u32 after) {
    if (!(has_gained(before, after, FLOW_CONFIRMED) & flow_is_counted(after)) ||
        !is_held_here(books->binding))
        return false;
    bool joins_a_session = books->visit && sessions_of_visit(books->visit) &&
                           (before & FLOW_JOINS || !books->visit->leading);
    return !joins_a_session && must_refuse(books->backend, books->zone);
}

INLINE void erase(const struct books *books, struct work *work, struct spill *spill,
                  struct index_bucket *index) {
    u32 reference = work->reference;
#pragma nounroll
    for (u32 way = 0; way < INDEX_WAYS; way++)
        if (index->references[way] == reference) {
            index->references[way] = 0;
            break;
        }
    READ_ONCE(((u64 *)books->flow)[0]) = 0;
    READ_ONCE(((u64 *)books->flow)[1]) = 0;
    if (work->changing.slot / WAYS != work->home && !--spill->flows)
        spill->reach = 0;
    books->binding->flows--;
    books->totals->flows--;
}

// Sets `work->home`, `work->index` and `work->reference` for the flow that is ending.
INLINE void locate(struct work *work, const struct binding *binding) {
    struct sighting *it = &work->changing;
    struct tuple seen;
    request_tuple(&seen, &it->flow, &it->client, binding);
    u64 hash = hash_tuple(&seen, binding->is_v6);
    work->index = index_number(hash);
    work->reference = index_reference(hash, it->slot);
    hash = hash_key(key_of_flow(&it->flow), &binding->vip, binding->protocol, binding->is_v6);
    work->home = bucket_number(hash, 0);
}

enum outcome {
    CHANGED,
    REFUSED,
    RACED,
    FROZEN
};

INLINE enum outcome commit(struct work *work, const struct books *books) {
    struct flow_lock *lock = the_lock();
    struct spill *spill = spill_at(work->home % BUCKETS);
    struct index_bucket *index = index_at(work->index % INDEX_BUCKETS);
    if (!lock || !spill || !index)
        return RACED;
    struct flow *expected = &work->changing.flow;
    enum outcome outcome = CHANGED;

    bpf_spin_lock(&lock->lock);
    u32 before = expected->status, after = READ_ONCE(work->next_status);
    if (books->totals->frozen) {
        outcome = FROZEN;
    } else if (key_of_flow(books->flow) != key_of_flow(expected) ||
               value_of_flow(books->flow) != value_of_flow(expected) ||
               (books->visit && books->visit->deleted)) {
        outcome = RACED;
    } else {
        if (after == STATUS_ENDED) {
            erase(books, work, spill, index);
            after = before | FLOW_ABORTED; // off every count
        } else {
            if (is_over_cap(books, before, after)) {
                after |= FLOW_ABORTED;
                outcome = REFUSED;
            }
            books->flow->status = expected->status = after;
        }
        recount(books, before, after);
    }
    work->ends_visit = outcome <= REFUSED && books->visit && books->visit->deleted;
    bpf_spin_unlock(&lock->lock);
    return outcome;
}

// If the ring is full, the next full exchange with our peers makes up for it.
INLINE void report(const struct work *work, u32 before) {
    bool has_ended = work->next_status == STATUS_ENDED;
    bool is_established = !has_ended && flow_is_established(work->changing.flow.status);
    if (is_established == flow_is_established(before))
        return;
    struct flow_event event = {work->changing, is_established,
                               has_ended && work->then != STAGE_FIND};
    flow_events.ringbuf_output(&event, sizeof(event), 0);
}

int stage_update(context *ctx) {
    struct work *work = work_of(ctx);
    if (!work)
        return VERDICT_DROP;
    struct sighting *it = &work->changing;
    struct books books = {
        .flow = flow_at(it->slot),
        .binding = binding_at(it->flow.binding),
        .totals = the_totals(),
    };
    books.backend = books.binding ? backend_at(books.binding->row) : NULL;
    books.zone = books.backend ? zone_at(books.backend->zone) : NULL;
    if (!books.flow || !books.zone || !books.totals)
        return drop(DROP_INTERNAL);

    u32 before = it->flow.status;
    if (work->next_status == STATUS_ENDED)
        locate(work, books.binding);
    if (before & HAS_AFFINITY && flow_is_counted(before) != flow_is_counted(work->next_status)) {
        books.visit = open_visit(&it->client, books.binding->row);
        if (!books.visit && !flow_is_counted(before)) // no space: count it as a session by itself
            work->next_status &= ~HAS_AFFINITY;
    }

    enum outcome outcome = commit(work, &books);
    barrier();
    if (work->ends_visit)
        close_visit(&it->client, books.binding->row);
    if (outcome <= REFUSED && is_held_here(books.binding))
        report(work, before);
    bool is_sync = work->errand_kind == ERRAND_VOUCH || work->errand_kind == ERRAND_RETRACT;
    if (outcome == RACED && (work->then != STAGE_DONE || is_sync))
        return go(ctx, STAGE_FIND);
    if (work->then == STAGE_DONE)
        return work->errand_kind ? finish_errand(work, outcome == CHANGED) : VERDICT_PASS;
    if (work->then != STAGE_RELAY)
        return outcome == FROZEN ? drop(DROP_RESIZING) : go(ctx, work->then);

    work->found.flow.status = it->flow.status;
    if (outcome == REFUSED)
        count_drop(DROP_NO_ROOM);
    else if (it->flow.status & HAS_AFFINITY && flow_is_held(it->flow.status))
        settle_client(&it->client, books.binding);
    return go(ctx, STAGE_RELAY);
}

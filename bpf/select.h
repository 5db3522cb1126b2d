// Stage `choose`: the backend for a new session. `Plan` in dispatcher/model/plan.py states the
// rule.

#include "affinity.h"

#define DRAWS 8
#define SMALL_GROUP 16 // comparing all of these costs less than drawing
#define MOST_PAGES 8   // leaves tail calls for the stages that follow

// Debits that stay unconfirmed this long are a flood, or one-shot datagrams. They still rank
// backends, but take up no room.
#define PATIENCE (SECOND / 2)

enum standing {
    INELIGIBLE,
    CAPPED,   // at maxSessions
    FULL,     // at its capacity
    PROMISED, // full, if its pending flows are all confirmed
    HAS_ROOM,
};

INLINE enum standing standing_of_rank(u32 rank) {
    return rank >> 16;
}

INLINE bool must_refuse(const struct backend *backend) {
    u32 taken = backend->sessions + backend->reserved;
    return taken >= backend->max_sessions || (backend->strict && taken >= backend->capacity);
}

INLINE u32 rank_of(const struct backend *backend, u32 now) {
    u32 taken = backend->sessions + backend->reserved;
    if (!backend->usable)
        return INELIGIBLE << 16;
    if (taken >= backend->max_sessions)
        return CAPPED << 16;
    if (taken >= backend->capacity)
        return FULL << 16;
    if (taken + backend->pending >= backend->capacity && now - backend->pending_since < PATIENCE)
        return PROMISED << 16;
    return HAS_ROOM << 16 | (u16)~backend->tier;
}

INLINE void consider(struct candidate *best, u32 row, u32 now) {
    struct backend *backend = backend_at(row);
    if (!backend)
        return;
    u32 rank = rank_of(backend, now);
    s64 taken = backend->sessions + backend->reserved + backend->pending;
    s64 score = backend->merit - backend->step * taken;
    if (rank > READ_ONCE(best->rank) || (rank == best->rank && score > READ_ONCE(best->score)))
        *best = (struct candidate){score, rank, row};
}

INLINE struct page *page_at(u64 group, u32 bank, u32 page) {
    struct page_key key = {group, bank, page};
    return pages.lookup(&key);
}

// Unseeded, so that every node and every restart sends a client the same way.
INLINE u64 public_hash(const struct work *work) {
    const struct tuple *tuple = &work->packet.tuple;
    u64 hash = work->frontend.affinity == AFFINITY_JOIN ? 0 : ports_of(tuple);
    for (int i = 0; i < 4; i++)
        hash = mix(hash + pair(i, tuple->source.word[i]), 0x9e3779b97f4a7c15);
    return hash;
}

INLINE void draw_from_table(struct work *work, const struct group *group, u32 now) {
    u64 number = work->frontend.route.group;
    struct table *table = tables.lookup(&number);
    if (!table || !table->slots)
        return;
    u64 bits = group->method == METHOD_HASH ? public_hash(work) : pair(chance(), chance());
#pragma nounroll
    for (int i = 0; i < DRAWS; i++) {
        bits = mix(bits + 1, 0xbf58476d1ce4e5b9);
        u32 slot = READ_ONCE(group->method) == METHOD_TURN ? table->turn++ % table->slots
                                                           : scale(bits >> 32, table->slots);
        struct page *page = page_at(number, table->bank, slot / PAGE_ROWS);
        if (page)
            consider(&work->best, page->rows[slot % PAGE_ROWS], now);
        if (READ_ONCE(group->method) != METHOD_BEST_DRAW &&
            standing_of_rank(READ_ONCE(work->best.rank)) == HAS_ROOM)
            return;
    }
}

// Starts at a random member, so that ties fall evenly.
INLINE void compare_page(struct work *work, const struct group *group, u32 number, u32 now) {
    struct page *page = page_at(work->frontend.route.group, BANK_MEMBERS, number);
    if (!page)
        return;
    u32 left = group->members - number * PAGE_ROWS;
    work->page_members = left < PAGE_ROWS ? left : PAGE_ROWS;
    u64 position = scale(chance(), work->page_members);
#pragma nounroll
    for (u32 i = 0; i < PAGE_ROWS; i++) {
        u64 members = READ_ONCE(work->page_members), index = position + i;
        if (i >= members)
            break;
        index -= members & (s64)(members - 1 - index) >> 63; // wraps, without a branch
        opaque(index);
        consider(&work->best, page->rows[index % PAGE_ROWS], now);
    }
}

INLINE u32 binding_number(const struct route *route, u32 row) {
    struct lane_key key = {route->lane ^ route->group, row};
    u16 *number = lanes.lookup(&key);
    return number ? *number : 0;
}

// Sends a new flow on to `claim`.
INLINE int open_flow(context *ctx, struct work *work, u32 binding) {
    if (work->errand_kind == ERRAND_PICK)
        return finish_errand(work, binding);
    u8 affinity = work->frontend.affinity;
    work->found.flow.binding = binding;
    work->found.flow.status = (work->packet.tuple.protocol == TCP ? FLOW_TCP : 0) |
                              (affinity == AFFINITY_JOIN ? FLOW_JOINS : 0) |
                              (affinity == AFFINITY_LEAD ? FLOW_LEADS : 0);
    work->port_attempts = 0;
    return go(ctx, STAGE_CLAIM);
}

INLINE int start_choosing(context *ctx, struct work *work) {
    work->best.rank = work->pages_compared = work->has_drawn = 0;
    work->best.score = 0;
    work->first_page = chance() >> 1;
    return go(ctx, STAGE_CHOOSE);
}

INLINE int settle_for_best(context *ctx, struct work *work, const struct group *group) {
    enum standing standing = standing_of_rank(work->best.rank);
    if (standing == INELIGIBLE)
        return refuse(ctx, work, DROP_NO_BACKEND);
    if (group->when_full == WHEN_FULL_WAIT && standing != HAS_ROOM)
        return drop(DROP_NO_ROOM);
    if (standing == CAPPED || (group->when_full == WHEN_FULL_REJECT && standing == FULL))
        return refuse(ctx, work, DROP_NO_ROOM);

    u32 binding = binding_number(&work->frontend.route, work->best.row);
    if (!binding) { // the table is a moment older than the group
        work->best.rank = work->pages_compared = 0;
        return go(ctx, STAGE_CHOOSE);
    }
    if (work->frontend.affinity && !work->keeps_affinity)
        remember_newcomer(&work->packet.tuple.source, work->frontend.service, work->best.row);
    return open_flow(ctx, work, binding);
}

int stage_choose(context *ctx) {
    struct work *work = work_of(ctx);
    if (!work)
        return VERDICT_DROP;
    u64 number = work->frontend.route.group;
    struct group *group = groups.lookup(&number);
    if (!group || !group->members)
        return refuse(ctx, work, DROP_NO_BACKEND);

    u32 now = ticks();
    bool draws = group->method == METHOD_BEST_DRAW ? group->members > SMALL_GROUP
                                                   : group->method != METHOD_COMPARE;
    if (draws && !work->has_drawn) {
        work->has_drawn = true;
        draw_from_table(work, group, now);
    }
    if (standing_of_rank(READ_ONCE(work->best.rank)) != HAS_ROOM) {
        u32 page_count = (group->members + PAGE_ROWS - 1) / PAGE_ROWS;
        compare_page(work, group, (work->first_page + work->pages_compared++) % page_count, now);
        if (standing_of_rank(READ_ONCE(work->best.rank)) != HAS_ROOM &&
            work->pages_compared < MOST_PAGES &&
            work->pages_compared * PAGE_ROWS < READ_ONCE(group->members))
            return go(ctx, STAGE_CHOOSE);
    }
    return settle_for_best(ctx, work, group);
}

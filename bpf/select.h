// Choosing the backend for a new session. `Plan` in dispatcher/model/plan.py states the rule.

#include "affinity.h"

#define DRAWS 8
#define SMALL_GROUP 16 // comparing all of these costs less than drawing
#define MOST_PAGES 8   // leaves tail calls for the stages that follow

// Debits that stay unconfirmed this long are a flood, or one-shot datagrams. They still rank
// backends, but take up no room.
#define PATIENCE (SECOND / 2)

#define DECISIVE 1 // the tier of a draw that is to be taken if it has room: above all others

enum standing {
    INELIGIBLE,
    CAPPED,      // at maxSessions, or its zone is at its bound
    LAST_RESORT, // a peer sent us the session a moment before it heard that we take no more
    FULL,        // at its capacity
    PROMISED,    // full, if its pending flows are all confirmed
    HAS_ROOM,
};

INLINE s32 taken_at(const struct backend *backend) {
    return backend->sessions + backend->reserved + backend->elsewhere;
}

INLINE s64 zone_bound(const struct zone *zone) {
    return zone->ladder[RUNGS - 1].until;
}

INLINE bool is_zone_capped(const struct zone *zone) {
    return zone->sessions + zone->sessions_offset >= zone_bound(zone);
}

INLINE bool must_refuse(const struct backend *backend, const struct zone *zone) {
    s32 taken = taken_at(backend);
    return taken >= backend->max_sessions || (backend->strict && taken >= backend->capacity) ||
           (backend->zone && is_zone_capped(zone));
}

INLINE enum standing standing_of(const struct backend *backend, u32 now) {
    s32 taken = taken_at(backend);
    if (taken >= backend->max_sessions)
        return CAPPED;
    if (taken >= backend->capacity)
        return FULL;
    bool is_promised = taken + (s32)backend->pending >= backend->capacity;
    return is_promised && now - backend->pending_since < PATIENCE ? PROMISED : HAS_ROOM;
}

// Without a branch, or the verifier would follow each rung for each member.
INLINE s64 zone_priority(const struct zone *zone) {
    s64 sessions = zone->sessions + zone->sessions_offset + zone->pending + zone->pending_offset;
    s64 placed = zone->placed + zone->placed_offset;
    s64 priority = zone->ladder[RUNGS - 1].base + zone->ladder[RUNGS - 1].step * placed;
#pragma unroll
    for (int i = RUNGS - 2; i >= 0; i--) {
        const struct rung *rung = &zone->ladder[i];
        s64 applies = (sessions - rung->until) >> 63;
        opaque(applies);
        priority ^= (priority ^ (rung->base + rung->step * placed)) & applies;
    }
    return priority + zone->handicap;
}

INLINE void weigh_zone(struct candidate *it, const struct zone *zone) {
    it->zone_priority = -zone_priority(zone);
    if (is_zone_capped(zone))
        it->standing = CAPPED;
}

INLINE bool outranks(const struct candidate *it, const struct candidate *best) {
    if (it->standing != best->standing)
        return it->standing > best->standing;
    if (it->zone_priority != best->zone_priority)
        return it->zone_priority > best->zone_priority;
    return it->tier != best->tier ? it->tier > best->tier : it->score > best->score;
}

INLINE void consider(struct work *work, u32 row, u32 now, bool is_decisive) {
    struct backend *backend = backend_at(row);
    if (!row || !backend || (work->packet.is_handed_off ? backend->is_remote : !backend->usable))
        return;
    // In `work`, where the verifier does not keep track of it.
    struct candidate *it = &work->next;
    it->standing = backend->usable ? standing_of(backend, now) : LAST_RESORT;
    it->zone_priority = 0;
    barrier();
    struct zone *zone = backend->zone ? zone_at(backend->zone) : NULL;
    if (zone)
        weigh_zone(it, zone);
    barrier();
    it->tier = it->standing != HAS_ROOM ? 0 : is_decisive ? DECISIVE : -(s64)backend->tier;
    it->score = backend->merit - (s64)backend->step * (taken_at(backend) + (s32)backend->pending);
    it->row = row;
    barrier();
    if (outranks(it, &work->best))
        work->best = *it;
}

INLINE bool has_found_room(struct work *work) {
    return READ_ONCE(work->best.standing) == HAS_ROOM;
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

// Each zone walks the table by itself, or zones that alternate would each get every other slot.
INLINE u32 *turn_of(struct work *work, struct table *table) {
    struct backend *best = backend_at(work->best.row);
    struct zone *zone = has_found_room(work) && best && best->zone ? zone_at(best->zone) : NULL;
    return zone ? &zone->turn : &table->turn;
}

INLINE void draw_from_table(struct work *work, const struct group *group, u32 now) {
    u64 number = work->frontend.route.group;
    struct table *table = tables.lookup(&number);
    if (!table || !table->slots)
        return;
    u32 *turn = turn_of(work, table);
    u64 bits = group->method == METHOD_HASH ? public_hash(work) : pair(chance(), chance());
#pragma nounroll
    for (int i = 0; i < DRAWS; i++) {
        bits = mix(bits + 1, 0xbf58476d1ce4e5b9);
        u32 slot = READ_ONCE(group->method) == METHOD_TURN ? (*turn)++ % table->slots
                                                           : scale(bits >> 32, table->slots);
        struct page *page = page_at(number, table->bank, slot / PAGE_ROWS);
        if (page)
            consider(work, page->rows[slot % PAGE_ROWS], now,
                     READ_ONCE(group->method) != METHOD_BEST_DRAW);
        if (READ_ONCE(work->best.tier) == DECISIVE)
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
        consider(work, page->rows[index % PAGE_ROWS], now, false);
    }
}

INLINE u32 binding_number(const struct route *route, u32 row) {
    struct lane_key key = {route->lane ^ route->group, row};
    u16 *number = lanes.lookup(&key);
    return number ? *number : 0;
}

INLINE bool uses_table(const struct work *work, const struct group *group) {
    if (group->method == METHOD_BEST_DRAW)
        return group->members > SMALL_GROUP && !group->has_zones;
    if (group->method == METHOD_TURN)
        return !work->packet.is_handed_off; // the peer has taken the turn already
    return group->method != METHOD_COMPARE;
}

INLINE void begin_choice(struct work *work) {
    work->best.standing = INELIGIBLE;
    work->pages_compared = work->has_drawn = work->best.tier = 0;
    work->first_page = chance() >> 1;
}

// Draws, or compares a page. False when there is nothing more to do.
INLINE bool improve_choice(struct work *work, const struct group *group) {
    u32 page_count = (group->members + PAGE_ROWS - 1) / PAGE_ROWS;
    bool compares = work->pages_compared < page_count && work->pages_compared < MOST_PAGES &&
                    (group->has_zones || !has_found_room(work));
    // Draws might miss the zone whose turn it is, so with zones all members are compared first.
    if (!work->has_drawn && uses_table(work, group) && !(group->has_zones && compares)) {
        work->has_drawn = true;
        draw_from_table(work, group, ticks());
        return true;
    }
    if (compares)
        compare_page(work, group, (work->first_page + work->pages_compared++) % page_count,
                     ticks());
    return compares;
}

// Why the best candidate will not do, if it will not.
INLINE enum drop judge_choice(const struct work *work, const struct group *group) {
    enum standing standing = work->best.standing;
    if (standing == INELIGIBLE)
        return DROP_NO_BACKEND;
    enum standing least = group->when_full == WHEN_FULL_WAIT     ? HAS_ROOM
                          : group->when_full == WHEN_FULL_REJECT ? PROMISED
                                                                 : LAST_RESORT;
    return standing < least ? DROP_NO_ROOM : DROP_NONE;
}

INLINE struct group *group_of(const struct work *work) {
    u64 number = work->frontend.route.group;
    return groups.lookup(&number);
}

// False if the client must follow another CPU's choice instead.
INLINE bool remember_choice(const struct work *work) {
    return !work->frontend.affinity || work->keeps_affinity ||
           remember_newcomer(&work->packet.tuple.source, work->frontend.service, work->best.row,
                             work->is_stranger);
}

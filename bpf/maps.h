// Every map that is pinned.

#include "types.h"

// Half as many slots again as flows: with PROBES tries, every one of MAX_FLOWS finds a slot.
#define BUCKETS (MAX_FLOWS * 3ULL / 2 / WAYS)
#define INDEX_BUCKETS (MAX_FLOWS / 6ULL)
#define BINDINGS (1 << 16)
#define ROWS (1 << 15)
#define ZONES (1 << 12)

#define MAP(kind, name, key, value, size, flags)                                                   \
    BPF_TABLE_PINNED(kind, key, value, name, size, PIN_DIR "/" #name, flags)
#define SHARED_ARRAY(name, value, size) MAP("array", name, u32, value, size, BPF_F_MMAPABLE)
#define SPARSE(kind, name, key, value, size) MAP(kind, name, key, value, size, BPF_F_NO_PREALLOC)

// Sized by MAX_FLOWS, and replaced together when that changes.
SHARED_ARRAY(flows, struct bucket, BUCKETS);
SHARED_ARRAY(flow_clients, struct address, BUCKETS *WAYS);
SHARED_ARRAY(flow_totals, struct totals, 1);
MAP("array", flow_spills, u32, struct spill, BUCKETS, 0);
MAP("array", flow_index, u32, struct index_bucket, INDEX_BUCKETS, 0);

// Replaced with the programs.
SHARED_ARRAY(build, struct build, 1);
MAP("prog", xdp_stages, u32, u32, STAGE_SLOTS, 0);
MAP("prog", tc_stages, u32, u32, STAGE_SLOTS, 0);

// Kept through every upgrade.
MAP("array", lock, u32, struct flow_lock, 1, 0);
SHARED_ARRAY(bindings, struct binding, BINDINGS);
SHARED_ARRAY(backends, struct backend, ROWS);
SHARED_ARRAY(zones, struct zone, ZONES);
SHARED_ARRAY(role_filter, struct role_filter, 1);
SHARED_ARRAY(settings, struct settings, 1);
SHARED_ARRAY(errands, struct errand, ERRANDS);
SHARED_ARRAY(errand_queue, struct errands, 1);
MAP("percpu_array", traffic, u32, struct two_way_traffic, ROWS, 0);
MAP("percpu_array", drops, u32, u64, DROP_SLOTS, 0);
SPARSE("hash", roles, struct role_key, u8, 1 << 17);
SPARSE("lpm_trie", frontends, struct frontend_key, struct frontend, 1 << 20);
SPARSE("lpm_trie", source_groups, struct source_key, u64, 1 << 20);
SPARSE("hash", lanes, struct lane_key, u16, 1 << 18);
SPARSE("hash", groups, u64, struct group, 1 << 15);
SPARSE("hash", tables, u64, struct table, 1 << 15);
SPARSE("hash", pages, struct page_key, struct page, 1 << 18);
SPARSE("hash", affinities, struct client_key, struct affinity, 1 << 18);
SPARSE("hash", visits, struct client_key, struct visit, 1 << 18);
SPARSE("hash", sockets, u64, struct socket, 1 << 18);
SPARSE("hash", vips, struct address, struct vip, 1 << 16);
SPARSE("hash", links, u32, struct link, 1 << 13);
SPARSE("lpm_trie", exits, struct prefix_key, u32, 1 << 13); // each route's interface
MAP("lru_hash", newcomers, struct client_key, struct affinity, 1 << 14, 0);
MAP("lru_hash", fragments, struct fragment_key, struct fragment, 1 << 13, 0);

// bcc has no macro for a pinned ring buffer.
#define RING(name, bytes)                                                                          \
    struct name##_table_t {                                                                        \
        int key;                                                                                   \
        u32 leaf;                                                                                  \
        int (*ringbuf_output)(void *, u64, u64);                                                   \
        u32 max_entries;                                                                           \
    };                                                                                             \
    __attribute__((section("maps/ringbuf:" PIN_DIR "/" #name))) struct name##_table_t name = {     \
        .max_entries = bytes}

RING(early_fragments, 1 << 19);
RING(flow_events, 1 << 19);

#if SIMULATED
SHARED_ARRAY(simulation, struct simulation, 1);
#endif

// The prefix length that asks a trie for its longest match.
#define KEY_BITS(key) ((sizeof(key) - sizeof((key).prefix_length)) * 8)

INLINE struct binding *binding_at(u32 number) {
    return bindings.lookup(&number);
}

INLINE struct backend *backend_at(u32 row) {
    return backends.lookup(&row);
}

INLINE struct zone *zone_at(u32 number) {
    return zones.lookup(&number);
}

INLINE struct link *link_at(u32 ifindex) {
    return links.lookup(&ifindex);
}

INLINE struct totals *the_totals(void) {
    u32 only = 0;
    return flow_totals.lookup(&only);
}

INLINE struct flow_lock *the_lock(void) {
    u32 only = 0;
    return lock.lookup(&only);
}

INLINE struct settings *the_settings(void) {
    u32 only = 0;
    return settings.lookup(&only);
}

// Where a packet goes next. The daemon resolves backends; clients are looked up as they come.

#include "stage.h"

enum {
    FAMILY_V4 = 2,
    FAMILY_V6 = 10
};

INLINE bool xdp_can_send(const struct hop *hop, const struct layout *layout) {
    return hop->state == HOP_READY && layout->end - layout->network <= hop->mtu &&
           layout->hop_limit > 1;
}

INLINE bool leaves_this_node(const struct binding *binding) {
    return binding->delivery == DELIVERY_NAT || binding->delivery == DELIVERY_PEER;
}

struct known_hop {
    struct address destination;
    struct hop hop;
    u32 since;
};

// A route lookup costs more than the rest of a reply, so its result is kept for a moment.
#define KNOWN_HOPS 2048
#define HOP_LIFETIME (SECOND / 2)
BPF_PERCPU_ARRAY(known_hops, struct known_hop, KNOWN_HOPS);

// The kernel looks nothing up for an interface that does not forward. The daemon's copy of the
// routes then names the interface, and bpf_redirect_neigh finds the rest.
INLINE u32 exit_for(const struct address *destination) {
    struct prefix_key key = {KEY_BITS(key), *destination};
    u32 *ifindex = exits.lookup(&key);
    return ifindex ? *ifindex : 0;
}

INLINE void look_up_hop(context *ctx, struct hop *hop, const struct tuple *to, bool is_v6) {
    struct bpf_fib_lookup route = {
        .family = is_v6 ? FAMILY_V6 : FAMILY_V4,
        .ifindex = ifindex_of(ctx),
    };
    if (is_v6) {
        *(struct address *)route.ipv6_src = to->source;
        *(struct address *)route.ipv6_dst = to->destination;
    } else {
        route.ipv4_src = to->source.word[3];
        route.ipv4_dst = to->destination.word[3];
    }
    int result = bpf_fib_lookup(ctx, &route, sizeof(route), 0);
    bool is_resolved = result == BPF_FIB_LKUP_RET_SUCCESS;
    if (is_resolved || result == BPF_FIB_LKUP_RET_NO_NEIGH)
        hop->ifindex = route.ifindex;
    else
        hop->ifindex = IN_XDP ? 0 : exit_for(&to->destination);
    struct link *link = link_at(hop->ifindex);
    hop->mtu = link ? link->mtu : 0xffff;
    hop->state = HOP_UNRESOLVED;
    if (!is_resolved || !link)
        return;
    u16 *macs = (u16 *)hop->macs;
    for (int i = 0; i < 3; i++) {
        macs[i] = ((u16 *)route.dmac)[i];
        macs[i + 3] = ((u16 *)route.smac)[i];
    }
    hop->state = link->takes_xdp ? HOP_READY : HOP_STACK;
}

INLINE struct known_hop *place_of_hop(const struct tuple *to, bool is_v6) {
    u64 both = pair(address_digest(&to->destination, is_v6), to->source.word[3]);
    u32 number = scale(both * SEED_0 >> 32, KNOWN_HOPS);
    return known_hops.lookup(&number);
}

INLINE bool is_hop_for(const struct known_hop *known, const struct tuple *to) {
    return (u32)ticks() - known->since <= HOP_LIFETIME && known->hop.state != HOP_UNRESOLVED &&
           address_equal(&known->destination, &to->destination, true);
}

// The hop for a reply that has been translated to `to`, if it is known already.
INLINE struct hop *known_hop_to(const struct tuple *to, bool is_v6) {
    struct known_hop *known = place_of_hop(to, is_v6);
    return likely(known && is_hop_for(known, to)) ? &known->hop : NULL;
}

INLINE struct hop *hop_to_client(context *ctx, const struct tuple *to, bool is_v6) {
    struct known_hop *known = place_of_hop(to, is_v6);
    if (unlikely(!known))
        return NULL;
    if (unlikely(!is_hop_for(known, to))) {
        known->destination = to->destination;
        known->since = ticks();
        look_up_hop(ctx, &known->hop, to, is_v6);
    }
    return &known->hop;
}

// What a flow's packets become, and what that does to their checksums.

#include "packet.h"

#define LOWEST_NAT_PORT 1024
#define ALL_NAT_PORTS (65536 - LOWEST_NAT_PORT)

INLINE bool is_direct(const struct binding *binding) {
    return binding->delivery >= DELIVERY_DIRECT_IN;
}

// Whether this node is the one that translates the flow's session, and sees its replies.
INLINE bool is_held_here(const struct binding *binding) {
    return binding->delivery <= DELIVERY_NAT;
}

// Whether the flow's packets in this direction are ours to handle at egress, or at ingress.
INLINE bool is_handled_at_egress(const struct binding *binding, bool is_reply) {
    if (is_reply)
        return binding->delivery == DELIVERY_LOCAL || binding->delivery == DELIVERY_DIRECT_IN;
    return binding->delivery == DELIVERY_DIRECT_OUT;
}

// A request, as the backend sees it.
INLINE void request_tuple(struct tuple *to, const struct flow *flow, const struct address *client,
                          const struct binding *binding) {
    if (binding->delivery == DELIVERY_NAT)
        to->source = binding->source;
    else
        to->source = *client;
    to->destination = binding->backend;
    to->source_port = flow->nat_port;
    to->destination_port = big16(big16(flow->service_port) + binding->port_shift);
    to->protocol = binding->protocol;
    to->is_v6 = binding->is_v6;
}

// A reply, as the client sees it.
INLINE void reply_tuple(struct tuple *to, const struct flow *flow, const struct address *client,
                        const struct binding *binding) {
    to->source = binding->vip;
    to->destination = *client;
    to->source_port = flow->service_port;
    to->destination_port = flow->client_port;
    to->protocol = binding->protocol;
    to->is_v6 = binding->is_v6;
}

INLINE u16 nat_port(const struct settings *settings, u32 bits) {
    u32 first = settings->first_nat_port - LOWEST_NAT_PORT;
    return big16(LOWEST_NAT_PORT + (first + scale(bits, settings->nat_ports)) % ALL_NAT_PORTS);
}

INLINE bool is_nat_port(const struct settings *settings, u16 port) {
    u32 number = big16(port);
    u32 position = (number + ALL_NAT_PORTS - settings->first_nat_port) % ALL_NAT_PORTS;
    return number >= LOWEST_NAT_PORT && position < settings->nat_ports;
}

// A *change* is what a rewrite adds to a ones' complement sum (RFC 1624), not yet folded.
INLINE u64 word_change(u32 from, u32 to) {
    return (u64)(from ^ ~0U) + to;
}

INLINE u64 address_change(const struct address *from, const struct address *to, bool is_v6) {
    u64 change = word_change(from->word[3], to->word[3]);
    if (is_v6)
        for (int i = 0; i < 3; i++)
            change += word_change(from->word[i], to->word[i]);
    return change;
}

INLINE u64 addresses_change(const struct tuple *from, const struct tuple *to, bool is_v6) {
    return address_change(&from->source, &to->source, is_v6) +
           address_change(&from->destination, &to->destination, is_v6);
}

INLINE u32 ports_of(const struct tuple *tuple) {
    return (u32)tuple->destination_port << 16 | tuple->source_port;
}

// Good for sums of up to 48 bits. The factor is (2^64 - 1) / 0xffff, so the top of the product is
// the remainder by 0xffff, or 0xffff for a multiple: what folding the carries in would give.
INLINE u16 fold(u64 sum) {
    return sum * 0x0001000100010001 >> 48;
}

INLINE u16 checksum_after(u16 checksum, u64 change) {
    return ~fold((checksum ^ 0xffff) + change);
}

// One hop less: the limit is the first byte of its word in IPv4, and the second in IPv6.
#define V4_HOP_CHANGE 0xfffe
#define V6_HOP_CHANGE 0xfeff

// Rewrites an IP header in place, and returns the change in its addresses. `hops` is 0 or 1.
INLINE u64 rewrite_network(void *ip, const struct tuple *from, const struct tuple *to, bool is_v6,
                           u8 hops) {
    u64 change = addresses_change(from, to, is_v6);
    if (is_v6) {
        struct ipv6 *v6 = ip;
        v6->source = to->source;
        v6->destination = to->destination;
        v6->hop_limit -= hops;
    } else {
        struct ipv4 *v4 = ip;
        v4->source = to->source.word[3];
        v4->destination = to->destination.word[3];
        v4->hop_limit -= hops;
        v4->checksum = checksum_after(v4->checksum, change + hops * V4_HOP_CHANGE);
    }
    return change;
}

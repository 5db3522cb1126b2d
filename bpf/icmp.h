// ICMP errors about our flows. One is treated as a packet of the flow, going the other way from
// the packet that it quotes.

#include "skb.h"

enum {
    V4_ECHO_REPLY = 0,
    V4_UNREACHABLE = 3,
    V4_ECHO = 8,
    V4_TIME_EXCEEDED = 11,
    V4_BAD_PARAMETER = 12,
    V4_CODE_PORT = 3,
    V4_CODE_TOO_BIG = 4,
};

enum {
    V6_UNREACHABLE = 1,
    V6_TOO_BIG = 2,
    V6_BAD_PARAMETER = 4,
    V6_ECHO = 128,
    V6_ECHO_REPLY = 129,
    V6_CODE_PORT = 4,
};

INLINE bool is_icmp_error(u8 type, bool is_v6) {
    if (is_v6)
        return type >= V6_UNREACHABLE && type <= V6_BAD_PARAMETER;
    return type == V4_UNREACHABLE || type == V4_TIME_EXCEEDED || type == V4_BAD_PARAMETER;
}

INLINE bool is_port_unreachable(const struct icmp *icmp, bool is_v6) {
    return is_v6 ? icmp->type == V6_UNREACHABLE && icmp->code == V6_CODE_PORT
                 : icmp->type == V4_UNREACHABLE && icmp->code == V4_CODE_PORT;
}

// False unless the error quotes TCP or UDP that came from the host it is addressed to.
INLINE bool parse_error(struct __sk_buff *skb, struct work *work, const struct icmp *icmp) {
    struct packet *packet = &work->packet;
    struct tuple *quoted = &work->translated;
    bool is_v6 = packet->tuple.is_v6;
    if (parse_network(skb, quoted, &packet->quote, packet->layout.transport + sizeof(*icmp), is_v6))
        return false;
    barrier();
    struct udp ports; // RFC 792 promises eight bytes
    if ((quoted->protocol != TCP && quoted->protocol != UDP) ||
        packet->quote.piece == LATER_FRAGMENT ||
        packet->quote.transport + sizeof(ports) > packet->layout.end ||
        !LOAD(skb, packet->quote.transport, &ports) ||
        !address_equal(&quoted->source, &packet->tuple.destination, true))
        return false;
    quoted->source_port = ports.source_port;
    quoted->destination_port = ports.destination_port;
    packet->is_error = true;
    packet->is_refusal = is_port_unreachable(icmp, packet->tuple.is_v6);
    packet->sender = packet->tuple.source;
    tuple_reverse(&packet->tuple, quoted);
    return true;
}

// Rewrites the quote, and returns what that adds to the error's own checksum; or -1.
INLINE s64 rewrite_quote(struct __sk_buff *skb, struct packet *packet, const struct tuple *to) {
    struct tuple quoted;
    tuple_reverse(&quoted, to);
    u64 addresses = fold(addresses_change(&packet->tuple, to, true));
    u64 ports = fold(word_change(ports_of(&packet->tuple), ports_of(to)));
    if (!store_addresses(skb, &packet->quote, &quoted, addresses, 0) ||
        !store_ports(skb, &packet->quote, &quoted))
        return -1;
    u64 change = ports + (to->is_v6 ? addresses : 0); // IPv4's header checksum cancels its own

    u32 at = packet->quote.transport + checksum_offset(to->protocol);
    u16 before;
    if (at + sizeof(before) > packet->layout.end || !LOAD(skb, at, &before) ||
        (to->protocol == UDP && !before))
        return change;
    u16 after = checksum_after(before, addresses + ports) ?: 0xffff;
    return STORE(skb, at, &after) ? change + word_change(before, after) : -1;
}

INLINE bool rewrite_error(struct __sk_buff *skb, struct packet *packet, struct tuple *to) {
    s64 change = rewrite_quote(skb, packet, to);
    u32 at = packet->layout.transport + offsetof(struct icmp, checksum);
    if (change < 0 || !adjust_checksum(skb, at, change, 0))
        return false;
    // A router on the way keeps its own address, unless that side of the flow is hidden.
    if (address_equal(&to->source, &packet->tuple.source, true))
        to->source = packet->sender;
    packet->tuple.source = packet->sender;
    u64 outer = addresses_change(&packet->tuple, to, true);
    return store_addresses(skb, &packet->layout, to, outer, BPF_F_RECOMPUTE_CSUM) &&
           (!to->is_v6 || adjust_checksum(skb, at, outer, BPF_F_PSEUDO_HDR));
}

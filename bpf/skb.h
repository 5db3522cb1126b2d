// Reading and rewriting packets in tc. A program that writes in place makes the kernel copy every
// cloned packet first, so only the stages do, once a packet is known to be ours.

#include "stage.h"

// tc_index marks packets that have been dealt with, so that stacked interfaces (a VLAN on its
// parent) do not handle them twice. It survives a veth, so the seed tells nodes apart, and the
// kind has bits of its own: one node's mark never reads as another kind on the next.
#define MARK(kind) (0x8000 | (SEED_2 >> 8 & 0x7ff8) | (kind))
#define MARK_INGRESS_DONE MARK(1)
#define MARK_EGRESS_DONE MARK(2)
#define MARK_TO_REFUSE MARK(3)
#define MARK_TO_CUT MARK(4)

#define MOST_EXTENSIONS 8
enum {
    HOP_BY_HOP = 0,
    ROUTING = 43,
    FRAGMENT = 44,
    DESTINATION_OPTIONS = 60
};

struct extension {
    u8 next_header, length;
    union {
        u16 fragment;
        struct {
            u8 routing_type, segments_left;
        };
    };
    u32 fragment_id;
};

#define LOAD(skb, at, object) (!bpf_skb_load_bytes(skb, at, object, sizeof(*(object))))
#define STORE(skb, at, object) (!bpf_skb_store_bytes(skb, at, object, sizeof(*(object)), 0))

#define DEEPEST_IN_PLACE 1024

// The frame's bytes where they are, if that is its linear part. Helpers cost several times more.
INLINE void *in_place(struct __sk_buff *skb, u64 at, u32 size) {
    opaque(at);
    if (at > DEEPEST_IN_PLACE)
        return NULL;
    void *bytes = frame_of(skb) + at;
    return bytes + size <= end_of(skb) ? bytes : NULL;
}

// A header to read: in place, or else in `copy`. NULL if the frame is too short.
#define HEADER(skb, at, copy)                                                                      \
    (in_place(skb, at, sizeof(*(copy))) ?: LOAD(skb, at, copy) ? (void *)(copy) : NULL)

INLINE bool is_extension(u8 header) {
    return header == HOP_BY_HOP || header == ROUTING || header == FRAGMENT ||
           header == DESTINATION_OPTIONS;
}

INLINE enum drop skip_extensions(struct __sk_buff *skb, struct tuple *tuple,
                                 struct layout *layout) {
#pragma nounroll
    for (int i = 0; i < MOST_EXTENSIONS; i++) {
        u8 kind = READ_ONCE(tuple->protocol);
        if (!is_extension(kind) || READ_ONCE(layout->piece) == LATER_FRAGMENT)
            return DROP_NONE;
        struct extension header;
        if (!LOAD(skb, layout->transport, &header))
            return DROP_TRUNCATED;
        // With segments left, the checksum covers an address that is not in the IPv6 header.
        if (kind == ROUTING && header.segments_left)
            return DROP_BAD_EXTENSIONS;
        if (kind == FRAGMENT) {
            layout->fragment_id = header.fragment_id;
            layout->fragment_id_at = layout->transport + offsetof(struct extension, fragment_id);
            layout->piece = header.fragment & big16(0xfff8) ? LATER_FRAGMENT
                            : header.fragment & big16(1)    ? FIRST_FRAGMENT
                                                            : WHOLE;
        }
        layout->transport += kind == FRAGMENT ? sizeof(header) : (header.length + 1) * 8;
        tuple->protocol = header.next_header;
    }
    return is_extension(tuple->protocol) ? DROP_BAD_EXTENSIONS : DROP_NONE;
}

// Leaves the addresses zero if there is not even a whole fixed header.
INLINE enum drop parse_network(struct __sk_buff *skb, struct tuple *tuple, struct layout *layout,
                               u32 at, bool is_v6) {
    *tuple = (struct tuple){};
    if (!is_v6) {
        struct ipv4 copy, *ip = HEADER(skb, at, &copy);
        return ip ? parse_ipv4(tuple, layout, ip, at) : DROP_TRUNCATED;
    }
    struct ipv6 copy, *ip = HEADER(skb, at, &copy);
    if (!ip)
        return DROP_TRUNCATED;
    enum drop fault = parse_ipv6(tuple, layout, ip, at);
    if (poses_as_v4(tuple))
        return DROP_BAD_IP_HEADER;
    return fault ?: skip_extensions(skb, tuple, layout);
}

INLINE enum drop check_length(struct __sk_buff *skb, struct packet *packet) {
    struct layout *layout = &packet->layout;
    if (packet->is_aggregated) // above 64 KiB, its length field is 0
        layout->end = skb->len;
    if (layout->end < layout->transport)
        return DROP_BAD_IP_HEADER;
    return layout->end > skb->len ? DROP_TRUNCATED : DROP_NONE;
}

INLINE enum drop parse_transport(struct __sk_buff *skb, struct packet *packet) {
    u32 at = packet->layout.transport, length = packet->layout.end - at;
    if (packet->tuple.protocol == TCP) {
        struct tcp copy, *tcp = HEADER(skb, at, &copy);
        return tcp && length >= sizeof(copy) ? parse_tcp(packet, tcp) : DROP_TRUNCATED;
    }
    struct udp copy, *udp = HEADER(skb, at, &copy);
    return udp && length >= sizeof(copy) ? parse_udp(packet, udp) : DROP_TRUNCATED;
}

INLINE u64 sum_of(void *bytes, u32 length) {
    return (u32)bpf_csum_diff(NULL, 0, bytes, length, 0);
}

#define MOST_SUMMED 256

struct summed {
    u8 bytes[MOST_SUMMED];
};

BPF_PERCPU_ARRAY(sums, struct summed, 1);

// The sum of the frame from `at` to `end`, at most MOST_SUMMED bytes; or -1.
INLINE s64 sum_of_frame(struct __sk_buff *skb, u32 at, u32 end) {
    u32 only = 0;
    struct summed *copy = sums.lookup(&only);
    if (!copy)
        return -1;
    *copy = (struct summed){};
    u64 last = end - at - 1; // one comparison: clang would merge two past Linux 5.10's grasp
    opaque(last);
    if (last >= MOST_SUMMED || bpf_skb_load_bytes(skb, at, copy->bytes, last + 1))
        return -1;
    return sum_of(copy->bytes, MOST_SUMMED);
}

INLINE bool adjust_ip_checksum(struct __sk_buff *skb, const struct layout *layout, u64 change) {
    u32 at = layout->network + offsetof(struct ipv4, checksum);
    return !bpf_l3_csum_replace(skb, at, 0, fold(change), 0);
}

INLINE bool adjust_checksum(struct __sk_buff *skb, u32 at, u64 change, u64 flags) {
    return !bpf_l4_csum_replace(skb, at, 0, fold(change), flags);
}

// A NIC's sum over the whole packet (CHECKSUM_COMPLETE) must stay right. IPv4's header checksum
// cancels a change; for IPv6 pass BPF_F_RECOMPUTE_CSUM, unless an outer checksum will cancel it.
INLINE bool store_addresses(struct __sk_buff *skb, const struct layout *layout, struct tuple *to,
                            u64 change, u64 flags) {
    if (to->is_v6)
        return !bpf_skb_store_bytes(skb, layout->network + offsetof(struct ipv6, source),
                                    &to->source, 2 * sizeof(struct address), flags);
    u32 both[2] = {to->source.word[3], to->destination.word[3]};
    return STORE(skb, layout->network + offsetof(struct ipv4, source), &both) &&
           adjust_ip_checksum(skb, layout, change);
}

INLINE bool store_ports(struct __sk_buff *skb, const struct layout *layout,
                        const struct tuple *to) {
    u32 ports = ports_of(to);
    return STORE(skb, layout->transport, &ports);
}

INLINE bool store_hop_limit(struct __sk_buff *skb, const struct packet *packet, u8 limit) {
    const struct layout *layout = &packet->layout;
    if (packet->tuple.is_v6) {
        // A whole word, since the kernel's running sum is by words.
        u32 at = layout->network + offsetof(struct ipv6, next_header);
        u8 word[2];
        if (!LOAD(skb, at, &word))
            return false;
        word[1] = limit;
        return !bpf_skb_store_bytes(skb, at, word, sizeof(word), BPF_F_RECOMPUTE_CSUM);
    }
    return STORE(skb, layout->network + offsetof(struct ipv4, hop_limit), &limit) &&
           adjust_ip_checksum(skb, layout, word_change(layout->hop_limit, limit));
}

INLINE u64 checksum_flags(u8 protocol) {
    return protocol == UDP ? BPF_F_MARK_MANGLED_0 : 0;
}

INLINE bool rewrite_addresses(struct __sk_buff *skb, const struct packet *packet,
                              const struct tuple *to, u8 hops, u64 *change) {
    u32 length = ETHERNET_LENGTH + ip_header_length(to->is_v6);
    if (end_of(skb) - frame_of(skb) < length && bpf_skb_pull_data(skb, length))
        return false;
    void *ip = frame_of(skb) + ETHERNET_LENGTH;
    if (ip + sizeof(struct ipv4) > end_of(skb))
        return false;
    if (!to->is_v6) {
        *change = rewrite_network(ip, &packet->tuple, to, false, hops);
        return true;
    }
    if (ip + sizeof(struct ipv6) > end_of(skb))
        return false;
    *change = rewrite_network(ip, &packet->tuple, to, true, hops);
    bpf_csum_update(skb, fold(*change + hops * V6_HOP_CHANGE));
    return true;
}

// Only a helper knows whether the transport's checksum is finished, or left for the NIC.
INLINE bool rewrite(struct __sk_buff *skb, const struct packet *packet, const struct tuple *to,
                    u8 hops) {
    const struct layout *layout = &packet->layout;
    u64 change;
    if (!rewrite_addresses(skb, packet, to, hops, &change))
        return false;
    if (layout->piece == LATER_FRAGMENT)
        return true;
    u32 at = layout->transport + checksum_offset(to->protocol);
    u64 flags = checksum_flags(to->protocol);
    if (!adjust_checksum(skb, at, change, flags | BPF_F_PSEUDO_HDR))
        return false;
    u32 before = ports_of(&packet->tuple), after = ports_of(to);
    if (before == after)
        return true;
    u32 *ports = in_place(skb, layout->transport, sizeof(after));
    if (ports)
        *ports = after;
    return (ports || store_ports(skb, layout, to)) &&
           adjust_checksum(skb, at, word_change(before, after), flags);
}

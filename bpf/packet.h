// Headers, and what we learn from them. XDP parses them in place; tc parses copies.

#include "address.h"

#define ETHERNET_LENGTH 14
#define ETHERTYPE_IPV4 big16(0x0800)
#define ETHERTYPE_IPV6 big16(0x86dd)

enum {
    ICMP = 1,
    TCP = 6,
    UDP = 17,
    ICMPV6 = 58
};
enum {
    FIN = 1,
    SYN = 2,
    RST = 4,
    ACK = 16
};

struct ethernet {
    u32 macs[3];
    u16 type;
};

// A peer's hand-off has a locally administered source MAC that starts 02:48:52. Imitating one
// gains nothing: it is admitted like any packet, and only narrows the choice to this node.
INLINE bool is_hand_off_mac(const u8 *mac) {
    return mac[0] == 0x02 && mac[1] == 0x48 && mac[2] == 0x52;
}

#define SOURCE_MAC 6
#define DONT_FRAGMENT big16(0x4000)
#define MORE_FRAGMENTS big16(0x2000)
#define FRAGMENT_OFFSET big16(0x1fff)

struct ipv4 {
    u8 version_length, service;
    u16 length, id, fragment;
    u8 hop_limit, protocol;
    u16 checksum;
    u32 source, destination;
};

struct ipv6 {
    u32 version_label;
    u16 payload_length;
    u8 next_header, hop_limit;
    struct address source, destination;
};

struct udp {
    u16 source_port, destination_port, length, checksum;
};

struct tcp {
    u16 source_port, destination_port;
    u32 sequence, acknowledged;
    u8 data_offset, flags;
    u16 window, checksum, urgent;
};

struct icmp {
    u8 type, code;
    u16 checksum;
    u32 detail;
};

enum piece {
    WHOLE,
    FIRST_FRAGMENT,
    LATER_FRAGMENT
};

// Where one IP packet's parts are, as offsets into the frame.
struct layout {
    u32 network, transport, end;
    u32 fragment_id, fragment_id_at;
    u8 piece;
    u8 hop_limit;
    bool may_fragment;
    u8 padding;
};

struct packet {
    struct tuple tuple; // for an ICMP error, that of the packet it quotes, reversed
    struct layout layout;
    u16 header_length; // of TCP or UDP
    u8 tcp_flags;
    bool is_egress;
    bool is_error;
    bool is_refusal;       // port-unreachable
    bool is_aggregated;    // by GRO or GSO: its length fields may not hold
    bool is_handed_off;    // by a peer
    struct layout quote;   // for an ICMP error
    struct address sender; // of an ICMP error
};

INLINE u32 ip_header_length(bool is_v6) {
    return is_v6 ? sizeof(struct ipv6) : sizeof(struct ipv4);
}

INLINE u8 icmp_protocol(bool is_v6) {
    return is_v6 ? ICMPV6 : ICMP;
}

INLINE u32 checksum_offset(u8 protocol) {
    return protocol == TCP ? offsetof(struct tcp, checksum) : offsetof(struct udp, checksum);
}

INLINE bool opens_tcp(const struct packet *packet) {
    return (packet->tcp_flags & (SYN | ACK)) == SYN;
}

INLINE enum drop parse_ipv4(struct tuple *tuple, struct layout *layout, const struct ipv4 *ip,
                            u32 at) {
    tuple->source = address_from_v4(ip->source);
    tuple->destination = address_from_v4(ip->destination);
    tuple->protocol = ip->protocol;
    tuple->is_v6 = false;
    *layout = (struct layout){
        .network = at,
        .transport = at + (ip->version_length & 15) * 4,
        .end = at + big16(ip->length),
        .fragment_id = ip->id,
        .fragment_id_at = at + offsetof(struct ipv4, id),
        .hop_limit = ip->hop_limit,
        .may_fragment = !(ip->fragment & DONT_FRAGMENT),
    };
    if (ip->fragment & (FRAGMENT_OFFSET | MORE_FRAGMENTS))
        layout->piece = ip->fragment & FRAGMENT_OFFSET ? LATER_FRAGMENT : FIRST_FRAGMENT;
    bool is_sound = ip->version_length >= 0x45 && ip->version_length <= 0x4f;
    return is_sound ? DROP_NONE : DROP_BAD_IP_HEADER;
}

INLINE enum drop parse_ipv6(struct tuple *tuple, struct layout *layout, const struct ipv6 *ip,
                            u32 at) {
    tuple->source = ip->source;
    tuple->destination = ip->destination;
    tuple->protocol = ip->next_header;
    tuple->is_v6 = true;
    *layout = (struct layout){
        .network = at,
        .transport = at + sizeof(*ip),
        .end = at + sizeof(*ip) + big16(ip->payload_length),
        .hop_limit = ip->hop_limit,
    };
    return (ip->version_label & 0xf0) == 0x60 ? DROP_NONE : DROP_BAD_IP_HEADER;
}

INLINE enum drop parse_tcp(struct packet *packet, const struct tcp *tcp) {
    packet->tuple.source_port = tcp->source_port;
    packet->tuple.destination_port = tcp->destination_port;
    packet->tcp_flags = tcp->flags;
    u32 length = packet->header_length = (tcp->data_offset >> 4) * 4;
    if (unlikely(length < sizeof(*tcp) || packet->layout.transport + length > packet->layout.end))
        return DROP_BAD_TRANSPORT_HEADER;
    if (unlikely(tcp->flags & SYN ? tcp->flags & (FIN | RST) : !(tcp->flags & (ACK | RST))))
        return DROP_BAD_TCP_FLAGS;
    return DROP_NONE;
}

INLINE enum drop parse_udp(struct packet *packet, const struct udp *udp) {
    packet->tuple.source_port = udp->source_port;
    packet->tuple.destination_port = udp->destination_port;
    packet->tcp_flags = 0;
    packet->header_length = sizeof(*udp);
    u32 length = big16(udp->length);
    bool is_complete = packet->layout.transport + length <= packet->layout.end;
    if (unlikely(length < sizeof(*udp) || (!is_complete && packet->layout.piece == WHOLE)))
        return packet->is_aggregated ? DROP_NONE : DROP_BAD_TRANSPORT_HEADER;
    // Only IPv4 lets a datagram go without a checksum (RFC 8200, 8.1).
    return unlikely(packet->tuple.is_v6 && !udp->checksum) ? DROP_BAD_TRANSPORT_HEADER : DROP_NONE;
}

// The XDP hook: plain TCP and UDP, relayed by full NAT or to a peer. tc takes whatever this leaves.

#define IN_XDP 1

#include "admit.h"
#include "claim.h"
#include "update.h"

// True for sound TCP or UDP with no options, extension headers or fragmentation.
INLINE bool parse_plain(struct packet *packet, void *frame, void *end, bool is_v6, u8 protocol) {
    void *ip = frame + ETHERNET_LENGTH, *transport = ip + ip_header_length(is_v6);
    u32 header_length = protocol == TCP ? sizeof(struct tcp) : sizeof(struct udp);
    if (unlikely(transport + header_length > end))
        return false;
    if (is_v6) {
        if (unlikely(parse_ipv6(&packet->tuple, &packet->layout, ip, ETHERNET_LENGTH)))
            return false;
    } else {
        struct ipv4 *v4 = ip;
        if (unlikely(v4->version_length != 0x45 ||
                     v4->fragment & (FRAGMENT_OFFSET | MORE_FRAGMENTS)))
            return false;
        parse_ipv4(&packet->tuple, &packet->layout, ip, ETHERNET_LENGTH);
    }
    packet->tuple.protocol = protocol;
    if (unlikely(packet->layout.end > end - frame))
        return false;
    return !(protocol == TCP ? parse_tcp(packet, transport) : parse_udp(packet, transport));
}

INLINE void rewrite(void *frame, const struct tuple *from, const struct tuple *to, bool is_v6,
                    u8 protocol) {
    void *ip = frame + ETHERNET_LENGTH, *transport = ip + ip_header_length(is_v6);
    u64 change =
        rewrite_network(ip, from, to, is_v6, 1) + word_change(ports_of(from), ports_of(to));
    *(u32 *)transport = ports_of(to);
    u16 *checksum = transport + checksum_offset(protocol);
    if (protocol == TCP)
        *checksum = checksum_after(*checksum, change);
    else if (*checksum) // for UDP, 0 means that there is none
        *checksum = checksum_after(*checksum, change) ?: 0xffff;
}

INLINE int transmit(struct xdp_md *ctx, struct ethernet *frame, const struct hop *hop) {
    for (int i = 0; i < 3; i++)
        frame->macs[i] = hop->macs[i];
    return likely(hop->ifindex == ctx->ingress_ifindex) ? XDP_TX : bpf_redirect(hop->ifindex, 0);
}

INLINE int hand_to_stages(struct xdp_md *ctx, const struct packet *packet) {
    if (packet->tuple.is_v6 && poses_as_v4(&packet->tuple))
        return XDP_PASS;
    struct work *work = work_of(ctx);
    if (!work)
        return XDP_DROP;
    work->packet = *packet;
    work->errand_kind = 0;
    return go(ctx, STAGE_FIND);
}

// The fast path: a routine request of a flow in its home bucket.
INLINE int relay_request(struct xdp_md *ctx, void *frame, void *end, bool is_v6, u8 protocol) {
    struct packet packet = {};
    if (unlikely(!parse_plain(&packet, frame, end, is_v6, protocol)))
        return XDP_PASS;
    if (unlikely(!may_be_request(&packet)))
        return may_be_reply(&packet) ? go(ctx, STAGE_REPLY) : XDP_PASS;

    struct flow flow;
    struct binding *binding = flow_guess(&flow, &packet.tuple, is_v6);
    if (unlikely(!binding))
        return go(ctx, STAGE_PARSE);
    if (unlikely(!xdp_can_send(&binding->hop, &packet.layout))) // a local backend has no hop
        return XDP_PASS;
    if (unlikely(!request_is_routine(flow.status, &packet, ticks()) ||
                 (protocol == UDP && binding->abandoned)))
        return go(ctx, STAGE_PARSE);

    if (likely(binding->delivery == DELIVERY_NAT)) {
        struct tuple to;
        request_tuple(&to, &flow, &packet.tuple.source, binding);
        rewrite(frame, &packet.tuple, &to, is_v6, protocol);
    } else if (unlikely(is_hand_off_mac(frame + SOURCE_MAC) ||
                        *(u32 *)(frame + 2) != binding->hop.own_mac)) {
        return go(ctx, STAGE_PARSE); // every node knows this flow, so only one may pass it on
    }
    count_traffic(binding->row, false, 1, packet.layout.end);
    return transmit(ctx, frame, &binding->hop);
}

// And a routine reply. It is a program of its own, so that requests have the registers to
// themselves.
INLINE int relay_reply(struct xdp_md *ctx, void *frame, void *end, bool is_v6, u8 protocol) {
    struct packet packet = {};
    if (unlikely(!parse_plain(&packet, frame, end, is_v6, protocol)))
        return XDP_PASS;
    struct tuple to;
    tuple_reverse(&to, &packet.tuple);
    struct sighting found;
    struct binding *binding = index_guess(&found, &to, is_v6);
    if (unlikely(!binding || binding->delivery != DELIVERY_NAT ||
                 !reply_is_routine(found.flow.status, &packet, ticks())))
        return go(ctx, STAGE_PARSE);

    reply_tuple(&to, &found.flow, &found.client, binding);
    struct hop *hop = known_hop_to(&to, is_v6);
    if (unlikely(!hop || !xdp_can_send(hop, &packet.layout)))
        return go(ctx, STAGE_PARSE);
    rewrite(frame, &packet.tuple, &to, is_v6, protocol);
    count_traffic(binding->row, true, 1, packet.layout.end);
    return transmit(ctx, frame, hop);
}

// Expands to a call of `handler` in which the family and the protocol are constants.
#define BY_PROTOCOL(handler, ctx)                                                                  \
    ({                                                                                             \
        void *frame = frame_of(ctx), *end = end_of(ctx), *ip = frame + ETHERNET_LENGTH;            \
        int verdict = XDP_PASS;                                                                    \
        if (likely(ip + sizeof(struct ipv4) <= end)) {                                             \
            u16 type = ((struct ethernet *)frame)->type;                                           \
            u8 v4 = ((struct ipv4 *)ip)->protocol, v6 = ((struct ipv6 *)ip)->next_header;          \
            if (likely(type == ETHERTYPE_IPV4 && v4 == TCP))                                       \
                verdict = handler(ctx, frame, end, false, TCP);                                    \
            else if (type == ETHERTYPE_IPV4 && v4 == UDP)                                          \
                verdict = handler(ctx, frame, end, false, UDP);                                    \
            else if (type == ETHERTYPE_IPV6 && v6 == TCP)                                          \
                verdict = handler(ctx, frame, end, true, TCP);                                     \
            else if (type == ETHERTYPE_IPV6 && v6 == UDP)                                          \
                verdict = handler(ctx, frame, end, true, UDP);                                     \
        }                                                                                          \
        verdict;                                                                                   \
    })

int headroom_xdp(struct xdp_md *ctx) {
    return BY_PROTOCOL(relay_request, ctx);
}

int stage_reply(struct xdp_md *ctx) {
    return BY_PROTOCOL(relay_reply, ctx);
}

// A flooded frame reaches XDP when the interface is promiscuous, as a veth always is.
INLINE bool is_for_another_host(struct xdp_md *ctx) {
    struct link *link = link_at(ctx->ingress_ifindex);
    u16 *mac = frame_of(ctx);
    if (!link || (void *)(mac + 3) > end_of(ctx))
        return false;
    u16 *ours = (u16 *)link->mac;
    return (mac[0] ^ ours[0]) | (mac[1] ^ ours[1]) | (mac[2] ^ ours[2]);
}

INLINE int parse_for_stages(struct xdp_md *ctx, void *frame, void *end, bool is_v6, u8 protocol) {
    struct packet packet = {};
    if (!parse_plain(&packet, frame, end, is_v6, protocol))
        return XDP_PASS;
    packet.is_handed_off = is_hand_off_mac(frame + SOURCE_MAC);
    return hand_to_stages(ctx, &packet);
}

// Parsing again here spares the fast path from keeping what only the stages need.
int stage_parse(struct xdp_md *ctx) {
    return is_for_another_host(ctx) ? XDP_PASS : BY_PROTOCOL(parse_for_stages, ctx);
}

INLINE int relay_found(struct xdp_md *ctx, struct work *work, bool is_v6) {
    struct sighting *found = &work->found;
    struct tuple *to = &work->translated;
    struct binding *binding = binding_at(found->flow.binding);
    if (!binding || found->flow.status & FLOW_ABORTED)
        return XDP_PASS;
    struct hop *hop = &binding->hop;
    if (work->is_reply) {
        reply_tuple(to, &found->flow, &found->client, binding);
        hop = hop_to_client(ctx, to, is_v6);
    } else {
        request_tuple(to, &found->flow, &found->client, binding);
    }
    if (!hop || !xdp_can_send(hop, &work->packet.layout))
        return XDP_PASS;

    void *frame = frame_of(ctx), *transport = frame + ETHERNET_LENGTH + ip_header_length(is_v6);
    if (transport + sizeof(struct udp) > end_of(ctx))
        return XDP_PASS;
    if (binding->delivery == DELIVERY_NAT) {
        if (to->protocol == TCP && transport + sizeof(struct tcp) <= end_of(ctx))
            rewrite(frame, &work->packet.tuple, to, is_v6, TCP);
        else
            rewrite(frame, &work->packet.tuple, to, is_v6, UDP);
    }
    count_traffic(binding->row, work->is_reply, 1, work->packet.layout.end);
    return transmit(ctx, frame, hop);
}

int stage_relay(struct xdp_md *ctx) {
    struct work *work = work_of(ctx);
    if (!work)
        return XDP_DROP;
    return work->packet.tuple.is_v6 ? relay_found(ctx, work, true) : relay_found(ctx, work, false);
}

// The tc hooks of an uplink. Ingress does all that XDP does, and all that XDP leaves; egress
// translates the replies of local backends.

#define IN_XDP 0

#include "admit.h"
#include "answer.h"
#include "claim.h"
#include "errand.h"
#include "neighbour.h"
#include "peer.h"
#include "relay.h"
#include "sync.h"
#include "update.h"

enum {
    PACKET_HOST,
    PACKET_BROADCAST,
    PACKET_MULTICAST
};

INLINE bool is_watched(const struct packet *packet) {
    return may_be_request(packet) || may_be_reply(packet);
}

// The node's own stack judges a packet for one of its addresses, unless it is for a Service.
INLINE int reject_malformed(const struct packet *packet, enum drop fault) {
    const struct tuple *tuple = &packet->tuple;
    bool is_ours = has_role(&tuple->destination, ROLE_VIRTUAL) || frontend_for(tuple, ROLE_VIP);
    return is_ours && !packet->is_egress ? drop(fault) : VERDICT_PASS;
}

INLINE bool is_unicast(const struct __sk_buff *skb, const struct packet *packet) {
    return packet->is_egress || skb->pkt_type == PACKET_HOST;
}

INLINE int handle_icmp(struct __sk_buff *skb, struct work *work) {
    struct packet *packet = &work->packet;
    bool is_v6 = packet->tuple.is_v6;
    struct icmp icmp = {is_v6 ? V6_ECHO : V4_ECHO}; // only pings are long enough to be fragmented
    if (packet->layout.piece != LATER_FRAGMENT &&
        (packet->layout.transport + sizeof(icmp) > packet->layout.end ||
         !LOAD(skb, packet->layout.transport, &icmp)))
        return reject_malformed(packet, DROP_TRUNCATED);
    if (is_v6 && (icmp.type == SOLICITATION || icmp.type == ADVERTISEMENT))
        return packet->is_egress ? VERDICT_PASS : handle_discovery(skb, packet);
    if (!is_unicast(skb, packet))
        return VERDICT_PASS;
    if (icmp.type == (is_v6 ? V6_ECHO : V4_ECHO)) {
        if (packet->is_egress || !has_role(&packet->tuple.destination, ROLE_VIRTUAL))
            return VERDICT_PASS;
        work->answer = ANSWER_ECHO;
        return go(skb, STAGE_ANSWER);
    }
    if (!is_icmp_error(icmp.type, is_v6) || packet->layout.piece != WHOLE ||
        !parse_error(skb, work, &icmp))
        return VERDICT_PASS;
    return is_watched(packet) ? go(skb, STAGE_FIND) : VERDICT_PASS;
}

// The network header has been parsed, with `work->fault` as the result.
int stage_parse(struct __sk_buff *skb) {
    struct work *work = work_of(skb);
    if (!work)
        return VERDICT_DROP;
    struct packet *packet = &work->packet;
    u8 protocol = packet->tuple.protocol;
    enum drop fault = work->fault ?: check_length(skb, packet);
    if (!fault) {
        if (protocol == icmp_protocol(packet->tuple.is_v6))
            return handle_icmp(skb, work);
        if (protocol != TCP && protocol != UDP && !(packet->tuple.is_v6 && is_extension(protocol)))
            return VERDICT_PASS;
        if (packet->layout.piece == LATER_FRAGMENT)
            return follow_first_fragment(skb, work);
        fault = parse_transport(skb, packet);
    }
    if (fault)
        return reject_malformed(packet, fault);
    struct settings *settings = the_settings();
    if (settings && is_signal(packet, settings))
        return handle_signal(skb, work, settings);
    if (skb->tc_index != MARK_TO_REFUSE)
        return go(skb, STAGE_FIND);
    work->answer = ANSWER_REFUSAL;
    return go(skb, STAGE_ANSWER);
}

INLINE int inspect(struct __sk_buff *skb, bool is_egress) {
    struct work *work = work_of(skb);
    bool is_v6 = skb->protocol == ETHERTYPE_IPV6;
    if (!work || (!is_v6 && skb->protocol != ETHERTYPE_IPV4))
        return VERDICT_PASS;
    struct packet *packet = &work->packet;
    work->fault = parse_network(skb, &packet->tuple, &packet->layout, ETHERNET_LENGTH, is_v6);
    barrier();
    packet->is_egress = is_egress;
    bool may_be_ours = is_watched(packet) || likely_roles(&packet->tuple.destination) & ROLE_POOL;
    if (packet->tuple.protocol != icmp_protocol(packet->tuple.is_v6) &&
        !(may_be_ours && is_unicast(skb, packet)))
        return VERDICT_PASS;
    u8 *frame = frame_of(skb);
    packet->is_handed_off =
        (void *)frame + ETHERNET_LENGTH <= end_of(skb) && is_hand_off_mac(frame + SOURCE_MAC);
    packet->is_error = packet->is_refusal = packet->tcp_flags = work->errand_kind = 0;
    packet->is_aggregated = skb->gso_size;
    return go(skb, STAGE_PARSE);
}

int headroom_in(struct __sk_buff *skb) {
    if (skb->tc_index == MARK_INGRESS_DONE || skb->pkt_type > PACKET_MULTICAST)
        return VERDICT_PASS;
    return skb->protocol == ETHERTYPE_ARP ? handle_arp(skb) : inspect(skb, false);
}

int headroom_out(struct __sk_buff *skb) {
    if (skb->mark == RETURNED_MARK) {
        skb->mark = 0;
        return bpf_redirect(skb->ifindex, BPF_F_INGRESS);
    }
    if (skb->tc_index == MARK_TO_CUT)
        return go(skb, STAGE_SPLIT);
    return skb->tc_index == MARK_EGRESS_DONE ? VERDICT_PASS : inspect(skb, true);
}

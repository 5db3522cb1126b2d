// Stage `relay` in tc: translates a packet whose flow is known, and sends it on.

#include "icmp.h"
#include "split.h"

// The longest packet that will be on the wire, once GSO has cut this one up.
INLINE u32 wire_length(const struct __sk_buff *skb, const struct packet *packet) {
    const struct layout *layout = &packet->layout;
    if (!packet->is_aggregated)
        return layout->end - layout->network;
    return layout->transport - layout->network + packet->header_length + skb->gso_size;
}

// Ends an aborted connection at both ends: a copy of the client's segment goes round again to be
// refused, and this one reaches the backend as a reset.
INLINE bool reset_both_ends(struct __sk_buff *skb, const struct packet *packet) {
    skb->tc_index = MARK_TO_REFUSE;
    bpf_clone_redirect(skb, skb->ifindex, BPF_F_INGRESS);
    u32 at = packet->layout.transport;
    u8 flags = RST | ACK;
    return STORE(skb, at + offsetof(struct tcp, flags), &flags) &&
           adjust_checksum(skb, at + offsetof(struct tcp, checksum),
                           word_change(packet->tcp_flags << 8, flags << 8), 0);
}

INLINE bool translate(struct __sk_buff *skb, struct work *work, const struct binding *binding) {
    struct packet *packet = &work->packet;
    if (binding->delivery == DELIVERY_PEER)
        return true;
    if (is_direct(binding) && work->found.flow.nat_port == work->found.flow.client_port)
        return true;
    u8 hops = binding->delivery == DELIVERY_NAT; // or the kernel will count the hop
    if (packet->is_error)
        return store_hop_limit(skb, packet, packet->layout.hop_limit - hops) &&
               rewrite_error(skb, packet, &work->translated);
    if (packet->layout.piece != WHOLE && !is_direct(binding) && !store_fragment_id(skb, work))
        return false;
    return rewrite(skb, packet, &work->translated, hops);
}

// The kernel fragments an IPv4 tunnel's packets, so what may be fragmented always fits.
INLINE bool fits(const struct __sk_buff *skb, const struct packet *packet,
                 const struct binding *binding, const struct hop *hop) {
    return wire_length(skb, packet) <= hop->mtu ||
           (hop->state == HOP_TUNNEL && packet->layout.may_fragment &&
            address_is_mapped_v4(&binding->backend));
}

int stage_relay(struct __sk_buff *skb) {
    struct work *work = work_of(skb);
    if (!work)
        return VERDICT_DROP;
    struct packet *packet = &work->packet;
    struct sighting *found = &work->found;
    if (packet->layout.piece == FIRST_FRAGMENT)
        note_first_fragment(work);
    struct binding *binding = binding_at(found->flow.binding);
    if (!binding || !found->flow.binding)
        return VERDICT_PASS;

    if (work->is_reply)
        reply_tuple(&work->translated, &found->flow, &found->client, binding);
    else
        request_tuple(&work->translated, &found->flow, &found->client, binding);
    barrier();

    struct hop *hop = NULL;
    bool is_too_big = false;
    if (leaves_this_node(binding)) {
        hop =
            work->is_reply ? hop_to_client(skb, &work->translated, binding->is_v6) : &binding->hop;
        if (!hop || !hop->ifindex)
            return drop(DROP_NO_ROUTE);
        if (packet->layout.hop_limit <= 1)
            return drop(DROP_HOP_LIMIT);
        work->mtu = hop->mtu;
        is_too_big = !fits(skb, packet, binding, hop);
        if (is_too_big && !(can_split(packet, hop->mtu) && finish_checksum(skb, packet)))
            return answer(skb, work, ANSWER_TOO_BIG, DROP_TOO_BIG);
    }
    if (found->flow.status & FLOW_ABORTED && !work->is_reply && !packet->is_error &&
        !(packet->tcp_flags & RST)) {
        if (binding->protocol == UDP || packet->layout.piece != WHOLE ||
            !reset_both_ends(skb, packet))
            return VERDICT_DROP;
    }
    if (is_too_big && packet->layout.piece == WHOLE) {
        packet->layout.piece = FIRST_FRAGMENT;
        work->new_fragment_id = chance();
    }
    if (!translate(skb, work, binding))
        return drop(DROP_INTERNAL);
    count_traffic(binding->row, work->is_reply, skb->gso_segs ?: 1, skb->len);
    if (hop && is_too_big) {
        work->hop = *hop;
        return go(skb, STAGE_SPLIT);
    }
    if (hop)
        return send_on(skb, hop, binding);
    skb->tc_index = packet->is_egress ? MARK_EGRESS_DONE : MARK_INGRESS_DONE;
    return VERDICT_PASS;
}

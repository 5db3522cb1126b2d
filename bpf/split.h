// Stage `split`: fragments an IPv4 packet that is too big for its next hop, as a router would.
//
// For each fragment a copy goes to our own egress hook, which cuts it down and sends it on. That
// runs at once, with the same `work`, so a packet's fragments leave together and in order.

#include "fragment.h"
#include "transmit.h"

#define LEAST_MTU 296 // that of the narrowest links, in RFC 1191
#define MOST_COPIES (LARGEST_FRAME / (LEAST_MTU - 24))
#define MOST_REMOVED 4088 // by one bpf_skb_adjust_room; an odd count would upset a NIC's sum

INLINE bool can_split(const struct packet *packet, u32 mtu) {
    const struct layout *layout = &packet->layout;
    bool has_options = layout->transport - layout->network != sizeof(struct ipv4);
    return layout->may_fragment && !has_options && !packet->is_error && !packet->is_aggregated &&
           layout->end <= LARGEST_FRAME && mtu >= LEAST_MTU;
}

// A packet from a veth or a virtual NIC may have its checksum left for the next NIC to finish.
// The helper ignores a change to such a packet's payload, which is the only way to tell.
INLINE bool is_checksum_unfinished(struct __sk_buff *skb, u32 at) {
    u16 before = 0, after = 0;
    return LOAD(skb, at, &before) && adjust_checksum(skb, at, 2, 0) && LOAD(skb, at, &after) &&
           STORE(skb, at, &before) && before == after;
}

// The kernel forgets an unfinished checksum once more is removed than lies before its start.
INLINE bool forget_unfinished_checksum(struct __sk_buff *skb, const struct layout *layout) {
    u64 bytes[5];
    return LOAD(skb, layout->transport, &bytes) &&
           !bpf_skb_adjust_room(skb, -(int)sizeof(bytes), BPF_ADJ_ROOM_NET, 0) &&
           !bpf_skb_adjust_room(skb, sizeof(bytes), BPF_ADJ_ROOM_NET, 0) &&
           STORE(skb, layout->transport, &bytes);
}

// No NIC could finish it for fragments.
INLINE bool finish_checksum(struct __sk_buff *skb, const struct packet *packet) {
    const struct layout *layout = &packet->layout;
    u32 checksum_at = layout->transport + checksum_offset(packet->tuple.protocol);
    if (layout->piece != WHOLE || !is_checksum_unfinished(skb, checksum_at))
        return true;
    if (!forget_unfinished_checksum(skb, layout) || is_checksum_unfinished(skb, checksum_at))
        return false;
    u64 sum = 0;
#pragma nounroll
    for (u32 done = 0; done < LARGEST_FRAME; done += MOST_SUMMED) {
        u32 at = READ_ONCE(layout->transport) + done, end = READ_ONCE(layout->end);
        if (at >= end)
            break;
        s64 part = sum_of_frame(skb, at, end < at + MOST_SUMMED ? end : at + MOST_SUMMED);
        if (part < 0)
            return false;
        sum += part;
    }
    u16 checksum = (u16)~fold(sum) ?: 0xffff;
    return STORE(skb, checksum_at, &checksum);
}

// Keeps `length` bytes of the payload, from `at` on. The end goes first: older kernels cannot
// shorten a packet that has lost its transport header.
INLINE bool cut(struct __sk_buff *skb, const struct layout *layout, u32 at, u32 length) {
    if (bpf_skb_change_tail(skb, layout->transport + at + length, 0))
        return false;
#pragma unroll
    for (int i = 0; i <= LARGEST_FRAME / MOST_REMOVED; i++) {
        int removed = at < MOST_REMOVED ? at : MOST_REMOVED;
        if (removed && bpf_skb_adjust_room(skb, -removed, BPF_ADJ_ROOM_NET, 0))
            return false;
        at -= removed;
    }
    return true;
}

// The packet may have been a fragment already, so its own offset and flag carry over.
INLINE bool label_part(struct __sk_buff *skb, const struct layout *layout, u32 at, u32 length) {
    struct ipv4 ip;
    if (!LOAD(skb, layout->network, &ip))
        return false;
    bool is_last = layout->transport + at + length == layout->end;
    u16 total = big16(sizeof(ip) + length);
    u16 fragment = big16(big16(ip.fragment) + at / 8) | (is_last ? 0 : MORE_FRAGMENTS);
    u64 change = word_change(ip.length, total) + word_change(ip.fragment, fragment);
    ip.checksum = checksum_after(ip.checksum, change);
    ip.length = total;
    ip.fragment = fragment;
    return STORE(skb, layout->network, &ip);
}

INLINE u32 payload_left(const struct work *work) {
    return work->packet.layout.end - work->packet.layout.transport - READ_ONCE(work->part_at);
}

// The packet has been translated. It serves as its own last fragment.
int stage_split(struct __sk_buff *skb) {
    struct work *work = work_of(skb);
    struct binding *binding = work ? binding_at(work->found.flow.binding) : NULL;
    if (!binding)
        return VERDICT_DROP;
    u32 most = (work->mtu - sizeof(struct ipv4)) & ~7;
    if (skb->tc_index != MARK_TO_CUT) {
        skb->tc_index = MARK_TO_CUT;
        work->part_at = 0;
#pragma nounroll
        for (int i = 0; i < MOST_COPIES && payload_left(work) > most; i++) {
            bpf_clone_redirect(skb, skb->ifindex, 0);
            READ_ONCE(work->part_at) += most;
        }
    }
    const struct layout *layout = &work->packet.layout;
    u32 at = work->part_at, length = payload_left(work) < most ? payload_left(work) : most;
    if (!cut(skb, layout, at, length) || !label_part(skb, layout, at, length))
        return drop(DROP_INTERNAL);
    return send_on(skb, &work->hop, binding);
}

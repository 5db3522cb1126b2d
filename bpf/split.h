// Stage `split`: fragments an IPv4 packet that is too big for its next hop, as a router would.
//
// A copy goes round again for each later fragment, and has its front removed. They are cut from
// the end, since older kernels cannot shorten a packet that has lost its transport header.

#include "fragment.h"

#define LEAST_MTU 296 // that of the narrowest links, in RFC 1191
#define MOST_CUTS (LARGEST_FRAME / (LEAST_MTU - 24))
#define MOST_REMOVED 4088 // by one bpf_skb_adjust_room; an odd count would upset a NIC's sum

INLINE bool can_split(const struct packet *packet, u32 mtu) {
    const struct layout *layout = &packet->layout;
    bool has_options = layout->transport - layout->network != sizeof(struct ipv4);
    return layout->may_fragment && !has_options && !packet->is_error && !packet->is_aggregated &&
           layout->end <= LARGEST_FRAME && mtu >= LEAST_MTU;
}

INLINE bool is_later_part(const struct __sk_buff *skb) {
    return (skb->tc_index & ~MARK_DETAIL) == MARK_TO_SKIP(0);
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

// Gives the header a new length, moves its offset on by `skipped` bytes, and adds `flags`.
INLINE bool store_piece(struct __sk_buff *skb, const struct layout *layout, u32 skipped,
                        u16 flags) {
    struct ipv4 ip;
    if (!LOAD(skb, layout->network, &ip))
        return false;
    u16 length = big16(layout->end - layout->network);
    u16 fragment = big16(big16(ip.fragment) + skipped / 8) | flags;
    ip.checksum = checksum_after(ip.checksum, word_change(ip.length, length) +
                                                  word_change(ip.fragment, fragment));
    ip.length = length;
    ip.fragment = fragment;
    return STORE(skb, layout->network, &ip);
}

INLINE bool cut_last_part(struct __sk_buff *skb, struct layout *layout, u32 part_length) {
    u32 kept = (layout->end - layout->transport - 1) / part_length * part_length;
    skb->tc_index = MARK_TO_SKIP(kept);
    bpf_clone_redirect(skb, skb->ifindex, BPF_F_INGRESS);
    skb->tc_index = 0;
    layout->end = layout->transport + kept;
    return !bpf_skb_change_tail(skb, layout->end, 0) && store_piece(skb, layout, 0, MORE_FRAGMENTS);
}

INLINE int keep_first_part(struct __sk_buff *skb, struct work *work) {
    struct layout *layout = &work->packet.layout;
    if (!finish_checksum(skb, &work->packet))
        return answer(skb, work, ANSWER_TOO_BIG, DROP_TOO_BIG);
#pragma nounroll
    for (int cut = 0; cut < MOST_CUTS; cut++) {
        u32 mtu = READ_ONCE(work->mtu);
        if (layout->end - layout->network <= mtu)
            break;
        if (!cut_last_part(skb, layout, (mtu - sizeof(struct ipv4)) & ~7))
            return drop(DROP_INTERNAL);
    }
    if (layout->piece == WHOLE)
        layout->piece = FIRST_FRAGMENT;
    return go(skb, STAGE_RELAY);
}

INLINE int keep_later_part(struct __sk_buff *skb, struct work *work) {
    struct layout *layout = &work->packet.layout;
    u32 skipped = skb->tc_index & MARK_DETAIL, left = skipped;
    skb->tc_index = 0;
#pragma unroll
    for (int i = 0; i <= LARGEST_FRAME / MOST_REMOVED; i++) {
        int removed = left < MOST_REMOVED ? left : MOST_REMOVED;
        if (removed && !bpf_skb_adjust_room(skb, -removed, BPF_ADJ_ROOM_NET, 0))
            left -= removed;
    }
    layout->end -= skipped;
    layout->piece = LATER_FRAGMENT;
    if (left || !store_piece(skb, layout, skipped, 0))
        return drop(DROP_INTERNAL);
    return go(skb, STAGE_PARSE);
}

int stage_split(struct __sk_buff *skb) {
    struct work *work = work_of(skb);
    if (!work)
        return VERDICT_DROP;
    return is_later_part(skb) ? keep_later_part(skb, work) : keep_first_part(skb, work);
}

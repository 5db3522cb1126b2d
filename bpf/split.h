// Stage `split`: fragments an IPv4 packet that is too big for its next hop, as a router would.
// The packet keeps the first half of its payload, and a copy goes round again for the second.
// A half that is still too big is split in turn.

#include "fragment.h"

#define MOST_REMOVED 4088 // bpf_skb_adjust_room takes 4,095 bytes at most

INLINE u32 first_half_length(const struct layout *layout) {
    u32 half = (layout->end - layout->transport) / 16 * 8;
    return half < MOST_REMOVED ? half : MOST_REMOVED;
}

INLINE bool can_split(const struct packet *packet) {
    const struct layout *layout = &packet->layout;
    bool has_options = layout->transport - layout->network != sizeof(struct ipv4);
    return layout->may_fragment && !has_options && !packet->is_error && !packet->is_aggregated &&
           layout->end <= LARGEST_FRAME && first_half_length(layout) >= sizeof(struct tcp);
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

INLINE int keep_first_half(struct __sk_buff *skb, struct work *work) {
    struct layout *layout = &work->packet.layout;
    if (!finish_checksum(skb, &work->packet))
        return answer(skb, work, ANSWER_TOO_BIG, DROP_TOO_BIG);
    skb->tc_index = MARK_SECOND_HALF;
    bpf_clone_redirect(skb, skb->ifindex, BPF_F_INGRESS);
    layout->end = layout->transport + first_half_length(layout);
    if (layout->piece == WHOLE)
        layout->piece = FIRST_FRAGMENT;
    if (bpf_skb_change_tail(skb, layout->end, 0) || !store_piece(skb, layout, 0, MORE_FRAGMENTS))
        return drop(DROP_INTERNAL);
    skb->tc_index = 0;
    return go(skb, STAGE_RELAY);
}

INLINE int keep_second_half(struct __sk_buff *skb, struct work *work) {
    struct layout *layout = &work->packet.layout;
    skb->tc_index = 0;
    u32 skipped = first_half_length(layout);
    layout->end -= skipped;
    layout->piece = LATER_FRAGMENT;
    if (bpf_skb_adjust_room(skb, -(int)skipped, BPF_ADJ_ROOM_NET, 0) ||
        !store_piece(skb, layout, skipped, 0))
        return drop(DROP_INTERNAL);
    return go(skb, STAGE_PARSE);
}

int stage_split(struct __sk_buff *skb) {
    struct work *work = work_of(skb);
    if (!work)
        return VERDICT_DROP;
    return skb->tc_index == MARK_SECOND_HALF ? keep_second_half(skb, work)
                                             : keep_first_half(skb, work);
}

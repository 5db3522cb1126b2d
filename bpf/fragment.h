// Fragments. Only the first has ports, so it leaves a note for the rest. One that comes before
// its first goes to the daemon, which sends it round again once the note is there.

#include "skb.h"

#define FRAGMENT_LIFETIME (2 * SECOND)
#define LARGEST_FRAME 9216

struct held_frame {
    struct early_fragment header;
    u8 bytes[LARGEST_FRAME];
};

BPF_PERCPU_ARRAY(held_frames, struct held_frame, 1);

INLINE struct fragment_key fragment_key_of(const struct packet *packet) {
    const struct tuple *tuple = &packet->tuple;
    // In IPv6 a later fragment may name an extension header, and the id alone is unique.
    u8 protocol = tuple->is_v6 ? 0 : tuple->protocol;
    return (struct fragment_key){tuple->source, tuple->destination, packet->layout.fragment_id,
                                 protocol};
}

// Translation merges senders, whose ids may collide; a datagram gets a new one.
INLINE void note_first_fragment(struct work *work) {
    struct fragment_key key = fragment_key_of(&work->packet);
    struct fragment note = {
        .flow = work->found.flow,
        .client = work->found.client,
        .new_id = chance(),
        .seen = ticks(),
        .is_reply = work->is_reply,
    };
    struct fragment *earlier = fragments.lookup(&key);
    if (earlier && note.seen - earlier->seen < FRAGMENT_LIFETIME) // a duplicate
        note.new_id = earlier->new_id;
    work->new_fragment_id = note.new_id;
    fragments.update(&key, &note);
}

INLINE bool store_fragment_id(struct __sk_buff *skb, const struct work *work) {
    const struct layout *layout = &work->packet.layout;
    u32 id = work->new_fragment_id;
    if (work->packet.tuple.is_v6)
        return !bpf_skb_store_bytes(skb, layout->fragment_id_at, &id, 4, BPF_F_RECOMPUTE_CSUM);
    return !bpf_skb_store_bytes(skb, layout->fragment_id_at, &id, 2, 0) &&
           adjust_ip_checksum(skb, layout, word_change(layout->fragment_id, (u16)id));
}

INLINE int hold_fragment(struct __sk_buff *skb, const struct fragment_key *key, bool is_egress) {
    u32 only = 0;
    struct held_frame *frame = held_frames.lookup(&only);
    u64 length = skb->len;
    opaque(length);
    if (!frame || length < ETHERNET_LENGTH || length > LARGEST_FRAME ||
        bpf_skb_load_bytes(skb, 0, frame->bytes, length))
        return drop(DROP_ORPHAN_FRAGMENT);
    frame->header = (struct early_fragment){*key, skb->ifindex, is_egress};
    u64 size = offsetof(struct held_frame, bytes) + length;
    return early_fragments.ringbuf_output(frame, size, 0) ? drop(DROP_ORPHAN_FRAGMENT)
                                                          : VERDICT_DROP;
}

INLINE int follow_first_fragment(struct __sk_buff *skb, struct work *work) {
    struct packet *packet = &work->packet;
    struct fragment_key key = fragment_key_of(packet);
    struct fragment *note = fragments.lookup(&key);
    if (note && (u32)ticks() - note->seen < FRAGMENT_LIFETIME) {
        if (!note->flow.binding)
            return VERDICT_PASS;
        work->found.flow = note->flow;
        work->found.client = note->client;
        work->is_reply = note->is_reply;
        work->new_fragment_id = note->new_id;
        return go(skb, STAGE_RELAY);
    }
    if (note) // of an earlier datagram, and would make the daemon return this fragment too soon
        fragments.delete(&key);
    bool may_be_ours = packet->is_egress ? has_role(&packet->tuple.source, ROLE_LOCAL_BACKEND)
                                         : has_role(&packet->tuple.destination, ROLE_VIP) ||
                                               has_role(&packet->tuple.source, ROLE_NAT_BACKEND);
    return may_be_ours ? hold_fragment(skb, &key, packet->is_egress) : VERDICT_PASS;
}

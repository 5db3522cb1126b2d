// The ways in which tc sends a packet out.

#include "hop.h"
#include "skb.h"

// bcc 0.26 declares this helper with an argument missing.
static long (*redirect_neighbour)(u32 ifindex, void *hop, int hop_length,
                                  u64 flags) = (void *)BPF_FUNC_redirect_neigh;

INLINE int transmit(struct __sk_buff *skb, struct hop *hop) {
    // The interface that the kernel's route names adds whatever tag it needs.
    if (skb->vlan_present)
        bpf_skb_vlan_pop(skb);
    skb->tc_index = MARK_EGRESS_DONE;
    if (hop->state == HOP_UNRESOLVED)
        return redirect_neighbour(hop->ifindex, NULL, 0, 0);
    struct ethernet *frame = frame_of(skb);
    if ((void *)(frame + 1) > end_of(skb))
        return drop(DROP_INTERNAL);
    for (int i = 0; i < 3; i++)
        frame->macs[i] = hop->macs[i];
    return bpf_redirect(hop->ifindex, 0);
}

// The kernel's VXLAN device does the rest: routing, segmenting and checksums.
INLINE int tunnel(struct __sk_buff *skb, struct binding *binding) {
    struct bpf_tunnel_key key = {.tunnel_id = 1, .tunnel_ttl = 64};
    bool is_v6 = !address_is_mapped_v4(&binding->backend);
    if (is_v6)
        *(struct address *)key.remote_ipv6 = binding->backend;
    else
        key.remote_ipv4 = big32(binding->backend.word[3]);
    u32 size = offsetof(struct bpf_tunnel_key, tunnel_label); // the size that every kernel takes
    if (bpf_skb_set_tunnel_key(skb, &key, size, is_v6 ? BPF_F_TUNINFO_IPV6 : 0))
        return drop(DROP_INTERNAL);
    return transmit(skb, &binding->hop);
}

INLINE int send_on(struct __sk_buff *skb, struct hop *hop, struct binding *binding) {
    return hop->state == HOP_TUNNEL ? tunnel(skb, binding) : transmit(skb, hop);
}

// To the neighbour that the frame came from, with its tag.
INLINE int send_back(struct __sk_buff *skb) {
    u16 macs[6];
    if (!LOAD(skb, 0, &macs))
        return drop(DROP_INTERNAL);
    u16 swapped[6] = {macs[3], macs[4], macs[5], macs[0], macs[1], macs[2]};
    skb->tc_index = MARK_EGRESS_DONE;
    return STORE(skb, 0, &swapped) ? bpf_redirect(skb->ifindex, 0) : drop(DROP_INTERNAL);
}

// ARP and NDP for the VIPs that this node owns. Answering here, and not in the daemon, keeps a
// VIP alive through a restart, and never makes it one of the node's own addresses.

#include "answer.h"

#define ETHERTYPE_ARP big16(0x0806)
enum {
    ARP_REQUEST = 1,
    ARP_REPLY = 2,
    SOLICITATION = 135,
    ADVERTISEMENT = 136
};

struct mac {
    u16 word[3];
};

struct arp_host {
    struct mac mac;
    u16 address[2];
};

struct arp {
    u16 hardware, protocol, lengths, operation;
    struct arp_host sender, target;
};

struct discovery {
    struct icmp icmp;
    struct address target;
};

struct advertisement {
    struct discovery discovery;
    u8 option, option_length;
    struct mac mac;
};

#define SOLICITED big32(1 << 30)
#define OVERRIDE big32(1 << 29)
#define OPTION_TARGET_MAC 2

INLINE void note_neighbour_heard(void) {
    struct settings *settings = the_settings();
    if (settings)
        settings->neighbours_heard++;
}

// A tagged frame is for a VLAN's own interface to answer.
INLINE struct vip *vip_on_link(struct __sk_buff *skb, struct address *address) {
    struct vip *vip = vips.lookup(address);
    return vip && vip->ifindex == skb->ifindex && !(skb->vlan_tci & 0xfff) ? vip : NULL;
}

// The request may have been broadcast.
INLINE int reply_from(struct __sk_buff *skb, struct mac *ours) {
    return STORE(skb, 0, ours) ? send_back(skb) : VERDICT_DROP;
}

INLINE int handle_arp(struct __sk_buff *skb) {
    note_neighbour_heard();
    struct arp arp;
    if (!LOAD(skb, ETHERNET_LENGTH, &arp) || arp.operation != big16(ARP_REQUEST) ||
        arp.protocol != ETHERTYPE_IPV4 || arp.lengths != big16(0x0604))
        return VERDICT_PASS;
    struct address wanted =
        address_from_v4((u32)arp.target.address[1] << 16 | arp.target.address[0]);
    struct vip *vip = vip_on_link(skb, &wanted);
    struct link *link = vip && vip->is_owned ? link_at(skb->ifindex) : NULL;
    bool is_announcement = arp.sender.address[0] == arp.target.address[0] &&
                           arp.sender.address[1] == arp.target.address[1];
    if (!link || is_announcement)
        return VERDICT_PASS;

    struct arp_host ours = arp.target;
    ours.mac = *(struct mac *)link->mac;
    arp.operation = big16(ARP_REPLY);
    arp.target = arp.sender;
    arp.sender = ours;
    return STORE(skb, ETHERNET_LENGTH, &arp) ? reply_from(skb, &ours.mac) : VERDICT_DROP;
}

// RFC 4861, 7.2.4. A host that is checking for duplicates has no address yet, so all are told.
INLINE bool become_advertisement(struct __sk_buff *skb, const struct tuple *asked,
                                 const struct address *vip, const struct mac *ours) {
    struct ipv6 ip = {0x60, big16(sizeof(struct advertisement)), ICMPV6, 255, *vip, asked->source};
    struct advertisement answer = {
        {{ADVERTISEMENT, .detail = SOLICITED | OVERRIDE}, *vip},
        OPTION_TARGET_MAC,
        1,
        *ours,
    };
    if (!(ip.destination.word[0] | ip.destination.word[3])) {
        ip.destination = (struct address){{big32(0xff020000), 0, 0, big32(1)}};
        answer.discovery.icmp.detail = OVERRIDE;
    }
    u64 pseudo = sum_of(&ip.source, 2 * sizeof(struct address)) + big16(ICMPV6) + ip.payload_length;
    answer.discovery.icmp.checksum = ~fold(pseudo + sum_of(&answer, sizeof(answer)));
    return !bpf_skb_change_tail(skb, ETHERNET_LENGTH + sizeof(ip) + sizeof(answer), 0) &&
           STORE(skb, ETHERNET_LENGTH, &ip) && STORE(skb, ETHERNET_LENGTH + sizeof(ip), &answer);
}

INLINE int handle_discovery(struct __sk_buff *skb, const struct packet *packet) {
    note_neighbour_heard();
    struct discovery request;
    if (!LOAD(skb, packet->layout.transport, &request) || request.icmp.type != SOLICITATION ||
        packet->layout.hop_limit != 255) // or a router has passed it on
        return VERDICT_PASS;
    struct vip *vip = vip_on_link(skb, &request.target);
    struct link *link = vip ? link_at(skb->ifindex) : NULL;
    if (!link)
        return VERDICT_PASS;
    // Never left to the kernel, which would answer for a peer's VIP if proxy_ndp is on.
    struct mac ours = *(struct mac *)link->mac;
    return vip->is_owned && become_advertisement(skb, &packet->tuple, &request.target, &ours)
               ? reply_from(skb, &ours)
               : VERDICT_DROP;
}

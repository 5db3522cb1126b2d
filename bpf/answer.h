// Stage `answer`: turns a packet into our own reply to its sender, and sends that back.

#include "icmp.h"
#include "transmit.h"

#define OUR_HOP_LIMIT 64
#define ANSWERS_A_SECOND 10000 // on each CPU, so that a flood is not reflected whole
#define LONGEST_QUOTE MOST_SUMMED

struct answer_state {
    u32 second, sent;
};

BPF_PERCPU_ARRAY(answers, struct answer_state, 1);

INLINE bool may_answer(struct answer_state *state) {
    u32 now = seconds();
    if (state->second != now) {
        state->second = now;
        state->sent = 0;
    }
    return state->sent++ < ANSWERS_A_SECOND;
}

INLINE u64 pseudo_header_sum(const struct tuple *tuple, u8 protocol, u16 length) {
    u64 sum = big16(protocol) + big16(length);
    for (int i = 0; i < 4; i++) // IPv4's prefix of ::ffff adds nothing
        sum += (u64)tuple->source.word[i] + tuple->destination.word[i];
    return sum;
}

// Writes a plain IP header, back to where `tuple` came from.
INLINE bool store_ip_header(struct __sk_buff *skb, const struct tuple *tuple, u8 protocol,
                            u16 payload) {
    if (tuple->is_v6) {
        struct ipv6 ip = {
            0x60, big16(payload), protocol, OUR_HOP_LIMIT, tuple->destination, tuple->source,
        };
        return STORE(skb, ETHERNET_LENGTH, &ip);
    }
    struct ipv4 ip = {
        .version_length = 0x45,
        .length = big16(sizeof(ip) + payload),
        .fragment = DONT_FRAGMENT,
        .hop_limit = OUR_HOP_LIMIT,
        .protocol = protocol,
        .source = tuple->destination.word[3],
        .destination = tuple->source.word[3],
    };
    ip.checksum = ~fold(sum_of(&ip, sizeof(ip)));
    return STORE(skb, ETHERNET_LENGTH, &ip);
}

// RFC 9293, 3.10.7.1.
INLINE bool become_reset(struct __sk_buff *skb, const struct packet *packet) {
    const struct layout *layout = &packet->layout;
    struct tcp theirs, ours = {.data_offset = sizeof(ours) / 4 << 4, .flags = RST};
    if (!LOAD(skb, layout->transport, &theirs))
        return false;
    ours.source_port = theirs.destination_port;
    ours.destination_port = theirs.source_port;
    if (theirs.flags & ACK) {
        ours.sequence = theirs.acknowledged;
    } else { // a SYN
        u32 data = layout->end - layout->transport - packet->header_length;
        ours.acknowledged = big32(big32(theirs.sequence) + 1 + data);
        ours.flags |= ACK;
    }
    if (bpf_skb_change_tail(skb, layout->transport + sizeof(ours), 0))
        return false;
    u32 at = ETHERNET_LENGTH + ip_header_length(packet->tuple.is_v6);
    int options = layout->transport - at;
    if (options && bpf_skb_adjust_room(skb, -options, BPF_ADJ_ROOM_NET, 0))
        return false;
    // In two steps, so that it is right also if the NIC is to finish it.
    u32 checksum_at = at + offsetof(struct tcp, checksum);
    u64 pseudo = pseudo_header_sum(&packet->tuple, TCP, sizeof(ours));
    return store_ip_header(skb, &packet->tuple, TCP, sizeof(ours)) && STORE(skb, at, &ours) &&
           adjust_checksum(skb, checksum_at, pseudo, BPF_F_PSEUDO_HDR) &&
           adjust_checksum(skb, checksum_at, sum_of(&ours, sizeof(ours)), 0);
}

// A packet from a veth or from GRO may still be waiting for its checksum, and a NIC would then
// write one into our quote. So give it the value that the NIC would write again: half the rest.
INLINE bool steady_quoted_checksum(struct __sk_buff *skb, const struct packet *packet, u32 end) {
    u32 at = packet->layout.transport + checksum_offset(packet->tuple.protocol);
    u16 checksum = 0;
    s64 rest = STORE(skb, at, &checksum) ? sum_of_frame(skb, packet->layout.transport, end) : -1;
    checksum = ~fold(rest);
    checksum = checksum >> 1 | checksum << 15;
    return rest >= 0 && STORE(skb, at, &checksum);
}

INLINE struct icmp icmp_error(const struct work *work) {
    bool is_v6 = work->packet.tuple.is_v6;
    if (work->answer == ANSWER_TOO_BIG)
        return is_v6 ? (struct icmp){V6_TOO_BIG, 0, 0, big32(work->mtu)}
                     : (struct icmp){V4_UNREACHABLE, V4_CODE_TOO_BIG, 0, big32(work->mtu)};
    return is_v6 ? (struct icmp){V6_UNREACHABLE, V6_CODE_PORT}
                 : (struct icmp){V4_UNREACHABLE, V4_CODE_PORT};
}

INLINE bool become_error(struct __sk_buff *skb, struct work *work) {
    const struct packet *packet = &work->packet;
    u32 end = packet->layout.end;
    if (end > ETHERNET_LENGTH + LONGEST_QUOTE)
        end = ETHERNET_LENGTH + LONGEST_QUOTE;
    if (bpf_skb_change_tail(skb, end, 0) || !steady_quoted_checksum(skb, packet, end))
        return false;
    s64 sum = sum_of_frame(skb, ETHERNET_LENGTH, end);
    struct icmp icmp = icmp_error(work);
    bool is_v6 = packet->tuple.is_v6;
    u32 payload = sizeof(icmp) + end - ETHERNET_LENGTH, header = ip_header_length(is_v6);
    u64 pseudo = is_v6 ? pseudo_header_sum(&packet->tuple, ICMPV6, payload) : 0;
    icmp.checksum = ~fold(sum + pseudo + sum_of(&icmp, sizeof(icmp)));
    return sum >= 0 && !bpf_skb_adjust_room(skb, header + sizeof(icmp), BPF_ADJ_ROOM_MAC, 0) &&
           store_ip_header(skb, &packet->tuple, icmp_protocol(is_v6), payload) &&
           STORE(skb, ETHERNET_LENGTH + header, &icmp);
}

// Each fragment of a large ping is turned round by itself.
INLINE bool become_echo_reply(struct __sk_buff *skb, struct work *work) {
    struct packet *packet = &work->packet;
    struct tuple *back = &work->translated;
    tuple_reverse(back, &packet->tuple);
    if (!store_addresses(skb, &packet->layout, back, 0, 0) ||
        !store_hop_limit(skb, packet, OUR_HOP_LIMIT))
        return false;
    if (packet->layout.piece == LATER_FRAGMENT)
        return true;
    u8 before = back->is_v6 ? V6_ECHO : V4_ECHO,
       after = back->is_v6 ? V6_ECHO_REPLY : V4_ECHO_REPLY;
    u32 at = packet->layout.transport;
    return STORE(skb, at, &after) && adjust_checksum(skb, at + offsetof(struct icmp, checksum),
                                                     word_change(before, after), 0);
}

INLINE int send_to_client(struct __sk_buff *skb, struct work *work) {
    if (!work->packet.is_handed_off)
        return send_back(skb);
    struct tuple *back = &work->translated;
    tuple_reverse(back, &work->packet.tuple);
    struct hop *hop = hop_to_client(skb, back, back->is_v6);
    return hop && hop->ifindex ? transmit(skb, hop) : drop(DROP_NO_ROUTE);
}

int stage_answer(struct __sk_buff *skb) {
    u32 only = 0;
    struct work *work = work_of(skb);
    struct answer_state *state = answers.lookup(&only);
    if (!work || !state || !may_answer(state))
        return VERDICT_DROP;
    struct packet *packet = &work->packet;
    if (!address_is_a_host(&packet->tuple.source, packet->tuple.is_v6))
        return VERDICT_DROP;

    bool is_built;
    if (work->answer == ANSWER_ECHO)
        is_built = become_echo_reply(skb, work);
    else if (packet->is_error || packet->layout.piece == LATER_FRAGMENT) // RFC 1122, 3.2.2
        is_built = false;
    else if (work->answer == ANSWER_REFUSAL && packet->tuple.protocol == TCP)
        is_built = become_reset(skb, packet);
    else
        is_built = become_error(skb, work);
    return is_built ? send_to_client(skb, work) : VERDICT_DROP;
}

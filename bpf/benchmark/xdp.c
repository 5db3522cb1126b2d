#include "maps.h"

int benchmark_xdp_feeder(struct xdp_md *ctx) {
    struct feed *feed = the_feed();
    struct variation *variation = feed ? next_variation(feed) : NULL;
    void *frame = (void *)(long)ctx->data, *end = (void *)(long)ctx->data_end;
    if (!variation || frame + sizeof(feed->frame) > end)
        return XDP_ABORTED;
    for (int i = 0; i < FRAME_WORDS; i++)
        ((u64 *)frame)[i] = feed->frame[i];
    u32 *address = frame + feed->address_at % 64, *ports = frame + feed->ports_at % 64;
    if ((void *)(address + 1) > end || (void *)(ports + 1) > end)
        return XDP_ABORTED;
    *address = variation->address;
    *ports = variation->ports;
    xdp_subject.call(ctx, 0);
    return XDP_ABORTED;
}

int benchmark_xdp_idle(struct xdp_md *ctx) {
    return XDP_TX;
}

// The yardstick is what a tutorial would write: an LRU hash of flows, a backend, a counter, NAT.
struct flow_key {
    u32 source, destination, ports, protocol;
};

struct target {
    u32 address;
    u16 port, mac[3];
};

struct tally {
    u64 packets, bytes;
};

#define TARGETS 100
BPF_TABLE("lru_hash", struct flow_key, u32, targets_by_flow, 1 << 20);
BPF_ARRAY(targets, struct target, TARGETS);
BPF_PERCPU_ARRAY(tallies, struct tally, TARGETS);

enum {
    VERSION = 14,
    PROTOCOL = 23,
    IP_SUM = 24,
    SOURCE = 26,
    DESTINATION = 30,
    PORTS = 34,
    TCP_SUM = 50
};
#define AT(type, offset) (*(type *)(frame + (offset)))

INLINE u16 adjusted(u16 checksum, u64 change) {
    u64 sum = (u16)~checksum + change;
    sum = (sum & 0xffff) + (sum >> 16);
    sum = (sum & 0xffff) + (sum >> 16);
    return ~(sum + (sum >> 16));
}

int benchmark_yardstick(struct xdp_md *ctx) {
    void *frame = (void *)(long)ctx->data, *end = (void *)(long)ctx->data_end;
    if (frame + 54 > end || AT(u16, 12) != big16(0x0800) || AT(u8, VERSION) != 0x45 ||
        AT(u8, PROTOCOL) != 6)
        return XDP_PASS;
    struct flow_key key = {AT(u32, SOURCE), AT(u32, DESTINATION), AT(u32, PORTS), 6};
    u32 *known = targets_by_flow.lookup(&key);
    u32 number = known ? *known : bpf_get_prandom_u32() % TARGETS;
    if (!known)
        targets_by_flow.update(&key, &number);
    struct target *target = targets.lookup(&number);
    struct tally *tally = tallies.lookup(&number);
    if (!target || !tally)
        return XDP_DROP;
    tally->packets++;
    tally->bytes += end - frame;

    u32 ports = (u32)target->port << 16 | (u16)key.ports;
    u64 change = (u64)~key.source + target->address; // the VIP becomes the source
    AT(u16, IP_SUM) = adjusted(AT(u16, IP_SUM), change);
    AT(u16, TCP_SUM) = adjusted(AT(u16, TCP_SUM), change + ~key.ports + ports);
    AT(u32, SOURCE) = key.destination;
    AT(u32, DESTINATION) = target->address;
    AT(u32, PORTS) = ports;
    for (int i = 0; i < 3; i++) {
        AT(u16, 6 + 2 * i) = AT(u16, 2 * i);
        AT(u16, 2 * i) = target->mac[i];
    }
    return XDP_TX;
}

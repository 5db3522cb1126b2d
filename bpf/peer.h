// What peers ask of this datapath itself, so that a daemon which is restarting, or starved of CPU,
// is not taken for a dead node.

#include "transmit.h"

#define DAEMON_PATIENCE (60 * SECOND)

INLINE bool is_signal(const struct packet *packet, const struct settings *settings) {
    const struct tuple *tuple = &packet->tuple;
    return tuple->destination_port == settings->pool_port && tuple->protocol == UDP &&
           settings->pool_port && !packet->is_egress && has_role(&tuple->destination, ROLE_POOL);
}

// Anyone is answered: a node that has just joined must not take those who do not know it for dead.
INLINE int echo_probe(struct __sk_buff *skb, struct work *work) {
    struct packet *packet = &work->packet;
    tuple_reverse(&work->translated, &packet->tuple);
    u32 at = packet->layout.transport;
    u8 kind = SIGNAL_ECHO;
    bool is_built = rewrite(skb, packet, &work->translated, 0) &&
                    STORE(skb, at + sizeof(struct udp), &kind) &&
                    adjust_checksum(skb, at + offsetof(struct udp, checksum),
                                    word_change(SIGNAL_PROBE, SIGNAL_ECHO), checksum_flags(UDP));
    return is_built ? send_back(skb) : VERDICT_DROP;
}

INLINE int handle_signal(struct __sk_buff *skb, struct work *work, struct settings *settings) {
    struct signal signal;
    if (!LOAD(skb, work->packet.layout.transport + sizeof(struct udp), &signal))
        return VERDICT_DROP;
    if (signal.kind == SIGNAL_PROBE)
        return (s64)(ticks() - settings->daemon_seen) < DAEMON_PATIENCE ? echo_probe(skb, work)
                                                                        : VERDICT_DROP;
    struct vip *vip = signal.kind == SIGNAL_YIELD ? vips.lookup(&signal.vip) : NULL;
    if (vip && vip->yield_token && vip->yield_token == signal.token) {
        vip->is_owned = false;
        settings->yields++;
    }
    return signal.kind == SIGNAL_ECHO ? VERDICT_PASS : VERDICT_DROP;
}

// At the VXLAN device's ingress. A frame with our token goes on as if it had come over the uplink.
int headroom_tunnel(struct __sk_buff *skb) {
    struct settings *settings = the_settings();
    struct link *exit = settings ? link_at(settings->tunnel_exit) : NULL;
    u16 token[3];
    if (!exit || !LOAD(skb, 0, &token))
        return drop(DROP_BAD_TUNNEL);
    const u16 *ours = settings->tunnel_token;
    if ((token[0] ^ ours[0]) | (token[1] ^ ours[1]) | (token[2] ^ ours[2]))
        return drop(DROP_BAD_TUNNEL);
    return STORE(skb, 0, &exit->mac) ? bpf_redirect(settings->tunnel_exit, BPF_F_INGRESS)
                                     : VERDICT_DROP;
}

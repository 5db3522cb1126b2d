#include "maps.h"

int benchmark_tc_feeder(struct __sk_buff *skb) {
    struct feed *feed = the_feed();
    struct variation *variation = feed ? next_variation(feed) : NULL;
    if (!variation)
        return 2;
    skb->tc_index = 0;
    bpf_skb_store_bytes(skb, 0, feed->frame, sizeof(feed->frame), 0);
    bpf_skb_store_bytes(skb, feed->address_at, &variation->address, 4, 0);
    bpf_skb_store_bytes(skb, feed->ports_at, &variation->ports, 4, 0);
    tc_subject.call(skb, 0);
    return 2;
}

int benchmark_tc_idle(struct __sk_buff *skb) {
    return 0;
}

// For benchmarks/packets.py. BPF_PROG_TEST_RUN repeats a program on its own output, so a feeder
// first restores the frame, makes it the next flow's, and then calls the program under test.

#define FRAME_WORDS 10

// What tells one flow from another: the end of the source address, and both ports.
struct variation {
    u32 address, ports;
};

struct feed {
    u64 frame[FRAME_WORDS];
    u32 address_at, ports_at;
    u32 next, flows;
};

#define PINNED(kind, name, value, size, flags)                                                     \
    BPF_TABLE_PINNED(kind, u32, value, name, size, PIN_DIR "/" #name, flags)

PINNED("array", feeds, struct feed, 1, BPF_F_MMAPABLE);
PINNED("array", variations, struct variation, 1 << 19, BPF_F_MMAPABLE);
PINNED("prog", xdp_subject, u32, 1, 0);
PINNED("prog", tc_subject, u32, 1, 0);

INLINE struct feed *the_feed(void) {
    u32 only = 0;
    return feeds.lookup(&only);
}

INLINE struct variation *next_variation(struct feed *feed) {
    u32 number = feed->next++ & (feed->flows - 1);
    return variations.lookup(&number);
}

// What is known of one packet, or one socket, while it is being placed.

#include "flow_table.h"

enum answer {
    ANSWER_REFUSAL,
    ANSWER_TOO_BIG,
    ANSWER_ECHO
};

struct candidate {
    s64 standing, zone_priority, tier, score; // compared in this order; the higher wins
    u32 row;
};

// What the stages hand on.
struct work {
    struct packet packet;
    struct tuple translated;
    struct sighting found; // the packet's flow
    bool has_flow, is_reply;
    u8 stamp; // from before the search that missed
    u8 answer;
    u8 fault;
    u8 errand_kind;
    u32 errand;
    u32 peer_binding; // of the peer that an errand speaks for
    u32 new_fragment_id;
    u32 mtu;
    struct hop hop; // for `split`
    u32 part_at;    // in the payload

    struct frontend frontend;
    struct candidate best, next;
    u32 first_page, pages_compared, page_members;
    bool has_drawn;
    bool keeps_affinity;
    bool is_stranger; // the client was not among the newcomers when its packet was admitted

    u64 hash, index_hash;
    u32 slot, probe, index_way, salt;
    u8 index_stamp, port_attempts;

    // For `update`: which flow, its next status or none at all, and the stage after that.
    u8 then;
    u32 next_status;
    struct sighting changing;
    u32 home, index, reference;
    bool ends_visit;
};

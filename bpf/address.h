// Addresses of either family. Where `is_v6` is a constant, the other family's code folds away.

#include "maps.h"

#define MAPPED_V4 big32(0xffff)

INLINE struct address address_from_v4(u32 address) {
    return (struct address){{0, 0, MAPPED_V4, address}};
}

INLINE bool address_equal(const struct address *a, const struct address *b, bool is_v6) {
    if (a->word[3] != b->word[3])
        return false;
    return !is_v6 ||
           !((a->word[0] ^ b->word[0]) | (a->word[1] ^ b->word[1]) | (a->word[2] ^ b->word[2]));
}

INLINE bool address_is_mapped_v4(const struct address *address) {
    return !(address->word[0] | address->word[1]) && address->word[2] == MAPPED_V4;
}

// In an IPv6 header these would pass for IPv4 in our maps, and are never valid on the wire.
INLINE bool poses_as_v4(const struct tuple *tuple) {
    return address_is_mapped_v4(&tuple->source) || address_is_mapped_v4(&tuple->destination);
}

// Unspecified, loopback, multicast and broadcast addresses name nobody who could be answered.
INLINE bool address_is_a_host(const struct address *address, bool is_v6) {
    if (!is_v6) {
        u8 first = address->word[3];
        return first && first != 127 && (first & 0xf0) != 224 && ~address->word[3];
    }
    return (address->word[0] | address->word[1]) && (u8)address->word[0] != 0xff;
}

INLINE u64 mix(u64 value, u64 seed) {
    value *= seed;
    return value ^ value >> 32;
}

INLINE u64 pair(u32 low, u32 high) {
    return (u64)high << 32 | low;
}

INLINE u32 address_digest(const struct address *address, bool is_v6) {
    if (!is_v6)
        return address->word[3];
    u64 prefix = mix(pair(address->word[0], address->word[1]) ^ SEED_2, SEED_0);
    return mix(prefix ^ pair(address->word[2], address->word[3]), SEED_1);
}

// May name roles that the address lacks, but never leaves one out.
INLINE u8 likely_roles(const struct address *address) {
    u32 only = 0;
    struct role_filter *filter = role_filter.lookup(&only);
    return filter ? filter->roles[address->word[3] >> 16] : 0;
}

INLINE bool has_role(const struct address *address, enum role role) {
    struct role_key key = {*address, role};
    return roles.lookup(&key) != NULL;
}

INLINE void tuple_reverse(struct tuple *to, const struct tuple *from) {
    struct tuple reversed = {
        .source = from->destination,
        .destination = from->source,
        .source_port = from->destination_port,
        .destination_port = from->source_port,
        .protocol = from->protocol,
        .is_v6 = from->is_v6,
    };
    *to = reversed;
}

// Finding flows, from either side, without a lock.
//
// A flow lives in the first of its PROBES buckets that had a free way, and never moves. So the
// index, which finds it by the tuple that its backend sees, need hold no more than its slot.

#include "flow_state.h"
#include "nat.h"

// A full table has about a third of its buckets full, so 24 misses come once in 10^11 flows.
#define PROBES 24
#define SLOT_BITS 24
#define SLOT_MASK ((1 << SLOT_BITS) - 1)

// The first half of a flow: its client and both ports.
INLINE u64 key_of_flow(const struct flow *flow) {
    return READ_ONCE(((u64 *)flow)[0]);
}

INLINE u64 value_of_flow(const struct flow *flow) {
    return READ_ONCE(((u64 *)flow)[1]);
}

INLINE u64 key_of_tuple(const struct tuple *tuple, bool is_v6) {
    return pair(address_digest(&tuple->source, is_v6), ports_of(tuple));
}

// The seeds are secret, so nobody can aim flows at one bucket.
INLINE u64 hash_key(u64 key, const struct address *destination, u8 protocol, bool is_v6) {
    u64 rest = pair(address_digest(destination, is_v6), protocol);
    return (mix(key ^ SEED_2, SEED_0) + rest) * SEED_1;
}

INLINE u64 hash_tuple(const struct tuple *tuple, bool is_v6) {
    return hash_key(key_of_tuple(tuple, is_v6), &tuple->destination, tuple->protocol, is_v6);
}

// Each probe is hashed afresh: with a stride, some flows would try the same few buckets every time.
INLINE u32 bucket_number(u64 hash, u32 probe) {
    return scale((probe ? mix(hash + probe, SEED_0) * SEED_1 : hash) >> 32, BUCKETS);
}

INLINE struct bucket *bucket_at(u32 number) {
    return flows.lookup(&number);
}

INLINE struct spill *spill_at(u32 number) {
    return flow_spills.lookup(&number);
}

INLINE struct address *client_at(u32 slot) {
    return flow_clients.lookup(&slot);
}

INLINE struct flow *flow_at(u32 slot) {
    struct bucket *bucket = bucket_at(slot / WAYS);
    return bucket ? &bucket->ways[slot % WAYS] : NULL;
}

// Copies a flow and its client out. NULL if the slot is free, or changed hands meanwhile.
INLINE struct binding *sight(struct sighting *sighting, const struct flow *flow, u32 slot) {
    u64 key = key_of_flow(flow), value = value_of_flow(flow);
    ((u64 *)&sighting->flow)[0] = key;
    ((u64 *)&sighting->flow)[1] = value;
    sighting->slot = slot;
    struct binding *binding = binding_at((u16)value);
    if (unlikely(!binding || !(u16)value))
        return NULL;
    if (binding->is_v6) {
        struct address *client = client_at(slot);
        if (unlikely(!client))
            return NULL;
        sighting->client = *client;
    } else {
        sighting->client = address_from_v4(key);
    }
    return likely(key_of_flow(flow) == key) ? binding : NULL;
}

// With equal keys, this completes the comparison of whole tuples.
INLINE bool binding_serves(const struct binding *binding, const struct tuple *tuple, bool is_v6) {
    return *(u16 *)&binding->protocol == (is_v6 << 8 | tuple->protocol) && // with `is_v6`
           address_equal(&binding->vip, &tuple->destination, is_v6);
}

// Looks in the home bucket alone, where nearly every flow is. The ways are compared without a
// branch: one on data that is still on its way from memory would be mispredicted, and stall.
INLINE struct binding *flow_guess(struct flow *found, const struct tuple *tuple, bool is_v6) {
    u64 key = key_of_tuple(tuple, is_v6);
    u32 home = bucket_number(hash_key(key, &tuple->destination, tuple->protocol, is_v6), 0);
    struct bucket *bucket = bucket_at(home);
    if (unlikely(!bucket))
        return NULL;
    u64 way = 0;
#pragma unroll
    for (u64 i = 1; i < WAYS; i++) {
        u64 difference = (key_of_flow(&bucket->ways[i]) ^ key) >> 1; // the odd bit is checked below
        opaque(difference);
        way += ((difference - 1) >> 63) * i;
    }
    opaque(way);
    way &= WAYS - 1;
    u64 value = value_of_flow(&bucket->ways[way]);
    if (unlikely(key_of_flow(&bucket->ways[way]) != key))
        return NULL;
    struct binding *binding = binding_at((u16)value);
    if (unlikely(!binding || !binding_serves(binding, tuple, is_v6)))
        return NULL;
    if (is_v6) {
        struct address *client = client_at(home * WAYS + way);
        if (unlikely(!client || !address_equal(client, &tuple->source, true)))
            return NULL;
    }
    *found = (struct flow){
        .service_port = tuple->destination_port,
        .nat_port = value >> 16,
        .status = value >> 32,
    };
    return binding;
}

// Finds the flow of a request.
INLINE bool flow_find(struct sighting *found, const struct tuple *tuple, u64 key, u64 hash) {
    struct spill *spill = spill_at(bucket_number(hash, 0));
    if (!spill)
        return false;
#pragma nounroll
    for (u32 step = 0; step < PROBES * WAYS; step++) {
        u32 probe = step / WAYS;
        if (probe && probe > spill->reach)
            break;
        u32 number = bucket_number(hash, probe);
        struct bucket *bucket = bucket_at(number);
        if (!bucket)
            break;
        struct flow *flow = &bucket->ways[step % WAYS];
        if (key_of_flow(flow) != key)
            continue;
        struct binding *binding = sight(found, flow, number * WAYS + step % WAYS);
        if (binding && key_of_flow(&found->flow) == key &&
            binding_serves(binding, tuple, tuple->is_v6) &&
            address_equal(&found->client, &tuple->source, true))
            return true;
    }
    return false;
}

INLINE u32 index_number(u64 hash) {
    return scale(hash >> 32, INDEX_BUCKETS);
}

INLINE struct index_bucket *index_at(u32 number) {
    return flow_index.lookup(&number);
}

INLINE u32 index_way(u64 hash, u32 step) {
    return ((hash >> 20) + step) % INDEX_WAYS;
}

INLINE u32 index_reference(u64 hash, u32 slot) {
    return ((u32)hash & ~SLOT_MASK) | (slot + 1);
}

// The flow that the index names at this step, if its requests reach the backend as `seen`.
INLINE struct binding *index_step(struct sighting *found, const struct index_bucket *bucket,
                                  const struct tuple *seen, u64 hash, u32 step, bool is_v6) {
    u32 reference = READ_ONCE(bucket->references[index_way(hash, step)]);
    if ((reference ^ (u32)hash) >> SLOT_BITS || !reference)
        return NULL;
    u32 slot = (reference & SLOT_MASK) - 1;
    struct flow *flow = flow_at(slot);
    struct binding *binding = flow ? sight(found, flow, slot) : NULL;
    if (!binding)
        return NULL;
    struct tuple its;
    request_tuple(&its, &found->flow, &found->client, binding);
    bool is_same = ports_of(&its) == ports_of(seen) && its.protocol == seen->protocol &&
                   its.is_v6 == is_v6 && address_equal(&its.source, &seen->source, is_v6) &&
                   address_equal(&its.destination, &seen->destination, is_v6);
    return is_same ? binding : NULL;
}

INLINE struct binding *index_find(struct sighting *found, const struct tuple *seen, u64 hash,
                                  bool is_v6) {
    struct index_bucket *bucket = index_at(index_number(hash));
    if (!bucket)
        return NULL;
#pragma nounroll
    for (u32 step = 0; step < INDEX_WAYS; step++) {
        struct binding *binding = index_step(found, bucket, seen, hash, step, is_v6);
        if (binding)
            return binding;
    }
    return NULL;
}

// Looks at the first two ways alone, where nearly every reference is.
INLINE struct binding *index_guess(struct sighting *found, const struct tuple *seen, bool is_v6) {
    u64 hash = hash_tuple(seen, is_v6);
    struct index_bucket *bucket = index_at(index_number(hash));
    if (unlikely(!bucket))
        return NULL;
    u64 tag = (READ_ONCE(bucket->references[index_way(hash, 0)]) ^ (u32)hash) >> SLOT_BITS;
    return index_step(found, bucket, seen, hash, -tag >> 63, is_v6);
}

// Read before a search and again under the lock, it shows whether the search still holds.
INLINE u8 *stamp_of(struct flow_lock *lock, u64 hash) {
    return &lock->stamps[(hash >> 32) % STAMPS];
}

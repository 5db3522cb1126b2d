// The structs that maps hold. The daemon reads their layouts, and the enums that `struct build`
// names, from BTF. Addresses and ports are in network order.
//
// Pinned maps outlive a release: a change to a struct here needs a new FORMAT and a migration.

// IPv4 is stored as ::ffff:a.b.c.d, so that one body of code serves both families.
struct address {
    u32 word[4];
};

struct tuple {
    struct address source, destination;
    u16 source_port, destination_port;
    u8 protocol;
    bool is_v6;
    u16 padding;
};

// ---- Flows

enum clock {
    SECOND = 256, // ticks
};

enum flow_state {
    FLOW_TCP = 1 << 0,
    FLOW_STARTED = 1 << 1,   // its first packet has been sent on
    FLOW_CONFIRMED = 1 << 2, // the client followed that packet up
    FLOW_ACCEPTED = 1 << 3,  // the backend answered
    FLOW_IDLE = 1 << 4,      // keeps its backend, but no longer counts against it
    FLOW_CLIENT_FIN = 1 << 5,
    FLOW_BACKEND_FIN = 1 << 6,
    FLOW_CLIENT_RESET = 1 << 7,
    FLOW_BACKEND_RESET = 1 << 8,
    FLOW_ABORTED = 1 << 9,  // we ended it: evicted, or over a cap
    FLOW_JOINS = 1 << 10,   // one session with its client's other flows
    FLOW_LEADS = 1 << 11,   // a session of its own, which the client's other flows join
    FLOW_VOUCHED = 1 << 12, // a peer holds it, and will tell us when it ends
    FLOW_STATE_BITS = 14,   // the rest of `status` is when the flow was last seen
};

// The VIP and the protocol are in the binding, which keeps a flow to a quarter of a cache line.
struct flow {
    u32 client; // an IPv4 address, or a digest of the IPv6 address in `flow_clients`
    u16 client_port, service_port;
    u16 binding;  // 0 in a free slot
    u16 nat_port; // the client's port, as the backend sees it
    u32 status;
} __attribute__((aligned(8)));

#define WAYS 4
struct bucket {
    struct flow ways[WAYS];
};

// The flows that hash to a bucket but live in another.
struct spill {
    u32 flows;
    u32 reach; // the furthest probe that any of them took
};

// References to flows, by the tuple that the backend sees: a tag above, a slot + 1 below.
#define INDEX_WAYS 16
struct index_bucket {
    u32 references[INDEX_WAYS];
};

#define STAMPS 1024
struct flow_lock {
    struct bpf_spin_lock lock;
    u8 stamps[STAMPS]; // each counts the insertions into a stripe of buckets
};

struct totals {
    u32 flows;
    u32 held;   // those that never make way: confirmed, and not closed
    u32 frozen; // the daemon is copying the table: relay, but change nothing
    u32 sweep_cursor;
    u64 swept_at; // how the daemon reads our clock
};

// ---- Services

enum delivery {
    DELIVERY_LOCAL = 1,
    DELIVERY_NAT,
    DELIVERY_PEER, // handed, untouched, to the node whose address is the binding's `backend`
    // Traffic that goes straight to a backend is tracked only so that none of ours looks like it.
    DELIVERY_DIRECT_IN,  // from outside, to a local backend
    DELIVERY_DIRECT_OUT, // from this node, to a backend behind full NAT
};

enum hop_state {
    HOP_UNRESOLVED, // only the interface is known
    HOP_STACK,      // the interface takes no frames from XDP
    HOP_TUNNEL,     // to a peer, through our VXLAN device
    HOP_READY,
};

enum abandonment {
    ABANDONED_UNLESS_VOUCHED = 1, // the peer may have chosen another backend than we did
    ABANDONED,
};

struct hop {
    u32 macs[3]; // destination, then source
    u32 ifindex;
    u32 own_mac; // the end of the interface's own, which a hand-off's source is not
    u16 mtu;
    u8 state;
    u8 padding;
};

// One way from a VIP to a backend. It stays until its last flow ends.
struct binding {
    struct address vip, backend;
    struct address source; // this node's address for full NAT; for a peer's backend, its own
    u8 protocol;
    bool is_v6;
    u8 delivery;
    u8 abandoned;   // the backend has failed or was removed
    u16 port_shift; // the backend's port less the Service's, in host order
    u16 row;
    u64 service;
    struct hop hop;
    u32 flows;
    u32 padding;
};

struct backend {
    // Written by the daemon. `Plan` in dispatcher/model/plan.py says what they mean.
    u64 identity;
    s64 merit;
    u32 step;
    s32 capacity;
    s32 max_sessions;
    u32 reserved;
    s32 elsewhere; // with `sessions`, makes the count of the whole pool
    u16 tier, zone;
    bool usable;
    bool strict; // refuses sessions past its capacity
    bool is_remote;
    u8 padding;
    // Written here, under the flow lock.
    u32 sessions, pending;
    u32 sockets;       // those of `sessions` that were placed at connect()
    u32 pending_since; // when `pending` last rose from zero
    u32 started, attempts, accepted, refused;
};

#define RUNGS 4
struct rung {
    s64 until, base, step;
};

// Backends that a policy counts together. `Zones` in dispatcher/model/plan.py states the rule.
struct zone {
    struct rung ladder[RUNGS];
    // Kept here between ticks. The daemon's offsets make the first two the sums over the zone's
    // backends, and `placed` their total at the last tick plus all that was placed since.
    s32 sessions, pending, placed;
    s32 sessions_offset, pending_offset, placed_offset;
    s64 handicap;
    u32 turn, padding;
};

struct traffic {
    u64 packets, bytes;
};

struct two_way_traffic {
    struct traffic requests, replies;
};

enum role {
    ROLE_VIP = 1 << 0,
    ROLE_LOCAL_BACKEND = 1 << 1,
    ROLE_NAT_BACKEND = 1 << 2,
    ROLE_VIRTUAL = 1 << 3, // a VIP that is not also one of the node's own addresses
    ROLE_POOL = 1 << 4,    // where peers reach this node
};

// The roles of all known addresses, by their last 16 bits: other traffic passes after one load.
struct role_filter {
    u8 roles[1 << 16];
};

struct role_key {
    struct address address;
    u32 role;
};

struct frontend_key {
    u32 prefix_length;
    struct address address;
    u8 role, protocol;
    u16 port; // last, so that a prefix is a range of ports
};

struct route {
    u64 group; // who may take the session; 0 turns the client away
    u64 lane;  // the VIP and port: with the group and a row, names the binding
};

enum affinity_mode {
    AFFINITY_NONE,
    AFFINITY_JOIN,
    AFFINITY_LEAD,
};

struct frontend {
    struct route route;
    u64 service;
    u64 sources; // if not 0, the group depends on the client: see `source_groups`
    u32 affinity_seconds;
    u16 direct_binding;
    u8 affinity;
    u8 padding;
};

struct source_key {
    u32 prefix_length;
    u32 sources[2];
    struct address address;
};

struct lane_key {
    u64 lane; // xor the group
    u64 row;
};

enum method {
    METHOD_COMPARE,
    METHOD_BEST_DRAW,
    METHOD_HASH,
    METHOD_RANDOM,
    METHOD_TURN,
};

enum when_full {
    WHEN_FULL_SPREAD,
    WHEN_FULL_REJECT,
    WHEN_FULL_WAIT,
};

struct group {
    u32 members;
    u8 method, when_full;
    bool has_zones;
    u8 padding;
};

// The daemon fills the bank that is not in use, then replaces this: a swap is atomic.
struct table {
    u32 slots;
    u32 bank;
    u32 turn;
};

enum bank {
    BANK_MEMBERS,
    BANK_A,
    BANK_B,
};

struct page_key {
    u64 group;
    u32 bank, page;
};

#define PAGE_ROWS 128
struct page {
    u16 rows[PAGE_ROWS];
};

// ---- Affinity

struct client_key {
    struct address client;
    u64 owner; // a Service in `affinities` and `newcomers`, a row in `visits`
};

struct affinity {
    u64 identity; // of the backend, since rows are reused
    u32 row;
    u32 seen; // in seconds
};

// A client's counted flows on one backend.
struct visit {
    u32 joining, leading;
    u32 deleted;
};

// ---- Sockets

struct destination {
    u16 binding; // 0 if unused
    u16 service_port;
};

// An unconnected UDP socket may be talking to several VIPs.
#define DESTINATIONS 8
struct socket {
    struct destination destinations[DESTINATIONS];
    u32 next;
};

// ---- The host

struct link {
    u8 mac[6];
    u16 mtu;
    bool takes_xdp;
    bool is_attached;
    bool made_qdisc; // so that `detach` removes it
    u8 padding;
};

struct prefix_key {
    u32 prefix_length;
    struct address address;
};

struct settings {
    u32 first_nat_port, nat_ports; // a range that wraps from 65535 to 1024
    u32 neighbours_heard;          // counts ARP and NDP packets: a sign that the LAN is there
    u32 yields;                    // counts the orders to yield a VIP that were obeyed
    u64 daemon_seen;               // in ticks
    u32 tunnel_exit;               // the uplink that takes what comes out of the tunnel
    u32 route_table;     // where VIPs are kept for a routing daemon, so that `detach` finds them
    u16 tunnel_token[3]; // what peers must put in a tunnelled frame's destination
    u16 pool_port;       // 0 with no pool
};

// A VIP on an uplink's subnet, and our claim to it.
struct vip {
    u64 epoch, nonce;
    u64 yield_token; // a peer that shows it has a higher claim
    u32 ifindex;
    bool is_owned, is_provisional;
    u16 padding;
};

enum signal_kind {
    SIGNAL_PROBE = 1,
    SIGNAL_ECHO,
    SIGNAL_YIELD,
};

// The datagrams that a peer's datapath deals with, even while its daemon is down.
struct signal {
    u64 kind;
    u64 token;
    struct address vip;
};

struct fragment_key {
    struct address source, destination;
    u32 id;
    u32 protocol;
};

// What a datagram's first fragment found, for those that follow.
struct fragment {
    struct flow flow;
    struct address client;
    u32 new_id;
    u32 seen;
    u32 is_reply;
    u32 padding;
};

// Precedes a frame in `early_fragments`.
struct early_fragment {
    struct fragment_key key;
    u32 ifindex;
    u32 is_egress;
};

// ---- Between the programs and the daemon

enum drop {
    DROP_NONE,
    DROP_BAD_IP_HEADER,
    DROP_TRUNCATED,
    DROP_BAD_EXTENSIONS,
    DROP_BAD_TRANSPORT_HEADER,
    DROP_BAD_TCP_FLAGS,
    DROP_BAD_SOURCE,
    DROP_SOURCE_DENIED,
    DROP_NO_FLOW,
    DROP_NO_BACKEND,
    DROP_NO_ROOM,
    DROP_TABLE_FULL,
    DROP_NO_PORT,
    DROP_RESIZING,
    DROP_CONTENTION,
    DROP_NO_ROUTE,
    DROP_HOP_LIMIT,
    DROP_TOO_BIG,
    DROP_ORPHAN_FRAGMENT,
    DROP_HANDED_OFF_TWICE,
    DROP_BAD_TUNNEL,
    DROP_INTERNAL,
    DROP_SLOTS = 64,
};

// Each stage is a program of its own: see stage.h.
enum stage {
    STAGE_PARSE,
    STAGE_REPLY,
    STAGE_FIND,
    STAGE_ADMIT,
    STAGE_CHOOSE,
    STAGE_CLAIM,
    STAGE_UPDATE,
    STAGE_RELAY,
    STAGE_SPLIT,
    STAGE_ANSWER,
    STAGE_SYNC,
    STAGE_DONE,
    STAGE_SLOTS = 16,
};

// A flow, copied out of the table.
struct sighting {
    struct flow flow;
    struct address client;
    u32 slot;
    u32 padding;
};

// In `flow_events`: a session's flow has begun or ended here.
struct flow_event {
    struct sighting sighting; // as it is now
    u32 has_begun;
    u32 has_expired;
};

enum errand_kind {
    ERRAND_PICK = 1, // choose a backend for `tuple`, or from `route` if that is given
    ERRAND_ABORT,    // end `sighting`
    ERRAND_ADOPT,    // insert `sighting` as it is: it comes from the table that this one replaces
    ERRAND_VOUCH,    // the peer of `sighting`'s binding holds the flow of `tuple`
    ERRAND_RETRACT,  // and now does not
};

struct errand {
    struct tuple tuple;
    struct route route;
    struct sighting sighting;
    u32 kind;
    u32 result; // the binding that was picked, or 1 for success
};

#define ERRANDS 256
struct errands {
    u32 cursor;
    u32 padding;
};

struct build {
    u32 format;
    u32 max_flows;
    u64 digest; // of the C and its constants
    u64 seeds[3];
    u32 returned_mark; // the skb mark of a fragment that the daemon sends round again
    // Named only so that BTF carries them.
    enum clock clock;
    enum flow_state flow_state;
    enum delivery delivery;
    enum hop_state hop_state;
    enum abandonment abandonment;
    enum signal_kind signal_kind;
    enum role role;
    enum affinity_mode affinity_mode;
    enum method method;
    enum when_full when_full;
    enum bank bank;
    enum drop drop;
    enum stage stage;
    enum errand_kind errand_kind;
};

// With -DSIMULATED, time and chance come from here.
struct simulation {
    u64 ticks;
    u64 random;
};

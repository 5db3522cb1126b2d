// The life of a flow, as pure functions of its `status`.

#include "clock.h"
#include "packet.h"

#define STATE_MASK ((1 << FLOW_STATE_BITS) - 1)
#define SEEN_MASK (~0U >> FLOW_STATE_BITS)

// A steady flow is written this rarely, so that its cache line stays clean and shared.
#define REFRESH (4 * SECOND)
#define TIMEOUT_HANDSHAKE (8 * SECOND) // outlasts the gaps between a client's first SYNs
#define TIMEOUT_DATAGRAM (15 * SECOND)
#define TIMEOUT_CLOSED (10 * SECOND)
#define TIMEOUT_UNANSWERED (30 * SECOND)
#define TIMEOUT_ACTIVE (120 * SECOND + REFRESH) // the least that RFC 4787 allows UDP
#define TIMEOUT_HALF_CLOSED (3600 * SECOND)
#define TIMEOUT_IDLE (25 * 3600 * SECOND)

// Bitwise, as are the predicates below: each branch here would multiply the verifier's paths.
INLINE u32 has(u32 status, enum flow_state flag) {
    return status / flag & 1;
}

INLINE u32 flow_is_closed(u32 status) {
    return (has(status, FLOW_CLIENT_FIN) & has(status, FLOW_BACKEND_FIN)) |
           has(status, FLOW_CLIENT_RESET) | has(status, FLOW_BACKEND_RESET) |
           has(status, FLOW_ABORTED);
}

INLINE u32 flow_is_held(u32 status) {
    return has(status, FLOW_CONFIRMED) & ~flow_is_closed(status);
}

INLINE u32 flow_is_counted(u32 status) {
    return flow_is_held(status) & ~has(status, FLOW_IDLE);
}

INLINE u32 flow_is_pending(u32 status) {
    return (has(status, FLOW_CONFIRMED) | flow_is_closed(status)) ^ 1;
}

// `status` holds ticks, which wrap in 17 minutes; once idle it holds seconds, which last 3 days.
INLINE u32 time_shift(u32 status) {
    return has(status, FLOW_IDLE) * __builtin_ctz(SECOND);
}

INLINE u32 flow_stamp(u32 status, u64 now) {
    return (status & STATE_MASK) | (u32)(now >> time_shift(status)) << FLOW_STATE_BITS;
}

// Slightly negative if another CPU stamped the flow after `now` was read.
INLINE s64 flow_age(u32 status, u64 now) {
    u32 shift = time_shift(status), slack = 16;
    u64 since = ((now >> shift) + slack - (status >> FLOW_STATE_BITS)) & SEEN_MASK;
    return (since - slack) << shift;
}

// An ACK can be forged, so only a flow that its backend has accepted may go on to be idle.
INLINE bool flow_may_idle(u32 status) {
    u32 is_connected = has(status, FLOW_TCP) & has(status, FLOW_ACCEPTED);
    return flow_is_counted(status) & (is_connected | has(status, FLOW_VOUCHED));
}

// What peers are told of, and history keeps.
INLINE bool flow_is_established(u32 status) {
    return flow_is_held(status) & (has(status, FLOW_ACCEPTED) | ~has(status, FLOW_TCP));
}

INLINE s64 flow_timeout(u32 status) {
    if (flow_is_closed(status))
        return status & FLOW_ABORTED ? TIMEOUT_ACTIVE : TIMEOUT_CLOSED;
    if (!(status & FLOW_CONFIRMED))
        return status & FLOW_TCP ? TIMEOUT_HANDSHAKE : TIMEOUT_DATAGRAM;
    if (status & FLOW_IDLE)
        return status & (FLOW_CLIENT_FIN | FLOW_BACKEND_FIN) ? TIMEOUT_HALF_CLOSED : TIMEOUT_IDLE;
    return (status & (FLOW_TCP | FLOW_ACCEPTED)) == FLOW_TCP ? TIMEOUT_UNANSWERED : TIMEOUT_ACTIVE;
}

INLINE bool flow_is_due(u32 status, u64 now) {
    return flow_age(status, now) > flow_timeout(status);
}

INLINE bool flow_has_expired(u32 status, u64 now) {
    return flow_is_due(status, now) && !flow_may_idle(status);
}

// Whether this request would change nothing: the test that keeps a packet on the fast path.
INLINE bool request_is_routine(u32 status, const struct packet *packet, u64 now) {
    u32 watched = FLOW_CONFIRMED | FLOW_IDLE | FLOW_ABORTED;
    return (status & watched) == FLOW_CONFIRMED && !(packet->tcp_flags & (SYN | FIN | RST)) &&
           ((now - (status >> FLOW_STATE_BITS)) & SEEN_MASK) < REFRESH;
}

INLINE bool reply_is_routine(u32 status, const struct packet *packet, u64 now) {
    u32 watched = FLOW_ACCEPTED | FLOW_CLIENT_RESET | FLOW_ABORTED;
    return (status & watched) == FLOW_ACCEPTED && !(packet->tcp_flags & (FIN | RST)) &&
           (packet->tuple.protocol == TCP || flow_age(status, now) < REFRESH);
}

// Whether this request starts over, and should be placed afresh.
INLINE bool request_supersedes(u32 status, const struct packet *packet, u8 abandonment) {
    bool abandoned = abandonment > has(status, FLOW_VOUCHED);
    bool is_first = packet->tuple.protocol == UDP || opens_tcp(packet);
    return is_first && (flow_is_closed(status) || (abandoned && status & FLOW_STARTED));
}

INLINE u32 status_after_request(u32 status, const struct packet *packet, u64 now) {
    u32 next = (status | FLOW_STARTED) & ~FLOW_IDLE;
    u8 flags = packet->tcp_flags;
    if (flags & RST)
        next |= FLOW_CLIENT_RESET;
    else if (status & FLOW_STARTED && !(flags & SYN) && !flow_is_closed(status))
        next |= FLOW_CONFIRMED;
    if (flags & FIN)
        next |= FLOW_CLIENT_FIN;
    return next != status || flow_age(status, now) >= REFRESH ? flow_stamp(next, now) : status;
}

INLINE u32 status_after_reply(u32 status, const struct packet *packet, u64 now) {
    u8 flags = packet->tcp_flags;
    // A backend that talks on has ignored the client's reset, which may have been forged.
    u32 next =
        flags & RST ? status | FLOW_BACKEND_RESET : (status | FLOW_ACCEPTED) & ~FLOW_CLIENT_RESET;
    if (flags & FIN)
        next |= FLOW_BACKEND_FIN;
    // A live TCP client acknowledges, so retransmissions to one that has vanished prove nothing.
    bool keeps_alive = !(status & (FLOW_TCP | FLOW_ABORTED)) && flow_age(status, now) >= REFRESH;
    return next != status || keeps_alive ? flow_stamp(next & ~FLOW_IDLE, now) : status;
}

// Port-unreachable is UDP's reset: the client's next datagram is placed afresh.
INLINE u32 status_after_error(u32 status, const struct packet *packet, u64 now) {
    bool is_reset = packet->is_refusal && !(status & (FLOW_TCP | FLOW_BACKEND_RESET));
    return is_reset ? flow_stamp(status | FLOW_BACKEND_RESET, now) : status;
}

// We never see a peer's replies. It reports the end of the flows that it has vouched for, and a
// client's FIN ends those too short for that.
INLINE u32 status_after_hand_off(u32 status) {
    return (status & (FLOW_CLIENT_FIN | FLOW_VOUCHED)) == FLOW_CLIENT_FIN
               ? status | FLOW_BACKEND_FIN
               : status;
}

// Client-side balancing: a process that calls a VIP is given a backend's address instead, and
// is shown the VIP whenever it asks who it is talking to.

#include "frontend.h"

enum {
    DENY,
    ALLOW
};

#define CHOICE_STEPS 3

// These hooks can be preempted, so each socket that is being placed borrows a `work` of its own.
BPF_ARRAY(blank_work, struct work, 1);
BPF_TABLE("lru_hash", u64, struct work, socket_works, 1024);

INLINE struct work *borrow_work(u64 cookie) {
    u32 only = 0;
    struct work *blank = blank_work.lookup(&only);
    return blank && !socket_works.update(&cookie, blank) ? socket_works.lookup(&cookie) : NULL;
}

// A peer's backend is called directly too, over the cluster's own network.
INLINE const struct address *address_of_backend(const struct binding *binding) {
    return binding->delivery == DELIVERY_PEER ? &binding->source : &binding->backend;
}

INLINE u16 port_of_backend(const struct binding *binding, u16 service_port) {
    return big16(big16(service_port) + binding->port_shift);
}

INLINE struct address called_address(struct bpf_sock_addr *call, bool is_v6) {
    if (!is_v6)
        return address_from_v4(call->user_ip4);
    return (struct address){{READ_ONCE(call->user_ip6[0]), READ_ONCE(call->user_ip6[1]),
                             READ_ONCE(call->user_ip6[2]), READ_ONCE(call->user_ip6[3])}};
}

INLINE void set_called(struct bpf_sock_addr *call, const struct address *address, u16 port,
                       bool is_v6) {
    if (is_v6) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            READ_ONCE(call->user_ip6[i]) = address->word[i];
    } else {
        call->user_ip4 = address->word[3];
    }
    call->user_port = port;
}

// A socket is a confirmed session from the start: no flood can forge one.
INLINE void count_socket(u32 number, s32 change) {
    struct flow_lock *lock = the_lock();
    struct binding *binding = binding_at(number);
    struct backend *backend = binding ? backend_at(binding->row) : NULL;
    struct zone *zone = backend ? zone_at(backend->zone) : NULL;
    if (!number || !lock || !zone)
        return;
    bpf_spin_lock(&lock->lock);
    binding->flows += change;
    backend->sessions += change;
    backend->sockets += change;
    zone->sessions += change;
    backend->started += change > 0;
    zone->placed += change > 0;
    bpf_spin_unlock(&lock->lock);
}

// The socket's entry for this VIP, or for this backend.
INLINE struct destination *find_destination(struct socket *socket, const struct address *address,
                                            u16 port, bool is_vip) {
#pragma nounroll
    for (int i = 0; i < DESTINATIONS; i++) {
        struct destination *it = &socket->destinations[i];
        struct binding *binding = binding_at(it->binding);
        if (!binding || !it->binding)
            continue;
        if (is_vip ? it->service_port == port && address_equal(&binding->vip, address, true)
                   : port_of_backend(binding, it->service_port) == port &&
                         address_equal(address_of_backend(binding), address, true))
            return it;
    }
    return NULL;
}

// Sets the client, and returns whether that is its real address. Until a socket is bound it has
// none, and its network namespace stands in for it.
INLINE bool identify_client(struct bpf_sock_addr *call, struct tuple *tuple) {
    struct bpf_sock *socket = call->sk;
    struct address *client = &tuple->source;
    if (tuple->is_v6)
        *client = (struct address){{READ_ONCE(socket->src_ip6[0]), READ_ONCE(socket->src_ip6[1]),
                                    READ_ONCE(socket->src_ip6[2]), READ_ONCE(socket->src_ip6[3])}};
    else
        *client = address_from_v4(READ_ONCE(socket->src_ip4));
    if (address_is_a_host(client, tuple->is_v6))
        return true;
    u64 namespace = bpf_get_netns_cookie(call);
    *client = (struct address){{0, 0, namespace >> 32, namespace}};
    return false;
}

INLINE u32 choose_binding(struct work *work) {
    u32 number = work->frontend.affinity == AFFINITY_JOIN ? follow_affinity(work) : 0;
    struct group *group = group_of(work);
    if (number || !group)
        return number;
    begin_choice(work);
#pragma nounroll
    for (int step = 0; step < CHOICE_STEPS; step++)
        if (!improve_choice(work, group))
            break;
    if (judge_choice(work, group))
        return 0;
    remember_choice(work);
    return binding_number(&work->frontend.route, work->best.row);
}

// Finds the entry again: one held across the choice would have it verified once for each entry.
INLINE bool note_destination(u64 cookie, const struct tuple *tuple, u32 number) {
    struct socket none = {}, *socket = sockets.lookup_or_try_init(&cookie, &none);
    if (!socket)
        return false;
    u16 port = tuple->destination_port;
    struct destination *former = find_destination(socket, &tuple->destination, port, true);
    struct destination *entry = former ?: &socket->destinations[socket->next++ % DESTINATIONS];
    u32 replaced = entry->binding;
    *entry = (struct destination){number, port};
    count_socket(replaced, -1);
    count_socket(number, 1);
    return true;
}

INLINE int place_socket(struct bpf_sock_addr *call, bool is_v6) {
    struct tuple tuple = {.destination = called_address(call, is_v6)};
    if (!(likely_roles(&tuple.destination) & ROLE_VIP))
        return ALLOW;
    tuple.destination_port = READ_ONCE(call->user_port);
    tuple.protocol = READ_ONCE(call->protocol);
    tuple.is_v6 = !address_is_mapped_v4(&tuple.destination);
    u64 cookie = bpf_get_socket_cookie(call);

    struct socket *socket = sockets.lookup(&cookie);
    struct destination *known =
        socket ? find_destination(socket, &tuple.destination, tuple.destination_port, true) : NULL;
    struct binding *binding = known ? binding_at(known->binding) : NULL;
    if (!binding || binding->abandoned) {
        struct frontend *frontend = frontend_for(&tuple, ROLE_VIP);
        struct work *work = frontend ? borrow_work(cookie) : NULL;
        if (!work)
            return ALLOW;
        work->frontend = *frontend;
        work->packet.tuple = tuple;
        work->packet.tuple.source_port = cookie; // for `Hash`
        // If the client's address matters and is not known yet, its packets are placed instead.
        if (!identify_client(call, &work->packet.tuple) &&
            (frontend->sources || !frontend->route.group))
            return ALLOW;
        u32 number =
            find_group(&work->frontend, &work->packet.tuple.source) ? choose_binding(work) : 0;
        binding = binding_at(number);
        if (!number || !binding || !note_destination(cookie, &work->packet.tuple, number))
            return DENY;
        if (work->frontend.affinity)
            settle_client(&work->packet.tuple.source, binding);
    }
    set_called(call, address_of_backend(binding), port_of_backend(binding, tuple.destination_port),
               is_v6);
    return ALLOW;
}

INLINE int reveal_vip(struct bpf_sock_addr *call, bool is_v6) {
    u64 cookie = bpf_get_socket_cookie(call);
    struct socket *socket = sockets.lookup(&cookie);
    if (!socket)
        return ALLOW;
    struct address backend = called_address(call, is_v6);
    struct destination *known =
        find_destination(socket, &backend, READ_ONCE(call->user_port), false);
    struct binding *binding = known ? binding_at(known->binding) : NULL;
    if (binding)
        set_called(call, &binding->vip, known->service_port, is_v6);
    return ALLOW;
}

// At connect and sendmsg.
int headroom_call4(struct bpf_sock_addr *call) {
    return place_socket(call, false);
}

int headroom_call6(struct bpf_sock_addr *call) {
    return place_socket(call, true);
}

// At recvmsg and getpeername.
int headroom_name4(struct bpf_sock_addr *call) {
    return reveal_vip(call, false);
}

int headroom_name6(struct bpf_sock_addr *call) {
    return reveal_vip(call, true);
}

int headroom_close(struct bpf_sock *closing) {
    u64 cookie = bpf_get_socket_cookie(closing);
    struct socket *socket = sockets.lookup(&cookie);
    if (socket) {
#pragma nounroll
        for (int i = 0; i < DESTINATIONS; i++)
            count_socket(socket->destinations[i].binding, -1);
        sockets.delete(&cookie);
    }
    return ALLOW;
}

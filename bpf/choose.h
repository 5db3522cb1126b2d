// Stage `choose`: a backend for a new flow, or a refusal.

#include "select.h"
#include "stage.h"

// Sends a new flow on to `claim`.
INLINE int open_flow(context *ctx, struct work *work, u32 binding) {
    if (work->errand_kind == ERRAND_PICK)
        return finish_errand(work, binding);
    u8 affinity = work->frontend.affinity;
    work->found.flow.binding = binding;
    work->found.flow.status = (work->packet.tuple.protocol == TCP ? FLOW_TCP : 0) |
                              (affinity == AFFINITY_JOIN ? FLOW_JOINS : 0) |
                              (affinity == AFFINITY_LEAD ? FLOW_LEADS : 0);
    work->port_attempts = 0;
    return go(ctx, STAGE_CLAIM);
}

INLINE int start_choosing(context *ctx, struct work *work) {
    begin_choice(work);
    return go(ctx, STAGE_CHOOSE);
}

int stage_choose(context *ctx) {
    struct work *work = work_of(ctx);
    if (!work)
        return VERDICT_DROP;
    struct group *group = group_of(work);
    if (!group)
        return refuse(ctx, work, DROP_NO_BACKEND);
    if (improve_choice(work, group))
        return go(ctx, STAGE_CHOOSE);

    enum drop reason = judge_choice(work, group);
    if (reason == DROP_NO_ROOM && group->when_full == WHEN_FULL_WAIT)
        return drop(reason);
    if (reason)
        return refuse(ctx, work, reason);
    u32 binding = binding_number(&work->frontend.route, work->best.row);
    if (!binding) { // the table is a moment older than the group
        begin_choice(work);
        work->has_drawn = true;
        return go(ctx, STAGE_CHOOSE);
    }
    return remember_choice(work) ? open_flow(ctx, work, binding) : go(ctx, STAGE_ADMIT);
}

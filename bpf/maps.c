// Compiled first, to create the maps that both hooks share.

#include "maps.h"

// bcc emits BTF only for a unit that has a function. This one names the structs that no map does.
struct others {
    struct early_fragment early_fragment;
    struct flow_event flow_event;
    struct signal signal;
};

int nothing(struct others *unused) {
    return 0;
}

// Compiled first, to create the maps that both hooks share.

#include "maps.h"

// bcc emits BTF only for a unit that has a function. This one also names the struct that no map
// does.
int nothing(struct early_fragment *unused) {
    return 0;
}

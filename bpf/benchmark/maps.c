#include "maps.h"

int nothing(void *unused) {
    return 0;
}

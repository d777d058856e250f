/* What priorities mean, alike on a link and on a core. */
#ifndef XPD_PROTO_PRIORITY_H
#define XPD_PROTO_PRIORITY_H

#include "base/wait.h"
#include "proto/shape.h"

/* Priorities, in order. */
typedef enum { XPD_LEVEL_LOW, XPD_LEVEL_NORMAL, XPD_LEVEL_HIGH, XPD_LEVELS } xpd_level_t;

/* A level is active for this long after its last work, which outlasts a decode's pauses. */
#define XPD_ACTIVE_NS (250 * XPD_MS)
/* A lower level is owed one part for this many that go to the higher ones. */
#define XPD_HIGHER_PARTS 7

static inline xpd_level_t xpd_level(const xpd_shape_t *shape)
{
    if (shape->priority == XPD_PRIORITY_NORMAL)
        return XPD_LEVEL_NORMAL;
    return shape->priority == XPD_PRIORITY_HIGH ? XPD_LEVEL_HIGH : XPD_LEVEL_LOW;
}

#endif

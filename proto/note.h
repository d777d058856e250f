/*
 * A note carries host words to GPU memory as a kernel's parameter. Unlike a copy's source, a
 * parameter is taken at the launch or capture, so nothing has to outlive the call.
 */
#ifndef XPD_PROTO_NOTE_H
#define XPD_PROTO_NOTE_H

#include <stdint.h>

#define XPD_NOTE_WORDS 256

typedef struct {
    uint64_t to, count;
    uint64_t words[XPD_NOTE_WORDS];
} xpd_note_t;

#endif

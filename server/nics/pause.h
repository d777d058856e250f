/* Pause frames, which only an Ethernet driver's ethtool statistics count. */
#ifndef XPD_SERVER_NICS_PAUSE_H
#define XPD_SERVER_NICS_PAUSE_H

#include <stdbool.h>
#include <stdint.h>

/* Those received, for the whole link or for a priority. Returns whether the driver counts them. */
bool xpd_pause_frames(const char *interface, uint64_t *frames);

#endif

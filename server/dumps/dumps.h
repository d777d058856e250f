/* Writes a group's records to a file when it stalls or fails, so that they outlive it. */
#ifndef XPD_SERVER_DUMPS_DUMPS_H
#define XPD_SERVER_DUMPS_DUMPS_H

#include "base/error.h"

#include <limits.h>
#include <report.pb-c.h>

/* dumps.c */
/* Call it before any event. A thread runs only while there is something to write. */
void xpd_dumps_start(void);
/* Gives what is pending a moment. Call it while gRPC still runs. */
void xpd_dumps_stop(void);

/* folder.c: the folder of files of records. One thread at a time uses it. */
/* Adds a whole file or none, gives its path, and removes the oldest files past the limits. */
xpd_status_t xpd_folder_write(const char *kind, const char *group,
                              const Expertd__V1__Report *report, char path[PATH_MAX]);

#endif

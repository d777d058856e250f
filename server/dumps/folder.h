/* The folder of files of records. One thread at a time uses it. */
#ifndef XPD_SERVER_DUMPS_FOLDER_H
#define XPD_SERVER_DUMPS_FOLDER_H

#include "base/error.h"

#include <limits.h>
#include <report.pb-c.h>

/* Adds a whole file or none, gives its path, and removes the oldest files past the limits. */
xpd_status_t xpd_folder_write(const char *kind, const char *group,
                              const Expertd__V1__Report *report, char path[PATH_MAX]);

#endif

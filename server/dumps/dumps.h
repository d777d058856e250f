/* Writes a group's records to a file when it stalls or fails, so that they outlive it. */
#ifndef XPD_SERVER_DUMPS_DUMPS_H
#define XPD_SERVER_DUMPS_DUMPS_H

/* Call it before any event. A thread runs only while there is something to write. */
void xpd_dumps_start(void);
/* Gives what is pending a moment. Call it while gRPC still runs. */
void xpd_dumps_stop(void);

#endif

/* What tells this machine from others, also from inside a container. */
#ifndef XPD_BASE_MACHINE_H
#define XPD_BASE_MACHINE_H

#define XPD_BOOT_ID_TEXT 37

/* Empty if the kernel does not show it. */
const char *xpd_boot_id(char text[XPD_BOOT_ID_TEXT]);

#endif

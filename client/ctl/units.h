/* Times and sizes for people. The macros' text lasts until the end of the enclosing block. */
#ifndef XPD_CLIENT_CTL_UNITS_H
#define XPD_CLIENT_CTL_UNITS_H

#define XPD_UNITS_TEXT 32

/* Such as "850 ns", "12.3 µs" or "4.0 s". */
const char *xpd_time_text(double ns, char text[XPD_UNITS_TEXT]);
#define XPD_TIME(ns) xpd_time_text((double)(ns), (char[XPD_UNITS_TEXT]){0})

/* Such as "12 B" or "1.5 MiB". */
const char *xpd_size_text(double bytes, char text[XPD_UNITS_TEXT]);
#define XPD_SIZE(bytes) xpd_size_text((double)(bytes), (char[XPD_UNITS_TEXT]){0})

#endif
